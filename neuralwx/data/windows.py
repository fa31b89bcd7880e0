"""Training examples: a model's input frames and the frames that follow them."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from neuralwx.data.frames import Frames
from neuralwx.data.masks import apply_masks
from neuralwx.data.task import Task
from neuralwx.data.times import format_time
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

# Windows tried in place of one with a hole, before the data is taken to be unusable.
_ATTEMPTS = 64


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
        self.starts = starts
        self.skipped: dict[np.datetime64, str] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Window | None:
        task, times = self._task, self.starts[index] + self._offsets
        values = self._frames[times]
        if hole := apply_masks(task, self._frames.channels, values):
            cause = f"{hole[1]} has missing values at {format_time(times[hole[0]])}"
            if not self.skipped:
                logger.warning(f"{cause}. Windows with missing values are skipped.")
            self.skipped[self.starts[index]] = cause
            return None
        values, prescribed = np.split(values, [len(task.channels)], axis=1)
        if self._hold:
            prescribed[task.input_frames :] = prescribed[task.input_frames - 1]
        inputs, targets = np.split(values, [task.input_frames])
        for position, channel in enumerate(task.channels):
            if channel.variable in task.patchy and channel in task.input_channels:
                # Where an input is missing there is no prediction to compare.
                targets[:, position, np.isnan(inputs[:, position]).any(axis=0)] = np.nan
        return Window(inputs, targets, task.forcing_fields(times, prescribed))

    def whole(self, index: int) -> Window:
        """That window or, if it has a hole, another that depends on the index alone."""
        others = np.random.default_rng(index).choice(
            len(self), min(len(self), _ATTEMPTS), replace=False
        )
        for each in (index, *others):
            if window := self[each]:
                return window
        raise UserError(
            "No window without missing values was found: "
            f"{self.skipped[self.starts[index]]}. Leave the variable out with "
            "data.variables, or choose another period."
        )


@dataclasses.dataclass(frozen=True)
class WholeWindows:
    """For training, where the batch of a step must not depend on earlier holes."""

    windows: Windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Window:
        return self.windows.whole(index)
