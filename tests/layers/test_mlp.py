import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from synthetic import random_weights

from neuralwx.layers.linear import matmul
from neuralwx.layers.mlp import MLP
from neuralwx.parallel.compilation import jit
from neuralwx.training.state import Skeleton


def plain(weights, x, activation):
    x = x @ weights["input_kernels/0"] + weights["biases/0"]
    for i in range(2):
        x = activation(x) @ weights[f"kernels/{i}"] + weights[f"biases/{i + 1}"]
    return jax.nn.standardize(x) * weights["norm/scale"] + weights["norm/offset"]


@pytest.mark.parametrize("activation, rows", [(jax.nn.silu, 2051), (jax.nn.relu, 5)])
def test_the_written_gradient_is_that_of_the_plain_form(activation, rows):
    mlp = MLP([3], 12, hidden_layers=2, activation=activation, rngs=nnx.Rngs(0))
    skeleton, weights = Skeleton.of(mlp), jax.device_put(random_weights(mlp))
    rng = np.random.default_rng(0)
    x, change = (jnp.float32(rng.standard_normal((rows, n))) for n in (3, 12))

    def both_passes(function):
        output, pull_back = jax.vjp(function, weights, x)
        return output, pull_back(change)

    ours = jit(lambda: both_passes(lambda w, x: skeleton.bind(w)(x)))()
    exact = jit(lambda: both_passes(lambda w, x: plain(w, x, activation)))()
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4 * abs(b).max())


@pytest.mark.parametrize("rows", [3, 768, 1540])
def test_bfloat16_products_are_exact_on_small_whole_numbers(rows):
    rng = np.random.default_rng(0)
    x, weights, change = (
        rng.integers(-3, 4, shape).astype(np.float32)
        for shape in ((rows, 5), (5, 7), (rows, 7))
    )

    def both_passes(x, weights, change):
        output, pull_back = jax.vjp(matmul, x.astype(jnp.bfloat16), weights)
        return output, *pull_back(change.astype(jnp.bfloat16))

    ours = jit(both_passes, "bfloat16")(x, weights, change)
    exact = x @ weights, change @ weights.T, x.T @ change
    for a, b in zip(ours, exact, strict=True):
        np.testing.assert_array_equal(np.float32(a), b)
