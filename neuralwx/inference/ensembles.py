"""Rolling out every start and member, a deviceful at a time, into an output.

While the devices take a step, threads read the next frames and compute the next
forcings, and another writes the steps before.
"""

import collections
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from jaxtyping import Float
from tqdm.auto import tqdm

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration, format_time
from neuralwx.data.writers.blank import pieces_of
from neuralwx.inference.initial_states import InitialStates
from neuralwx.inference.outputs import Output, Progress
from neuralwx.inference.stepper import (
    Resumption,
    Rows,
    Selection,
    Step,
    Stepper,
    member_keys,
)
from neuralwx.parallel.hosts import on_leader, together

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

# A value this many of its variable's standard deviations from the mean is not weather.
_BLOWN_UP = 1000.0
_STEPS_WAITING = 2
# The state is stored this often, and less often by a second for so many bytes of it.
_SECONDS_BETWEEN_STATES, _STATE_BYTES_A_SECOND = 5.0, 2e7


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """What is to be forecast.

    Attributes:
      blank: the `blank_forecast` of the `kept` channels.
    """

    task: Task
    initial: InitialStates
    leads: np.ndarray
    kept: Sequence[Channel]
    members: int
    seed: int
    blank: xr.Dataset

    @property
    def trajectories(self) -> int:
        return len(self.initial.starts) * self.members


def run_ensemble(
    ensemble: Ensemble, stepper: Stepper, output: Output
) -> dict[str, str]:
    """Gives the attributes that the forecast has gained. Every process must call it."""
    with ThreadPoolExecutor(1) as thread:
        return _Rollout(ensemble, stepper, output, thread).run()


class _Rollout:
    def __init__(
        self,
        ensemble: Ensemble,
        stepper: Stepper,
        output: Output,
        writer: ThreadPoolExecutor,
    ):
        self._ensemble, self._stepper = ensemble, stepper
        self._output, self._writer = output, writer
        self._writes: collections.deque[Future[None]] = collections.deque()
        self._limits = _limits(ensemble.task)
        self._failures: dict[int, str] = {}
        self._resumption: Resumption | None = None
        self._state_due = math.inf

    def run(self) -> dict[str, str]:
        ensemble, size = self._ensemble, self._stepper.size
        total, length = ensemble.trajectories, len(ensemble.leads)
        done, steps, failures = on_leader(self._begin)
        self._failures = dict(failures)
        if steps:  # The leader alone has the state.
            self._resumption = self._resumption or Resumption(steps, None)
        if finished := done * length + steps * min(size, total - done):
            logger.info(f"Resuming after {finished} of {total * length} steps")
        for _, sentence in failures:
            logger.warning(sentence)
        firsts = range(done, total, size)
        with tqdm(
            desc="Forecast",
            mininterval=1,
            total=total * length,
            initial=finished,
            unit="step",
            delay=2,
            leave=False,
        ) as bar:
            inputs = _ahead(map(self._read, firsts), 1)
            for first in firsts:
                self._roll(first, inputs, bar)
        sentences = " ".join(x for _, x in sorted(self._failures.items()))
        attributes = {"failures": sentences} if sentences else {}
        together(lambda: self._behind(self._output.finish, attributes).result())
        return attributes

    def _begin(self) -> Progress:
        progress, state = self._output.begin(self._stepper.layout)
        if state is not None:
            self._resumption = Resumption(progress.steps, state)
        return progress

    def _places(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """The start's position and the member of each row. Spare rows repeat the last."""
        numbers = first + np.arange(self._stepper.size)
        last = self._ensemble.trajectories - 1
        return np.divmod(np.minimum(numbers, last), self._ensemble.members)

    def _read(self, first: int) -> tuple[list[np.ndarray], list[list[int]]]:
        """The frames of this process's rows and, of all, how many points are missing."""
        task, initial, own = (
            self._ensemble.task,
            self._ensemble.initial,
            self._stepper.own,
        )
        starts = initial.starts[self._places(first)[0]]
        frames = {start: initial.read(start) for start in np.unique(starts[own])}
        gaps = np.zeros((len(starts), len(task.channels)), int)
        for start, values in frames.items():
            needed = values[task.optional_frames :]
            gaps[starts == start] = np.isnan(needed).any(axis=0).sum(axis=(1, 2))
        return [frames[start] for start in starts[own]], gaps.tolist()

    def _roll(self, first: int, inputs: Iterator[Any], bar: tqdm) -> None:
        """Takes the trajectories from `first` on, one for each row, to their end."""
        ensemble, own, frames = self._ensemble, self._stepper.own, []

        def receive() -> list[list[int]]:
            values, gaps = next(inputs)
            frames.append(values)
            return gaps

        gaps = np.max(together(receive), axis=0)
        positions, members = self._places(first)
        starts = ensemble.initial.starts[positions]
        count = min(self._stepper.size, ensemble.trajectories - first)
        resumption, self._resumption = self._resumption, None
        skipped = resumption.steps if resumption else 0
        self._state_due = math.inf
        steps = self._stepper.run(
            frames.pop(),
            self._forcings(starts[own], ensemble.leads[skipped:]),
            member_keys(ensemble.seed, starts[own], members[own]),
            Selection.of(ensemble.task, ensemble.kept),
            resumption,
            lambda: on_leader(self._wants_state),
        )
        del resumption
        for lead, step in enumerate(steps, skipped):
            wrong = (step.peaks > self._limits) | (step.gaps > gaps)
            for row, channel in np.argwhere(wrong[:count]).tolist():
                if first + row not in self._failures:
                    self._failures[first + row] = sentence = (
                        f"Member {members[row]} from {format_time(starts[row])} blew up in "
                        f"{ensemble.task.channels[channel]} after "
                        f"{format_duration(ensemble.leads[lead])}."
                    )
                    logger.warning(sentence)
            together(lambda: self._queue(first, count, lead, step))  # noqa: B023
            bar.update(count)

    def _forcings(self, starts: np.ndarray, leads: np.ndarray) -> Iterator[Rows]:
        """Members of one start share theirs, and each start has a thread."""
        distinct, rows = np.unique(starts, return_inverse=True)
        series = [
            _ahead(self._ensemble.initial.forcings(x, leads), 2) for x in distinct
        ]
        return ([now[row] for row in rows] for now in zip(*series, strict=True))

    def _wants_state(self) -> bool:
        task, now = self._ensemble.task, time.monotonic()
        is_due = now >= self._state_due
        if is_due or self._state_due == math.inf:
            maps = self._stepper.size * task.input_frames * len(task.channels)
            longer = 4 * maps * math.prod(task.grid.shape) / _STATE_BYTES_A_SECOND
            self._state_due = now + _SECONDS_BETWEEN_STATES + longer
        return is_due and self._output.resumable

    def _queue(self, first: int, count: int, lead: int, step: Step) -> None:
        blank, output = self._ensemble.blank, self._output
        failures = sorted(self._failures.items())
        positions, members = (x[:count].tolist() for x in self._places(first))

        def write() -> None:
            output.write(
                [
                    piece
                    for row, place in enumerate(zip(positions, members, strict=True))
                    for piece in pieces_of(blank, (*place, lead), step.fields[row])
                ]
            )
            if lead + 1 == len(self._ensemble.leads):
                output.record(Progress(first + count, 0, failures), None)
            elif step.state is not None:
                output.record(Progress(first, lead + 1, failures), step.state)

        self._behind(write)

    def _behind(self, function: Callable[..., None], *arguments: Any) -> Future[None]:
        """Calls it on the writing thread, unless a call before it has failed."""
        previous = self._writes[-1] if self._writes else None

        def call() -> None:
            if previous:
                previous.result()
            function(*arguments)

        self._writes.append(future := self._writer.submit(call))
        if len(self._writes) > _STEPS_WAITING:
            self._writes.popleft().result()
        return future


def _ahead(items: Iterator[Item], depth: int) -> Iterator[Item]:
    """The same items, none of which is None, made on a thread before they are needed."""
    with ThreadPoolExecutor(1) as thread:
        tasks = (thread.submit(next, items, None) for _ in itertools.count())
        pending = collections.deque(itertools.islice(tasks, depth))
        while pending[0].result() is not None:
            pending.append(next(tasks))
            yield pending.popleft().result()  # type: ignore[misc]


def _limits(task: Task) -> Float[np.ndarray, " channel"]:
    """By variable, since at some levels a field such as cloud water hardly varies."""
    limits: dict[str, float] = {}
    for channel, (mean, std, _) in task.statistics.items():
        limit = abs(mean) + _BLOWN_UP * (std or 1.0)
        limits[channel.variable] = max(limit, limits.get(channel.variable, 0.0))
    return np.array([limits.get(c.variable, math.inf) for c in task.channels])
