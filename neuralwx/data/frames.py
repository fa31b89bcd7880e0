"""A dataset as arrays of channels on a grid, looked up by time."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from neuralwx.data.channels import Channel, by_variable, level_index, require
from neuralwx.data.kept import KeptFrames
from neuralwx.data.lazy import as_slice, times_per_chunk
from neuralwx.data.opening import read_into
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.errors import UserError
from neuralwx.geometry.grids import WHOLE, Grid, Region
from neuralwx.geometry.regridding import Regridder


class Frames:
    """Reads `channels` from a lazy dataset, regridding them if it is on another grid.

    Args:
      region: of `grid`; no more than this needs is read.
      budget: the bytes of decoded frames to keep.
      used: how many different frames will be asked for, if that is known.

    Attributes:
      times: those that the data holds exactly once, in order.
      frame_bytes, source_bytes: of a frame, and of what is read to make it.
      kept: the frames that have been decoded, by position.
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
        count = data.sizes["time"]
        self.source_bytes = sum(x.nbytes for x in self._fields.values()) // count
        self.kept = KeptFrames(
            self._read,
            count,
            budget=budget,
            frame_bytes=self.frame_bytes,
            source_bytes=self.source_bytes,
            chunk_length=max(times_per_chunk(data[name]) for name in self._positions),
            cheap_frames=used if self._places else 0,
        )
        self._parts: dict[str, Frames] = {}

    def part(self, channels: Sequence[Channel], region: Region) -> "Frames":
        """The same object each time, so that what it keeps serves every stage."""
        if (tuple(channels), region) == (self.channels, self.region):
            return self
        key = repr((channels, region))
        if key not in self._parts:
            self.kept.clear()  # The parts share its budget.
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
        return self.kept[self.positions(times).tolist()]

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
