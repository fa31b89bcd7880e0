"""Noise levels, preconditioning and the sampler of Karras et al. (2022), for unit variance."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from neuralwx.errors import UserError

# (noisy values, noise level σ) → an estimate
Denoiser = Callable[[Array, Array], Array]


def level_at(quantile: Any, least: float, most: float, rho: float) -> Any:
    """(least^1/ρ + u·(most^1/ρ − least^1/ρ))^ρ."""
    low, high = least ** (1 / rho), most ** (1 / rho)
    return (low + quantile * (high - low)) ** rho


def preconditioned(network: Denoiser) -> Denoiser:
    """D(z, σ) = z/(σ² + 1) + σ/√(σ² + 1)·F(z/√(σ² + 1), σ)."""

    def denoise(noisy: Array, level: Array) -> Array:
        shrink = jax.lax.rsqrt(level**2 + 1)
        outputs = network(shrink * noisy, level).astype(noisy.dtype)
        return shrink**2 * noisy + level * shrink * outputs

    return denoise


class _Call(NamedTuple):
    """One call of the denoiser: x ← ratio·z + (1 − ratio)·D(x, level)."""

    begins: bool  # a step of the solver, from z = x
    churn: float  # the noise that is first added to x
    level: float
    ratio: float


@dataclasses.dataclass(frozen=True)
class DiffusionOptions:
    """The defaults are GenCast's.

    Attributes:
      noise_levels: N, of the sampler, which calls the network 2N − 1 times.
      min_noise, max_noise, rho: its levels are `level_at` evenly spaced quantiles.
      churn: the noise that it adds again, spread over the N levels, as a share of each.
      churn_min_noise, churn_max_noise: the levels that are churned; 0 is no limit.
      churn_inflation: multiplies that noise.
      training_min_noise, training_max_noise, training_rho: a training example's level
        is `level_at` a random quantile.
    """

    noise_levels: int = 20
    min_noise: float = 0.03
    max_noise: float = 80.0
    rho: float = 7.0
    churn: float = 2.5
    churn_min_noise: float = 0.75
    churn_max_noise: float = 0.0
    churn_inflation: float = 1.05
    training_min_noise: float = 0.02
    training_max_noise: float = 88.0
    training_rho: float = 7.0

    def __post_init__(self) -> None:
        for prefix in ("", "training_"):
            least, most, rho = (
                getattr(self, prefix + x) for x in ("min_noise", "max_noise", "rho")
            )
            if not (0 < least <= most < math.inf and rho > 0):
                raise UserError(
                    f"model.{prefix}min_noise must be from above 0 to model.{prefix}max_noise, "
                    f"and model.{prefix}rho positive."
                )
        if self.noise_levels < 1:
            raise UserError("model.noise_levels must be at least 1.")
        for name in ("churn", "churn_min_noise", "churn_max_noise", "churn_inflation"):
            if not getattr(self, name) >= 0:
                raise UserError(f"model.{name} must be at least 0.")

    @property
    def levels(self) -> np.ndarray:
        """From the greatest to the least."""
        quantiles = np.linspace(1, 0, self.noise_levels)
        return level_at(quantiles, self.min_noise, self.max_noise, self.rho)

    def training_level(self, key: PRNGKeyArray) -> Array:
        bounds = self.training_min_noise, self.training_max_noise
        return level_at(jax.random.uniform(key), *bounds, self.training_rho)


def sample(
    options: DiffusionOptions,
    denoise: Denoiser,
    noise: Callable[[PRNGKeyArray], Array],
    key: PRNGKeyArray,
) -> Array:
    """DPM-Solver++ 2S (Lu et al. 2022) with churn, as one loop that holds the network once."""

    def call(
        state: tuple[Array, Array], inputs: tuple[Any, PRNGKeyArray]
    ) -> tuple[Any, None]:
        (z, x), (each, key) = state, inputs
        x = jax.lax.cond(each.churn > 0, lambda: x + each.churn * noise(key), lambda: x)
        z = jnp.where(each.begins, x, z)
        return (z, each.ratio * z + (1 - each.ratio) * denoise(x, each.level)), None

    calls = _calls(options)
    keys = jax.random.split(key, len(calls) + 1)
    start = options.max_noise * noise(keys[0])
    table = _Call(*np.array(calls, start.dtype).T)
    (_, result), _ = jax.lax.scan(call, (start, start), (table, keys[1:]))
    return result


def _calls(options: DiffusionOptions) -> list[_Call]:
    calls, levels = [], options.levels
    gamma = min(options.churn / options.noise_levels, math.sqrt(2) - 1)
    for level, following in zip(levels, [*levels[1:], 0.0], strict=True):
        churns = (
            options.churn_min_noise <= level <= (options.churn_max_noise or math.inf)
        )
        raised = level * (1 + gamma * churns)
        churn = options.churn_inflation * math.sqrt(raised**2 - level**2)
        middle = math.sqrt(raised * following)
        calls.append(_Call(True, churn, raised, middle / raised))
        if following:
            calls.append(_Call(False, 0.0, middle, following / raised))
    return calls
