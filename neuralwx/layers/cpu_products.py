"""Matrix products that reach a CPU's bfloat16 units, in both passes.

XLA uses those only for row-major factors and a float32 result. Any other product is
computed in float32, at half the rate.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Rows that are transposed at once, so that they stay in the cache.
_BLOCK = 768


@jax.custom_vjp
def bfloat16_product(
    x: Float[Array, "row input"], weights: Float[Array, "input output"]
) -> Float[Array, "row output"]:
    """The weights, and so their gradient, are float32."""
    return _forward(x, weights)[0]


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, weights).astype(x.dtype), (x, weights)


def _backward(inputs: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    x, weights = inputs

    def add_block(index: Array, total: Array) -> Array:
        first, second = (
            jax.lax.dynamic_slice_in_dim(each, index * _BLOCK, _BLOCK)
            for each in (x, change)
        )
        return total + _product(_transposed(first), second)

    blocks = (len(x) - 1) // _BLOCK
    total = _product(_transposed(x[blocks * _BLOCK :]), change[blocks * _BLOCK :])
    if blocks:
        total = jax.lax.fori_loop(0, blocks, add_block, total)
    return _product(change, _transposed(weights)).astype(x.dtype), total


bfloat16_product.defvjp(_forward, _backward)


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y.astype(x.dtype), preferred_element_type=jnp.float32)


def _transposed(x: Array) -> Array:
    """Flat behind a barrier, or only its layout would change."""
    return jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
