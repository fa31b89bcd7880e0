"""What forecasts and their truth have in common."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool

from neuralwx.data import lazy
from neuralwx.data.channels import require
from neuralwx.data.coordinates import require_global
from neuralwx.data.names import AXES, listed, long_name
from neuralwx.data.opening import Paths, name_of, open_each
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.times import parse_time
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.verification.reading import LEAD

logger = logging.getLogger(__name__)

Forecasts = Paths | xr.DataArray | Mapping[str, Paths | xr.DataArray]

# What precedes `u_component_of_wind`, `wind_speed` and `wind_vector` at each height.
WINDS = ("", "10m_", "100m_")
_RESERVED_NAMES = ("persistence", "climatology", "truth", "")


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Forecasts and their truth, still lazy, cut to what they all share.

    Attributes:
        grid: The coarsest of theirs, on which all are scored.
        cases: Which starts and leads are scored.
        has_persistence: Whether the truth holds the state at every scored start.
        unscored: The first forecast's variables and levels that another side lacks.
    """

    forecasts: Mapping[str, xr.Dataset]
    truth: xr.Dataset
    grid: Grid
    cases: Bool[np.ndarray, "start lead"]
    has_persistence: bool
    unscored: Sequence[str]

    @property
    def first(self) -> xr.Dataset:
        return next(iter(self.forecasts.values()))

    @property
    def variables(self) -> list[str]:
        return [str(name) for name in self.first.data_vars]

    @property
    def members(self) -> dict[str, int]:
        return {name: x.sizes.get("number", 1) for name, x in self.forecasts.items()}

    @property
    def starts(self) -> pd.DatetimeIndex:
        return self.first.indexes["time"]

    @property
    def leads(self) -> pd.TimedeltaIndex:
        return self.first.indexes[LEAD]

    @property
    def truth_times(self) -> pd.DatetimeIndex:
        return self.truth.indexes["time"]

    @property
    def scored_times(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(np.unique(_valid_times(self.first)[self.cases]))

    @property
    def values_per_time(self) -> int:
        """The size of the truth's largest variable at one time."""
        return max(field.size for field in self.truth.values()) // len(self.truth_times)


def pair(
    forecasts: Forecasts,
    truth: Paths | xr.DataArray,
    *,
    rename: Mapping[str, str] | None = None,
    start: object = None,
    variables: Sequence[str] | None = None,
    levels: Sequence[float] | None = None,
) -> Pairing:
    """Opens them all, and matches their variables, levels, starts and leads."""
    given = _by_name(forecasts)
    sources = [_as_paths(x) for x in (*given.values(), truth)]
    roles = [f"forecast {x}" if len(given) > 1 else "forecast" for x in given]
    titles = list(map(_describe, [*roles, "truth"], sources))
    opened = open_each(sources, rename)
    for data, source in zip(opened, sources, strict=True):
        require_global(data, name_of(source))
    if start is not None and all(LEAD in data.dims for data in opened[:-1]):
        raise UserError(
            f"start is for a forecast that has valid times alone, but {titles[0]} has "
            "its own starts and leads. Leave start out."
        )
    predicted = [
        _as_forecast(data, title, start)
        for data, title in zip(opened[:-1], titles, strict=False)
    ]
    predicted[0] = wanted = _chosen(predicted[0], titles[0], variables, levels)
    observed = _as_truth(opened[-1], titles[-1], wanted)
    *predicted, observed = _share_fields([*predicted, observed], titles)
    predicted = _share_cases(predicted, titles)

    times, valid = observed["time"].values, _valid_times(predicted[0])
    cases = np.isin(valid, times)
    if not cases.any():
        raise UserError(
            f"Nothing can be scored: {titles[0]} is valid {_span(valid)}, and "
            f"{titles[-1]}, {_span(times)}, has none of those times. Give a truth that "
            "covers them."
        )
    from_known_state = cases & np.isin(predicted[0]["time"].values, times)[:, None]
    has_persistence = bool(from_known_state.any())
    return Pairing(
        dict(zip(given, predicted, strict=True)),
        observed,
        min(
            map(Grid.of, [*predicted, observed]), key=lambda grid: math.prod(grid.shape)
        ),
        from_known_state if has_persistence else cases,
        has_persistence,
        _unscored(wanted, observed),
    )


def _unscored(wanted: xr.Dataset, shared: xr.Dataset) -> list[str]:
    names = [str(name) for name in wanted.data_vars if name not in shared]
    levels = np.setdiff1d(_levels(wanted), _levels(shared))
    return names + [f"{level:g} hPa" for level in levels if "level" in shared.dims]


def _by_name(forecasts: Forecasts) -> dict[str, Paths | xr.DataArray]:
    if isinstance(forecasts, xr.Dataset) or not isinstance(forecasts, Mapping):
        return {"forecast": forecasts}
    if not forecasts:
        raise UserError("There is no forecast to score.")
    if taken := [name for name in forecasts if name in _RESERVED_NAMES]:
        raise UserError(f"A forecast cannot be called {taken[0]!r}. Give another name.")
    return {str(name): forecast for name, forecast in forecasts.items()}


def _as_paths(data: Paths | xr.DataArray) -> Paths:
    if isinstance(data, xr.DataArray):
        if data.name is None:
            raise UserError("A DataArray needs its variable's name: use .rename(NAME).")
        return data.to_dataset()
    if isinstance(data, list | tuple) and any(isinstance(x, xr.Dataset) for x in data):
        raise UserError('Give several forecasts by name: {"new": a, "old": b}.')
    return data


def _describe(role: str, data: Paths) -> str:
    if isinstance(data, xr.Dataset):
        return f"the {role}"
    paths = [data] if isinstance(data, str | os.PathLike) else data
    return f"the {role} ({','.join(map(str, paths))})"


def _as_forecast(data: xr.Dataset, title: str, start: object) -> xr.Dataset:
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


def _as_truth(data: xr.Dataset, title: str, forecast: xr.Dataset) -> xr.Dataset:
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


def _chosen(
    data: xr.Dataset,
    title: str,
    variables: Sequence[str] | None,
    levels: Sequence[float] | None,
) -> xr.Dataset:
    if levels is not None:
        wanted = pd.to_numeric(listed(levels, "levels"), errors="coerce")
        if not np.isin(wanted, _levels(data)).all():
            raise UserError(f"levels is {levels}, but {title} has {_contents(data)}.")
        data = data.sel(level=np.isin(_levels(data), wanted))
    if variables is not None:
        names = (long_name(x, data) for x in listed(variables, "variables"))
        data = data[[require(data, name).name for name in names]]
    return data


def _share_fields(datasets: list[xr.Dataset], titles: list[str]) -> list[xr.Dataset]:
    first, *others = datasets
    levels = functools.reduce(np.intersect1d, map(_levels, datasets))
    surface = {"time", "latitude", "longitude"}
    layouts = [surface, surface | {"level"}] if len(levels) else [surface]

    def layout(data: xr.Dataset, name: object) -> set | None:
        return set(data[name].dims) - {LEAD, "number"} if name in data else None

    shared = [
        name
        for name in first.data_vars
        if layout(first, name) in layouts
        and all(layout(other, name) == layout(first, name) for other in others)
    ]
    if not shared:
        contents = (
            f"{x} has {_contents(y)}" for x, y in zip(titles, datasets, strict=True)
        )
        raise UserError(
            f"No variable and level is in common: {', and '.join(contents)}. Give the "
            "same fields in each."
        )
    datasets = [data[shared] for data in datasets]
    if "level" not in datasets[0].dims:
        return datasets
    return [_keep(data, "level", levels) for data in datasets]


def _share_cases(forecasts: list[xr.Dataset], titles: list[str]) -> list[xr.Dataset]:
    for axis, word in (("time", "start"), (LEAD, "lead")):
        labels = [forecast[axis].values for forecast in forecasts]
        shared = functools.reduce(np.intersect1d, labels)
        if not len(shared):
            raise UserError(
                f"There is no {word} that {' and '.join(titles[:-1])} share. Forecasts "
                "are compared on the same starts and leads."
            )
        if max(map(len, labels)) > len(shared):
            logger.warning(
                "Scoring the %d %ss that all forecasts have.", len(shared), word
            )
        forecasts = [_keep(forecast, axis, shared) for forecast in forecasts]
    return forecasts


def _keep(data: xr.Dataset, axis: str, labels: np.ndarray) -> xr.Dataset:
    positions = np.flatnonzero(np.isin(data[axis].values, labels))
    return data.isel({axis: lazy.as_slice(positions)})


def _levels(data: xr.Dataset) -> np.ndarray:
    return data["level"].values if "level" in data.dims else np.array([], int)


def _contents(data: xr.Dataset) -> str:
    levels = ", ".join(f"{level:g}" for level in _levels(data))
    return ", ".join(map(str, data.data_vars)) + (f" at {levels} hPa" if levels else "")


def _without_repeats(data: xr.Dataset, title: str) -> xr.Dataset:
    """Drops every copy of a repeated time, since any of them may be the wrong one."""
    repeated = data.indexes["time"].duplicated(keep=False)
    if not repeated.any():
        return data
    if repeated.all():
        raise UserError(f"Every time in {title} is repeated. Give each time once.")
    logger.warning("Left out %d repeated times of %s.", repeated.sum(), title)
    return data.isel(time=np.flatnonzero(~repeated))


def _valid_times(forecast: xr.Dataset) -> np.ndarray:
    return forecast["time"].values[:, None] + forecast[LEAD].values


def _span(times: np.ndarray) -> str:
    first, last = np.datetime_as_string([times.min(), times.max()], unit="m")
    return f"from {first} to {last}"
