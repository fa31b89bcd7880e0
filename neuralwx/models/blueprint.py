"""Everything about a model except its weights."""

import dataclasses
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from neuralwx.configuration import check_precision, from_config
from neuralwx.data.channels import Channel, ordered
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.models.simulator import Simulator

# A run can name only these. Any other class has to be passed in.
_BUILT_IN = {
    "FGN": "neuralwx.models.fgn",
    "GenCast": "neuralwx.models.gencast",
    "GraphCast": "neuralwx.models.graphcast",
    "NeuralGCM": "neuralwx.models.neuralgcm.model",
}
_DESCRIPTION = "model.json"


@dataclasses.dataclass(frozen=True)
class Blueprint:
    model_class: type[Simulator]
    options: Any
    task: Task
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_precision(self.precision)

    def build(self, seed: int = 0) -> Simulator:
        """A model with fresh weights. They are float64 only where JAX has it enabled."""
        dtype = jax.dtypes.canonicalize_dtype(self.precision)
        return self.model_class(
            self.options, self.task, dtype=dtype, rngs=nnx.Rngs(seed)
        )  # type: ignore[call-arg]

    def with_pressure(
        self, surface_pressure: bool, fix_mean_pressure: bool
    ) -> "Blueprint":
        """For the same weights, also predicting surface pressure or holding its mean."""
        if not hasattr(self.options, "fix_mean_pressure"):
            raise UserError(
                f"{self.model_class.__name__} has no surface pressure in its state, so "
                "surface_pressure and fix_mean_pressure do not apply."
            )
        task, options, added = self.task, self.options, Channel("surface_pressure")
        if surface_pressure:
            task = dataclasses.replace(
                task,
                channels=ordered([*task.channels, added]),
                output_only=(*task.output_only, added.variable),
                units={**task.units, added.variable: "Pa"},
            )
        if fix_mean_pressure:
            options = dataclasses.replace(options, fix_mean_pressure=True)
        return dataclasses.replace(self, options=options, task=task)

    def to_files(self) -> dict[str, bytes]:
        name = self.model_class.__name__
        description = {
            "class": name,
            "built_in": _BUILT_IN.get(name) == self.model_class.__module__,
            "options": dataclasses.asdict(self.options),
            "precision": self.precision,
        }
        return {
            _DESCRIPTION: json.dumps(description, indent=1).encode(),
            **self.task.to_files(),
        }

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, bytes],
        run: object,
        model_class: type[Simulator] | None = None,
    ) -> "Blueprint":
        """From what `to_files` gave. Messages name the `run` that stored them."""
        try:
            stored = json.loads(files[_DESCRIPTION])
            task = None if "facts" in stored else Task.from_files(files)
        except Exception as error:  # Damaged JSON and zip files raise many kinds.
            raise UserError(f"Cannot read the model in {run}: {error}.") from error
        if task is None:
            raise UserError(
                f"{run} is not a weather model. Open an experiment's run with "
                "neuralwx.training.runs.load_model."
            )
        if stored["built_in"] and stored["class"] in _BUILT_IN:
            name = stored["class"]
            model_class = pkgutil.resolve_name(f"{_BUILT_IN[name]}:{name}")
        elif model_class is None or model_class.__name__ != stored["class"]:
            raise UserError(
                f"{run} was trained with the class {stored['class']}, which is not "
                "part of neuralwx. In Python, pass it: neuralwx.load(run, model_class=...)."
            )
        assert model_class is not None
        options = from_config(model_class.Options, stored["options"])
        return cls(model_class, options, task, stored["precision"])
