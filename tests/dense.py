"""Attention over a whole mesh at once, as the paper defines it."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse


def within_hops(mesh, hops):
    adjacency = scipy.sparse.coo_array((np.ones(len(mesh.edges)), tuple(mesh.edges.T)))
    return (
        scipy.sparse.csgraph.shortest_path(adjacency.tocsr(), unweighted=True) <= hops
    )


def dense_attention(mask, queries, keys, values):
    logits = jnp.einsum("qhf,khf->hqk", queries, keys) / queries.shape[-1] ** 0.5
    return jnp.einsum("hqk,khf->qhf", jax.nn.softmax(logits, where=mask), values)


def attention_errors(attention, mesh, hops, dtype, features=16, members=2):
    """Of the output and the three gradients, against float64 on the CPU; relative to the largest."""
    shape = (4, *filter(None, [members]), len(mesh.vertices), 2, features)
    inputs = np.random.default_rng(0).normal(size=shape).astype(jnp.dtype(dtype))
    mask = within_hops(mesh, hops)

    def results(form, inputs):
        @jax.jit
        def run(cotangent, *inputs):
            output, pull_back = jax.vjp(jax.vmap(form) if members else form, *inputs)
            return output, *pull_back(cotangent)

        return np.array(run(*inputs), np.float64)

    ours = results(attention, inputs)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = results(lambda *x: dense_attention(mask, *x), inputs.astype(np.float64))
    return [abs(a - b).max() / abs(b).max() for a, b in zip(ours, exact, strict=True)]
