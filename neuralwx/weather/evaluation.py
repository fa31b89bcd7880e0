"""The fixed starts that a weather model is evaluated from, and what is scored."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np

from neuralwx.data.channels import Channel
from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration, parse_duration, spread_starts
from neuralwx.data.windows import Windows, whole_starts, window_offsets
from neuralwx.errors import UserError
from neuralwx.parallel.hosts import on_leader

logger = logging.getLogger(__name__)

_HEADLINE_LEVELS = (500, 850)


@dataclasses.dataclass(frozen=True)
class ScoredPeriod:
    """The frames of a split. Inputs may lie before it, as they do in a real forecast."""

    frames: Frames
    task: Task
    times: np.ndarray

    def starts(self, steps: int) -> np.ndarray:
        targets = np.arange(steps + 1) * self.task.step
        starts = whole_starts(self.times, targets, self.times)
        return whole_starts(starts, window_offsets(self.task, steps), self.frames.times)

    def windows(self, steps: int, count: int) -> Windows:
        """From up to `count` evenly spread starts."""
        starts = spread_starts(self.starts(steps), count)
        windows = Windows(self.frames, self.task, starts, steps, hold=True)
        windows.check()
        return windows

    def without_holes(self, starts: np.ndarray) -> np.ndarray:
        """Those that a forecast can be made from."""
        inputs = Windows(self.frames, self.task, starts, 0)
        return starts[on_leader(lambda: [bool(inputs[i]) for i in range(len(starts))])]


def evaluation_steps(
    leads: Sequence[object], periods: Sequence[ScoredPeriod]
) -> tuple[int, ...]:
    """The model steps that reach `leads`, as far as the periods are long enough."""
    step = periods[0].task.step
    durations = [
        parse_duration(f"{x}h" if x.isdigit() else x, "eval_leads")
        for x in map(str, leads)
    ]
    asked = sorted({math.ceil(duration / step) for duration in durations})
    possible = [
        n for n in asked or [1] if all(len(period.starts(n)) for period in periods)
    ]
    if not possible and all(len(period.starts(1)) for period in periods):
        possible = [1]
    if not possible:
        raise UserError(
            f"The held-out period has no two times {format_duration(step)} apart, with the "
            "model's inputs before them. Set a longer data.eval_period."
        )
    if possible != asked:
        logger.warning(
            f"The data allows evaluation only up to {format_duration(possible[-1] * step)}"
        )
    return tuple(possible)


def scored_channels(task: Task) -> tuple[Channel, ...]:
    """Surface fields, and upper-air ones at the levels nearest 500 and 850 hPa."""
    levels = {c.level for c in task.channels if c.level is not None}
    nearest = {
        level
        for usual in _HEADLINE_LEVELS
        for level in sorted(levels, key=lambda x: abs(x - usual))[:1]
    }
    return tuple(c for c in task.channels if c.level is None or c.level in nearest)
