"""The model that a run begins with: a new one, another run's, or its own on resuming."""

import dataclasses
import functools
import logging
from typing import Any

from ml_collections import ConfigDict

from neuralwx.configuration import from_config
from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.inference.loading import load
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.hosts import files_from_leader
from neuralwx.training.run_folder import RunFolder, read_model_files
from neuralwx.training.state import with_weights
from neuralwx.weather.selection import DataOptions, Split, choose_grid
from neuralwx.weather.tasks import frames_of, inherit_task, measure_task, sample_windows

logger = logging.getLogger(__name__)

TIMES = "times.txt"


def starting_model(
    config: ConfigDict,
    folder: RunFolder,
    options: DataOptions,
    split: Split,
    times: str,
) -> tuple[Blueprint, Simulator, Frames]:
    """The model before its first update, and the training frames of its task.

    The leader alone measures the data and reads `init_from`. The others' first weights
    do not matter, since the trainer starts from the leader's.
    """
    leaders: dict[str, Any] = {}

    def describe() -> dict[str, bytes]:
        if folder.resuming:
            return _stored_files(folder, times)
        blueprint, leaders["frames"], leaders["weights"] = _new_blueprint(
            config, options, split
        )
        return blueprint.to_files()

    blueprint = Blueprint.from_files(
        files_from_leader(describe), folder.path, config.model_class
    )
    task = blueprint.task
    blueprint.model_class.check_mesh(blueprint.options, task.grid, dict(config.mesh))
    model = blueprint.build(config.seed)
    if leaders.get("weights"):
        try:
            model = with_weights(model, leaders["weights"])
        except UserError as error:
            changes = f"with init_changes={','.join(config.init_changes)}"
            raise UserError(f"init_from does not fit {changes}. {error}") from None
    return blueprint, model, leaders.get("frames") or _frames_for(split, task)


def _stored_files(folder: RunFolder, times: str) -> dict[str, bytes]:
    """Other times would change the batches, and could put trained ones among the held-out."""
    files = read_model_files(folder.path)
    if (before := files.get(TIMES, times.encode()).decode()) != times:
        raise UserError(
            f"The data now gives {times}, but the run in {folder.path} began with "
            f"{before}. Restore the files, or start a new run with init_from."
        )
    return files


def _new_blueprint(
    config: ConfigDict, options: DataOptions, split: Split
) -> tuple[Blueprint, Frames, dict[str, Any]]:
    """Also the frames that were measured, and the weights of `init_from`."""
    weights = {}
    if config.init_from:
        source = load(
            config.init_from, stats=config.init_stats, model_class=config.model_class
        )
        model_class = source.blueprint.model_class
        if not issubclass(config.model_class, model_class):
            raise UserError(
                f"init_from holds a {model_class.__name__}, but this config trains a "
                f"{config.model_class.__name__}."
            )
        model_options = _with_changes(source.blueprint.options, config)
        task = inherit_task(source.blueprint, options, split)
        model_class.check_mesh(model_options, task.grid, dict(config.mesh))
        frames, weights = _frames_for(split, task), source.weights
        logger.info(
            f"Starting from {config.init_from}, with its statistics, step and inputs, and "
            f"{model_options} in place of config.model"
        )
    else:
        model_options = from_config(config.model_class.Options, config.model)
        grid = choose_grid(options, split)
        config.model_class.check_mesh(model_options, grid, dict(config.mesh))
        task, frames = measure_task(options, split, grid)
    sample = functools.partial(sample_windows, frames, task, split.times)
    task = config.model_class.calibrate(model_options, task, sample)
    blueprint = Blueprint(config.model_class, model_options, task, config.precision)
    return blueprint, frames, weights


def _frames_for(split: Split, task: Task) -> Frames:
    return frames_of(split, task.channels + task.prescribed, task.grid)


def _with_changes(options: Any, config: ConfigDict) -> Any:
    """A trained model's options, but for the config's of those in `init_changes`."""
    for name in set(config.init_changes) - set(config.model):
        raise UserError(f"init_changes has {name}, which is no field of config.model.")
    changes = {name: config.model[name] for name in config.init_changes}
    return dataclasses.replace(options, **changes)
