"""The multilayer perceptron from which the graph networks are built."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.layers.layer_norm import LAYER_NORM_EPSILON, Condition, LayerNorm
from neuralwx.layers.linear import initial_kernel, keeping_products, matmul, widen

Activation = Callable[[Array], Array]
Arrays = list[Any]  # Weights may be NumPy's.

_FOLDED_ROWS = 2048  # Fewer are not worth the time to compile.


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
        activation: Activation = jax.nn.silu,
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
        if self.norm:
            return self._normalized(projected, *self.norm.affine(condition))
        return keeping_products(self._plain)(projected)

    def standardized(
        self, x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch output"]:
        """The output before its scale and offset, which no condition changes."""
        zeros = jnp.zeros_like(self.biases[-1][...])
        return self._normalized(self.project(0, x), zeros + 1, zeros)

    def _weights(self) -> tuple[Arrays, Arrays]:
        return [x[...] for x in self.kernels], [x[...] for x in self.biases]

    def _plain(self, projected: Array) -> Array:
        kernels, biases = self._weights()
        last = _products(self.activation, projected, kernels, biases)[-1]
        return (widen(last) + biases[-1]).astype(last.dtype)

    def _normalized(self, projected: Array, scale: Any, offset: Any) -> Array:
        kernels, biases = self._weights()
        # Centring the last layer's weights centres its output, at far less cost.
        kernels[-1] -= kernels[-1].mean(axis=-1, keepdims=True)
        biases[-1] -= biases[-1].mean()
        rows = projected.reshape(-1, projected.shape[-1])
        output = _with_norm(self.activation, rows, kernels, biases, scale, offset)
        return output.reshape(*projected.shape[:-1], len(scale))


def _products(
    activation: Activation, x: Array, kernels: Arrays, biases: Arrays
) -> list[Array]:
    """Of each layer, before its bias. The first is `x`."""
    products = [x]
    for kernel, bias in zip(kernels, biases[:-1], strict=True):
        hidden = activation(widen(products[-1]) + bias)
        products.append(matmul(hidden.astype(x.dtype), kernel))
    return products


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_norm(activation: Activation, *inputs: Any) -> Array:
    """The gradient is written out, to keep only products and make few passes over them."""
    return _forward(activation, *inputs)[0]


def _forward(
    activation: Activation,
    x: Array,
    kernels: Arrays,
    biases: Arrays,
    scale: Any,
    offset: Any,
) -> tuple[Array, Any]:
    products = _products(activation, x, kernels, biases)
    centred = widen(products[-1]) + biases[-1]
    gain = jax.lax.rsqrt(_sum_rows(centred**2) / len(scale) + LAYER_NORM_EPSILON)
    output = (centred * gain * scale + offset).astype(x.dtype)
    return output, (products, gain, kernels, biases, scale)


def _backward(activation: Activation, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    # Without the barriers, XLA works on all layers at once, and holds all their rows.
    kept, cotangent = jax.lax.optimization_barrier((kept, cotangent))
    (*products, last), gain, kernels, biases, scale = kept
    cotangent, standardized = widen(cotangent), (widen(last) + biases[-1]) * gain
    along = _sum_rows(cotangent * standardized * scale) / len(scale)
    change = ((cotangent * scale - standardized * along) * gain).astype(last.dtype)
    of_kernels: Arrays = []
    of_biases = [_sum_columns(change)]
    for x, kernel, bias in reversed(list(zip(products, kernels, biases, strict=False))):
        hidden, through_activation = jax.vjp(activation, widen(x) + bias)
        change, of_kernel = jax.vjp(matmul, hidden.astype(x.dtype), kernel)[1](change)
        change = through_activation(widen(change))[0].astype(x.dtype)
        of_kernels.insert(0, of_kernel)
        of_biases.insert(0, _sum_columns(change))
    of_norm = _sum_columns(cotangent * standardized), _sum_columns(cotangent)
    of_weights = jax.tree.map(
        lambda x: x.astype(scale.dtype), (of_kernels, of_biases, *of_norm)
    )
    return jax.lax.optimization_barrier((change, *of_weights))


_with_norm.defvjp(_forward, _backward)


def _sum_rows(x: Float[Array, "row width"]) -> Float[Array, "row 1"]:
    """On a CPU, XLA reduces several times slower than it adds or multiplies."""
    if jax.default_backend() != "cpu":
        return x.sum(axis=1, keepdims=True)
    first, *others = jnp.split(x, math.gcd(x.shape[1], 8), axis=1)
    folded = jax.lax.optimization_barrier(sum(others, first))
    return matmul(folded, jnp.ones((folded.shape[1], 1)))


def _sum_columns(x: Float[Array, "row width"]) -> Float[Array, " width"]:
    if jax.default_backend() != "cpu" or len(x) < _FOLDED_ROWS:
        return widen(x).sum(axis=0)
    rows, x = len(x) // 16, widen(x)
    parts, rest = [x[i * rows : (i + 1) * rows] for i in range(16)], x[16 * rows :]
    folded = jax.lax.optimization_barrier(sum(parts[1:], parts[0]))
    return folded.sum(axis=0) + rest.sum(axis=0)
