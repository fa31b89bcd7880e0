"""Rolling out every start and member, a deviceful at a time, into one array."""

import itertools
import logging
import math
import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration, format_time
from neuralwx.errors import UserError
from neuralwx.inference.initial_states import InitialStates
from neuralwx.inference.stepper import Stepper, member_keys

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
) -> tuple[
    Float[np.ndarray, "start member lead channel latitude longitude"], list[str]
]:
    """The forecast, and a sentence for each member that blew up."""
    positions = [task.channels.index(c) for c in kept]
    floor = np.array(
        [0 if c.variable in task.non_negative else -np.inf for c in kept], "f4"
    )
    values = _allocate(
        (len(initial.starts), members, len(leads), len(kept), *task.grid.shape)
    )
    limits, failures = _limits(task), {}
    pairs = np.array(list(itertools.product(range(len(values)), range(members))))
    with tqdm(
        desc="Forecast",
        total=len(pairs) * len(leads),
        unit="step",
        delay=2,
        leave=False,
    ) as bar:
        for first in range(0, len(pairs), stepper.size):
            own = pairs[first : first + stepper.size]
            indices, numbers = np.resize(own, (stepper.size, 2)).T
            starts = initial.starts[indices]
            frames = {time: initial.read(time) for time in set(starts)}
            forcings = zip(
                *(initial.forcings(time, leads) for time in starts), strict=True
            )
            steps = stepper.run(
                np.stack([frames[time] for time in starts]),
                map(np.stack, forcings),
                member_keys(seed, starts, numbers),
            )
            for lead, step in enumerate(steps):
                for (index, number), fields, peaks in zip(own, *step, strict=False):
                    np.maximum(
                        fields[positions],
                        floor[:, None, None],
                        out=values[index, number, lead],
                    )
                    if (index, number) not in failures and not (peaks <= limits).all():
                        failures[index, number] = (
                            f"Member {number} from {format_time(initial.starts[index])} blew up "
                            f"in {task.channels[np.argmin(peaks <= limits)]} after "
                            f"{format_duration(leads[lead])}."
                        )
                        logger.warning(failures[index, number])
                bar.update(len(own))
    for position, channel in enumerate(kept):
        if channel in task.missing:
            values[..., position, task.missing[channel]] = np.nan
    return values, list(failures.values())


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
