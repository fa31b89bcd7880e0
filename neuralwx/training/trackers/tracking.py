"""What is sent to the trackers. The leader sends it, and no failure ends the run."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol

from neuralwx.parallel.hosts import is_leader
from neuralwx.training.history import read_history
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# Values are numbers, arrays of (row, column, colour) bytes, or arrays of any shape.
Kind = Literal["scalar", "image", "histogram"]

BINS = 64


class Tracker(Protocol):
    def go_to(self, step: int) -> bool:
        """Training goes on after `step`. Says whether it wants the earlier rows."""

    def write(
        self, step: int, kind: Kind, group: str, values: Mapping[str, Any]
    ) -> None:
        """Each value belongs to the series `group/name`."""

    def close(self) -> None: ...


class Tracking:
    """The trackers that the options ask for. On the other processes it does nothing."""

    def __init__(self, folder: RunFolder, options: TrainingOptions):
        self._run = folder.path
        self._trackers: dict[str, Tracker] = {}
        self._failed: set[str] = set()
        # Each library is imported only if it is wanted.
        if options.tensorboard and is_leader():
            with self.surviving("TensorBoard"):
                from neuralwx.training.trackers.tensorboard import TensorBoard

                self._trackers["TensorBoard"] = TensorBoard(folder.path)
        if options.wandb_project and is_leader():
            with self.surviving("W&B"):
                from neuralwx.training.trackers.wandb import WeightsAndBiases

                self._trackers["W&B"] = WeightsAndBiases(folder, options.wandb_project)

    def go_to(self, step: int) -> None:
        """On beginning, resuming or going back, once the history ends at `step`."""
        for name, tracker in self._trackers.items():
            with self.surviving(name):
                for row in read_history(self._run) if tracker.go_to(step) else ():
                    write = functools.partial(tracker.write, row.pop("step"), "scalar")
                    write(
                        row.pop("split"),
                        {k: math.nan if x is None else x for k, x in row.items()},
                    )

    def write(
        self, step: int, kind: Kind, group: str, values: Mapping[str, Any]
    ) -> None:
        for name, tracker in self._trackers.items():
            with self.surviving(name):
                tracker.write(step, kind, group, values)

    def draw(self, step: int, images: Callable[[], Mapping[str, Any]]) -> None:
        """Calls `images` only where they would be sent."""
        if self._trackers:
            self.write(step, "image", "images", images())

    def close(self) -> None:
        for name, tracker in self._trackers.items():
            with self.surviving(name):
                tracker.close()

    @contextlib.contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Reports the first failure of `what`."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            if what not in self._failed:
                logger.warning(
                    f"{what} failed ({type(error).__name__}: {error}). Training goes on, "
                    "and metrics.jsonl has every number."
                )
            self._failed.add(what)
