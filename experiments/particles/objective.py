"""The error of one step's accelerations, from inputs with random-walk noise."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from neuralwx.metrics import Mean, Metrics
from neuralwx.parallel.mesh import map_over

from .model import ParticleNetwork, State
from .scenes import Window
from .world import GIVEN, HISTORY

# Each has a capacity of its own, so that evaluating cannot change how an update rounds.
USES = ("training", "evaluation")


class Overflow(Exception):
    """Edges did not fit. It holds the use, and how many on average for an example."""


def random_walk(
    key: PRNGKeyArray, std: float, particles: int, axes: int
) -> Float[Array, "frame particle axis"]:
    """Noise for a window's positions, whose velocity takes steps of spread std/√6.

    The target has the noise of the present, so the true velocity leads to it: the
    network learns to undo noise in velocity, but not in position.
    """
    # With a key for each particle, its noise does not depend on the padding.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(particles))
    steps = jax.vmap(lambda key: jax.random.normal(key, (HISTORY, axes)), 0, 1)(keys)
    noise = (steps * std / GIVEN**0.5).cumsum(axis=0).cumsum(axis=0)
    return jnp.concatenate([jnp.zeros_like(noise[:1]), noise, noise[-1:]])


@dataclasses.dataclass(frozen=True)
class AccelerationLoss:
    """The mean square error in standard deviations, over all the batch's free particles.

    Attributes:
      capacity: edges that an example may have. If one has more, reading the metrics
        raises `Overflow`, so the trainer keeps nothing of that update.
      use: one of `USES`, which `Overflow` names.
    """

    capacity: int
    noise_std: float = 0.0
    use: str = "training"

    def __call__(
        self, model: ParticleNetwork, batch: Window, keys: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        errors, needed = map_over("batch", lambda *x: self._errors(model, *x))(
            batch, keys
        )
        count = model.world.is_free(batch.types).sum() * errors.shape[-1]
        standardized = errors / np.array(model.world.acceleration_std)
        # A step of semi-implicit Euler is v′ = v + a and x′ = x + v′, and the target
        # starts from the same x and v. In units of one frame, the three errors are one.
        error = Mean(jnp.sum(errors**2), count)
        excess = jnp.maximum(needed - self.capacity, 0).sum()
        total = jnp.sum(standardized**2)
        return total / jnp.maximum(count, 1), {
            "loss": Mean(total, count),
            "position_mse": error,
            "velocity_mse": error,
            "acceleration_mse": error,
            "edges": Mean(needed.sum(dtype=float), len(needed)),
            "dropped_edges": Mean(excess, len(needed), _REFUSALS[self.use]),
        }

    def _errors(
        self, model: ParticleNetwork, window: Window, key: PRNGKeyArray
    ) -> tuple[Float[Array, "particle axis"], Int[Array, ""]]:
        box, positions = model.world.box, jnp.asarray(window.positions)
        is_free = model.world.is_free(window.types)[:, None]
        if self.noise_std:
            noise = random_walk(key, self.noise_std, *positions.shape[1:])
            positions = box.wrap(positions + is_free * noise)
        velocities = box.velocities(positions)
        state = State(positions[-2], velocities[:-1])
        accelerations, needed = model(state, jnp.asarray(window.types), self.capacity)
        errors = accelerations - (velocities[-1] - velocities[-2])
        return jnp.where(is_free, errors, 0), needed


def _refuse_any(use: str, dropped: float) -> float:
    if dropped > 0:
        raise Overflow(use, dropped)
    return dropped


# Made once: a metric's function is part of its type, which must not change between calls.
_REFUSALS = {use: functools.partial(_refuse_any, use) for use in USES}
