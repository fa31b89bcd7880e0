"""Where fields have no values: applying a task's masks, and finding other holes."""

import functools

import numpy as np
import scipy  # Its parts are imported on first use.
from jaxtyping import Float

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.geometry.graphs import Nodes
from neuralwx.geometry.grids import WHOLE, Grid, Region


def needs_whole_map(task: Task, channel: Channel) -> bool:
    """Whether what `apply_masks` does at one point depends on others."""
    return channel in task.prescribed or channel.variable in task.patchy


def apply_masks(
    task: Task,
    channels: tuple[Channel, ...],
    values: Float[np.ndarray, "frame channel latitude longitude"],
    region: Region = WHOLE,
) -> tuple[int, Channel] | None:
    """Writes NaN where the task has no values. Finds a (frame, channel) with other holes.

    A prescribed field, such as sea temperature, is instead filled from the nearest value.
    """
    hole, prescribed = None, task.prescribed
    with np.errstate(invalid="ignore", over="ignore"):
        is_whole = np.isfinite(np.einsum("fcyx->c", values))
    for position, channel in enumerate(channels):
        if is_whole[position] and channel not in task.missing:
            continue
        fields = values[:, position]
        mask = task.missing[channel][region] if channel in task.missing else False
        if channel in task.missing:
            fields[:, mask] = np.nan
        if channel in prescribed:
            for field in fields:
                _fill_from_nearest(task.grid, field)
        expected = channel not in prescribed and mask
        if channel.variable in task.patchy:
            # Where the model reads it, a field with no values at all is still a hole.
            is_read = channel.variable not in task.output_only
            expected = np.isnan(fields) & ~(
                is_read & np.isnan(fields).all((1, 2), keepdims=True)
            )
        usable = (np.isfinite(fields) | expected).all(axis=(1, 2))
        if hole is None and not usable.all():
            hole = int(np.argmin(usable)), channel
    return hole


def _fill_from_nearest(grid: Grid, field: np.ndarray) -> None:
    missing = np.isnan(field)
    if missing.any() and not missing.all():
        field[missing] = field[~missing][_nearest(grid, missing.tobytes())]


@functools.lru_cache(maxsize=4)
def _nearest(grid: Grid, mask: bytes) -> np.ndarray:
    missing, positions = np.frombuffer(mask, bool), Nodes.of_grid(grid).positions
    return scipy.spatial.KDTree(positions[~missing]).query(positions[missing])[1]
