"""Reads forecasts and truth on the grid of the scores, in blocks of bounded size."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from neuralwx.data.lazy import as_slice
from neuralwx.data.opening import read
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.verification.statistics import Field

LEAD = "prediction_timedelta"

# Numbers of values: in the levels that are read together, since they often share a
# chunk; in a read of several times; and in the fields that are kept for later starts.
_LEVEL_VALUES, _READ_VALUES, _KEPT_VALUES = 2**25, 2**23, 2**26


def level_blocks(levels: int, values_per_level: int) -> list[slice]:
    return _blocks(levels, _LEVEL_VALUES // values_per_level)


def time_blocks(times: int, values_per_time: int) -> list[slice]:
    return _blocks(times, _READ_VALUES // values_per_time)


def read_points(field: xr.DataArray, grid: Grid, *axes: str) -> np.ndarray:
    """Floats with these axes, then level and point. An axis that is lacking has size 1."""
    loaded = regrid(read(field.to_dataset(name="field")), grid).variables["field"]
    axes = (*axes, "level")
    values = loaded.set_dims([*axes, *grid.coords]).values
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return values.reshape(*values.shape[: len(axes)], -1)


def read_forecast(
    forecast: xr.DataArray, grid: Grid, start: int, leads: np.ndarray
) -> Float[np.ndarray, "lead member level point"]:
    chosen = forecast.isel({"time": start, LEAD: as_slice(leads)})
    return read_points(chosen, grid, LEAD, "number")


class TruthReader:
    """One variable of the truth, at some of its levels."""

    def __init__(self, truth: xr.DataArray, grid: Grid) -> None:
        self.field, self.grid = truth, grid
        self._kept: dict[pd.Timestamp, Field] = {}
        self.shape = (truth.sizes.get("level", 1), math.prod(grid.shape))
        self.fields_to_keep = max(1, _KEPT_VALUES // math.prod(self.shape))

    def stream(self, times: pd.DatetimeIndex) -> Iterator[Field]:
        """The fields at `times`, read in blocks and not kept."""
        indices = self.field.indexes["time"].get_indexer(times)
        native = self.field.size // self.field.sizes["time"]
        for block in time_blocks(len(indices), max(native, math.prod(self.shape))):
            chosen = self.field.isel(time=as_slice(indices[block]))
            yield from read_points(chosen, self.grid, "time")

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
