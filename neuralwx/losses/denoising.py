"""GenCast's loss: the error of a denoiser, weighted so that every noise level counts alike."""

from collections.abc import Mapping

from jaxtyping import Array, Float

from neuralwx.data.task import Task
from neuralwx.losses.mse import area_mean, sum_over_variables
from neuralwx.metrics import Metrics


def denoising_loss(
    task: Task,
    variable_weights: Mapping[str, float],
    errors: Float[Array, "batch member channel latitude longitude"],
    levels: Float[Array, "batch member"],
) -> tuple[Float[Array, ""], Metrics]:
    """`weighted_mse` of normalised errors, times (σ² + 1)/σ². The metrics lack that factor."""
    squares = area_mean(task, errors**2)
    weighted = (1 + levels[..., None] ** -2) * squares
    loss, _ = sum_over_variables(task, variable_weights, weighted.mean(axis=1))
    return loss, sum_over_variables(task, variable_weights, squares.mean(axis=1))[1]
