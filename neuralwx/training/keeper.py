"""What a run keeps on disk, for all of its processes. The leader does the work."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from neuralwx.parallel.hosts import is_leader
from neuralwx.parallel.placement import fetchable, place_from_leader
from neuralwx.training import history
from neuralwx.training.checkpoints import Arrays, Checkpoints, filled
from neuralwx.training.options import TrainingOptions
from neuralwx.training.recovery import Restarts
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.state import TrainState


class Keeper:
    """Checkpoints, metrics and restarts. Every process makes each call.

    Attributes:
      restarts: those of the run so far.
    """

    def __init__(self, folder: RunFolder, options: TrainingOptions):
        self._act, self._run, self._options = folder.act, folder.path, options
        self.restarts = Restarts(**self._act(self._open))
        self._found: dict[str, Arrays] = {}

    def find(self) -> tuple[int, dict[str, Any]] | None:
        """The step and the progress of the checkpoint to go on from, if there is any."""
        target = self.restarts.returning_to
        self.restarts = dataclasses.replace(self.restarts, returning_to=None)

        def read() -> tuple[int, dict[str, Any]] | None:
            if not self._checkpoints.steps:
                return None
            step, self._found = self._checkpoints.latest_whole(
                math.inf if target is None else target
            )
            if target is not None:
                self._checkpoints.delete_after(step)
                self.restarts.write(self._run)
            return step, self._checkpoints.progress(step)

        return self._act(read)

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state that `find` found, sharded as `like`. Later metrics are forgotten."""
        found, self._found, state = self._found, {}, None

        def adopt() -> None:
            nonlocal state
            state = TrainState(
                **{k: filled(x, found[k]) for k, x in like._asdict().items()}
            )
            is_evaluated = "score" in self._checkpoints.progress(step)
            history.truncate_history(self._run, step, is_evaluated)

        self._act(adopt)
        return place_from_leader(state, like)

    def plan_restart(self, step: int, cause: str) -> None:
        """Decides where the next `find` goes back to."""

        def forget() -> list[int]:
            # A bad loss comes from the weights of the step before.
            self._checkpoints.delete_after(max(step - 2, 0))
            return self._checkpoints.lookback_steps or self._checkpoints.steps

        buffer = self._act(forget)
        self.restarts = self.restarts.after_fault(step, cause, buffer, self._options)
        self._act(lambda: self.restarts.write(self._run))

    def log(self, step: int, split: str, numbers: Mapping[str, float]) -> None:
        def write() -> None:
            self._checkpoints.wait(block=False)  # A save that failed is heard of soon.
            history.append_history(self._run, step, split, numbers)

        self._act(write)

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        whole, lookback = fetchable(state), step % self._options.lookback_steps == 0

        def begin() -> None:
            if step not in self._checkpoints.steps:
                self._checkpoints.save(step, whole, progress, lookback=lookback)

        self._act(begin)

    def set_score(self, step: int, score: float) -> None:
        self._act(lambda: self._checkpoints.set_score(step, score))

    def wait(self) -> None:
        """Until the last save is on disk."""
        self._act(lambda: self._checkpoints.wait())

    def close(self) -> None:
        """Lets a save end before the folder is given up. It waits for no other process."""
        if is_leader():
            self._checkpoints.close()

    def _open(self) -> dict[str, Any]:
        # One more than the restarts could use up, since a fault falls between two.
        self._checkpoints = Checkpoints(self._run, self._options.max_restarts + 2)
        self._checkpoints.delete_unfinished()
        return dataclasses.asdict(Restarts.read(self._run))
