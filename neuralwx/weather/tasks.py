"""The task of a new run, measured from its data."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from neuralwx.data.channels import Channel
from neuralwx.data.frames import Frames
from neuralwx.data.names import NON_NEGATIVE
from neuralwx.data.static import read_static
from neuralwx.data.statistics import (
    compute_statistics,
    even_sample,
    field_moments,
    forcing_moments,
)
from neuralwx.data.stored_statistics import stored_statistics
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.data.windows import Window, Windows, whole_starts, window_offsets
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.weather.selection import (
    DataOptions,
    Split,
    choose_channels,
    choose_step,
)


def frames_of(
    options: DataOptions, split: Split, channels: tuple[Channel, ...], grid: Grid
) -> Frames:
    budget = int(options.memory_gb * 2**30)
    return Frames(split.data, channels, grid, budget=budget, used=len(split.times))


def mean_field_of(channel: Channel) -> Channel:
    return Channel(f"mean_of_{channel.variable}", channel.level)


def measure_task(options: DataOptions, train: Split, grid: Grid) -> tuple[Task, Frames]:
    """With statistics from the training times alone. Also gives the frames it read."""
    step = choose_step(options, train)
    forcings = forcing_moments(sorted(set(options.forcings)))
    channels, prescribed, static_channels = choose_channels(options, train.data)
    for name in set(options.patchy) - {c.variable for c in channels}:
        raise UserError(
            f"data.patchy has {name}, which is not among the predicted variables."
        )
    frames = frames_of(options, train, channels + prescribed, grid)
    times = train.times[frames.has(train.times)]
    statistics = stored_statistics(
        train.data, frames, times, step
    ) or compute_statistics(frames, times, step, options.statistics_samples)
    static = {
        channel: read_static(train.data, channel, grid) for channel in static_channels
    }
    if options.mean_fields:
        means = map(mean_field_of, channels)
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
        non_negative=non_negative(channels),
        units={
            name: str(units)
            for name in variables
            if (units := train.data[name].attrs.get("units"))
        },
    )
    return task, frames


def sample_windows(
    frames: Frames,
    task: Task,
    times: np.ndarray,
    most: int,
    lead: np.timedelta64,
    count: int,
) -> Iterator[Window]:
    """Pairs of frames, as many steps apart as `lead` holds and the `times` allow."""
    times = times[frames.has(times)]
    for steps in range(max(int(lead // task.step), 1), 0, -1):
        pair = dataclasses.replace(task, step=steps * task.step, input_frames=1)
        if len(starts := whole_starts(times, window_offsets(pair, 1), times)):
            windows = Windows(frames, pair, starts, 1)
            return map(windows.whole, even_sample(len(starts), min(count, most)))
    raise UserError(f"No two training times are {format_duration(task.step)} apart.")


def non_negative(channels: tuple[Channel, ...]) -> tuple[str, ...]:
    return tuple(sorted(NON_NEGATIVE & {channel.variable for channel in channels}))
