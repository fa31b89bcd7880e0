"""The fast layers against their textbook forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from neuralwx.layers.message_passing import Edges, Interaction
from neuralwx.training.state import Skeleton, weights_of


def plain_mlp(mlp, *inputs):
    x = jnp.concatenate(inputs, -1)
    x = x @ jnp.concatenate([k[...] for k in mlp.input_kernels]) + mlp.biases[0][...]
    for kernel, bias in zip(mlp.kernels, mlp.biases[1:], strict=True):
        x = jax.nn.silu(x) @ kernel[...] + bias[...]
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * mlp.norm.scale[...] + mlp.norm.offset[...]


def plain(layer, edges, latents, senders, receivers):
    sender, receiver = edges.senders[...], edges.receivers[...]
    messages = plain_mlp(layer.edge_mlp, latents, senders[sender], receivers[receiver])
    total = jnp.zeros_like(receivers).at[receiver].add(messages)
    return receivers + plain_mlp(layer.node_mlp, receivers, total), messages


def fast(layer, edges, latents, senders, receivers):
    return layer(edges, layer.project_edges(latents), senders, receivers)


@pytest.mark.parametrize("regular, hidden_layers", [(True, 1), (False, 1), (False, 2)])
@jax.enable_x64(True)
def test_outputs_and_gradients_equal_the_plain_form(regular, hidden_layers):
    rng = np.random.default_rng(0)
    receivers = np.arange(7).repeat(3) if regular else rng.integers(6, size=21)
    pairs = rng.permutation(np.stack([rng.integers(5, size=21), receivers], 1))
    edges = Edges(pairs, np.zeros((21, 1)), 7)
    layer = Interaction(8, hidden_layers=hidden_layers, rngs=nnx.Rngs(0))
    weights = {
        k: jnp.asarray(rng.normal(size=x.shape)) for k, x in weights_of(layer).items()
    }
    inputs = [jnp.asarray(rng.normal(size=(n, 8))) for n in (21, 5, 7)]

    def results(form):
        def total(weights, inputs):
            outputs = form(Skeleton.of(layer).bind(weights), edges, *inputs)
            return sum(jnp.sin(x).sum() for x in outputs), outputs

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(weights, inputs)

    assert (edges.degree == 3) == regular
    for ours, theirs in zip(
        *map(jax.tree.leaves, map(results, (fast, plain))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("receivers", [1, 2])
def test_bfloat16_sums_and_their_gradients_do_not_stall_at_256(receivers):
    edges = Edges(np.zeros((1000, 2), int), np.zeros((1000, 1)), receivers)
    ones = jnp.ones((1000, 1), jnp.bfloat16)
    assert edges.sum_to_receivers(ones)[0, 0] == 1000
    assert jax.vjp(edges.from_senders, ones[:1])[1](ones)[0] == 1000
