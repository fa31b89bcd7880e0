"""What a forecast and its truth have in common, and reading it in bounded blocks."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from neuralwx.data.lazy import as_slice
from neuralwx.data.opening import Paths, open_global, read
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.verification.metrics import Field

logger = logging.getLogger(__name__)

LEAD = "prediction_timedelta"

# Numbers of values: in the levels that are scored together, in one read, and in the
# fields that are kept for later starts.
_FIELD_VALUES, _READ_VALUES, _KEPT_VALUES = 2**22, 2**24, 2**27


@dataclasses.dataclass(frozen=True)
class Pairing:
    """A forecast and its truth, still lazy, cut to the variables and levels they share.

    Attributes:
        cases: Which starts and leads are scored.
        has_persistence: Whether the truth holds the state at every scored start.
    """

    forecast: xr.Dataset
    truth: xr.Dataset
    cases: Bool[np.ndarray, "start lead"]
    has_persistence: bool

    @property
    def variables(self) -> list[str]:
        return [str(name) for name in self.forecast.data_vars]

    @property
    def is_ensemble(self) -> bool:
        return self.forecast.sizes.get("number", 1) > 1

    @property
    def starts(self) -> pd.DatetimeIndex:
        return self.forecast.indexes["time"]

    @property
    def leads(self) -> pd.TimedeltaIndex:
        return self.forecast.indexes[LEAD]

    @property
    def truth_times(self) -> pd.DatetimeIndex:
        return self.truth.indexes["time"]

    @property
    def scored_times(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(np.unique(_valid_times(self.forecast)[self.cases]))

    @property
    def values_per_time(self) -> int:
        """The size of the truth's largest variable at one time."""
        return max(field.size for field in self.truth.values()) // len(self.truth_times)

    def parts(self, name: str) -> Iterator[tuple[xr.DataArray, "TruthReader"]]:
        """One variable's forecast and truth, a few levels at a time on large grids."""
        forecast, truth = self.forecast[name], self.truth[name]
        grid = Grid.of(forecast)
        if "level" not in forecast.dims:
            yield forecast, TruthReader(truth, grid)
            return
        size = _FIELD_VALUES // math.prod(grid.shape) // forecast.sizes.get("number", 1)
        for block in _blocks(forecast.sizes["level"], size):
            yield forecast.isel(level=block), TruthReader(truth.isel(level=block), grid)


def pair(
    forecast: Paths, truth: Paths, rename: Mapping[str, str] | None = None
) -> Pairing:
    """Opens the two, with `rename` for the truth, and matches names, levels and times."""
    names = _describe("forecast", forecast), _describe("truth", truth)
    predicted, observed = open_global(forecast), open_global(truth, rename)
    _check_axes(predicted, observed, *names)
    observed = with_precipitation_totals(observed, map(str, predicted.data_vars))
    predicted, observed = _share_fields(predicted, observed, *names)
    predicted = _without_repeats(predicted, names[0])
    observed = _without_repeats(observed, names[1])

    times, valid = observed["time"].values, _valid_times(predicted)
    cases = np.isin(valid, times)
    if not cases.any():
        raise UserError(
            f"Nothing can be scored: {names[0]} is valid {_span(valid)}, and "
            f"{names[1]}, {_span(times)}, has none of those times. Give a truth that "
            "covers them."
        )
    from_known_state = cases & np.isin(predicted["time"].values, times)[:, None]
    has_persistence = bool(from_known_state.any())
    cases = from_known_state if has_persistence else cases
    return Pairing(predicted, observed, cases, has_persistence)


def forecast_fields(
    forecast: xr.DataArray, start: int, leads: np.ndarray
) -> Iterator[Float[np.ndarray, "member level latitude longitude"]]:
    """One start's fields at the lead indices given."""
    forecast = forecast.isel(time=start)
    size = _READ_VALUES * forecast.sizes[LEAD] // forecast.size
    for block in _blocks(len(leads), size):
        loaded = read(forecast.isel({LEAD: as_slice(leads[block])}).to_dataset())
        values, axes = loaded[forecast.name], (LEAD, "number", "level")
        values = values.expand_dims([axis for axis in axes if axis not in values.dims])
        yield from values.transpose(*axes, "latitude", "longitude").values


class TruthReader:
    """One variable of the truth, on the forecast's grid."""

    def __init__(self, truth: xr.DataArray, grid: Grid) -> None:
        self._truth, self._grid = truth, grid
        self._kept: dict[pd.Timestamp, Field] = {}
        self.shape = (truth.sizes.get("level", 1), *grid.shape)
        self.fields_to_keep = max(1, _KEPT_VALUES // math.prod(self.shape))

    def stream(self, times: pd.DatetimeIndex) -> Iterator[Field]:
        """The fields at `times`, read in blocks and not kept."""
        indices = self._truth.indexes["time"].get_indexer(times)
        native = self._truth.size // self._truth.sizes["time"]
        size = _READ_VALUES // max(native, math.prod(self.shape))
        for block in _blocks(len(indices), size):
            loaded = read(self._truth.isel(time=as_slice(indices[block])).to_dataset())
            yield from _as_fields(regrid(loaded, self._grid)[self._truth.name], "time")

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


def _describe(role: str, data: Paths) -> str:
    if isinstance(data, xr.Dataset):
        return f"the {role}"
    paths = [data] if isinstance(data, str | os.PathLike) else data
    return f"the {role} {','.join(map(str, paths))}"


def _check_axes(
    forecast: xr.Dataset, truth: xr.Dataset, forecast_name: str, truth_name: str
) -> None:
    for axis in ("time", LEAD):
        if axis not in forecast.dims:
            raise UserError(
                f"There is no {axis} axis in {forecast_name}. A forecast has time (the "
                f"start), {LEAD} (the lead), latitude and longitude."
            )
    for axis in (LEAD, "number"):
        if axis in truth.dims:
            raise UserError(
                f"There is a {axis} axis in {truth_name}. Give analyses as the truth: "
                "one state for each valid time."
            )
    if "time" not in truth.dims:
        raise UserError(f"There is no time axis in {truth_name}. Give dated analyses.")


def _share_fields(
    forecast: xr.Dataset, truth: xr.Dataset, forecast_name: str, truth_name: str
) -> tuple[xr.Dataset, xr.Dataset]:
    levels = np.intersect1d(_levels(forecast), _levels(truth))
    predicted = [name for name in forecast.data_vars if LEAD in forecast[name].dims]
    surface = {"time", "latitude", "longitude"}
    layouts = [surface, surface | {"level"}] if len(levels) else [surface]
    shared = [
        name
        for name in predicted
        if name in truth.data_vars
        and set(truth[name].dims) in layouts
        and set(truth[name].dims) == set(forecast[name].dims) - {LEAD, "number"}
    ]
    if not shared:
        raise UserError(
            f"No variable and level is in both {forecast_name} ({_contents(forecast)}) "
            f"and {truth_name} ({_contents(truth)}). Give a truth with the same fields."
        )
    if lacking := [str(name) for name in predicted if name not in shared]:
        logger.info("Not in the truth, so not scored: %s.", ", ".join(lacking))
    forecast, truth = forecast[shared], truth[shared]
    if "level" not in forecast.dims:
        return forecast, truth
    if lacking := [f"{level:g}" for level in np.setdiff1d(_levels(forecast), levels)]:
        logger.info("Not in the truth, so not scored: %s hPa.", ", ".join(lacking))
    return forecast.sel(level=levels), truth.sel(level=levels)


def _levels(data: xr.Dataset) -> np.ndarray:
    return data["level"].values if "level" in data.dims else np.array([], int)


def _contents(data: xr.Dataset) -> str:
    levels = ", ".join(f"{level:g}" for level in _levels(data))
    return ", ".join(map(str, data.data_vars)) + (f"; {levels} hPa" if levels else "")


def _without_repeats(data: xr.Dataset, name: str) -> xr.Dataset:
    """Drops every copy of a repeated time, since any of them may be the wrong one."""
    repeated = data.indexes["time"].duplicated(keep=False)
    if not repeated.any():
        return data
    if repeated.all():
        raise UserError(f"Every time in {name} is repeated. Give each time once.")
    logger.warning("Left out %d repeated times of %s.", repeated.sum(), name)
    return data.isel(time=np.flatnonzero(~repeated))


def _valid_times(forecast: xr.Dataset) -> np.ndarray:
    return forecast["time"].values[:, None] + forecast[LEAD].values


def _span(times: np.ndarray) -> str:
    first, last = np.datetime_as_string([times.min(), times.max()], unit="m")
    return f"from {first} to {last}"


def _blocks(length: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(first, first + size) for first in range(0, length, size)]


def _as_fields(
    data: xr.DataArray, axis: str
) -> Float[np.ndarray, "field level latitude longitude"]:
    values = data.transpose(axis, ..., "latitude", "longitude").values
    return values if "level" in data.dims else values[:, None]
