"""What every experiment needs: a config, `fit` as that config asks, and loading a run.

A model that is built or loaded here is `Model(options, facts, *, dtype, rngs)`. Its
options are a frozen dataclass, `Model.Options`. Its facts are whatever it must know of
the data, such as statistics or a vocabulary, as JSON. Both are stored with the run.
"""

import contextlib
import dataclasses
import json
import logging
import operator
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from ml_collections import ConfigDict

from neuralwx.configuration import check_precision, from_config, to_config
from neuralwx.errors import UserError
from neuralwx.parallel.hosts import check_same, files_from_leader
from neuralwx.parallel.mesh import create_mesh
from neuralwx.parallel.placement import fetch
from neuralwx.training.fit import fit
from neuralwx.training.optimizers import OptimizerOptions, ScheduleOptions
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import DATA, RunFolder
from neuralwx.training.saved_run import SavedRun
from neuralwx.training.stages import Evaluation, Objective, Source, Stage
from neuralwx.training.state import with_weights

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nnx.Module)

_DESCRIPTION = "model.json"
# Every config has these, but they mean nothing until an experiment says that it uses them.
_OPTIONAL = {
    "data.variables": (),
    "data.levels": (),
    "data.stride": 1,
    "members": 1,
    "eval_leads": (),
    "mesh.ensemble": 1,
}


def experiment_config(
    experiment: Callable[[ConfigDict, RunFolder], None], model_options: Any = None
) -> ConfigDict:
    """The fields that every config has. The `train` command calls `experiment`."""
    config = to_config(TrainingOptions())
    config.experiment = experiment
    config.model = to_config(model_options) if model_options else ConfigDict()
    config.init_from = ""
    config.init_changes = ()
    config.data = ConfigDict({"path": "", "eval_path": ""})
    config.mesh = ConfigDict()
    config.steps = 1000
    config.optimizer = to_config(OptimizerOptions())
    config.schedule = to_config(ScheduleOptions())
    for name, default in _OPTIONAL.items():
        group, _, field = name.rpartition(".")
        (config[group] if group else config)[field] = default
    return config


@contextlib.contextmanager
def start_run(
    config: ConfigDict,
    folder: RunFolder,
    uses: Collection[str] = (),
    outputs: Sequence[str] = (),
) -> Iterator["Run"]:
    """Checks the config and sets the precision. After `fit`, the folder stays locked.

    Args:
      uses: which of `data.variables`, `data.levels`, `data.stride`, `members`,
        `eval_leads` and `mesh.ensemble` the experiment reads. The others may not be set.
      outputs: what the experiment writes in the folder, for `--overwrite` to delete.
    """
    for name, default in _OPTIONAL.items():
        if name not in uses and operator.attrgetter(name)(config) != default:
            raise UserError(f"This experiment has no use for {name}. Leave it unset.")
    with in_precision(config.precision), contextlib.ExitStack() as stack:
        yield Run(config, folder, outputs, stack)


def in_precision(precision: str) -> contextlib.AbstractContextManager[Any]:
    check_precision(precision)
    return jax.enable_x64(precision == "float64")


class Run:
    """A config on its way to `fit`. Every process makes each call."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        outputs: Sequence[str],
        stack: contextlib.ExitStack,
    ):
        self._config, self._folder, self._stack = config, folder, stack
        self._files: dict[str, bytes] = {}
        self._outputs, self._is_claimed = outputs, False
        self.options = from_config(TrainingOptions, config)
        self.optimizer = from_config(OptimizerOptions, config.optimizer)
        self.schedule = from_config(ScheduleOptions, config.schedule)
        self.mesh = create_mesh(**config.mesh)
        self.options.check_divides(self.mesh.shape["batch"])
        if config.steps < 1:
            raise UserError(f"steps is {config.steps}, but must be at least 1.")

    def build(
        self,
        model_class: type[Model],
        measure: Callable[[], Any] = dict,
        data: str = "",
    ) -> Model:
        """The model to begin with: a new one, or `init_from`'s with its EMA weights.

        Args:
          measure: gives the facts. The leader calls it, and only for a new model.
          data: a few words that change when the data does. A resume is then refused.
        """
        config, source = self._config, None
        check_same({"their data": data})

        def describe() -> dict[str, bytes]:
            nonlocal source
            if self._folder.resuming:
                return self._folder.stored_files(data)
            if config.init_from:
                source = SavedRun(config.init_from)
                stored = _description(source.files, model_class, source.path)
                options = stored["options"] | init_changes(config)
            else:
                options = config.model
            options = from_config(model_class.Options, options)  # type: ignore[attr-defined]
            description = {
                "class": model_class.__name__,
                "options": dataclasses.asdict(options),
                "facts": stored["facts"] if source else measure(),
            }
            text = json.dumps(description, default=lambda array: array.tolist())
            return {_DESCRIPTION: text.encode(), DATA: data.encode()}

        self._files = files_from_leader(describe)
        stored = _description(self._files, model_class, self._folder.path)
        model = _built(model_class, stored, config.precision, config.seed)
        # The trainer starts every process from the leader's weights.
        return source.restore(model) if source else model

    def stage(self, source: Source, objective: Objective, **fields: Any) -> Stage:
        """All of the config's steps, with its optimiser and schedule, but for `fields`."""
        steps = fields.pop("steps", self._config.steps)
        schedule = self.schedule(steps, self.optimizer.learning_rate)
        stage = Stage(steps, source, objective, self.optimizer, schedule)
        return dataclasses.replace(stage, **fields)

    def fit(
        self, model: Model, stages: Sequence[Stage], evaluation: Evaluation | None
    ) -> Model:
        """Trains or resumes, and gives a copy of the model with the last EMA weights.

        After an error it may be called again, and goes on from the last checkpoint.
        """
        if self._config.init_from and not self._files:
            raise UserError("This experiment has no use for init_from. Leave it unset.")
        if not self._is_claimed:
            self._stack.enter_context(self._folder.claim(self._files, self._outputs))
            self._is_claimed = True
        state = fit(
            model,
            stages,
            evaluation,
            folder=self._folder,
            mesh=self.mesh,
            options=self.options,
        )
        return with_weights(model, fetch(state.ema))


def init_changes(config: ConfigDict) -> dict[str, Any]:
    """The model's options that are the config's own, and not `init_from`'s."""
    for name in set(config.init_changes) - set(config.model):
        raise UserError(f"init_changes has {name}, which is no field of config.model.")
    changed = {name: config.model[name] for name in config.init_changes}
    but = "".join(f", but {name}={value}" for name, value in changed.items())
    logger.info(
        f"Starting from {config.init_from}, with what it knows of the data, and its "
        f"options in place of config.model{but}"
    )
    return changed


def load_model(
    path: str | os.PathLike[str],
    model_class: type[Model],
    *,
    weights: str = "ema",
    precision: str | None = None,
) -> Model:
    """The model that `Run.build` made, with the run's "ema", "raw" or "best" weights.

    Args:
      precision: to compute in; by default as trained.
    """
    run = SavedRun(path)
    stored = _description(run.files, model_class, run.path)
    model = _built(model_class, stored, precision or run.config["precision"], 0)
    return run.restore(model, weights)


def _description(
    files: Mapping[str, bytes], model_class: type, run: object
) -> dict[str, Any]:
    try:
        stored = json.loads(files[_DESCRIPTION])
        name = stored["class"]
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{run} has no readable model/{_DESCRIPTION}.") from None
    if name != model_class.__name__:
        raise UserError(f"{run} holds a {name}, not a {model_class.__name__}.")
    return stored


def _built(
    model_class: Any, stored: Mapping[str, Any], precision: str, seed: int
) -> Any:
    check_precision(precision)
    return model_class(
        from_config(model_class.Options, stored["options"]),
        stored["facts"],
        dtype=jax.dtypes.canonicalize_dtype(precision),
        rngs=nnx.Rngs(seed),
    )
