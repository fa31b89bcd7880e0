"""Linear interpolation along columns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def interpolate(
    targets: Float[Array | np.ndarray, "target *#column"],
    levels: Float[Array | np.ndarray, "level *#column"],
    values: Float[Array | np.ndarray, "level *#column"],
    *,
    extrapolate: bool,
) -> Float[Array, "target *#column"]:
    """From ascending `levels`. Beyond the ends, values are held or go on in a line.

    It is a sum of one clipped ramp for each interval: a search and a gather would be
    slow, and so would the scatter of their gradient.
    """
    targets, levels, values = map(jnp.asarray, (targets, levels, values))
    lower, upper = np.zeros(len(levels) - 1), np.ones(len(levels) - 1)
    if extrapolate:
        lower[0], upper[-1] = -np.inf, np.inf

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_ramp(total: Array, interval: tuple[Array, ...]) -> tuple[Array, None]:
        start, length, rise, *limits = interval
        return total + rise * jnp.clip((targets - start) / length, *limits), None

    lengths, rises = jnp.diff(levels, axis=0), jnp.diff(values, axis=0)
    first = values[0] + jnp.zeros_like(targets - levels[0])
    limits = (x.astype(first.dtype) for x in (lower, upper))
    return jax.lax.scan(add_ramp, first, (levels[:-1], lengths, rises, *limits))[0]
