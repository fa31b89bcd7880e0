"""The fixed starts that a weather model is evaluated from, and its final report."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from neuralwx.data.channels import Channel
from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration, parse_duration, spread_starts
from neuralwx.data.windows import Windows, whole_starts, window_offsets
from neuralwx.errors import UserError
from neuralwx.inference.forecaster import Forecaster
from neuralwx.parallel.hosts import on_leader
from neuralwx.storage import address
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import REPORT, RunFolder
from neuralwx.verification.report import write_report
from neuralwx.verification.scores import verify
from neuralwx.verification.tables import summary
from neuralwx.weather.selection import Split

logger = logging.getLogger(__name__)

_HEADLINE_LEVELS = (500, 850)
_REPORT_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Period:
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
    leads: Sequence[object], periods: Sequence[Period]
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


def report(
    folder: RunFolder,
    model: Forecaster,
    train: Split,
    held_out: Split,
    starts: np.ndarray,
    steps: int,
    members: int,
    mesh: Mesh,
) -> None:
    """Forecasts from the held-out starts, scores that, and writes the run's report."""
    task = model.blueprint.task
    channels = scored_channels(task)
    start_bytes = 4 * members * steps * len(channels) * math.prod(task.grid.shape)
    starts = spread_starts(starts, max(_REPORT_BYTES // start_bytes, 1))
    forecast = model.forecast(
        held_out.data,
        start=starts,
        lead=steps * task.step,
        members=members,
        channels=channels,
        devices=list(mesh.devices.flat),
        x=mesh.shape["x"],
        y=mesh.shape["y"],
        leader_only=True,
    )
    period = train.period if held_out.data is train.data else None

    def write() -> None:
        verification = verify(forecast, held_out.data, climatology_period=period)
        write_report(
            folder.path / REPORT,
            verification,
            title=Path(address(folder.path)).name,
            history=read_history(folder.path),
        )
        logger.info(f"{summary(verification.scores)}\nWrote {folder.path / REPORT}")

    folder.act(write)
