"""GraphCast's loss: squared error, weighted by area, pressure and variable."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neuralwx.data.channels import by_variable
from neuralwx.data.task import Task
from neuralwx.geometry.grids import Grid, latitude_weights
from neuralwx.metrics import Mean, Metrics


def errors(
    predictions: Float[Array, "batch member lead channel latitude longitude"],
    targets: Float[Array, "batch lead channel latitude longitude"],
) -> Float[Array, "batch member lead channel latitude longitude"]:
    """Prediction less target, and 0 where the target is missing."""
    return jnp.where(jnp.isnan(targets[:, None]), 0, predictions - targets[:, None])


def scaled_errors(task: Task, predictions: Array, targets: Array) -> Array:
    """`errors` in units of σ_Δ, or of σ for a field that is no input."""
    scales = task.error_scales.astype(predictions.dtype)[:, None, None]
    return errors(predictions, targets) / scales


def area_mean(
    task: Task, fields: Float[Array, "*batch latitude longitude"]
) -> Float[Array, "*batch"]:
    return grid_mean(task.grid, fields)


def grid_mean(
    grid: Grid, fields: Float[Array, "*batch latitude longitude"]
) -> Float[Array, "*batch"]:
    weights = latitude_weights(grid.latitude).astype(fields.dtype)
    return (fields.mean(axis=-1) * weights).mean(axis=-1)


def sum_over_variables(
    task: Task, weights: Mapping[str, float], losses: Float[Array, "batch channel"]
) -> tuple[Float[Array, ""], Metrics]:
    """Σ w_v · (mean over levels, by pressure), and each variable's loss without its w_v."""
    totals = losses.sum(axis=0) * task.level_weights.astype(losses.dtype)
    each = {
        name: totals[np.array(positions)].sum()
        for name, positions in by_variable(task.channels).items()
    }
    loss = sum(weights.get(name, 1.0) * total for name, total in each.items()) / len(
        losses
    )
    return jnp.asarray(loss), {
        f"loss/{name}": Mean(total, jnp.asarray(len(losses)))
        for name, total in each.items()
    }


def weighted_mse(
    task: Task,
    variable_weights: Mapping[str, float],
    predictions: Float[Array, "batch member lead channel latitude longitude"],
    targets: Float[Array, "batch lead channel latitude longitude"],
) -> tuple[Float[Array, ""], Metrics]:
    """In units of σ_Δ, and averaged over examples, members and leads."""
    squares = area_mean(task, scaled_errors(task, predictions, targets) ** 2)
    return sum_over_variables(task, variable_weights, squares.mean(axis=(1, 2)))
