"""Training examples: a model's input frames and the frames that follow them."""

import copy
import functools
import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from neuralwx.data.frames import Frames
from neuralwx.data.masks import apply_masks, needs_whole_map
from neuralwx.data.statistics import even_sample
from neuralwx.data.task import Task
from neuralwx.data.times import format_time
from neuralwx.errors import UserError
from neuralwx.geometry.grids import WHOLE
from neuralwx.parallel.hosts import on_leader

logger = logging.getLogger(__name__)

# Windows tried in place of one with a hole, before the data is taken to be unusable.
_ATTEMPTS = 64
_LARGEST_CHECKED = 2**30  # bytes


class Window(NamedTuple):
    """One example, or a batch of them. NaN stands only where the task says it does."""

    inputs: Float[np.ndarray | Array, "*batch frame channel latitude longitude"]
    targets: Float[np.ndarray | Array, "*batch lead channel latitude longitude"]
    forcings: Float[np.ndarray | Array, "*batch frame+lead forcing latitude longitude"]


def window_offsets(task: Task, steps: int) -> np.ndarray:
    """The times of a window's frames, from its start."""
    return np.concatenate([task.input_offsets, np.arange(1, steps + 1) * task.step])


def whole_starts(
    starts: np.ndarray, offsets: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """The starts whose every frame is among `times`."""
    for offset in offsets:
        starts = starts[np.isin(starts + offset, times)]
    return starts


class Windows:
    """A source of windows of `steps` model steps, one for each start.

    Holes show only when a window is read. Such a window is counted, and given as None.

    Args:
      frames: of the task's channels, and then its prescribed fields.
      hold: keep prescribed fields as they are at the start, as a forecast must.

    Attributes:
      skipped: the starts of the windows with holes that have been met, and the causes.
    """

    def __init__(
        self,
        frames: Frames,
        task: Task,
        starts: np.ndarray,
        steps: int,
        hold: bool = False,
    ):
        self._frames, self._task, self._hold = frames, task, hold
        self._offsets = window_offsets(task, steps)
        self._region, self._readers = WHOLE, [frames]
        self.starts = starts
        self.skipped: dict[np.datetime64, str] = {}

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def map_shape(self) -> tuple[int, int]:
        return self._task.grid.shape

    @functools.cached_property
    def pools(self) -> tuple[np.ndarray, int] | None:
        """Each window's stretch of time, and how many stretches can be kept decoded."""
        ends = (self._frames.positions(self.starts + x) for x in self._offsets[[0, -1]])
        return self._frames.kept.pools(*ends)

    def within(self, rows: slice, columns: slice) -> "Windows":
        """The same windows in one region. They count their holes in `skipped` too."""
        part, channels = copy.copy(self), self._frames.channels
        whole = [c for c in channels if needs_whole_map(self._task, c)]
        others = [c for c in channels if c not in whole]
        part._region = rows, columns
        part._readers = [
            self._frames.part(*each)
            for each in ((others, part._region), (whole, WHOLE))
            if each[0]
        ]
        return part

    def __getitem__(self, index: int) -> Window | None:
        task, times = self._task, self.starts[index] + self._offsets
        parts = []
        for frames in self._readers:
            values = frames[times]
            if hole := apply_masks(task, frames.channels, values, frames.region):
                cause = f"{hole[1]} has missing values at {format_time(times[hole[0]])}"
                if not self.skipped:
                    logger.warning(f"{cause}. Windows with missing values are skipped.")
                self.skipped[self.starts[index]] = cause
                return None
            parts.append(
                values[..., *self._region] if frames.region == WHOLE else values
            )
        values, prescribed = np.split(self._joined(parts), [len(task.channels)], axis=1)
        if self._hold:
            prescribed[task.input_frames :] = prescribed[task.input_frames - 1]
        inputs, targets = np.split(values, [task.input_frames])
        for position, channel in enumerate(task.channels):
            if channel.variable in task.patchy and channel in task.input_channels:
                # Where an input is missing there is no prediction to compare.
                targets[:, position, np.isnan(inputs[:, position]).any(axis=0)] = np.nan
        forcings = task.forcing_fields(times, prescribed, self._region)
        return Window(inputs, targets, forcings)

    def whole(self, index: int) -> Window:
        """That window or, if it has a hole, one from elsewhere in the period."""
        for each in (index, *even_sample(len(self), _ATTEMPTS)):
            if window := self[each]:
                return window
        raise UserError(
            "No window without missing values was found: "
            f"{self.skipped[self.starts[index]]}. Leave the variable out with "
            "data.variables, or choose another period."
        )

    def check(self) -> None:
        """Data that is unusable says so before anything is compiled.

        Of a large window, only the inputs are read.
        """
        windows, frames = self, self._frames
        if len(self._offsets) * frames.frame_bytes > _LARGEST_CHECKED:
            windows = Windows(frames, self._task, self.starts, 0)
        on_leader(lambda: bool(windows.whole(0)))

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        read = [channel for frames in self._readers for channel in frames.channels]
        return np.concatenate(parts, 1)[:, list(map(read.index, self._frames.channels))]
