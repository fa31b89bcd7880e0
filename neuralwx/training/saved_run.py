"""Reading what a run has stored."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx

from neuralwx.errors import UserError
from neuralwx.storage import locate
from neuralwx.training import run_folder
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.state import with_weights

Model = TypeVar("Model", bound=nnx.Module)


class SavedRun:
    """A run's folder, to read from. Nothing that it names is imported.

    Attributes:
      config: as plain data.
      files: what it stores of the model, beside the weights.
    """

    def __init__(self, path: str | os.PathLike[str]):
        self.path = locate(path)
        self.config = run_folder.read_config(self.path)
        if not run_folder.saved_steps(self.path):
            raise UserError(f"{path} has no checkpoint yet.")
        self.files = run_folder.read_model_files(self.path)
        self._checkpoints = Checkpoints(self.path)

    def weights(self, which: str = "ema") -> Mapping[str, Any]:
        """The latest "ema" weights, the latest "raw" ones, or the "best" EMA weights."""
        return self._checkpoints.restore_weights(which)

    def step(self, which: str = "ema") -> int | None:
        """The one at which those weights were saved."""
        checkpoints = self._checkpoints
        return checkpoints.best_step() if which == "best" else checkpoints.steps[-1]

    def restore(self, model: Model, which: str = "ema") -> Model:
        """A copy of the model, with those weights."""
        weights = self.weights(which)
        try:
            return with_weights(model, weights)
        except UserError as error:
            raise UserError(f"{self.path} does not fit this model. {error}") from None
