"""From a config's phases to the trainer's stages."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optax

from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.data.windows import Windows, whole_starts, window_offsets
from neuralwx.errors import UserError
from neuralwx.training.optimizers import OptimizerOptions, create_schedule
from neuralwx.training.stages import Objective, Source, Stage

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Phase:
    """A part of a run with one learning-rate schedule.

    Attributes:
      share: of the run's steps, in proportion to the other phases' shares.
      rollout_steps: model steps in a window; several divide the phase equally.
      schedule: constant, linear, cosine, exponential or one_cycle.
      peak, final: learning rates, as multiples of `optimizer.learning_rate`.
      warmup: the part of the phase over which the rate rises to its peak.
      trainable: a regular expression; only weights whose names have a match learn.
      loss: terms in place of the run's loss, as in `config.loss`.
      members: in place of the run's, if not 0.
      rematerialize: parts of the model that the backward pass computes again, to save
        memory: of a graph model, "encoder", "processor" and "decoder".
    """

    share: float = 1.0
    rollout_steps: tuple[int, ...] = (1,)
    schedule: str = "cosine"
    peak: float = 1.0
    final: float = 0.0
    warmup: float = 0.0
    trainable: str = ""
    loss: tuple[Any, ...] = ()
    members: int = 0
    rematerialize: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.rollout_steps or not all(
            isinstance(n, int) and n > 0 for n in self.rollout_steps
        ):
            raise UserError(
                f"rollout_steps is {self.rollout_steps}. Give counts, such as 1,2,4."
            )
        if not (self.share >= 0 and 0 <= self.warmup <= 1):
            raise UserError(
                "A phase's share must be at least 0, and its warmup from 0 to 1."
            )
        try:
            re.compile(self.trainable)
        except re.error as error:
            raise UserError(
                f"trainable is {self.trainable!r}, which is no regular expression: {error}."
            ) from None


@dataclasses.dataclass(frozen=True)
class NameFilter:
    """An NNX filter for the weights whose names hold a match of `pattern`."""

    pattern: str

    def __call__(self, path: Sequence[Any], value: Any) -> bool:
        return re.search(self.pattern, "/".join(map(str, path))) is not None


def plan_stages(
    phases: Sequence[Phase],
    steps: int,
    optimizer: OptimizerOptions,
    objective: Callable[[Phase], Objective],
    windows: Callable[[int], Source],
) -> list[Stage]:
    """A stage for each rollout length that gets any of the `steps`."""
    if steps < 1 or not sum(phase.share for phase in phases):
        raise UserError("steps must be at least 1, and some phase must have a share.")
    stages = []
    rate = optimizer.learning_rate
    counts = _divide(steps, [phase.share for phase in phases])
    for phase, count in zip(phases, counts, strict=True):
        schedule = create_schedule(
            phase.schedule,
            max(count, 1),
            rate * phase.peak,
            rate * phase.final,
            phase.warmup,
        )
        trainable, done = NameFilter(phase.trainable), 0
        parts = _divide(count, [1] * len(phase.rollout_steps))
        for length, part in zip(phase.rollout_steps, parts, strict=True):
            if part:
                rates = functools.partial(_later, schedule, done)
                stages.append(
                    Stage(
                        part,
                        windows(length),
                        objective(phase),
                        optimizer,
                        rates,
                        trainable,
                        {"rematerialize": phase.rematerialize},
                    )
                )
            done += part
    return stages


def training_windows(
    frames: Frames, task: Task, times: np.ndarray, starts: np.ndarray, steps: int
) -> Windows:
    """Those of `steps` steps that lie wholly among the training `times`."""
    offsets = window_offsets(task, steps)
    starts = starts[
        (starts + offsets[0] >= times[0]) & (starts + offsets[-1] <= times[-1])
    ]
    whole = whole_starts(starts, offsets, times[frames.has(times)])
    if not len(whole):
        raise UserError(
            f"The training period has no {len(offsets)} times in a row, "
            f"{format_duration(task.step)} apart, for a rollout of {steps}. Give more data, "
            "or shorten the phases' rollout_steps."
        )
    if len(whole) < len(starts):
        logger.warning(
            f"Skipping {len(starts) - len(whole)} of {len(starts)} {steps}-step windows "
            "that touch a missing, repeated or held-out time"
        )
    windows = Windows(frames, task, whole, steps)
    windows.check()
    return windows


def _divide(total: int, shares: Sequence[float]) -> list[int]:
    borders = np.round(total * np.cumsum([0, *shares]) / sum(shares))
    return np.diff(borders).astype(int).tolist()


def _later(schedule: optax.Schedule, offset: int, step: Any) -> Any:
    return schedule(step + offset)
