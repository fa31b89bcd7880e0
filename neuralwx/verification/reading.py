"""Reads forecasts and truth on the grid of the scores, in blocks of bounded size."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from neuralwx.data.lazy import as_slice
from neuralwx.data.names import LEAD
from neuralwx.data.opening import read
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import Regridder
from neuralwx.verification.statistics import Field

# Numbers of values: in the levels that are read together, since they often share a
# chunk; in a read of several times; and in the fields that are kept for later starts.
_LEVEL_VALUES, _READ_VALUES, _KEPT_VALUES = 2**25, 2**23, 2**26
# Likewise, in the sums that a climatology is made from.
_HELD_VALUES = 2**27


def level_blocks(levels: int, read_per_level: int, held_per_level: int) -> list[slice]:
    size = min(_LEVEL_VALUES // read_per_level, _HELD_VALUES // held_per_level)
    return _blocks(levels, size)


def time_blocks(times: int, values_per_time: int) -> list[slice]:
    return _blocks(times, _READ_VALUES // values_per_time)


class Reader:
    """Reads selections of one variable, as floats on `grid`. Of a wind, it gives the speed."""

    def __init__(self, field: xr.DataArray, grid: Grid) -> None:
        # Without coordinates, which take longer to select from than a field to read.
        self._name, self._variable = field.name, field.variable
        self._regridder = Regridder(Grid.of(field), grid)

    def __call__(self, **positions: int | slice | np.ndarray) -> np.ndarray:
        """Has the axes that are given slices or arrays, then level and point.

        An axis that the variable lacks has size 1.
        """
        chosen = self._variable.isel(
            {**positions, **self._regridder.needed}, missing_dims="ignore"
        )
        loaded = read(xr.Dataset({self._name: chosen})).variables[self._name]
        axes = [axis for axis, x in positions.items() if not isinstance(x, int)]
        maps = loaded.set_dims([*axes, "level", "latitude", "longitude"]).values
        maps = maps.astype(np.promote_types(maps.dtype, np.float32), copy=False)
        points = self._regridder(maps).reshape(*maps.shape[:-2], -1)
        return np.abs(points) if np.iscomplexobj(points) else points

    def members(
        self, start: int, leads: np.ndarray
    ) -> Float[np.ndarray, "lead member level point"]:
        return self(time=start, **{LEAD: as_slice(leads)}, number=slice(None))


class TruthReader:
    """One variable of the truth, at some of its levels."""

    def __init__(self, truth: xr.DataArray, grid: Grid) -> None:
        self.field, self.grid = truth, grid
        self._read = Reader(truth, grid)
        self._kept: dict[pd.Timestamp, Field] = {}
        self.shape = (truth.sizes.get("level", 1), math.prod(grid.shape))
        self.fields_to_keep = max(1, _KEPT_VALUES // math.prod(self.shape))

    def stream(self, times: pd.DatetimeIndex) -> Iterator[Field]:
        """The fields at `times`, read in blocks and not kept."""
        indices = self.field.indexes["time"].get_indexer(times)
        native = self.field.size // self.field.sizes["time"]
        for block in time_blocks(len(indices), max(native, math.prod(self.shape))):
            yield from self._read(time=as_slice(indices[block]))

    def follow(self, times: pd.DatetimeIndex) -> Iterator[Field]:
        """The fields along one forecast, kept for the later starts that overlap it."""
        earliest = times.min()
        self._kept = {t: field for t, field in self._kept.items() if t >= earliest}
        known = dict(self._kept)
        fresh = self.stream(times[[time not in known for time in times]])
        for time in times:
            field = known[time] if time in known else next(fresh)
            if time not in known and len(self._kept) < self.fields_to_keep:
                # A copy, since a view would keep its whole block alive.
                self._kept[time] = field.copy()
            yield field


def _blocks(length: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(first, first + size) for first in range(0, length, size)]
