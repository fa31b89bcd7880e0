"""A mesh cut into compact tiles, and the nodes within some hops of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.geometry.kept import kept


class Tiles(NamedTuple):
    """A short tile repeats its nodes. Spare keys are masked.

    Attributes:
      queries: the nodes of each tile.
      keys: the nodes that any of them reaches.
      mask: whether that key is reached by that query.
    """

    queries: Int[np.ndarray, "tile query"]
    keys: Int[np.ndarray, "tile key"]
    mask: Bool[np.ndarray, "tile key query"]


def bisect(points: Float[np.ndarray, "node 3"], parts: int) -> list[np.ndarray]:
    """The indices of compact groups, whose sizes differ by at most one."""

    def split(indices: np.ndarray, parts: int) -> list[np.ndarray]:
        if parts == 1:
            return [indices]
        centred = points[indices] - points[indices].mean(axis=0)
        longest = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        indices = indices[np.argsort(centred @ longest, kind="stable")]
        first = parts // 2
        cut = len(indices) * first // parts
        return split(indices[:cut], first) + split(indices[cut:], parts - first)

    return split(np.arange(len(points)), parts)


def hop_tiles(
    mesh: TriangleMesh,
    hops: int,
    groups: Sequence[np.ndarray],
    size: int,
    multiple: int,
) -> Tiles:
    """A tile of `size` queries for each group, which reach nodes up to `hops` edges away.

    The number of keys is rounded up to a `multiple`.
    """
    queries = np.stack([np.resize(group, size) for group in groups])
    keys, bits = _keys_and_bits(mesh, hops, queries, multiple)
    return Tiles(queries, keys, np.unpackbits(bits, axis=2, count=size).view(bool))


@kept
def _keys_and_bits(
    mesh: TriangleMesh, hops: int, queries: np.ndarray, multiple: int
) -> tuple[np.ndarray, np.ndarray]:
    table, reach = _neighbour_table(mesh), 1.001 * hops * mesh.longest_edge
    reached = [_reached(mesh.vertices, table, tile, hops, reach) for tile in queries]
    longest = -(-max(len(nodes) for nodes, _ in reached) // multiple) * multiple
    keys = np.stack([np.resize(nodes, longest) for nodes, _ in reached])
    padded = [np.pad(bits, [(0, longest - len(bits)), (0, 0)]) for _, bits in reached]
    return keys, np.stack(padded)


def _neighbour_table(mesh: TriangleMesh) -> Int[np.ndarray, "6 node"]:
    """The twelve nodes with five neighbours have themselves as the sixth."""
    senders, receivers = mesh.edges[np.argsort(mesh.edges[:, 1])].T
    table = np.tile(np.arange(len(mesh.vertices)), (6, 1))
    table[
        np.arange(len(senders)) - np.searchsorted(receivers, receivers), receivers
    ] = senders
    return table


def _reached(
    points: np.ndarray, table: np.ndarray, queries: np.ndarray, hops: int, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that the queries reach and, for each, a packed bit for every query."""
    distances = np.linalg.norm(points - points[queries].mean(axis=0), axis=1)
    near = np.flatnonzero(distances <= distances[queries].max() + reach)
    # All other nodes share one last row, which stays empty.
    rows = np.full(len(points), len(near))
    rows[near] = np.arange(len(near))
    own = np.zeros((len(near) + 1, -(-len(queries) // 64) * 64), bool)
    own[rows[queries], np.arange(len(queries))] = True
    bits, neighbours = np.packbits(own, axis=1).view(np.uint64), rows[table[:, near]]
    for _ in range(hops):
        bits[:-1] |= np.bitwise_or.reduce(bits.take(neighbours, axis=0))
    is_reached = np.flatnonzero(bits.any(axis=1))
    return near[is_reached], bits[is_reached].view(np.uint8)
