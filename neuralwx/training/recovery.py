"""Noticing that training has gone wrong, and choosing where to go back to."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Self

from neuralwx.parallel.hosts import SharedError
from neuralwx.storage import Location, write_atomically
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import RESTARTS


class TrainingDiverged(SharedError):
    """A fault came back after every restart that was allowed."""


@dataclasses.dataclass
class FaultDetector:
    """Watches the updates of a stage.

    Attributes:
      usual_loss: a moving mean of |loss|; 0 before the stage's first update.
    """

    spike_factor: float
    usual_loss: float = 0.0

    def check(self, numbers: Mapping[str, float]) -> str | None:
        """What is wrong with an update, if anything."""
        for name in ("loss", "grad_norm", "weight_norm"):
            if not math.isfinite(numbers[name]):
                return f"{name} is {numbers[name]}"
        loss = abs(numbers["loss"])
        if loss > self.spike_factor * self.usual_loss > 0:
            return f"loss is {loss / self.usual_loss:.0f} times its recent mean"
        self.usual_loss = 0.95 * (self.usual_loss or loss) + 0.05 * loss
        return None


@dataclasses.dataclass(frozen=True)
class Restarts:
    """A run's restarts. They are kept apart from checkpoints, which a restart deletes.

    Attributes:
      total: all restarts so far. It seeds the data and the noise.
      in_a_row: restarts since training last got well past a fault.
      fault_step: the furthest step at which one of those faults came.
      returning_to: set until the checkpoints after this step are gone, so that a
        process killed in between finishes the job when it resumes.
    """

    total: int = 0
    in_a_row: int = 0
    fault_step: int = 0
    returning_to: int | None = None

    @classmethod
    def read(cls, run: Location) -> Self:
        path = run / RESTARTS
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def write(self, run: Location) -> None:
        write_atomically(run / RESTARTS, json.dumps(dataclasses.asdict(self)).encode())

    def after_fault(
        self, step: int, cause: str, buffer: Sequence[int], options: TrainingOptions
    ) -> "Restarts":
        """The k-th restart in a row goes back k lookbacks, or as far as `buffer` does."""
        cleared = step > self.fault_step + 2 * options.lookback_steps
        k = 1 if cleared else self.in_a_row + 1
        if k > options.max_restarts:
            raise TrainingDiverged(
                f"At step {step} {cause}, after {k - 1} restarts (max_restarts). The last "
                "good checkpoint is kept. Check the data, or lower the learning rate."
            )
        target = step - k * options.lookback_steps
        return Restarts(
            total=self.total + 1,
            in_a_row=k,
            fault_step=max(step, self.fault_step),
            returning_to=max((s for s in buffer if s <= target), default=buffer[0]),
        )
