"""Layer normalisation, whose scale and offset may follow a conditioning vector."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.linear import initial_kernel, matmul, widen

LAYER_NORM_EPSILON = 1e-5
FIRST_SPREAD = 1e-8

Condition = Float[Array, " condition"] | None


class LayerNorm(nnx.Module):
    """(x − mean)/std · (scale + s) + offset + o, with [s, o] linear in the condition."""

    def __init__(self, width: int, condition_width: int = 0, *, rngs: nnx.Rngs):
        self.scale = nnx.Param(jnp.ones(width))
        self.offset = nnx.Param(jnp.zeros(width))
        self.condition_kernel = (
            initial_kernel(condition_width, 2 * width, FIRST_SPREAD**-2, rngs)
            if condition_width
            else None
        )

    def affine(
        self, condition: Condition
    ) -> tuple[Float[Array, " width"], Float[Array, " width"]]:
        """The whole scale and offset."""
        if self.condition_kernel is None:
            return self.scale[...], self.offset[...]
        assert condition is not None
        scale, offset = jnp.split(matmul(condition, self.condition_kernel[...]), 2)
        return self.scale[...] + scale, self.offset[...] + offset

    def __call__(
        self, x: Float[Array, "*batch width"], condition: Condition = None
    ) -> Float[Array, "*batch width"]:
        scale, offset = self.affine(condition)
        centred = widen(x) - widen(x).mean(axis=-1, keepdims=True)
        variance = jnp.mean(centred * centred, axis=-1, keepdims=True)
        standardized = centred * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON)
        return (standardized * scale + offset).astype(x.dtype)
