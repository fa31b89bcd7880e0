"""A dataset as arrays of channels on a grid, looked up by time."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from neuralwx.data.channels import Channel, by_variable, level_index, require
from neuralwx.data.opening import read
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid

logger = logging.getLogger(__name__)

# Data up to this size is decoded once and kept.
MEMORY_BUDGET = 2**30


class Frames:
    """Reads `channels` from a lazy dataset, regridding them if it is on another grid.

    Attributes:
      times: those that the data holds exactly once, in order.
    """

    def __init__(self, data: xr.Dataset, channels: Sequence[Channel], grid: Grid):
        self.channels, self.grid = tuple(channels), grid
        self._positions = by_variable(channels)
        data = with_precipitation_totals(data, self._positions)
        for name in self._positions:
            dims = set(require(data, name).dims) - {"level"}
            if dims != {"time", "latitude", "longitude"}:
                raise UserError(
                    f"{name} has the axes {', '.join(map(str, data[name].dims))}. It needs "
                    "time, latitude, longitude and perhaps level, and no others."
                )
        levels = [level_index(data, channel) for channel in channels]
        wanted = sorted({level for level in levels if level is not None})
        self._levels = [
            None if level is None else wanted.index(level) for level in levels
        ]
        # Without its index, a time axis of a million entries costs nothing to slice.
        selected = data[list(self._positions)].drop_vars("time")
        self._data = selected.isel(level=wanted) if wanted else selected
        times, first, counts = np.unique(
            data["time"].values, return_index=True, return_counts=True
        )
        self.times, self._indices = times[counts == 1], first[counts == 1]
        self._kept: dict[int, np.ndarray] = {}

    def has(self, times: np.ndarray) -> Bool[np.ndarray, "..."]:
        return np.searchsorted(self.times, times) < np.searchsorted(
            self.times, times, "right"
        )

    def keep_in_memory(self, times: np.ndarray) -> None:
        """Reads these frames now and keeps them, if they fit the budget."""
        frame_bytes = 4 * len(self.channels) * np.prod(Grid.of(self._data).shape)
        indices = [i for i in self._locate(times) if i not in self._kept]
        if indices and (len(self._kept) + len(indices)) * frame_bytes <= MEMORY_BUDGET:
            self._kept.update(zip(indices, self._read(indices), strict=True))

    def __getitem__(
        self, times: np.ndarray
    ) -> Float[np.ndarray, "time channel latitude longitude"]:
        """A new array, which the caller may change."""
        indices = self._locate(times)
        if all(index in self._kept for index in indices):
            return np.stack([self._kept[index] for index in indices])
        return self._read(indices)

    def _locate(self, times: np.ndarray) -> list[int]:
        if not self.has(times).all():
            raise KeyError(times[~self.has(times)])
        return self._indices[np.searchsorted(self.times, times)].tolist()

    def _read(self, indices: list[int]) -> np.ndarray:
        fields = regrid(read(self._data.isel(time=indices)), self.grid)
        frames = np.empty(
            (len(indices), len(self.channels), *self.grid.shape), np.float32
        )
        for name, positions in self._positions.items():
            values = fields[name].values
            for position in positions:
                level = self._levels[position]
                frames[:, position] = values if level is None else values[:, level]
        return frames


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
