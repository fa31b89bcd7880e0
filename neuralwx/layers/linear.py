"""Matrix products in the working precision, and their first weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.cpu_products import bfloat16_product

_DRAW = 2**16


def widen(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32, for sums: in bfloat16, a thousand ones add up to 256."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def precision_for(x: Array) -> jax.lax.Precision | None:
    """Accelerators would otherwise round float32 operands."""
    return None if x.dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST


def initial_kernel(rows: int, columns: int, fan_in: float, rngs: nnx.Rngs) -> nnx.Param:
    """Normal, of spread 1/√fan_in before it is truncated at twice that."""
    # Drawing compiles slowly for each new shape, so few shapes are drawn.
    count = -(-rows * columns // _DRAW) * _DRAW
    values = jax.random.truncated_normal(rngs.params(), -2, 2, (count,)) / fan_in**0.5
    return nnx.Param(values[: rows * columns].reshape(rows, columns))


def matmul(
    x: Float[Array, "*batch input"], weights: Float[Array, "input output"]
) -> Float[Array, "*batch output"]:
    """In the precision of `x`."""
    if x.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        rows = bfloat16_product(x.reshape(-1, x.shape[-1]), weights.astype(jnp.float32))
        return rows.reshape(*x.shape[:-1], -1)
    return jnp.matmul(x, weights.astype(x.dtype), precision=precision_for(x))


def keeping_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """Elementwise results are cheaper to compute again than to keep for the gradient."""
    products = jax.checkpoint_policies.dots_saveable
    # JAX caches a trace by the function's identity, and a method's outlives its weights.
    return jax.checkpoint(lambda *arguments: function(*arguments), policy=products)
