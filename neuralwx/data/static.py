"""Fields that never change, read from a dataset onto a model's grid."""

import dataclasses
import logging

import numpy as np
import xarray as xr
from jaxtyping import Float

from neuralwx.data.channels import Channel, level_index, require
from neuralwx.data.opening import read
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid

logger = logging.getLogger(__name__)


def read_static(
    data: xr.Dataset, channel: Channel, grid: Grid
) -> Float[np.ndarray, "latitude longitude"]:
    level = level_index(data, channel)
    field = (
        data[[channel.variable]]
        if level is None
        else data[[channel.variable]].isel(level=level)
    )
    if set(field[channel.variable].dims) != {"latitude", "longitude"}:
        raise UserError(
            f"{channel} must be a fixed field on latitude and longitude alone."
        )
    return regrid(read(field), grid)[channel.variable].values.astype(np.float32)


def adopt_grid(task: Task, data: xr.Dataset, grid: Grid) -> Task:
    """The task on `grid`, with the data's static fields where it has them."""
    task = task.on_grid(grid)
    static = {
        channel: read_static(data, channel, grid)
        if channel.variable in data or np.isnan(field).all()
        else field
        for channel, field in task.static.items()
    }
    return _with_land_masked(dataclasses.replace(task, static=static), data)


def _with_land_masked(task: Task, data: xr.Dataset) -> Task:
    """A published model stores no mask, and some analyses fill the land with a constant."""
    sea, land = Channel("sea_surface_temperature"), Channel("land_sea_mask")
    if (
        sea.variable not in task.patchy
        or sea in task.missing
        or land not in task.static
    ):
        return task
    latest = require(data, sea.variable).isel(time=[-1], missing_dims="ignore")
    if read(latest.to_dataset())[sea.variable].isnull().any():
        return task
    logger.info(
        f"{sea} has values over land. They are left out where {land} is over 0.5."
    )
    return dataclasses.replace(
        task, missing={**task.missing, sea: task.static[land] > 0.5}
    )
