"""What forecasts and their truth have in common."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool

from neuralwx.data import lazy
from neuralwx.data.channels import require
from neuralwx.data.coordinates import require_global
from neuralwx.data.names import LEAD, listed, listed_levels, long_name
from neuralwx.data.opening import Paths, name_of, open_each
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.verification.sides import as_forecast, as_truth, check_same_units

logger = logging.getLogger(__name__)

Forecasts = Paths | xr.DataArray | Mapping[str, Paths | xr.DataArray]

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
        as_forecast(data, title, start)
        for data, title in zip(opened[:-1], titles, strict=False)
    ]
    predicted[0] = wanted = _chosen(predicted[0], titles[0], variables, levels)
    observed = as_truth(opened[-1], titles[-1], wanted)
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
    for each, title in zip(predicted, titles, strict=False):
        check_same_units(each, observed, [title, titles[-1]])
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


def _chosen(
    data: xr.Dataset,
    title: str,
    variables: Sequence[str] | None,
    levels: Sequence[float] | None,
) -> xr.Dataset:
    if levels is not None:
        wanted = listed_levels(levels)
        if not np.isin(wanted, _levels(data)).all():
            asked = ",".join(f"{level:g}" for level in wanted)
            raise UserError(f"levels is {asked}, but {title} has {_contents(data)}.")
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


def _valid_times(forecast: xr.Dataset) -> np.ndarray:
    return forecast["time"].values[:, None] + forecast[LEAD].values


def _span(times: np.ndarray) -> str:
    first, last = np.datetime_as_string([times.min(), times.max()], unit="m")
    return f"from {first} to {last}"
