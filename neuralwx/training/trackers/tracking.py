"""What is sent to the trackers. The leader sends it, and no failure ends the run."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from neuralwx.parallel.hosts import is_leader
from neuralwx.parallel.placement import fetch
from neuralwx.training.history import read_history
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.stages import Image
from neuralwx.training.state import Weights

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
    """The trackers that the options ask for. Every process makes each call."""

    def __init__(self, folder: RunFolder, options: TrainingOptions, last_step: int):
        self._run, self._options, self._last_step = folder.path, options, last_step
        self._gradients: Weights = {}
        self._trackers: dict[str, Tracker] = {}
        self._failed: set[str] = set()
        # Each library is imported only if it is wanted.
        if options.tensorboard and is_leader():
            with self._surviving("TensorBoard"):
                from neuralwx.training.trackers.tensorboard import TensorBoard

                self._trackers["TensorBoard"] = TensorBoard(folder.path)
        if options.wandb_project and is_leader():
            with self._surviving("W&B"):
                from neuralwx.training.trackers.wandb import WeightsAndBiases

                self._trackers["W&B"] = WeightsAndBiases(folder, options.wandb_project)

    def go_to(self, step: int) -> None:
        """On beginning, resuming or going back, once the history ends at `step`."""
        for name, tracker in self._trackers.items():
            with self._surviving(name):
                for row in read_history(self._run) if tracker.go_to(step) else ():
                    at, split = row.pop("step"), row.pop("split")
                    numbers = {k: math.nan if x is None else x for k, x in row.items()}
                    tracker.write(at, "scalar", split, numbers)

    def write(
        self, step: int, kind: Kind, group: str, values: Mapping[str, Any]
    ) -> None:
        for name, tracker in self._trackers.items():
            with self._surviving(name):
                tracker.write(step, kind, group, values)

    def before(
        self, step: int, gradients: Callable[..., Weights], inputs: Sequence[Any]
    ) -> None:
        """Keeps the gradients of update `step`, if it is to have histograms."""
        if self._is_due(step, self._options.histograms_every):
            with self._surviving("Computing gradients for histograms"):
                self._gradients = fetch(gradients(*inputs))

    def histograms(self, step: int, weights: Weights) -> None:
        if self._is_due(step, self._options.histograms_every):
            self.write(step, "histogram", "gradients", self._gradients)
            self.write(step, "histogram", "weights", fetch(weights))
            self._gradients = {}

    def images(
        self,
        step: int,
        sample: Callable[[], Any],
        draw: Callable[[Any], Mapping[str, Image]],
    ) -> None:
        if self._is_due(step, self._options.images_every):
            with self._surviving("Making images"):
                arrays = sample()
                if self._trackers:
                    self.write(step, "image", "images", draw(arrays))

    def close(self) -> None:
        for name, tracker in self._trackers.items():
            with self._surviving(name):
                tracker.close()

    def _is_due(self, step: int, interval: int) -> bool:
        """At multiples of `interval`, and at the end."""
        is_marked = step == self._last_step or step % (interval or 1) == 0
        return self._options.is_tracked and interval > 0 and is_marked

    @contextlib.contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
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
