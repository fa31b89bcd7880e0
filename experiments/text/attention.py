"""Causal attention on cosines, with rotary positions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from neuralwx.layers.linear import precision_for, widen

Heads = Float[Array, "batch head token feature"]

# The least weight, exp(−2 · sharpness), must stay within the range of float32.
GREATEST_SHARPNESS = 20.0
_LONGEST_WAVE = 1000.0


def rotated(x: Heads, positions: Int[Array, " token"]) -> Heads:
    """Unit vectors, with each pair of features turned in proportion to the position.

    The product of a query and a key then depends on their distance (Su et al. 2021).
    """
    wide, half = widen(x), x.shape[-1] // 2
    unit = wide * jax.lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6)
    angles = positions[:, None] * _LONGEST_WAVE ** -(jnp.arange(half) / half)
    # Fused with what follows, the table would be computed again for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b = unit[..., :half], unit[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def causal_attention(
    queries: Heads,
    keys: Float[Array, "batch head key feature"],
    values: Float[Array, "batch head key feature"],
    positions: Int[Array, " token"],
    sharpness: float,
) -> Heads:
    """softmax(sharpness · q·k) v, over the keys up to each query's position.

    Queries and keys are unit vectors (Henry et al. 2020), so the softmax needs no
    maximum. Its division is made on the output, which is smaller than the weights.
    """
    precision = precision_for(queries)
    cosines = jnp.einsum("bhqf,bhkf->bhqk", queries, keys, precision=precision)
    is_seen = jnp.arange(keys.shape[2]) <= positions[:, None]
    weights = jnp.where(is_seen, jnp.exp(sharpness * (widen(cosines) - 1)), 0)
    total = jnp.einsum(
        "bhqk,bhkf->bhqf", weights.astype(values.dtype), values, precision=precision
    )
    return (total / weights.sum(axis=-1, keepdims=True)).astype(values.dtype)
