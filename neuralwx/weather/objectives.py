"""From a config's loss to the trainer's objective."""

from collections.abc import Mapping
from typing import Any

from neuralwx.data.task import Task
from neuralwx.losses.terms import Term, parse_terms
from neuralwx.training.stages import Objective
from neuralwx.weather.denoising import DENOISING, DenoisingObjective
from neuralwx.weather.rollouts import RolloutObjective
from neuralwx.weather.scores import Scores


def terms_of(loss: Any) -> tuple[Term, ...]:
    """None, of a function or of the denoising loss."""
    return () if callable(loss) or loss == DENOISING else parse_terms(loss)


def create_objective(
    task: Task,
    loss: Any,
    variable_weights: Mapping[str, float],
    members: int,
    scores: Scores | None = None,
) -> Objective:
    """For evaluation if there are `scores`, and else for training."""
    if loss == DENOISING:
        return DenoisingObjective(task, variable_weights, members, scores)
    return RolloutObjective(
        task, terms_of(loss) or loss, variable_weights, members, scores
    )
