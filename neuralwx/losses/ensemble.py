"""Proper scores of an ensemble, from its members' errors along axis 1."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from neuralwx.data.task import Task
from neuralwx.losses.mse import area_mean, scaled_errors, sum_over_variables
from neuralwx.metrics import Metrics

_ANCHOR_WEIGHT = 0.3


def safe_root(x: Array) -> Array:
    """√x, with a gradient of 0 rather than infinity at 0."""
    is_zero = x < jnp.finfo(x.dtype).tiny ** 0.5
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, x)))


def kernel_score(
    errors: Array, distance: Callable[[Array], Array] = jnp.abs, fairness: float = 1.0
) -> Array:
    """E‖x − y‖ − ½·E‖x − x′‖: the CRPS with |·|, and the energy score with a norm.

    With a `fairness` of 1 the second mean is over distinct members, which is unbiased
    for any number of them. With 0 it is over all pairs. Between lies the almost-fair
    score of Lang et al. (2024). One member gives the plain distance.
    """
    members = errors.shape[1]
    skill = distance(errors).mean(axis=1)
    if members == 1:
        return skill
    pairs = sum(
        distance(errors[:, k:] - errors[:, :-k]).sum(axis=1) for k in range(1, members)
    )
    return skill - (1 - (1 - fairness) / members) / (members * (members - 1)) * pairs


def weighted_crps(
    task: Task,
    variable_weights: Mapping[str, float],
    predictions: Float[Array, "batch member lead channel latitude longitude"],
    targets: Float[Array, "batch lead channel latitude longitude"],
    fairness: float = 1.0,
) -> tuple[Float[Array, ""], Metrics]:
    """FGN's loss: the CRPS of whole states at each point, weighted as `weighted_mse` is."""
    scores = kernel_score(scaled_errors(task, predictions, targets), fairness=fairness)
    return sum_over_variables(
        task, variable_weights, area_mean(task, scores).mean(axis=1)
    )


def anchored_crps(
    task: Task,
    variable_weights: Mapping[str, float],
    predictions: Float[Array, "batch member lead channel latitude longitude"],
    targets: Float[Array, "batch lead channel latitude longitude"],
) -> tuple[Float[Array, ""], Metrics]:
    """`weighted_crps`, plus some of the fair CRPS of each field's global mean.

    Scores at single points cannot tell weather from a shift of the whole field, and a
    shift is the spread that a small model finds first.
    """
    loss, metrics = weighted_crps(task, variable_weights, predictions, targets)
    scores = kernel_score(area_mean(task, scaled_errors(task, predictions, targets)))
    anchor, _ = sum_over_variables(task, variable_weights, scores.mean(axis=1))
    return loss + _ANCHOR_WEIGHT * anchor, metrics
