"""Durations, periods and start times as users type them."""

import re

import numpy as np
import pandas as pd

from neuralwx.errors import UserError

HOUR = np.timedelta64(1, "h")

# Both ends are included.
Period = tuple[np.datetime64, np.datetime64]

_SECONDS = {"d": 86400, "day": 86400, "h": 3600, "hour": 3600, "min": 60}


def parse_duration(value: object, name: str) -> np.timedelta64:
    """A positive duration such as "6h" or "5d". `name` is for messages."""
    duration = None
    if isinstance(value, str):
        pattern = r"(\d{1,6}(?:\.\d+)?) ?(d|day|h|hour|min)s?"
        if match := re.fullmatch(pattern, value.strip().lower()):
            duration = np.timedelta64(round(float(match[1]) * _SECONDS[match[2]]), "s")
    elif isinstance(value, np.timedelta64) or hasattr(value, "total_seconds"):
        duration = np.timedelta64(value, "s")  # type: ignore[call-overload]
    if duration is None or not duration > np.timedelta64(0, "s"):
        raise UserError(f"{name} is {value!r}. Give a duration such as 6h or 5d.")
    return duration


def count_steps(duration: np.timedelta64, step: np.timedelta64, name: str) -> int:
    if duration % step:
        raise UserError(
            f"{name} is {format_duration(duration)}, which is no multiple of the step, "
            f"{format_duration(step)}."
        )
    return int(duration // step)


def format_duration(duration: np.timedelta64) -> str:
    return f"{duration / HOUR:g}h"


def format_time(time: np.datetime64) -> str:
    return str(np.datetime_as_string(time, unit="m"))


def parse_time(value: object, name: str) -> np.datetime64:
    """A time in UTC. Text must be ISO 8601: 01/02/2026 could be either of two days."""
    try:
        if isinstance(value, int | float | np.number):
            raise TypeError(value)
        time = pd.to_datetime(value, format="ISO8601", utc=True).tz_localize(None)
        return time.as_unit("ns").to_datetime64()
    except (ValueError, TypeError, AttributeError):
        raise UserError(
            f"{name} has {str(value)!r}. Give a time such as 2026-02-01T12."
        ) from None


def parse_period(text: str, name: str) -> Period:
    """FIRST/LAST, or one year, month or day. Each stands for the whole of it."""
    ends = [end.strip() for end in text.split("/")]
    if re.fullmatch(r"[\d-]+", text):
        ends *= 2
    if len(ends) != 2:
        raise UserError(
            f"{name} is {text!r}. Give a period such as 2025-12-01/2026-01-31."
        )
    first, last = (parse_time(end, name) for end in ends)
    if re.fullmatch(r"[\d-]+", ends[1]):
        last = pd.Period(ends[1]).end_time.as_unit("ns").to_datetime64()
    if first > last:
        raise UserError(f"{name} is {text!r}, which ends before it begins.")
    return first, last


def parse_starts(value: object, name: str) -> np.ndarray:
    """One time, a sequence of times, or FIRST/LAST/EVERY."""
    if isinstance(value, str) and "/" in value:
        if value.count("/") != 2 or not value.strip()[-1].isalpha():
            raise UserError(
                f"{name} is {value!r}. Give a time, or a range such as "
                "2026-02-01T00/2026-02-07T12/12h."
            )
        period, every = value.rsplit("/", 1)
        first, last = parse_period(period, name)
        return np.arange(
            first, last + np.timedelta64(1, "ns"), parse_duration(every, name)
        )
    times = [parse_time(time, name) for time in np.ravel(np.asarray(value))]
    if not times:
        raise UserError(f"{name} is empty.")
    return np.unique(times)


def commonest_gap(times: np.ndarray) -> np.timedelta64 | None:
    """Between distinct, sorted times; None if there is only one."""
    gaps, counts = np.unique(np.diff(times), return_counts=True)
    return gaps[np.argmax(counts)].astype("timedelta64[s]") if len(gaps) else None


def default_step(gap: np.timedelta64) -> np.timedelta64:
    """A model's step on data with this gap: six hours, where the data allows."""
    return gap if 6 * HOUR % gap else 6 * HOUR


def within(times: np.ndarray, period: Period) -> np.ndarray:
    return (times >= period[0]) & (times <= period[1])


def spread_starts(candidates: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the sorted times, evenly spread, at 00 and 12 UTC alternately.

    Other hours are taken only if there is no candidate at either.
    """
    hours = (candidates - candidates.astype("datetime64[D]")) / HOUR
    synoptic = hours % 12 == 0
    if synoptic.any():
        candidates, hours = candidates[synoptic], hours[synoptic]
    if len(candidates) <= count:
        return candidates
    chosen: list[int] = []
    for order, ideal in enumerate(np.linspace(0, len(candidates) - 1, count)):
        # Later than the last one chosen, and leaving enough for those to come.
        free = np.arange(
            chosen[-1] + 1 if chosen else 0, len(candidates) - count + order + 1
        )
        wrong_hour = hours[free] != 12 * (order % 2)
        chosen.append(free[np.argmin(np.abs(free - ideal) + 2 * wrong_hour)])
    return candidates[chosen]
