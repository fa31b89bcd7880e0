"""The objective of a diffusion model: to take the noise off one step's true outputs."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from neuralwx.data.task import Task
from neuralwx.data.windows import Window
from neuralwx.losses.denoising import denoising_loss
from neuralwx.metrics import Metrics
from neuralwx.models.gencast import GenCast
from neuralwx.weather.rollouts import map_members, trajectories, without_some_frames
from neuralwx.weather.scores import Scores

# As `config.loss`, this chooses the objective.
DENOISING = "denoising"


@dataclasses.dataclass(frozen=True, eq=False)
class DenoisingObjective:
    """Each of `members` draws its own level and noise. `scores` are of sampled forecasts."""

    task: Task
    variable_weights: Mapping[str, float]
    members: int = 1
    scores: Scores | None = None

    def __call__(
        self, model: GenCast, batch: Window, keys: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        def member(window: Window, key: PRNGKeyArray) -> tuple[Array, Array]:
            level_key, noise_key, key = jax.random.split(key, 3)
            past, future = jnp.split(window.forcings, [len(window.inputs)])
            state = model.encode(jnp.asarray(window.inputs), past, key)
            clean = model.normalization.target(state, jnp.asarray(window.targets[0]))
            level = model.options.training_level(level_key)
            denoise = model.denoiser(model.network(state, future[0], key))
            return denoise(clean + level * model.noise(noise_key), level) - clean, level

        if self.scores is None:
            batch = without_some_frames(self.task, batch, keys)
        errors, levels = map_members(member, batch, keys, self.members)
        loss, metrics = denoising_loss(self.task, self.variable_weights, errors, levels)
        if self.scores:
            forecasts = trajectories(
                model, batch, keys, self.members, model.decode, False
            )
            metrics = {**metrics, **self.scores(forecasts, jnp.asarray(batch.targets))}
        return loss, metrics
