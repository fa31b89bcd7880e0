"""Rolling out every start and member, a deviceful at a time, into one array."""

import itertools
import logging
import math
import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration, format_time
from neuralwx.errors import UserError
from neuralwx.inference.initial_states import InitialStates
from neuralwx.inference.stepper import Selection, Stepper, member_keys
from neuralwx.parallel.hosts import together

logger = logging.getLogger(__name__)

# A value this many of its variable's standard deviations from the mean is not weather.
_BLOWN_UP = 1000.0


def run_ensemble(
    stepper: Stepper,
    task: Task,
    initial: InitialStates,
    leads: np.ndarray,
    kept: Sequence[Channel],
    members: int,
    seed: int,
    stores: bool = True,
) -> tuple[
    Float[np.ndarray, "start member lead channel latitude longitude"], list[str]
]:
    """The forecast, and a sentence for each member that blew up.

    A process that only helps, and `stores` nothing, gets no channels.
    """
    selection = Selection(
        np.array([task.channels.index(c) for c in kept]),
        np.array(
            [0 if c.variable in task.non_negative else -np.inf for c in kept], "f4"
        ),
    )
    kept = kept if stores else ()
    values = _allocate(
        (len(initial.starts), members, len(leads), len(kept), *task.grid.shape)
    )
    limits, failures = _limits(task), {}
    pairs = np.array(list(itertools.product(range(len(values)), range(members))))
    total = len(pairs) * len(leads)
    with tqdm(desc="Forecast", total=total, unit="step", delay=2, leave=False) as bar:
        for own in np.split(pairs, range(stepper.size, len(pairs), stepper.size)):
            indices, numbers = np.resize(own, (stepper.size, 2)).T
            starts = initial.starts[indices]
            frames, gaps = _read_frames(task, initial, starts, stepper.own)
            forcings = zip(
                *(initial.forcings(time, leads) for time in starts[stepper.own]),
                strict=True,
            )
            keys = member_keys(seed, starts[stepper.own], numbers[stepper.own])
            steps = stepper.run(frames, map(np.stack, forcings), keys, selection)
            for lead, step in enumerate(steps):
                values[*own.T, lead] = step.fields[: len(own), : len(kept)]
                for device, channel in np.argwhere(
                    (step.peaks > limits) | (step.gaps > gaps)
                ):
                    if (member := (starts[device], numbers[device])) not in failures:
                        failures[member] = (
                            f"Member {member[1]} from {format_time(member[0])} blew up in "
                            f"{task.channels[channel]} after {format_duration(leads[lead])}."
                        )
                        logger.warning(failures[member])
                bar.update(len(own))
    for position, channel in enumerate(kept):
        if channel in task.missing:
            values[..., position, task.missing[channel]] = np.nan
    return values, list(failures.values())


def _read_frames(
    task: Task, initial: InitialStates, starts: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, Int[np.ndarray, "member channel"]]:
    """The frames of this process's members and, of all, how many points are missing."""
    by_start: dict[np.datetime64, np.ndarray] = {}

    def read() -> list[list[int]]:
        by_start.update({time: initial.read(time) for time in set(starts[own])})
        gaps = np.zeros((len(starts), len(task.channels)), int)
        for member in own:
            needed = by_start[starts[member]][task.optional_frames :]
            gaps[member] = np.isnan(needed).any(axis=0).sum(axis=(1, 2))
        return gaps.tolist()

    gaps = np.max(together(read), axis=0)
    return np.stack([by_start[time] for time in starts[own]]), gaps


def _limits(task: Task) -> Float[np.ndarray, " channel"]:
    """By variable, since at some levels a field such as cloud water hardly varies."""
    limits: dict[str, float] = {}
    for channel, (mean, std, _) in task.statistics.items():
        limit = abs(mean) + _BLOWN_UP * (std or 1.0)
        limits[channel.variable] = max(limit, limits.get(channel.variable, 0.0))
    return np.array([limits.get(c.variable, math.inf) for c in task.channels])


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    size, memory = (
        4 * math.prod(shape),
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    )
    if size > 0.8 * memory:
        raise UserError(
            f"This forecast would take {size / 1e9:.0f} GB, and the machine has "
            f"{memory / 1e9:.0f} GB. Ask for fewer starts or members, or a shorter lead."
        )
    return np.empty(shape, np.float32)
