"""Attention of each mesh node to those within some hops, at a cost linear in the nodes.

The mesh is cut into compact tiles. A tile attends densely to the gathered union of its
nodes' keys, under a mask. The backward pass computes each tile's weights again, so no
array grows with nodes × keys except the mask.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.geometry.tiles import bisect, hop_tiles
from neuralwx.layers.attention_kernels import FUSED_BLOCK, Kernel, choose_kernel
from neuralwx.layers.linear import widen
from neuralwx.layers.message_passing import Constant, extended, gather
from neuralwx.parallel.mesh import on_each_device
from neuralwx.parallel.partitions import Halo, Partition, PerShard

# Queries in a tile, what its keys are a multiple of, and tiles taken at once. A CPU's
# tile must stay in its cache, and an accelerator needs much work in each launch.
_CPU_LAYOUT, _ACCELERATOR_LAYOUT = (96, 16, 1), (FUSED_BLOCK, FUSED_BLOCK, 16)

Heads = Float[Array, "node head feature"]


class HopAttention(nnx.Module):
    """softmax(q·k/√features)·v, over the nodes that are at most `hops` edges away."""

    def __init__(self, mesh: TriangleMesh, hops: int, shards: Partition | None = None):
        self.platform, self.hops = jax.default_backend(), hops
        size, multiple, most = (
            _CPU_LAYOUT if self.platform == "cpu" else _ACCELERATOR_LAYOUT
        )
        nodes = shards or Partition.of([np.arange(len(mesh.vertices))])
        needed = math.ceil(np.bincount(nodes.owners).max() / size)
        rounds = math.ceil(needed / most)
        count = rounds * math.ceil(needed / rounds)
        groups = [
            own[group]
            for shard in range(nodes.count)
            for own in [np.flatnonzero(nodes.owners == shard)]
            for group in bisect(mesh.vertices[own].astype(np.float64), count)
        ]
        tiles = hop_tiles(mesh, hops, groups, size, multiple)
        # Nodes are stored tile by tile, so that those gathered together lie together.
        slots = np.unique(tiles.queries, return_index=True)[1] % (count * size)
        tiled = dataclasses.replace(nodes, slots=slots, size=count * size)
        needed_keys = np.split(tiles.keys, nodes.count)
        halo = Halo(tiled, needed_keys)
        tiles = tiles._replace(
            queries=nodes.slots[tiles.queries],
            keys=np.concatenate(halo.locate(tiled, needed_keys)),
        )

        def store(x: np.ndarray) -> nnx.Variable:
            return PerShard(x) if shards else Constant(jnp.asarray(x))

        self.halo = halo if shards else None
        self.slots = store(nodes.arrange(slots))
        self.queries, self.keys, self.mask = (
            store(x.reshape(nodes.count * rounds, -1, *x.shape[1:])) for x in tiles
        )

    def __call__(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        if self.halo is None:
            return self._through_tiles(queries, keys, values)
        # A halo can be several times the shard, so the backward pass fetches it again.
        return jax.checkpoint(lambda *x: self._through_tiles(*x))(queries, keys, values)

    def _through_tiles(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        nodes, heads, features = queries.shape

        def by_tile(x: Heads) -> Float[Array, "round tile query width"]:
            return gather(x.reshape(nodes, -1), self.queries[...])

        def by_head(x: Heads) -> Float[Array, "row feature"]:
            """A row for each head and slot, so that one gather gives the kernels' layout."""
            rows = extended(by_tile(x).reshape(-1, heads * features), self.halo)
            return (
                rows.reshape(-1, heads, features).swapaxes(0, 1).reshape(-1, features)
            )

        tiled = by_tile(queries * features**-0.5)
        tiled = tiled.reshape(*tiled.shape[:-1], heads, features).swapaxes(2, 3)
        sources = by_head(keys), by_head(values)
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
