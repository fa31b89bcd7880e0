"""A climatology that the user gives, in WeatherBench 2's layout."""

import functools
import logging
from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.opening import Paths, name_of, open_global
from neuralwx.errors import UserError
from neuralwx.verification.climatology import Normals, hour_of
from neuralwx.verification.pairing import Pairing
from neuralwx.verification.reading import Reader, TruthReader, time_blocks
from neuralwx.verification.seeps import RainClimate, dry_threshold
from neuralwx.verification.statistics import Field

logger = logging.getLogger(__name__)


class GivenClimatology:
    """Fields by `dayofyear` and, if it has that axis, `hour`.

    SEEPS takes `NAME_seeps_dry_fraction` and `NAME_seeps_threshold` from it.
    """

    fields_held = 1

    def __init__(self, paths: Paths, pairing: Pairing) -> None:
        self._data = data = open_global(paths)
        self._name = "a dataset" if isinstance(paths, xr.Dataset) else name_of(paths)
        title = f"The climatology ({self._name})"
        if "dayofyear" not in data.indexes:
            raise UserError(
                f"{title} has no dayofyear axis. Give one by hour and dayofyear, as "
                "WeatherBench 2's, or leave it out to have one made from the truth."
            )
        self._axes = [axis for axis in ("hour", "dayofyear") if axis in data.indexes]
        for axis, needed in self._labels(pairing.scored_times).items():
            if not data.indexes[axis].is_unique:
                raise UserError(f"{title} has the same {axis} twice.")
            if len(absent := np.setdiff1d(needed, data[axis])):
                raise UserError(
                    f"{title} has no {axis} {absent[0]:g}, which a valid time needs."
                )
        lacking = [x for x in pairing.variables if not self._has(x, pairing.truth[x])]
        if len(lacking) == len(pairing.variables):
            raise UserError(
                f"{title} has none of {', '.join(lacking)}, with the same axes. It has "
                f"{', '.join(map(str, data.data_vars))}."
            )
        if lacking:
            logger.warning("%s lacks %s.", title, ", ".join(lacking))

    def __str__(self) -> str:
        return f"as given in {self._name}"

    def normals(self, name: str, truth: TruthReader) -> Normals:
        """The mean is NaN for a variable or level that the climatology lacks."""
        fraction, threshold = f"{name}_seeps_dry_fraction", f"{name}_seeps_threshold"
        mean, dry = self._reader(name, truth), dry_threshold(name)
        if not (dry and all(self._has(x, truth.field) for x in (fraction, threshold))):
            return Normals(mean, None)
        dry_fraction = self._annual_mean(fraction, truth)
        wet = self._reader(threshold, truth)
        return Normals(mean, lambda time: RainClimate(dry, dry_fraction, wet(time)))

    def _has(self, name: str, like: xr.DataArray) -> bool:
        axes = set(like.dims) - {"time"} | set(self._axes)
        return name in self._data and set(self._data[name].dims) == axes

    def _labels(self, time: pd.Timestamp | pd.DatetimeIndex) -> dict:
        labels = {"hour": hour_of(time), "dayofyear": time.day_of_year}
        return {axis: labels[axis] for axis in self._axes}

    def _reader(self, name: str, truth: TruthReader) -> Callable[[pd.Timestamp], Field]:
        if not self._has(name, truth.field):
            return lambda _: np.full(truth.shape, np.nan, np.float32)
        field = self._data[name]
        if "level" in field.dims:
            positions = field.indexes["level"].get_indexer(truth.field["level"].values)
            values = lazy.spread(field.variable, "level", positions)
            field = xr.DataArray(
                values, field.isel(level=0, drop=True).coords, name=name
            )

        read = functools.lru_cache(truth.fields_to_keep)(Reader(field, truth.grid))
        indexes = {axis: field.indexes[axis] for axis in self._axes}
        return lambda time: read(
            **{k: indexes[k].get_loc(x) for k, x in self._labels(time).items()}
        )

    def _annual_mean(self, name: str, truth: TruthReader) -> Field:
        field = self._data[name]
        days, read = field.sizes["dayofyear"], Reader(field, truth.grid)
        total, count = np.zeros((2, *truth.shape))
        for block in time_blocks(days, field.size // days):
            values = read(hour=slice(None), dayofyear=block)
            total += np.nansum(values, axis=(0, 1), dtype=np.float64)
            count += np.isfinite(values).sum(axis=(0, 1))
        return total / count
