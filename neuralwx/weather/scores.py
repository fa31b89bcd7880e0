"""The verification scores that training logs, computed on the device."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.losses.ensemble import kernel_score
from neuralwx.losses.mse import area_mean, errors
from neuralwx.metrics import Mean, Metrics


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """RMSE and, of an ensemble, fair CRPS and the unbiased ratio of spread to skill."""

    task: Task
    channels: tuple[Channel, ...]
    steps: tuple[int, ...]

    def __call__(self, predictions: Array, targets: Array) -> Metrics:
        members = predictions.shape[1]
        leads = np.array(self.steps)[:, None] - 1
        channels = np.array([self.task.channels.index(c) for c in self.channels])
        targets = targets[:, leads, channels]
        error = errors(predictions[:, :, leads, channels], targets)

        def total(fields: Array) -> Array:
            return area_mean(self.task, fields).sum(axis=0)

        area = total(jnp.isfinite(targets).astype(targets.dtype))
        squares = total(error.mean(axis=1) ** 2)
        scores = {"rmse": Mean(squares, area, np.sqrt)}
        if members > 1:
            variance = total(error.var(axis=1, ddof=1))
            scores["crps"] = Mean(total(kernel_score(error)), area)
            scores["spread_skill"] = Mean(
                variance, squares - variance / members, np.sqrt
            )
        return {
            f"{name}/{channel}/{format_duration(step * self.task.step)}": Mean(
                mean.total[i, j], mean.weight[i, j], mean.then
            )
            for name, mean in scores.items()
            for j, channel in enumerate(self.channels)
            for i, step in enumerate(self.steps)
        }
