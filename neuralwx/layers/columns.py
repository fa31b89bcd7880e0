"""Networks that act on each column alone, with channels first (Kochkov et al. 2024)."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.cpu_schedules import by_meridian
from neuralwx.layers.linear import initial_kernel, precision_for


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, rngs: nnx.Rngs):
        self.kernel = initial_kernel(inputs, outputs, inputs, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(
        self, x: Float[Array, "input *point"]
    ) -> Float[Array, "output *point"]:
        kernel = self.kernel[...].astype(x.dtype).T
        y = jnp.tensordot(kernel, x, 1, precision=precision_for(x))
        if self.bias is None:
            return y
        return y + self.bias[...].astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))


class Perceptron(nnx.Module):
    """Linear layers from each of `widths` to the next, with GELU between."""

    def __init__(self, widths: Sequence[int], *, bias: bool = True, rngs: nnx.Rngs):
        self.layers = nnx.List(
            [Linear(*pair, bias=bias, rngs=rngs) for pair in itertools.pairwise(widths)]
        )

    def __call__(
        self, x: Float[Array, "input *point"]
    ) -> Float[Array, "output *point"]:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.gelu(x) if index else x)
        return x


class ResidualNetwork(nnx.Module):
    """A linear embedding, residual blocks of four layers, and a read-out without bias."""

    def __init__(
        self,
        inputs: int,
        width: int,
        outputs: int,
        *,
        blocks: int,
        output_layers: int = 1,
        rngs: nnx.Rngs,
    ):
        self.embedding = Linear(inputs, width, rngs=rngs)
        self.blocks = nnx.List(
            [Perceptron([width] * 5, rngs=rngs) for _ in range(blocks)]
        )
        self.output = Perceptron(
            [*[width] * output_layers, outputs], bias=False, rngs=rngs
        )

    def __call__(
        self, x: Float[Array, "input *point"]
    ) -> Float[Array, "output *point"]:
        x = self.embedding(x)
        for block in self.blocks:
            x += block(x)
        return self.output(x)


class VerticalConvolution(nnx.Module):
    """Five convolutions of five levels each, padded with zeros, with GELU between."""

    SPAN = 5

    def __init__(self, inputs: int, width: int, outputs: int, *, rngs: nnx.Rngs):
        widths = itertools.pairwise([inputs, *[width] * 4, outputs])
        self.layers = nnx.List([Linear(self.SPAN * a, b, rngs=rngs) for a, b in widths])

    def __call__(
        self, x: Float[Array, "input level longitude latitude"]
    ) -> Float[Array, "output level longitude latitude"]:
        return by_meridian(self._convolve, x)

    def _convolve(self, x: Array) -> Array:
        # Not `lax.conv`, whose gradient on a CPU is far slower in a loop.
        levels, margin = x.shape[1], self.SPAN // 2
        for index, layer in enumerate(self.layers):
            x = jax.nn.gelu(x) if index else x
            x = jnp.pad(x, [(0, 0), (margin, margin), *[(0, 0)] * (x.ndim - 2)])
            x = layer(jnp.concatenate([x[:, k : k + levels] for k in range(self.SPAN)]))
        return x
