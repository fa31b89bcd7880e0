"""A weather run, from its config to its report."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from neuralwx.configuration import from_config
from neuralwx.data.frames import Frames
from neuralwx.data.plausibility import check_period
from neuralwx.inference.forecaster import Forecaster
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.hosts import check_same, exchange, on_leader
from neuralwx.parallel.mesh import create_mesh
from neuralwx.parallel.placement import fetch
from neuralwx.training.checkpoints import Arrays
from neuralwx.training.fit import fit
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import DATA, RunFolder
from neuralwx.training.runs import in_precision
from neuralwx.training.stages import Evaluation, Examples, Objective, Stage
from neuralwx.weather.checks import check_config, check_members
from neuralwx.weather.evaluation import (
    ScoredPeriod,
    evaluation_steps,
    scored_channels,
)
from neuralwx.weather.maps import Maps
from neuralwx.weather.objectives import create_objective, terms_of
from neuralwx.weather.report import report
from neuralwx.weather.scores import Scores
from neuralwx.weather.selection import DataOptions, open_splits, window_starts
from neuralwx.weather.stages import Phase, plan_stages, training_windows
from neuralwx.weather.starting import starting_point

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A config that has been checked against its data.

    Attributes:
      files: what the run's folder stores of the model.
      report: forecasts the held-out period with the trained model, and scores it.
    """

    blueprint: Blueprint
    model: Simulator
    stages: Sequence[Stage]
    evaluation: Evaluation
    options: TrainingOptions
    optimizer_state: Arrays
    files: dict[str, bytes]
    report: Callable[[Forecaster], None]


def train(config: ConfigDict, folder: RunFolder) -> None:
    """Trains or resumes, then forecasts the held-out period and writes the report."""
    mesh = create_mesh(**config.mesh)
    with in_precision(config.precision):
        plan = plan_run(config, folder, mesh)
        model, stages = plan.model, plan.stages
        if is_split := config.mesh.x * config.mesh.y > 1:
            model.split(config.mesh.x, config.mesh.y)
        with folder.claim(plan.files):
            state = fit(
                model,
                stages,
                plan.evaluation,
                folder=folder,
                mesh=mesh,
                options=plan.options,
                optimizer_state=plan.optimizer_state,
            )
            weights = fetch(state.ema)
            del state
            _log_skipped([stage.source for stage in stages])
            plan.report(
                Forecaster(plan.blueprint, weights, None if is_split else model)
            )


def plan_run(config: ConfigDict, folder: RunFolder, mesh: Mesh) -> Plan:
    options = from_config(TrainingOptions, config)
    optimizer = from_config(OptimizerOptions, config.optimizer)
    phases = [from_config(Phase, phase) for phase in config.phases]
    data_options = from_config(DataOptions, config.data)
    check_members(config, phases)
    options.check_divides(mesh.shape["batch"])

    losses = [config.loss, *(phase.loss for phase in phases if phase.loss)]
    terms = [term for loss in losses for term in terms_of(loss)]

    train_split, held_out_split = open_splits(data_options)
    times = f"training on {train_split} and holding out {held_out_split}"
    check_same({"the times of their data": times})
    blueprint, model, frames, optimizer_state = starting_point(
        config, folder, data_options, train_split, times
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
    stages = plan_stages(
        phases, config.steps, optimizer, training, windows, config.frozen
    )

    held_out_frames = Frames(held_out_split.data, frames.channels, task.grid)
    if not folder.resuming:
        on_leader(
            lambda: check_period(
                held_out_frames, task, held_out_split.times, "held-out"
            )
        )
    periods = (
        ScoredPeriod(frames, task, train_split.times),
        ScoredPeriod(held_out_frames, task, held_out_split.times),
    )
    steps = evaluation_steps(config.eval_leads, periods)
    periodic, final = (
        [period.windows(steps[-1], count) for period in periods]
        for count in (config.eval_starts, config.final_eval_starts)
    )
    members = config.eval_members or config.members
    channels = scored_channels(task)
    scoring = create_objective(
        task, config.loss, weights, members, Scores(task, channels, steps)
    )
    maps = Maps(task, channels, steps[-1])

    def write_report(model: Forecaster) -> None:
        starts = periods[1].without_holes(final[1].starts)
        report(
            folder, model, train_split, held_out_split, starts, steps[-1], members, mesh
        )

    return Plan(
        blueprint,
        model,
        stages,
        Evaluation(scoring, Examples(*periodic), Examples(*final), maps),
        options,
        optimizer_state,
        blueprint.to_files() | {DATA: times.encode()},
        write_report,
    )


def _log_skipped(sources: Sequence[Any]) -> None:
    own = {str(start): x for each in sources for start, x in each.skipped.items()}
    if skipped := collections.ChainMap(*exchange(own)):
        logger.warning(
            f"Skipped {len(skipped)} training windows with missing values. "
            f"In the earliest, {skipped[min(skipped)]}."
        )
