"""Choosing from the data: periods, the step, variables and levels."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel, channels_of
from neuralwx.data.forcings import COMPUTED, DAY_PROGRESS, RADIATION, YEAR_PROGRESS
from neuralwx.data.held_suarez import cached_simulation
from neuralwx.data.names import QUANTITIES, parse_rename
from neuralwx.data.opening import open_global
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.times import (
    Period,
    commonest_gap,
    count_steps,
    default_step,
    format_time,
    parse_duration,
    parse_period,
    within,
)
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

logger = logging.getLogger(__name__)

# As `data.path`, this stands for the embedded Held-Suarez atmosphere.
SIMULATED = "held-suarez"


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The fields of `config.data`.

    Attributes:
      rename: stored names and the library's for them, as in "TEMP=temperature,y=latitude".
      variables: to predict or, if they have no time axis, to be given; all if empty.
      levels: in hPa; all if empty.
      grid: the model's, such as "360x181" or "TL63"; the data's if empty.
      step: the model's. If empty it is 6 h where the data allows, or else the data's.
      stride: between windows, as a duration or a number of the data's steps.
      optional_frames: of the oldest input frames, those that a forecast can do without.
      output_only: variables that are predicted but not read.
      patchy: variables that may be NaN at any point and time, such as a cyclone's radius.
      prescribed: variables that are read at every step but not predicted, if they are
        among those chosen.
      forcings: computed fields that the model is given.
      mean_fields: also give the model each channel's mean over the training period.
      statistics_samples: the most pairs of frames that statistics are taken from.
      memory_gb: for the decoded training frames that each process keeps.
    """

    path: str = ""
    eval_path: str = ""
    rename: str = ""
    train_period: str = ""
    eval_period: str = ""
    variables: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()
    grid: str = ""
    step: str = ""
    stride: Any = None
    input_frames: int = 2
    optional_frames: int = 0
    output_only: tuple[str, ...] = ()
    patchy: tuple[str, ...] = ()
    prescribed: tuple[str, ...] = ()
    forcings: tuple[str, ...] = (*DAY_PROGRESS, RADIATION, *YEAR_PROGRESS)
    mean_fields: bool = False
    statistics_samples: int = 1000
    memory_gb: float = 2.0

    def __post_init__(self) -> None:
        for name in ("input_frames", "statistics_samples"):
            if getattr(self, name) < 1:
                raise UserError(f"data.{name} must be at least 1.")
        if not 0 <= self.memory_gb < math.inf:
            raise UserError("data.memory_gb must be at least 0.")
        if not 0 <= self.optional_frames < self.input_frames:
            raise UserError(
                "data.optional_frames must be fewer than data.input_frames."
            )
        if not all(isinstance(level, int | float) for level in self.levels):
            raise UserError(f"data.levels is {self.levels}. Give hPa, such as 500,850.")


@dataclasses.dataclass(frozen=True)
class Split:
    """A dataset, and the times in it that a split may use."""

    data: xr.Dataset
    times: np.ndarray

    @property
    def period(self) -> Period:
        return self.times[0], self.times[-1]

    def __str__(self) -> str:
        first, last = map(format_time, self.period)
        return f"{len(self.times)} times from {first} to {last}"


def open_splits(options: DataOptions) -> tuple[Split, Split]:
    """Training and held-out data. No time is in both."""
    if not options.path:
        raise UserError(
            "data.path is empty. Give your data as --config.data.path=PATHS."
        )
    data = _open(options, "path")
    train = _times_in(data, options.train_period, "data.train_period")
    separate = options.eval_path not in ("", options.path)
    eval_data = _open(options, "eval_path") if separate else data
    held_out = _times_in(eval_data, options.eval_period, "data.eval_period")
    if not options.eval_period:
        others = held_out[~within(held_out, (train[0], train[-1]))]
        later = others[others > train[-1]]
        if len(later) or (separate and len(others)):
            held_out = later if len(later) else others
        else:
            times = held_out if separate else train
            held_out = times[-max(math.ceil(len(times) / 10), 2) :]
    train = train[~within(train, (held_out[0], held_out[-1]))]
    if not len(train):
        raise UserError(
            "All the training times are held out. Set data.train_period and data.eval_period apart."
        )
    splits = Split(data, train), Split(eval_data, held_out)
    logger.info(f"Training on {splits[0]}\nHolding out {splits[1]}")
    for split, period in zip(splits, ("training", "held-out"), strict=True):
        _count_gaps(split, period)
    return splits


def _count_gaps(split: Split, period: str) -> None:
    if len(split.times) < 2:
        return
    given = split.data["time"].values
    repeated = np.sum(
        np.unique(given[np.isin(given, split.times)], return_counts=True)[1] > 1
    )
    # Held-out times in the midst of the training period are no gap.
    every = np.unique(given[within(given, split.period)])
    missing = np.sum(np.maximum(np.diff(every) // data_step(split) - 1, 0))
    if missing or repeated:
        logger.warning(
            f"The {period} period lacks {missing} time(s) and repeats {repeated}"
        )


def data_step(split: Split) -> np.timedelta64:
    if (gap := commonest_gap(split.times)) is None:
        raise UserError(
            "The training period has one time. A model needs a sequence to learn from."
        )
    return gap


def choose_grid(options: DataOptions, split: Split) -> Grid:
    own = Grid.of(split.data)
    grid = Grid.named(options.grid) if options.grid else own
    if not grid.matches(own):
        logger.info(f"Regridding the data conservatively from {own} to {grid}")
    return grid


def choose_step(options: DataOptions, split: Split) -> np.timedelta64:
    native = data_step(split)
    if not options.step:
        return default_step(native)
    step = parse_duration(options.step, "data.step")
    count_steps(step, native, "data.step")
    return step


def window_starts(options: DataOptions, split: Split) -> np.ndarray:
    """The training times that lie a whole number of strides after the first."""
    if options.stride is None:
        return split.times
    native = data_step(split)
    if isinstance(options.stride, int) and options.stride > 0:
        stride = options.stride * native
    else:
        stride = parse_duration(options.stride, "data.stride")
        count_steps(stride, native, "data.stride")
    return split.times[
        (split.times - split.times[0]) % stride == np.timedelta64(0, "s")
    ]


def choose_channels(
    options: DataOptions, data: xr.Dataset
) -> tuple[tuple[Channel, ...], ...]:
    """The channels to predict, the prescribed ones and the static ones."""
    for name in set(options.prescribed) - {*data, *QUANTITIES}:
        raise UserError(
            f"data.prescribed has {name}, but the variables are {', '.join(map(str, data))}."
        )
    names = options.variables or [
        str(name)
        for name, field in data.data_vars.items()
        if {"latitude", "longitude"} <= set(field.dims) and name != RADIATION
    ]
    channels = channels_of(
        data,
        (set(names) | set(options.output_only)) - set(options.forcings),
        options.levels,
    )
    static = tuple(c for c in channels if "time" not in data[c.variable].dims)
    prescribed = tuple(
        c for c in channels if c.variable in options.prescribed and c not in static
    )
    for channel in prescribed:
        if channel.level is not None or channel.variable in COMPUTED:
            raise UserError(f"data.prescribed has {channel}. Give surface fields only.")
    if len(static) + len(prescribed) == len(channels):
        raise UserError(
            "None of the variables has a time axis, so there is nothing to predict."
        )
    return (
        tuple(c for c in channels if c not in static + prescribed),
        prescribed,
        static,
    )


def _open(options: DataOptions, field: str) -> xr.Dataset:
    path = getattr(options, field)
    data = open_global(
        cached_simulation() if path == SIMULATED else path,
        parse_rename(options.rename, "data.rename"),
    )
    if "time" not in data.dims:
        raise UserError(f"data.{field}={path} has no time axis.")
    return with_precipitation_totals(data, options.variables + options.output_only)


def _times_in(data: xr.Dataset, period: str, name: str) -> np.ndarray:
    every = np.unique(data["time"].values)
    chosen = every[within(every, parse_period(period, name))] if period else every
    if not len(chosen):
        raise UserError(
            f"{name} is {period}, but the data runs from {format_time(every[0])} to "
            f"{format_time(every[-1])}."
        )
    return chosen
