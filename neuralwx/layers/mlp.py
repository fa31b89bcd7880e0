"""The multilayer perceptron from which the graph networks are built."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.layer_norm import Condition, LayerNorm, standardize
from neuralwx.layers.linear import initial_kernel, keeping_products, matmul, widen


class MLP(nnx.Module):
    """LayerNorm(Linear(activation(Linear([x₁, x₂, …])))), in its inputs' precision.

    The first matrix is kept as one block for each input. Nothing is concatenated, and
    a caller can `project` an input where it is small, on nodes rather than edges, and
    `finish` the sum of the projections.
    """

    def __init__(
        self,
        input_widths: Sequence[int],
        width: int,
        *,
        hidden_layers: int = 1,
        output_width: int | None = None,
        activation: Callable[[Array], Array] = jax.nn.silu,
        layer_norm: bool = True,
        condition_width: int = 0,
        rngs: nnx.Rngs,
    ):
        widths = [width] * hidden_layers + [output_width or width]
        self.activation = activation
        self.input_kernels = nnx.List(
            [initial_kernel(n, width, sum(input_widths), rngs) for n in input_widths]
        )
        self.kernels = nnx.List(
            [initial_kernel(width, n, width, rngs) for n in widths[1:]]
        )
        self.biases = nnx.List([nnx.Param(jnp.zeros(n)) for n in widths])
        self.norm = (
            LayerNorm(widths[-1], condition_width, rngs=rngs) if layer_norm else None
        )

    def __call__(
        self, *inputs: Float[Array, "*#batch _"], condition: Condition = None
    ) -> Float[Array, "*batch output"]:
        first, *others = (self.project(index, x) for index, x in enumerate(inputs))
        return self.finish(sum(others, first), condition)

    def project(
        self, index: int, x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch width"]:
        """Input number `index`, through its block of the first matrix."""
        return matmul(x, self.input_kernels[index][...])

    def finish(
        self, projected: Float[Array, "*batch width"], condition: Condition = None
    ) -> Float[Array, "*batch output"]:
        """The output, given the sum of all the projections."""
        affine = self.norm.affine(condition) if self.norm else (1, 0)
        return keeping_products(self._finish)(projected, *affine)

    def standardized(
        self, x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch output"]:
        """The output before its scale and offset, which no condition changes."""
        return keeping_products(self._finish)(self.project(0, x), 1, 0)

    def _finish(self, projected: Array, scale: Array, offset: Array) -> Array:
        dtype = projected.dtype
        kernels = [kernel[...] for kernel in self.kernels]
        biases = [bias[...] for bias in self.biases]
        if self.norm:
            # Centring the last layer's weights centres its output, at far less cost.
            kernels[-1] -= kernels[-1].mean(axis=-1, keepdims=True)
            biases[-1] -= biases[-1].mean()
        x = widen(projected) + biases[0]
        for kernel, bias in zip(kernels, biases[1:], strict=True):
            x = widen(matmul(self.activation(x).astype(dtype), kernel)) + bias
        return (standardize(x) * scale + offset if self.norm else x).astype(dtype)
