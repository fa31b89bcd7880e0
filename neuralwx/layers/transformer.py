"""Pre-norm transformer layers, around any form of attention."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.layer_norm import Condition, LayerNorm
from neuralwx.layers.linear import initial_kernel, keeping_products, matmul, widen

# (queries, keys, values) → outputs, each of shape (node, head, feature).
Attend = Callable[[Array, Array, Array], Array]
Nodes = Float[Array, "node width"]
# (the branch, 0 or 1, and its output) → what is added to the nodes, as after dropout.
Drop = Callable[[int, Array], Array]

# The variance of a unit normal that is truncated at ±2.
_TRUNCATED_VARIANCE = 0.7737


class TransformerLayer(nnx.Module):
    """x ← x + Attention(Norm(x)); x ← x + Linear(activation(Linear(Norm(x)))).

    Both branches start at zero. The other matrices start with variance 2/(depth·width).
    """

    def __init__(
        self,
        width: int,
        heads: int,
        feed_forward_width: int,
        *,
        depth: int,
        condition_width: int = 0,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        rngs: nnx.Rngs,
    ):
        fan_in = _TRUNCATED_VARIANCE * depth * width / 2
        self.heads, self.activation = heads, activation
        self.attention_norm = LayerNorm(width, condition_width, rngs=rngs)
        self.query_kernel = initial_kernel(width, width, fan_in, rngs)
        self.key_kernel = initial_kernel(width, width, fan_in, rngs)
        self.value_kernel = initial_kernel(width, width, fan_in, rngs)
        self.output_kernel = nnx.Param(jnp.zeros((width, width)))
        self.output_bias = nnx.Param(jnp.zeros(width))
        self.feed_forward_norm = LayerNorm(width, condition_width, rngs=rngs)
        self.up_kernel = initial_kernel(width, feed_forward_width, fan_in, rngs)
        self.up_bias = nnx.Param(jnp.zeros(feed_forward_width))
        self.down_kernel = nnx.Param(jnp.zeros((feed_forward_width, width)))
        self.down_bias = nnx.Param(jnp.zeros(width))

    def __call__(
        self,
        attend: Attend,
        x: Nodes,
        condition: Condition = None,
        drop: Drop = lambda branch, update: update,
    ) -> Nodes:
        attended = attend(*keeping_products(self._project)(x, condition))
        update = drop(0, matmul(attended.reshape(x.shape), self.output_kernel[...]))
        x = (widen(x) + update + self.output_bias[...]).astype(x.dtype)
        feed_forward = functools.partial(self._feed_forward, drop)
        return keeping_products(feed_forward)(x, condition)

    def _project(self, x: Nodes, condition: Condition) -> list[Array]:
        x = self.attention_norm(x, condition)
        return [
            matmul(x, kernel[...]).reshape(len(x), self.heads, -1)
            for kernel in (self.query_kernel, self.key_kernel, self.value_kernel)
        ]

    def _feed_forward(self, drop: Drop, x: Nodes, condition: Condition) -> Nodes:
        hidden = matmul(self.feed_forward_norm(x, condition), self.up_kernel[...])
        hidden = self.activation(widen(hidden) + self.up_bias[...]).astype(x.dtype)
        update = drop(1, matmul(hidden, self.down_kernel[...]))
        return (widen(x) + update + self.down_bias[...]).astype(x.dtype)
