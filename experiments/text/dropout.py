"""Dropout whose random bits cost next to nothing."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def dropout(
    x: Float[Array, "*shape"], rate: float, seeds: UInt32[Array, " example"]
) -> Float[Array, "*shape"]:
    """Zeroes the share `rate` of `x`, whose first axis holds the examples one after another.

    An element's bits are MurmurHash3's finaliser, of its place and its example's seed.
    Unlike `jax.random`, that fuses with its neighbours on a CPU, and needs no stored mask.
    """
    places = jnp.arange(x.size // len(seeds), dtype=jnp.uint32)
    bits = seeds[:, None] + places * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    is_kept = bits >= jnp.uint32(int(rate * 2**32))
    return jnp.where(is_kept.reshape(x.shape), x * (1 / (1 - rate)), 0)
