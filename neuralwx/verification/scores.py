"""Scores of forecasts beside those of persistence and climatology."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from neuralwx.data.names import LEAD
from neuralwx.data.opening import Paths
from neuralwx.data.times import Period, parse_period
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.verification.accumulation import Climatology, add_up
from neuralwx.verification.climatology import choose_sample
from neuralwx.verification.given_climatology import GivenClimatology
from neuralwx.verification.pairing import Forecasts, Pairing, pair
from neuralwx.verification.regions import Choice, Regions
from neuralwx.verification.results import Labeller, gather
from neuralwx.verification.sides import WINDS
from neuralwx.verification.spectra import MidlatitudeSpectrum
from neuralwx.verification.statistics import Statistics
from neuralwx.verification.tables import summary
from neuralwx.verification.thresholds import Thresholds, choose_thresholds

logger = logging.getLogger(__name__)

_VECTOR_STATISTICS = ("weight", "squared_error")


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """Each dataset has a variable for each weather variable, by level and lead.

    Attributes:
        scores: By source, metric and region, as `score` returns them.
        scorecard: The first forecast's scores less those of each other source, `against`.
            `estimate` is the `difference`, or its 95% interval's `low` or `high` end.
        rank_histograms: For each ensemble and region, the share of points at which the
            truth is above `rank` members. Empty if there is no ensemble.
        spectra: Zonal power between 30° and 60°, of each forecast and of the truth.
        pairing: The forecasts and the truth, still lazy.
    """

    scores: xr.Dataset
    scorecard: xr.Dataset
    rank_histograms: xr.Dataset
    spectra: xr.Dataset
    pairing: Pairing

    def __repr__(self) -> str:
        heading = "<Verification: scores, scorecard, rank_histograms, spectra>"
        return f"{heading}\n{summary(self.scores)}"


def score(
    forecast: Forecasts, truth: Paths | xr.DataArray, **options: Any
) -> xr.Dataset:
    """Area-weighted scores, as WeatherBench-X defines them, beside two baselines.

        scores = neuralwx.score(forecast, data)
        scores["geopotential"].sel(metric="rmse", region="global", level=500).to_pandas()

    The metrics are `rmse`, `mae`, `bias`, `acc`, `activity` and, for precipitation,
    `seeps`. Those score an ensemble's mean. An ensemble also gets the fair `crps`,
    `crps_biased`, `energy`, `rmse_unbiased`, `spread`, `spread_skill` and Brier scores.

    Args:
        forecast: A dataset or paths, with `time` the start and `prediction_timedelta`
            the lead; or several by name, as in `{"new": a, "old": b}`.
        truth: A dataset or paths. The finer of the two is regridded to the other's grid.
        options: `climatology`, `climatology_period`, `regions`, `thresholds`,
            `variables`, `levels`, `rename` and `start`. They are those of `verify`,
            which also gives the scorecard, rank histograms and spectra.

    Returns:
        A variable for each weather variable, with dimensions (source, metric, region,
        [level], prediction_timedelta). The coordinate `starts` counts the cases at each
        lead, and the attributes say what was done.
    """
    return verify(forecast, truth, **options).scores


def verify(
    forecast: Forecasts,
    truth: Paths | xr.DataArray,
    *,
    climatology: Paths | None = None,
    climatology_period: str | Period | None = None,
    regions: Choice = None,
    thresholds: Thresholds | None = None,
    variables: Sequence[str] | None = None,
    levels: Sequence[float] | None = None,
    rename: Mapping[str, str] | None = None,
    start: object = None,
) -> Verification:
    """Scores, scorecard, rank histograms and spectra, from one pass over the data.

    All sources are scored on the same cases and points: those that every forecast has,
    and where the truth exists at the start and at the valid time. A NaN in a forecast
    there makes its scores NaN.

    Args:
        forecast: As for `score`. The first of several is compared with the others.
        truth: As for `score`.
        climatology: One in WeatherBench 2's layout. By default it is made from the
            truth, never from the dates being scored; with no others it is left out.
        climatology_period: The dates that it may be made from, as in "1990/2019".
        regions: Names of WeatherBench 2's regions, all by default; or one's own, as in
            `{"alps": (43, 49, 5, 17)}` for south, north, west and east.
        thresholds: For Brier scores, in SI units, as in `{"2m_temperature": [273.15]}`.
        variables: Those to score; by default, all that the truth has.
        levels: Likewise, in hPa.
        rename: The library's name for each variable or axis that it does not know.
        start: The start of a forecast whose `time` axis holds valid times.
    """
    pairing = pair(
        forecast, truth, rename=rename, start=start, variables=variables, levels=levels
    )
    areas = Regions(pairing.grid, regions)
    is_ensemble = max(pairing.members.values()) > 1
    events = choose_thresholds(pairing.variables, thresholds, is_ensemble)
    normals = _choose_climatology(pairing, climatology, climatology_period)
    # The work has threads of its own, which BLAS's would only fight with.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        result = _verify(pairing, normals, areas, events)

    if normals and _is_blank(result.scores.sel(source="climatology", metric="rmse")):
        logger.info("Climatology and ACC are left out: it holds no values.")
        result, normals = _without_climatology(result), None
    result.scores.attrs = _account(pairing, normals)
    return result


def _choose_climatology(
    pairing: Pairing, given: Paths | None, period: str | Period | None
) -> Climatology | None:
    if given is not None and period is not None:
        raise UserError("Give climatology or climatology_period, but not both.")
    if given is not None:
        return GivenClimatology(given, pairing)
    if not isinstance(period, str):
        return choose_sample(pairing, period)
    if sample := choose_sample(pairing, parse_period(period, "climatology_period")):
        return sample
    raise UserError(
        f"climatology_period is {period}, in which the truth has no unscored dates of "
        "the scored seasons and hours. Give another period, or more of the truth."
    )


def _verify(
    pairing: Pairing,
    climatology: Climatology | None,
    regions: Regions,
    thresholds: Mapping[str, Sequence[float]],
) -> Verification:
    baselines = {"persistence": pairing.has_persistence, "climatology": climatology}
    members = pairing.members | {name: 1 for name, x in baselines.items() if x}
    label = Labeller(pairing, members, regions.names)
    spectrum, most = MidlatitudeSpectrum(pairing.grid), max(members.values())
    scores, scorecard, histograms, spectra = {}, {}, {}, {}
    errors, empty = {}, []

    channels = sum(x.sizes.get("level", 1) for x in pairing.first.values())
    fields = channels * int(pairing.cases.sum())
    with tqdm(desc="Scoring", total=fields, delay=3, leave=False, disable=None) as bar:
        for name in pairing.variables:
            statistics = Statistics(regions, spectrum, thresholds[name], most)
            totals = add_up(pairing, name, statistics, climatology, bar.update)
            if pairing.has_persistence and not totals.statistics["weight"].any():
                # As for rain that is summed from the start on. Only persistence is lost.
                statistics = dataclasses.replace(statistics, needs_start=False)
                totals = add_up(pairing, name, statistics, climatology, lambda _: None)
            scores[name] = label.scores(name, totals.statistics)
            scorecard[name] = label.scorecard(name, totals.statistics)
            spectra[name] = label.spectrum(name, totals)
            if most > 1:
                histograms[name] = label.rank_histogram(name, totals)
            if name.endswith("component_of_wind"):
                errors[name] = {x: totals.statistics[x] for x in _VECTOR_STATISTICS}
            if not totals.statistics["weight"].any():
                empty.append(name)
            del totals
    if empty == pairing.variables:
        raise UserError(
            "Nothing can be scored: the truth holds only missing values at the "
            "forecast's starts or valid times. Give a truth that covers them."
        )
    if empty:
        logger.warning("The truth has only missing values for %s.", ", ".join(empty))

    for height in WINDS:
        u, v = (f"{height}{x}_component_of_wind" for x in "uv")
        if u in errors and v in errors and scores[u].dims == scores[v].dims:
            sums = {x: errors[u][x] + errors[v][x] for x in _VECTOR_STATISTICS}
            sums["weight"] /= 2
            scores[f"{height}wind_vector"] = label.scores(u, sums)
            scorecard[f"{height}wind_vector"] = label.scorecard(u, sums)

    starts = pairing.cases.sum(axis=0)
    counts = {
        "starts": (LEAD, starts[starts > 0]),
        "members": ("source", list(members.values())),
    }
    return Verification(
        gather(scores).assign_coords(counts),
        gather(scorecard),
        xr.Dataset(histograms),
        xr.Dataset(spectra),
        pairing,
    )


def _is_blank(data: xr.Dataset) -> bool:
    return all(field.isnull().all() for field in data.values())


def _without_climatology(result: Verification) -> Verification:
    metrics = result.scores.indexes["metric"].intersection(
        ["acc", "activity", "brier", "seeps"]
    )
    return dataclasses.replace(
        result,
        scores=result.scores.drop_sel(source="climatology", metric=metrics),
        scorecard=result.scorecard.drop_sel(against="climatology", metric=metrics),
    )


def _account(pairing: Pairing, climatology: Climatology | None) -> dict[str, Any]:
    """What was scored and how, logged where a user might not expect it."""
    starts = pairing.starts[pairing.cases.any(axis=1)]
    left_out = int((~pairing.cases).sum())
    account = {
        "format_version": 1,
        "first_start": f"{starts[0]:%Y-%m-%dT%H:%M}",
        "last_start": f"{starts[-1]:%Y-%m-%dT%H:%M}",
        "cases_scored": int(pairing.cases.sum()),
        "cases_left_out": left_out,
        "grid": str(pairing.grid),
        "climatology": str(climatology or "left out: there are no other dates for it"),
    }
    if left_out:
        logger.warning(
            "Left out %d of %d cases (a start and a lead): the truth lacks their valid "
            "time or their start.",
            left_out,
            pairing.cases.size,
        )
    if pairing.unscored:
        account["not_scored"] = ", ".join(pairing.unscored)
        logger.warning("Not on every side, so not scored: %s.", account["not_scored"])
    if not pairing.has_persistence:
        logger.info("Persistence is left out: the truth has none of the start times.")
    grids = {
        k: Grid.of(x) for k, x in {**pairing.forecasts, "truth": pairing.truth}.items()
    }
    if others := [
        f"{k} from {x}" for k, x in grids.items() if not x.matches(pairing.grid)
    ]:
        account["regridded"] = ", ".join(others)
        logger.info("Regridded to %s: %s.", pairing.grid, account["regridded"])
    return account
