"""A climatology from the truth's own dates, other than those being scored."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from neuralwx.data.times import Period
from neuralwx.verification.pairing import Pairing
from neuralwx.verification.reading import TruthReader
from neuralwx.verification.seeps import RainClimate, dry_threshold
from neuralwx.verification.statistics import Field

logger = logging.getLogger(__name__)

_DAYS = 366
# WeatherBench 2's window: the weight of a day k days away is 1 − |k| / 30.
_HALF_WINDOW = 30
_NORMAL_PERIOD = pd.DateOffset(years=30)
# A mean of n fields adds 1/n to the climatology's mean squared error, so a few hundred
# are plenty. Large fields get fewer, to keep near this many values read for a mean.
_FEWEST_SAMPLES, _MOST_SAMPLES, _VALUES_PER_MEAN = 32, 400, 2**27
_FEW_DATES = 30
# Days either side of the middle of a month, from which its rain thresholds are made.
_RAIN_WINDOW = 45
# A record of up to so many days is one season, and gets a plain mean. That takes days
# this near to a scored one in the year, and needs some this near to each.
_SEASON, _SAME_SEASON, _NEAR_ENOUGH = 120, 90, 60


class Normals(NamedTuple):
    """One variable's climatology, as functions of valid time that read on demand."""

    mean: Callable[[pd.Timestamp], Field]
    rain: Callable[[pd.Timestamp], RainClimate] | None


@dataclasses.dataclass(frozen=True)
class Sample:
    """The times that a climatology is made from.

    Attributes:
        table: A row for each, with its `time`, `hour` of day and `day` of year.
        seasonal: Whether to average in a window of days of the year, or all days.
        size: How many times are enough for one statistic.
        all_year: So many times of any hour and day, for SEEPS's dry fraction.
    """

    table: pd.DataFrame
    seasonal: bool
    size: int
    all_year: pd.DatetimeIndex

    @property
    def fields_held(self) -> int:
        """Starts come in order, so one window for each hour is what is worth keeping."""
        days = 2 * _HALF_WINDOW + 1 if self.seasonal else 1
        return self.table["hour"].nunique() * days

    def normals(self, name: str, truth: TruthReader) -> Normals:
        dry = dry_threshold(name)
        return Normals(_means(truth, self), _rain(truth, self, dry) if dry else None)

    def __str__(self) -> str:
        times = self.table["time"]
        window = " and day of year (triangular 61-day window)" if self.seasonal else ""
        return (
            f"mean for the hour of day{window} of {times.nunique():,} times from "
            f"{times.min():%Y-%m-%d} to {times.max():%Y-%m-%d}, none on a scored date"
        )


def choose_sample(pairing: Pairing, period: Period | None) -> Sample | None:
    """A bounded, even sample of the truth's other dates, or None if there are too few.

    Only the time axis is looked at. Without a `period`, a long record is cut to 30
    years, as far as possible those before the first start.
    """
    other = _other_times(pairing, period)
    table = _calendar(other)
    wanted = _calendar(pairing.scored_times).drop_duplicates(["hour", "day"])
    if not _covers(table, wanted):
        logger.warning(
            "Climatology and ACC are left out: besides the dates being scored, the "
            "truth has none%s with the same hours of day and season.",
            " in the climatology period" if period else "",
        )
        return None

    # As in WeatherBench 2, the last day of an ordinary year also stands for day 366.
    last_days = table[(table["day"] == 365) & ~table["time"].dt.is_leap_year]
    year = pd.concat([table, last_days.assign(day=_DAYS)]).sort_values(["day", "time"])
    span = other.union(pairing.scored_times)
    seasonal = span[-1] - span[0] > pd.Timedelta(days=_SEASON)
    size = np.clip(
        _VALUES_PER_MEAN // pairing.values_per_time, _FEWEST_SAMPLES, _MOST_SAMPLES
    )
    plain, windowed = [], []
    for hour, scored in wanted.groupby("hour"):
        rows = table[table["hour"] == hour]
        is_in_season = _nearest(rows["day"], scored["day"]) <= _SAME_SEASON
        plain.append(_even_sample(rows[is_in_season], size))
        windows = _window(scored["day"].to_numpy())
        near = windows.max(axis=0) > 0
        rows = year[(year["hour"] == hour) & near[year["day"] - 1]]
        rows = _even_sample(rows, size * near.sum() // (2 * _HALF_WINDOW - 1))
        seasonal &= bool(windows[:, rows["day"].unique() - 1].any(axis=1).all())
        windowed.append(rows)
    all_year = pd.DatetimeIndex(_even_sample(table, size)["time"])
    chosen = pd.concat(windowed if seasonal else plain)
    if (dates := chosen.groupby("hour")["time"].nunique().min()) < _FEW_DATES:
        logger.warning(
            "The climatology is a mean of only %d dates, so it and the ACC are rough. "
            "Give more of the truth, or a climatology.",
            dates,
        )
    return Sample(chosen, seasonal, int(size), all_year)


def _covers(table: pd.DataFrame, wanted: pd.DataFrame) -> bool:
    return all(
        _nearest(scored["day"], table["day"][table["hour"] == hour]).max()
        <= _NEAR_ENOUGH
        for hour, scored in wanted.groupby("hour")
    )


def _nearest(days: pd.Series, others: pd.Series) -> Int[np.ndarray, " day"]:
    """How far each of `days` is, in the year, from the nearest of `others`."""
    apart = _days_apart(np.arange(1, _DAYS + 1)[:, None], others.unique())
    return apart.min(axis=1, initial=_DAYS)[days.to_numpy() - 1]


def _means(truth: TruthReader, sample: Sample) -> Callable[[pd.Timestamp], Field]:
    """Missing values leave both the sum and the weight of a mean."""
    table = sample.table if sample.seasonal else sample.table.assign(day=1)
    times = {
        key: pd.DatetimeIndex(rows["time"])
        for key, rows in table.groupby(["hour", "day"])
    }
    dtype = np.finfo(np.promote_types(truth.field.dtype, np.float32)).dtype

    @functools.lru_cache(sample.fields_held)
    def add_up(hour: float, day: int) -> tuple[Field, np.ndarray]:
        total, count = np.zeros(truth.shape), np.zeros(truth.shape, np.uint16)
        for field in truth.stream(times[hour, day]):
            present = np.isfinite(field)
            np.add(total, field, out=total, where=present)
            count += present
        return total.astype(dtype), count

    @functools.lru_cache(truth.fields_to_keep)
    def average(hour: float, day: int) -> Field:
        total, weight = np.zeros((2, *truth.shape))
        for other_day, nearness in enumerate(_window(np.array([day]))[0], start=1):
            if nearness and (hour, other_day) in times:
                values, count = add_up(hour, other_day)
                total += nearness * values
                weight += nearness * count
        return (total / np.where(weight > 0, weight, np.nan)).astype(dtype)

    return lambda time: average(
        hour_of(time), time.day_of_year if sample.seasonal else 1
    )


def _rain(
    truth: TruthReader, sample: Sample, dry: float
) -> Callable[[pd.Timestamp], RainClimate]:
    """One dry fraction, and a threshold for each hour and, in a long record, each month."""

    def measured(times: pd.DatetimeIndex) -> RainClimate:
        field = np.dtype((np.float32, truth.shape))
        return RainClimate.of(np.fromiter(truth.stream(times), field, len(times)), dry)

    dry_fraction = measured(sample.all_year).dry_fraction

    @functools.lru_cache(2 * sample.table["hour"].nunique())
    def climate(hour: float, month: int) -> RainClimate:
        rows = sample.table[sample.table["hour"] == hour]
        if sample.seasonal:
            middle = pd.Timestamp(2000, month, 16).day_of_year
            rows = rows[_days_apart(rows["day"].to_numpy(), middle) <= _RAIN_WINDOW]
        times = pd.DatetimeIndex(_even_sample(rows, sample.size)["time"]).unique()
        return measured(times)._replace(dry_fraction=dry_fraction)

    return lambda time: climate(hour_of(time), time.month if sample.seasonal else 1)


def _other_times(pairing: Pairing, period: Period | None) -> pd.DatetimeIndex:
    times = pairing.truth_times
    first = pairing.starts.min().floor("D")
    last = (pairing.starts.max() + pairing.leads.max()).floor("D")
    times = times[(times < first) | (times >= last + pd.Timedelta(days=1))]
    if period is not None:
        begin, end = map(np.datetime64, period)
        # Compared at the end's own resolution, so that a date includes its whole day.
        return times[(times.values >= begin) & (times.values.astype(end.dtype) <= end)]
    if times.empty:
        return times
    earliest = max(times[0], first - _NORMAL_PERIOD)
    return times[(times >= earliest) & (times < earliest + _NORMAL_PERIOD)]


def hour_of(time: pd.Timestamp | pd.DatetimeIndex) -> Any:
    return time.hour + time.minute / 60


def _calendar(times: pd.DatetimeIndex) -> pd.DataFrame:
    return pd.DataFrame(
        {"time": times, "hour": hour_of(times), "day": times.day_of_year}
    )


def _window(days: Int[np.ndarray, " day"]) -> Float[np.ndarray, "day 366"]:
    """The weight of each day of the year in the mean for each of `days`."""
    apart = _days_apart(days[:, None], np.arange(1, _DAYS + 1))
    return np.maximum(1 - apart / _HALF_WINDOW, 0)


def _days_apart(days: np.ndarray, others: np.ndarray | int) -> np.ndarray:
    apart = np.abs(days - others)
    return np.minimum(apart, _DAYS - apart)


def _even_sample(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """One row from each of `size` equal runs of rows."""
    if len(rows) <= size:
        return rows
    # A fixed stride could fall in step with the calendar and pick a single year.
    edges = np.linspace(0, len(rows), size + 1).astype(int)
    return rows.iloc[np.random.default_rng(0).integers(edges[:-1], edges[1:])]
