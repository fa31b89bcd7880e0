"""The multilayer perceptron from which the graph networks are built."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.layer_norm import (
    LAYER_NORM_EPSILON,
    Condition,
    LayerNorm,
    standardize,
)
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
        if self.norm and self.activation is jax.nn.relu:
            rows = projected.reshape(-1, projected.shape[-1])
            output = _rectified(rows, *self._layers(), *affine)
            return output.reshape(*projected.shape[:-1], -1)
        return keeping_products(self._finish)(projected, *affine)

    def standardized(
        self, x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch output"]:
        """The output before its scale and offset, which no condition changes."""
        return keeping_products(self._finish)(self.project(0, x), 1, 0)

    def _layers(self) -> tuple[list[Array], list[Array]]:
        kernels = [kernel[...] for kernel in self.kernels]
        biases = [bias[...] for bias in self.biases]
        if self.norm:
            # Centring the last layer's weights centres its output, at far less cost.
            kernels[-1] -= kernels[-1].mean(axis=-1, keepdims=True)
            biases[-1] -= biases[-1].mean()
        return kernels, biases

    def _finish(self, projected: Array, scale: Array, offset: Array) -> Array:
        dtype, (kernels, biases) = projected.dtype, self._layers()
        x = widen(projected) + biases[0]
        for kernel, bias in zip(kernels, biases[1:], strict=True):
            x = widen(matmul(self.activation(x).astype(dtype), kernel)) + bias
        return (standardize(x) * scale + offset if self.norm else x).astype(dtype)


@jax.custom_vjp
def _rectified(
    projected: Array,
    kernels: list[Array],
    biases: list[Array],
    scale: Array,
    offset: Array,
) -> Array:
    """`MLP.finish` with ReLU and a centred last layer, in few passes over the rows.

    ReLU's slope can be read off its output, so the gradient computes nothing again.
    """
    return _rectified_forward(projected, kernels, biases, scale, offset)[0]


def _rectified_forward(
    x: Array, kernels: list[Array], biases: list[Array], scale: Array, offset: Array
) -> tuple[Array, Any]:
    hidden = []
    for kernel, bias in zip(kernels, biases[:-1], strict=True):
        hidden.append(jnp.maximum(widen(x) + bias, 0).astype(x.dtype))
        x = matmul(hidden[-1], kernel)
    centred = widen(x) + biases[-1]
    # On a CPU, XLA sums along a row several times slower than it adds or multiplies.
    parts = jnp.split(centred**2, math.gcd(len(scale), 8), axis=1)
    squares = jax.lax.optimization_barrier(sum(parts[1:], parts[0]))
    variance = matmul(squares, jnp.ones((squares.shape[1], 1))) / len(scale)
    gain = jax.lax.rsqrt(variance + LAYER_NORM_EPSILON)
    output = (centred * gain * scale + offset).astype(x.dtype)
    return output, (hidden, x, gain, kernels, biases[-1], scale)


def _rectified_backward(kept: Any, cotangent: Array) -> tuple[Any, ...]:
    # Without the barriers, XLA works on all layers at once, and holds all their rows.
    kept, cotangent = jax.lax.optimization_barrier((kept, cotangent))
    hidden, x, gain, kernels, bias, scale = kept
    cotangent, standardized = widen(cotangent), (widen(x) + bias) * gain
    products = cotangent * standardized
    along = matmul(products, scale[:, None]) / len(scale)
    change = (cotangent * scale - standardized * along) * gain
    of_kernels, of_biases = [], [change.sum(axis=0)]
    for kernel, inputs in zip(kernels[::-1], hidden[::-1], strict=True):
        of_kernels.append(matmul(inputs.T, change))
        change = jnp.where(inputs > 0, matmul(change.astype(x.dtype), kernel.T), 0)
        of_biases.append(widen(change).sum(axis=0))
    of_weights = of_kernels[::-1], of_biases[::-1], products.sum(0), cotangent.sum(0)
    of_weights = jax.tree.map(lambda x: x.astype(scale.dtype), of_weights)
    return jax.lax.optimization_barrier((change, *of_weights))


_rectified.defvjp(_rectified_forward, _rectified_backward)
