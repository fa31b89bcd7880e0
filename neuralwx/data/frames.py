"""A dataset as arrays of channels on a grid, looked up by time."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from neuralwx.data.channels import Channel, by_variable, level_index, require
from neuralwx.data.kept import KeptFrames
from neuralwx.data.lazy import as_slice, times_per_chunk
from neuralwx.data.opening import read, read_into
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.geometry.grids import WHOLE, Grid, Region
from neuralwx.geometry.regridding import Regridder, regrid

logger = logging.getLogger(__name__)

# Frames that share a chunk are kept together, if so many such runs fit the budget.
_FEWEST_RUNS = 8


class Frames:
    """Reads `channels` from a lazy dataset, regridding them if it is on another grid.

    Args:
      region: of `grid`; no more than this needs is read.
      budget: the bytes of decoded frames to keep.
      used: how many different frames will be asked for, if that is known.

    Attributes:
      times: those that the data holds exactly once, in order.
      frame_bytes, source_bytes: of a frame, and of what is read to make it.
      capacity: the frames that the budget holds.
      chunk_length: the times to a chunk of the data.
      run_length: the neighbouring frames that are read and kept together.
    """

    def __init__(
        self,
        data: xr.Dataset,
        channels: Sequence[Channel],
        grid: Grid,
        region: Region = WHOLE,
        budget: int = 0,
        used: int = 0,
    ):
        self.channels, self.grid, self.region = tuple(channels), grid, region
        self._source, self._budget, self._used = data, budget, used
        self._positions = by_variable(channels)
        data = with_precipitation_totals(data, self._positions)
        for name in self._positions:
            dims = set(require(data, name).dims) - {"level"}
            if dims != {"time", "latitude", "longitude"}:
                raise UserError(
                    f"{name} has the axes {', '.join(map(str, data[name].dims))}. It needs "
                    "time, latitude, longitude and perhaps level, and no others."
                )
        self._regrid = Regridder(Grid.of(data), grid, region)
        self._shape = (len(self.channels), *grid.within(region).shape)
        self._fields: dict[str, xr.Variable] = {}
        # Where the fields that need no regridding lie in a frame, to be read in place.
        self._places: dict[str, int | slice] = {}
        for name, positions in self._positions.items():
            levels = np.array([level_index(data, channels[i]) for i in positions])
            chosen = {} if levels[0] is None else {"level": as_slice(levels)}
            self._fields[name] = data.variables[name].isel(chosen | self._regrid.needed)
            place = as_slice(np.array(positions)) if chosen else positions[0]
            if Grid.of(data).matches(grid) and not isinstance(place, np.ndarray):
                self._places[name] = place
        times, first, counts = np.unique(
            data["time"].values, return_index=True, return_counts=True
        )
        self.times, self._indices = times[counts == 1], first[counts == 1]
        self.frame_bytes = 4 * math.prod(self._shape)
        self.capacity, count = budget // self.frame_bytes, data.sizes["time"]
        self.chunk_length = max(times_per_chunk(data[name]) for name in self._positions)
        # A run is read on the data's own grid, which may be much finer.
        fits = min(_FEWEST_RUNS * self.chunk_length, count) <= self.capacity
        self.source_bytes = sum(x.nbytes for x in self._fields.values()) // count
        fits &= self.source_bytes * min(self.chunk_length, count) <= budget
        self.run_length = self.chunk_length if fits else 1
        runs = count if count <= self.capacity else self.capacity // self.run_length
        self._kept = KeptFrames(self._read, count, self.run_length, runs)
        if self.chunk_length == 1 and self._places and used > 2 * self.capacity:
            self.capacity = 0  # Keeping each would cost more than the few hits save.
        self._parts: dict[str, Frames] = {}

    def part(self, channels: Sequence[Channel], region: Region) -> "Frames":
        """The same object each time, so that what it keeps serves every stage."""
        if (tuple(channels), region) == (self.channels, self.region):
            return self
        key = repr((channels, region))
        if key not in self._parts:
            self._kept.clear()  # The parts share its budget.
            budget = self._budget * len(channels) // len(self.channels)
            self._parts[key] = Frames(
                self._source, channels, self.grid, region, budget, self._used
            )
        return self._parts[key]

    def has(self, times: np.ndarray) -> Bool[np.ndarray, "..."]:
        return np.searchsorted(self.times, times) < np.searchsorted(
            self.times, times, "right"
        )

    def __getitem__(
        self, times: np.ndarray
    ) -> Float[np.ndarray, "time channel latitude longitude"]:
        """A new array, which the caller may change."""
        indices = self.positions(times).tolist()
        is_kept = len(indices) <= self.capacity
        return self._kept[indices] if is_kept else self._read(indices)

    def positions(self, times: np.ndarray) -> np.ndarray:
        """On the data's time axis."""
        if not self.has(times).all():
            raise KeyError(times[~self.has(times)])
        return self._indices[np.searchsorted(self.times, times)]

    def _read(self, indices: list[int]) -> np.ndarray:
        frames = np.empty((len(indices), *self._shape), np.float32)
        arrays = {
            name: frames[:, self._places[name]]
            if name in self._places
            else np.empty((len(indices), *field.shape[1:]), field.dtype)
            for name, field in self._fields.items()
        }
        read_into(self._fields, as_slice(np.array(indices)), arrays)
        for name in self._fields.keys() - self._places.keys():
            values = self._regrid(arrays[name])
            frames[:, self._positions[name]] = values.reshape(
                len(indices), -1, *self._shape[1:]
            )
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
