"""Precipitation over several hours, from totals over fewer."""

import functools
import re
from collections.abc import Iterable

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.times import HOUR
from neuralwx.errors import UserError


def with_precipitation_totals(data: xr.Dataset, variables: Iterable[str]) -> xr.Dataset:
    """Adds those of `variables`, such as `total_precipitation_12hr`, that it can sum.

    The longest total that divides it is used. A sum is NaN where one of its terms is
    missing or repeated.
    """
    given = {hours_of(name): name for name in map(str, data.data_vars)}
    for name in variables:
        whole = hours_of(name)
        part = max((n for n in given if 0 < n < whole and whole % n == 0), default=0)
        if name in data or not part:
            continue
        times = data[given[part]]["time"].values
        if not np.isin(times + part * HOUR, times).any():
            span, every = ("one hour", "hour") if part == 1 else (f"{part} hours",) * 2
            raise UserError(
                f"The data has {given[part]}, which is for {span}, but not every {every}, so "
                f"{name} cannot be summed from it. Give data every {every}, or {name} itself."
            )
        terms = functools.partial(
            _terms, times, np.arange(part - whole, 1, part) * HOUR
        )
        parts = data.variables[given[part]]
        total = lazy.sums(parts, "time", terms)
        # The others describe the shorter total.
        total.attrs = {k: v for k, v in parts.attrs.items() if k == "units"}
        total = lazy.with_times_per_chunk(total, lazy.times_per_chunk(parts))
        data = data.assign({name: total})
    return data


def hours_of(name: str) -> int:
    """The span of a total; 0 for another variable. ERA5's own total is for one hour."""
    match = re.fullmatch(r"total_precipitation(?:_(\d+)hr)?", name)
    return int(match[1] or 1) if match else 0


def _terms(times: np.ndarray, offsets: np.ndarray, position: int) -> np.ndarray | None:
    wanted = times[position] + offsets
    first, after = (np.searchsorted(times, wanted, side) for side in ("left", "right"))
    return first if (after - first == 1).all() else None
