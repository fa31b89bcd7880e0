"""A weather run, from its config to its report."""

import dataclasses
import functools
import logging
from typing import Any

import jax
from ml_collections import ConfigDict

from neuralwx.configuration import from_config
from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.inference.forecaster import Forecaster
from neuralwx.inference.loading import load
from neuralwx.models.blueprint import Blueprint, check_precision
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.fit import fit
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import MODEL, RunFolder
from neuralwx.training.stages import Evaluation, Examples, Objective
from neuralwx.training.state import with_weights
from neuralwx.weather.checks import check_config, check_members
from neuralwx.weather.evaluation import (
    Period,
    evaluation_steps,
    report,
    scored_channels,
)
from neuralwx.weather.objectives import create_objective, terms_of
from neuralwx.weather.scores import Scores
from neuralwx.weather.selection import (
    DataOptions,
    Split,
    choose_grid,
    open_splits,
    window_starts,
)
from neuralwx.weather.stages import Phase, plan_stages, training_windows
from neuralwx.weather.tasks import frames_of, inherit_task, measure_task, sample_windows

logger = logging.getLogger(__name__)

_TIMES = "times.txt"


def train(config: ConfigDict, folder: RunFolder) -> None:
    """Trains or resumes, then forecasts the held-out period and writes the report."""
    check_precision(config.precision)
    with jax.enable_x64(config.precision == "float64"):
        _train(config, folder)


def _train(config: ConfigDict, folder: RunFolder) -> None:
    options = from_config(TrainingOptions, config)
    optimizer = from_config(OptimizerOptions, config.optimizer)
    phases = [from_config(Phase, phase) for phase in config.phases]
    data_options = from_config(DataOptions, config.data)
    mesh = create_mesh(**config.mesh)
    check_members(config, phases)
    options.check_divides(mesh.shape["batch"])

    losses = [config.loss, *(phase.loss for phase in phases if phase.loss)]
    terms = [term for loss in losses for term in terms_of(loss)]

    train_split, held_out_split = open_splits(data_options)
    times = f"training on {train_split} and holding out {held_out_split}"
    _check_same_times(folder, times)
    blueprint, model, frames = _starting_model(
        config, folder, data_options, train_split
    )
    task = blueprint.task
    check_config(config, model, task, phases, terms)
    weights = {name: float(x) for name, x in config.loss_weights.items()}

    def training(phase: Phase) -> Objective:
        loss, members = phase.loss or config.loss, phase.members or config.members
        return create_objective(task, loss, weights, members)

    starts = window_starts(data_options, train_split)
    windows = functools.cache(
        functools.partial(training_windows, frames, task, train_split.times, starts)
    )
    stages = plan_stages(phases, config.steps, optimizer, training, windows)

    held_out_frames = frames_of(held_out_split, frames.channels, task.grid)
    periods = (
        Period(frames, task, train_split.times),
        Period(held_out_frames, task, held_out_split.times),
    )
    steps = evaluation_steps(config.eval_leads, periods)
    periodic, final = (
        [period.windows(steps[-1], count) for period in periods]
        for count in (config.eval_starts, config.final_eval_starts)
    )
    members = config.eval_members or config.members
    scoring = create_objective(
        task, config.loss, weights, members, Scores(task, scored_channels(task), steps)
    )
    evaluation = Evaluation(scoring, Examples(*periodic), Examples(*final))

    with folder.claim(model_files=blueprint.to_files() | {_TIMES: times.encode()}):
        state = fit(
            model, stages, evaluation, run=folder.path, mesh=mesh, options=options
        )
        if skipped := set().union(*(stage.source.windows.skipped for stage in stages)):  # type: ignore[attr-defined]
            logger.warning(
                f"Skipped {len(skipped)} training windows with missing values"
            )
        forecaster = Forecaster(blueprint, jax.device_get(state.ema), model)
        report(
            folder.path,
            forecaster,
            train_split,
            held_out_split,
            periods[1].without_holes(final[1].starts),
            steps[-1],
            members,
            mesh.local_devices,
        )


def _check_same_times(folder: RunFolder, times: str) -> None:
    """Other times would change the batches, and could put trained ones among the held-out."""
    path = folder.path / MODEL / _TIMES
    if folder.resuming and path.exists() and path.read_text() != times:
        raise UserError(
            f"The data now gives {times}, but the run in {folder.path} began with "
            f"{path.read_text()}. Restore the files, or start a new run with init_from."
        )


def _with_changes(options: Any, config: ConfigDict) -> Any:
    """A trained model's options, but for the config's of those in `init_changes`."""
    for name in set(config.init_changes) - set(config.model):
        raise UserError(f"init_changes has {name}, which is no field of config.model.")
    changes = {name: config.model[name] for name in config.init_changes}
    return dataclasses.replace(options, **changes)


def _starting_model(
    config: ConfigDict, folder: RunFolder, options: DataOptions, split: Split
) -> tuple[Blueprint, Simulator, Frames]:
    """The model before its first update, and the training frames of its task."""

    def frames_for(task: Task) -> Frames:
        return frames_of(split, task.channels + task.prescribed, task.grid)

    if folder.resuming:
        blueprint = Blueprint.from_files(folder.path / MODEL, config.model_class)
        config.model_class.check_mesh(
            blueprint.options, blueprint.task.grid, dict(config.mesh)
        )
        return blueprint, blueprint.build(config.seed), frames_for(blueprint.task)
    if config.init_from:
        source = load(
            config.init_from, stats=config.init_stats, model_class=config.model_class
        )
        model_class, model_options = (
            source.blueprint.model_class,
            source.blueprint.options,
        )
        if not issubclass(config.model_class, model_class):
            raise UserError(
                f"init_from holds a {model_class.__name__}, but this config trains a "
                f"{config.model_class.__name__}."
            )
        model_options = _with_changes(model_options, config)
        task = inherit_task(source.blueprint, options, split)
        model_class.check_mesh(model_options, task.grid, dict(config.mesh))
        frames = frames_for(task)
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
    model = blueprint.build(config.seed)
    if config.init_from:
        try:
            model = with_weights(model, source.weights)
        except UserError as error:
            changes = f"with init_changes={','.join(config.init_changes)}"
            raise UserError(f"init_from does not fit {changes}. {error}") from None
    return blueprint, model, frames
