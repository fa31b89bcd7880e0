"""Whether a config's parts suit each other and the model."""

import math
from collections.abc import Sequence

from ml_collections import ConfigDict

from neuralwx.data.names import QUANTITIES
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.losses.ensemble import anchored_crps, weighted_crps
from neuralwx.losses.terms import Term
from neuralwx.models.gencast import GenCast
from neuralwx.models.simulator import Simulator
from neuralwx.training.state import weights_of
from neuralwx.weather.denoising import DENOISING
from neuralwx.weather.stages import NameFilter, Phase


def check_config(
    config: ConfigDict,
    model: Simulator,
    task: Task,
    phases: Sequence[Phase],
    terms: Sequence[Term],
) -> None:
    for name, members in _ensemble_sizes(config, phases).items():
        if members > 1 and not model.stochastic:
            raise UserError(
                f"This {type(model).__name__} is deterministic, so {name} must be 1."
            )
    largest = max(phase.members or config.members for phase in phases)
    if config.loss in (weighted_crps, anchored_crps) and largest < 2:
        raise UserError(
            "The CRPS of one member teaches no spread. Set members to 2 or more."
        )
    _check_loss_weights(config, model, task)
    for term in terms:
        _check_term(config, model, task, term)
    if config.loss == DENOISING:
        _check_denoising(model, phases)
    for part in {part for phase in phases for part in phase.rematerialize} - set(
        model.parts
    ):
        raise UserError(
            f"rematerialize has {part!r}, but the parts of {type(model).__name__} are: "
            f"{', '.join(model.parts) or 'none'}."
        )
    example = f"They look like {next(iter(weights_of(model)))}."
    for pattern in (phase.trainable for phase in phases):
        chosen, learned = (
            weights_of(model, NameFilter(pattern, frozen))
            for frozen in ("", config.frozen)
        )
        if not chosen:
            raise UserError(
                f"trainable is {pattern!r}, but no weight's name has a match. {example}"
            )
        if not learned:
            raise UserError(
                f"frozen is {config.frozen!r}, which leaves nothing to train."
            )
    if not weights_of(model, NameFilter(config.frozen)):
        raise UserError(
            f"frozen is {config.frozen!r}, but no weight's name has a match. {example}"
        )


def check_members(config: ConfigDict, phases: Sequence[Phase]) -> None:
    if min(config.members, config.eval_starts, config.final_eval_starts) < 1:
        raise UserError(
            "members, eval_starts and final_eval_starts must be at least 1."
        )
    for name, members in _ensemble_sizes(config, phases).items():
        if members < 0:
            raise UserError(f"{name} must be at least 0.")
        # A phase with one member leaves the ensemble axis idle.
        if members % config.mesh.ensemble and (members > 1 or name in config):
            raise UserError(
                f"mesh.ensemble is {config.mesh.ensemble}, which does not divide {name}, "
                f"{members}. {math.gcd(members, config.mesh.ensemble)} would."
            )


def _ensemble_sizes(config: ConfigDict, phases: Sequence[Phase]) -> dict[str, int]:
    own = {f"phases[{index}].members": x.members for index, x in enumerate(phases)}
    return {"members": config.members, "eval_members": config.eval_members, **own}


def _check_denoising(model: Simulator, phases: Sequence[Phase]) -> None:
    if not isinstance(model, GenCast):
        raise UserError(
            f"loss is {DENOISING}, but {type(model).__name__} is no diffusion model."
        )
    if any(max(phase.rollout_steps) > 1 for phase in phases if not phase.loss):
        raise UserError(
            f"The {DENOISING} loss is of one step, so rollout_steps must be 1."
        )


def _check_loss_weights(config: ConfigDict, model: Simulator, task: Task) -> None:
    variables = sorted({c.variable for c in (*task.channels, *model.state_channels)})
    for name, weight in config.loss_weights.items():
        # A preset may weight a variable of ERA5's that this run leaves out.
        if name not in variables and name not in QUANTITIES:
            raise UserError(
                f"loss_weights has {name}, but the variables are {', '.join(variables)}."
            )
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise UserError(f"loss_weights.{name} must be a number of at least 0.")


def _check_term(config: ConfigDict, model: Simulator, task: Task, term: Term) -> None:
    if term.space == "model" and not model.state_channels:
        raise UserError(
            f"{type(model).__name__} has no model space for the {term.kind} term."
        )
    if term.kind == "bias" and config.microbatch_size not in (0, config.batch_size):
        raise UserError(
            "The bias term needs the whole batch at once. Set microbatch_size=0."
        )
    if term.is_spectral:
        from neuralwx.layers.harmonics import sphere_of

        sphere_of(task.grid)
