"""An opened dataset as one side of a comparison: a forecast, or its truth."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.names import AXES, LEAD
from neuralwx.data.plausibility import UNIT_MISTAKES
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.times import parse_time
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

# What precedes `u_component_of_wind`, `wind_speed` and `wind_vector` at each height.
WINDS = ("", "10m_", "100m_")
# By SI unit. The values that these have are all far above 100.
_USUAL_MISTAKES = {"Pa": "hPa", "K": "°C", "m**2 s**-2": "metres of height"}


def as_forecast(data: xr.Dataset, title: str, start: object) -> xr.Dataset:
    if start is not None and LEAD not in data.dims and "time" in data.dims:
        data = _from_start(data, title, parse_time(start, "start"))
    for axis in ("time", LEAD):
        if axis not in data.dims:
            raise UserError(
                f"There is no {axis} axis in {title}. A forecast has time (the start) "
                f"and {LEAD} (the lead). If one of its axes is that, say so with "
                "rename; if its times are valid times, give its start."
            )
    data = data[[name for name in data.data_vars if LEAD in data[name].dims]]
    unknown = [str(axis) for axis in data.dims if axis not in AXES]
    if unknown and all(unknown[0] in field.dims for field in data.values()):
        raise UserError(
            f"There is an unknown axis {unknown[0]} in {title}. If it counts members, "
            f"rename it, as in {unknown[0]}=number."
        )
    return _with_wind_speeds(_without_repeats(data, title))


def _from_start(data: xr.Dataset, title: str, start: np.datetime64) -> xr.Dataset:
    """A forecast whose time axis holds valid times, with a start and leads instead."""
    data = _without_repeats(data, title).drop_vars(LEAD, errors="ignore")
    if data["time"].values[0] < start:
        raise UserError(f"start is after the first valid time of {title}.")
    data = data.assign_coords(time=data["time"].values - start).rename(time=LEAD)
    fields = {x: lazy.add_axis(data.variables[x], "time") for x in data.data_vars}
    return xr.Dataset(fields, {**data.coords, "time": [start]})


def as_truth(data: xr.Dataset, title: str, forecast: xr.Dataset) -> xr.Dataset:
    for axis in (LEAD, "number"):
        if axis in data.dims:
            raise UserError(
                f"There is a {axis} axis in {title}. Give analyses as the truth: one "
                "state for each valid time."
            )
    if "time" not in data.dims:
        raise UserError(f"There is no time axis in {title}. Give dated analyses.")
    try:
        data = with_precipitation_totals(data, map(str, forecast.data_vars))
    except UserError as error:
        if len(forecast.data_vars) == 1:
            raise
        logger.warning("%s", error)
    derived = [name for name, x in forecast.items() if x.dtype.kind == "c"]
    return _with_wind_speeds(_without_repeats(data, title), derived)


def check_same_units(
    forecast: xr.Dataset, truth: xr.Dataset, titles: list[str]
) -> None:
    """Where a file names no units, by the median of each variable's first map."""
    for name, field in forecast.items():
        if (mistake := _USUAL_MISTAKES.get(field.attrs.get("units", ""))) is None:
            continue
        medians = [
            float(x.isel({k: 0 for k in x.dims[:-2]}).to_series().median())
            for x in (field, truth[name])
        ]
        wrong = int(np.argmin(medians))
        low, high = medians[wrong], medians[1 - wrong]
        if high > 100 and abs(UNIT_MISTAKES[mistake](low) / high - 1) < 0.1:
            raise UserError(
                f"{name} is about {low:.4g} in {titles[wrong]}, but {high:.4g} in "
                f"{titles[1 - wrong]}. Is it in {mistake}? Convert it to SI units, or "
                "give it a units attribute."
            )


def _with_wind_speeds(data: xr.Dataset, replacing: Collection[Any] = ()) -> xr.Dataset:
    """As u + iv, whose size a `Reader` takes after regridding.

    A mean of speeds is greater than the speed of the mean wind, which is all that a
    coarser forecast can give.
    """
    for height in WINDS:
        u, v = (data.variables.get(f"{height}{x}_component_of_wind") for x in "uv")
        name = f"{height}wind_speed"
        is_wanted = name not in data or name in replacing
        if u is not None and v is not None and u.dims == v.dims and is_wanted:
            dtype = np.promote_types(u.dtype, np.complex64)
            wind = lazy.pointwise(lambda u, v: u + 1j * v, u, v, dtype=dtype)
            data = data.assign({name: wind})
    return data


def _without_repeats(data: xr.Dataset, title: str) -> xr.Dataset:
    """Drops every copy of a repeated time, since any of them may be the wrong one."""
    repeated = data.indexes["time"].duplicated(keep=False)
    if not repeated.any():
        return data
    if repeated.all():
        raise UserError(
            f"Every time in {title} is repeated. Give each time once. To compare "
            "forecasts, give each its own --forecast."
        )
    logger.warning("Left out %d repeated times of %s.", repeated.sum(), title)
    return data.isel(time=np.flatnonzero(~repeated))
