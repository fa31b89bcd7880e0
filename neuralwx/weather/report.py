"""The end of a weather run: forecasts of its held-out period, scored in a report."""

import logging
import math
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from neuralwx.data.times import spread_starts
from neuralwx.inference.forecaster import Forecaster
from neuralwx.storage import address
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import REPORT, RunFolder
from neuralwx.verification.report import write_report
from neuralwx.verification.scores import verify
from neuralwx.verification.tables import summary
from neuralwx.weather.evaluation import scored_channels
from neuralwx.weather.selection import Split

logger = logging.getLogger(__name__)

_REPORT_BYTES = 2**32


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
