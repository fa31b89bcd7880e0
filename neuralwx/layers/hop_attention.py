"""Attention of each mesh node to those within some hops, at a cost linear in the nodes.

The mesh is cut into compact tiles. A tile attends densely to the gathered union of its
nodes' keys, under a mask. The backward pass computes each tile's weights again, so no
array grows with nodes × keys except the mask.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.geometry.tiles import hop_tiles
from neuralwx.layers.attention_kernels import FUSED_BLOCK, Kernel, choose_kernel
from neuralwx.layers.linear import widen
from neuralwx.layers.message_passing import Constant, gather
from neuralwx.parallel.mesh import on_each_device

# Queries in a tile, what its keys are a multiple of, and tiles taken at once. A CPU's
# tile must stay in its cache, and an accelerator needs much work in each launch.
_CPU_LAYOUT, _ACCELERATOR_LAYOUT = (96, 16, 1), (FUSED_BLOCK, FUSED_BLOCK, 16)

Heads = Float[Array, "node head feature"]


class HopAttention(nnx.Module):
    """softmax(q·k/√features)·v, over the nodes that are at most `hops` edges away."""

    def __init__(self, mesh: TriangleMesh, hops: int):
        self.platform = jax.default_backend()
        size, multiple, most = (
            _CPU_LAYOUT if self.platform == "cpu" else _ACCELERATOR_LAYOUT
        )
        needed = math.ceil(len(mesh.vertices) / size)
        rounds = math.ceil(needed / most)
        tiles = hop_tiles(
            mesh, hops, rounds * math.ceil(needed / rounds), size, multiple
        )
        # Nodes are stored tile by tile, so that those gathered together lie together.
        slots = np.unique(tiles.queries, return_index=True)[1]
        self.slots = Constant(jnp.asarray(slots))
        self.queries, self.keys, self.mask = (
            Constant(jnp.asarray(x.reshape(rounds, -1, *x.shape[1:])))
            for x in tiles._replace(keys=slots[tiles.keys])
        )

    def __call__(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        nodes, heads, features = queries.shape

        def by_tile(x: Heads) -> Float[Array, "round tile query head feature"]:
            rows = gather(x.reshape(nodes, -1), self.queries[...])
            return rows.reshape(*rows.shape[:-1], heads, features)

        tiled = by_tile(queries * features**-0.5).swapaxes(2, 3)
        # A row for each head and slot, so that one gather gives the kernels' layout.
        sources = tuple(
            jnp.moveaxis(by_tile(x), 3, 0).reshape(-1, features) for x in (keys, values)
        )
        kernel = choose_kernel(self.platform, queries)
        outputs = _attend(kernel, tiled, sources, self.keys[...], self.mask[...])
        outputs = outputs.swapaxes(2, 3).reshape(-1, heads * features)
        return gather(outputs, self.slots[...]).reshape(queries.shape)


Pair = tuple[Array, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    kernel: Kernel, queries: Array, sources: Pair, nodes: Array, mask: Array
) -> Array:
    return on_each_device(functools.partial(_forward, kernel))(
        queries, sources, nodes, mask
    )


def _forward(
    kernel: Kernel, queries: Array, sources: Pair, nodes: Array, mask: Array
) -> Array:
    def tiles(inputs: tuple[Array, Array, Array]) -> Array:
        queries, nodes, mask = inputs
        rows = _rows(nodes, queries, sources)
        return kernel(queries, *(gather(x, rows) for x in sources), mask)

    return jax.lax.map(tiles, (queries, nodes, mask))


def _backward(
    kernel: Kernel,
    cotangents: Array,
    queries: Array,
    sources: Pair,
    nodes: Array,
    mask: Array,
) -> tuple[Array, Pair]:
    """Differentiating the loop itself would add up a whole mesh of zeros for each tile."""

    def tiles(totals: Pair, inputs: tuple[Array, ...]) -> tuple[Pair, Array]:
        cotangents, queries, nodes, mask = inputs
        rows = _rows(nodes, queries, sources)
        gathered = (gather(x, rows) for x in sources)
        _, pull_back = jax.vjp(lambda *x: kernel(*x, mask), queries, *gathered)
        of_queries, *of_gathered = pull_back(cotangents)
        totals = tuple(
            total.at[rows].add(
                widen(x), mode="promise_in_bounds", wrap_negative_indices=False
            )
            for total, x in zip(totals, of_gathered, strict=True)
        )
        return totals, of_queries

    zeros = tuple(widen(jnp.zeros_like(x)) for x in sources)
    totals, of_queries = jax.lax.scan(tiles, zeros, (cotangents, queries, nodes, mask))
    return of_queries, tuple(x.astype(queries.dtype) for x in totals)


def _rows(nodes: Array, queries: Array, sources: Pair) -> Array:
    heads = queries.shape[1]
    rows = nodes[:, None] + len(sources[0]) // heads * jnp.arange(heads)[:, None]
    # Fused into a gather, this sum would be repeated for every element.
    return jax.lax.optimization_barrier(rows)


_attend.defvjp(
    lambda kernel, *inputs: (_attend(kernel, *inputs), inputs),
    lambda kernel, inputs, cotangents: (
        *on_each_device(functools.partial(_backward, kernel))(cotangents, *inputs),
        None,
        None,
    ),
)
