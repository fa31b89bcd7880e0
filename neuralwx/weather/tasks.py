"""The task of a new run: measured from its data, or taken over from another model."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from neuralwx.data.channels import Channel, ordered
from neuralwx.data.frames import MEMORY_BUDGET, Frames, adopt_grid, read_static
from neuralwx.data.names import NON_NEGATIVE
from neuralwx.data.statistics import (
    compute_statistics,
    even_sample,
    field_moments,
    forcing_moments,
)
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.data.windows import Window, Windows, whole_starts, window_offsets
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.models.blueprint import Blueprint
from neuralwx.weather.selection import (
    DataOptions,
    Split,
    choose_channels,
    choose_grid,
    choose_step,
)

_SAMPLES_FOR_MASKS = 16


def frames_of(split: Split, channels: tuple[Channel, ...], grid: Grid) -> Frames:
    return Frames(split.data, channels, grid, budget=MEMORY_BUDGET)


def measure_task(options: DataOptions, train: Split, grid: Grid) -> tuple[Task, Frames]:
    """With statistics from the training times alone. Also gives the frames it read."""
    step = choose_step(options, train)
    forcings = forcing_moments(sorted(set(options.forcings)))
    channels, prescribed, static_channels = choose_channels(options, train.data)
    for name in set(options.patchy) - {c.variable for c in channels}:
        raise UserError(
            f"data.patchy has {name}, which is not among the predicted variables."
        )
    frames = frames_of(train, channels + prescribed, grid)
    statistics = compute_statistics(
        frames, train.times[frames.has(train.times)], step, options.statistics_samples
    )
    static = {
        channel: read_static(train.data, channel, grid) for channel in static_channels
    }
    if options.mean_fields:
        means = (Channel(f"mean_of_{c.variable}", c.level) for c in channels)
        static |= dict(zip(means, statistics.mean_fields[: len(channels)], strict=True))
    variables = sorted({channel.variable for channel in channels})
    task = Task(
        grid=grid,
        step=step,
        input_frames=options.input_frames,
        optional_frames=options.optional_frames,
        channels=channels,
        forcings=tuple(forcing.variable for forcing in (*forcings, *prescribed)),
        statistics=statistics.moments
        | forcings
        | {c: field_moments(x) for c, x in static.items()},
        static=static,
        missing={
            c: x
            for c, x in statistics.missing.items()
            if c.variable not in options.patchy
        },
        patchy=tuple(sorted(options.patchy)),
        output_only=tuple(sorted(options.output_only)),
        non_negative=_non_negative(channels),
        units={
            name: str(units)
            for name in variables
            if (units := train.data[name].attrs.get("units"))
        },
    )
    return task, frames


def inherit_task(source: Blueprint, options: DataOptions, train: Split) -> Task:
    """A trained model's task, with its statistics, on the new data's grid if it can be."""
    task = source.task
    if options.variables or options.levels:
        own = tuple(dict.fromkeys(c.variable for c in task.channels))
        asked = dataclasses.replace(
            options,
            variables=options.variables or own,
            levels=options.levels
            or tuple({c.level for c in task.channels if c.level is not None}),
        )
        for channel in ordered(
            set(choose_channels(asked, train.data)[0]) ^ set(task.channels)
        )[:1]:
            raise UserError(
                f"data.variables and data.levels differ from init_from's model in {channel}. "
                "Fine-tuning keeps a model's variables and levels."
            )
    if not source.model_class.tied_to_grid:
        task = adopt_grid(task, train.data, choose_grid(options, train))
    missing = _widened_masks(task, train)
    return dataclasses.replace(
        task, missing=missing, non_negative=_non_negative(task.channels)
    )


def _widened_masks(task: Task, train: Split) -> dict[Channel, np.ndarray]:
    """Another dataset, or a finer grid, has another coast."""
    if not task.missing:
        return {}
    frames = Frames(train.data, tuple(task.missing), task.grid)
    times = train.times[frames.has(train.times)]
    own = compute_statistics(frames, times, task.step, _SAMPLES_FOR_MASKS).missing
    return {c: mask | own.get(c, False) for c, mask in task.missing.items()}


def sample_windows(
    frames: Frames, task: Task, times: np.ndarray, lead: np.timedelta64, count: int
) -> Iterator[Window]:
    """Pairs of frames, as many steps apart as `lead` holds and the `times` allow."""
    times = times[frames.has(times)]
    for steps in range(max(int(lead // task.step), 1), 0, -1):
        pair = dataclasses.replace(task, step=steps * task.step, input_frames=1)
        if len(starts := whole_starts(times, window_offsets(pair, 1), times)):
            windows = Windows(frames, pair, starts, 1)
            return map(windows.whole, even_sample(len(starts), count))
    raise UserError(f"No two training times are {format_duration(task.step)} apart.")


def _non_negative(channels: tuple[Channel, ...]) -> tuple[str, ...]:
    return tuple(sorted(NON_NEGATIVE & {channel.variable for channel in channels}))
