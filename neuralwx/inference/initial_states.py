"""Reading and checking the frames that a forecast starts from."""

import logging
import zlib
from collections.abc import Iterator

import numpy as np
import xarray as xr
from jaxtyping import Float

from neuralwx.data.frames import Frames
from neuralwx.data.masks import apply_masks
from neuralwx.data.plausibility import check_range
from neuralwx.data.task import Task
from neuralwx.data.times import format_time, parse_starts
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

logger = logging.getLogger(__name__)


class InitialStates:
    """The input frames and the forcings for each of the chosen `starts`.

    Prescribed fields stay as they are at the start, since a forecast cannot know their
    future. With `follow`, each step has the data's latest up to its time.
    """

    def __init__(
        self, data: xr.Dataset, task: Task, start: object, follow: bool = False
    ):
        if follow and not task.prescribed:
            raise UserError(
                "This model reads no forcing from the data, so none can be followed."
            )
        self._task, self._follow = task, follow
        self._last_read: tuple[np.datetime64, np.ndarray] | None = None
        self._frames = Frames(data, task.input_channels, task.grid)
        self._prescribed = (
            Frames(data, task.prescribed, task.grid) if task.prescribed else None
        )
        last = data["time"].values[-1:]
        self.starts = last if start is None else parse_starts(start, "start")
        needed = self.starts[:, None] + task.input_offsets[task.optional_frames :]
        for index, frame in np.argwhere(~self._frames.has(needed))[:1]:
            first, final = map(format_time, data["time"].values[[0, -1]])
            raise UserError(
                f"A forecast from {format_time(self.starts[index])} needs the time "
                f"{format_time(needed[index, frame])}, which the data ({first} to {final}) "
                "lacks or repeats. Choose another start."
            )
        if not Grid.of(data).matches(task.grid):
            logger.info(
                f"Regridding the data conservatively from {Grid.of(data)} to {task.grid}"
            )

    def describe_prescribed(self, lead: np.timedelta64) -> str:
        names = " and ".join(map(str, self._task.prescribed))
        if not self._follow:
            return f"{names}: held fixed from the start"
        last = self._frames.times[-1]
        if self.starts[-1] + lead <= last:
            return f"{names}: as in the data"
        return f"{names}: as in the data until {format_time(last)}, then held fixed"

    def checksum(self) -> int:
        """Of all that the first start reads, which is thereby checked."""
        start = self.starts[0]
        total = zlib.crc32(self.read(start).data)
        if self._prescribed:
            values = self._checked(self._prescribed, self._input_times(start))
            total = zlib.crc32(values.data, total)
        return total

    def read(
        self, start: np.datetime64
    ) -> Float[np.ndarray, "frame channel latitude longitude"]:
        """In the task's channel order, with zeros for output-only channels.

        The members of a start all get one array, which they must not change.
        """
        if self._last_read and self._last_read[0] == start:
            return self._last_read[1]
        task, times = self._task, self._input_times(start)
        frames = np.zeros(
            (len(times), len(task.channels), *task.grid.shape), np.float32
        )
        is_input = [c.variable not in task.output_only for c in task.channels]
        frames[:, is_input] = self._checked(self._frames, times)
        if absent := int(np.sum(times != start + task.input_offsets)):
            logger.info(
                f"The start {format_time(start)} lacks {absent} optional older frame(s)"
            )
            frames[:absent] = np.nan
        self._last_read = start, frames
        return frames

    def forcings(
        self, start: np.datetime64, leads: np.ndarray
    ) -> Iterator[Float[np.ndarray, "time forcing latitude longitude"]]:
        """Those of the input frames, and then of each lead."""
        task, times = self._task, start + self._task.input_offsets
        prescribed = np.empty((len(times), 0, *task.grid.shape), np.float32)
        if self._prescribed:
            prescribed = self._checked(self._prescribed, self._input_times(start))
        yield task.forcing_fields(times, prescribed)
        for time in start + leads:
            if self._prescribed and self._follow:
                known = self._prescribed.times
                latest = known[np.searchsorted(known, [time], "right") - 1]
                prescribed = self._checked(self._prescribed, latest)
            yield task.forcing_fields(time[None], prescribed[-1:])

    def _input_times(self, start: np.datetime64) -> np.ndarray:
        """Up to the last one that is absent, the next that is there stands in."""
        times = start + self._task.input_offsets
        first = np.flatnonzero(~self._frames.has(times)).max(initial=-1) + 1
        return np.maximum(times, times[first])

    def _checked(self, frames: Frames, times: np.ndarray) -> np.ndarray:
        values = frames[times]
        if hole := apply_masks(self._task, frames.channels, values):
            raise UserError(
                f"{hole[1]} has missing values at {format_time(times[hole[0]])}."
            )
        check_range(self._task, frames.channels, values)
        return values
