"""The nodes of a graph shared among the `x` and `y` shards, and the halos between them.

An array with a row for each node holds shard after shard, each of the same size. Under
`on_shards` a device sees its own rows alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from neuralwx.parallel.mesh import manually

# In the mesh's order, which is the order in which `ppermute` numbers devices.
SPACE = ("x", "y")
BY_SHARD = PartitionSpec(SPACE)


class PerShard(nnx.Variable):
    """A constant whose first axis is split over `x` and `y`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    """Which of `count` shards has each node, and in which of its `size` slots."""

    owners: Int[np.ndarray, " node"]
    slots: Int[np.ndarray, " node"]
    count: int
    size: int

    @classmethod
    def of(cls, groups: Sequence[np.ndarray], spare: int = 0) -> Self:
        """From the nodes of each shard. Every shard gets at least `spare` empty slots."""
        order = np.argsort(np.concatenate(groups))
        lengths = list(map(len, groups))
        owners = np.repeat(np.arange(len(groups)), lengths)
        slots = np.concatenate(list(map(np.arange, lengths)))
        return cls(owners[order], slots[order], len(groups), max(lengths) + spare)

    def arrange(self, values: Any) -> np.ndarray:
        """Shard after shard, with zeros in the empty slots."""
        values = np.asarray(values)
        rows = np.zeros((self.count * self.size, *values.shape[1:]), values.dtype)
        rows[self.owners * self.size + self.slots] = values
        return rows


class Halo(nnx.Module):
    """Copies of the nodes that each shard needs and another has.

    They travel in rounds, in each of which a shard sends to at most one other. Large
    messages share a round, since all of a round's are padded to one length.
    """

    def __init__(self, partition: Partition, needed: Sequence[np.ndarray]):
        wanted = _wanted(partition, needed)
        self.rounds = _rounds(wanted)
        sent: list[list[np.ndarray]] = [[np.zeros(0, int)] for _ in needed]
        for pairs, length in self.rounds:
            targets = dict(pairs)
            for source, slots in enumerate(sent):
                nodes = wanted[targets.get(source, source)][source]
                slots.append(np.resize(partition.slots[nodes], length))
        self.sent = PerShard(np.block(sent).ravel().astype(np.int32))

    def locate(
        self, partition: Partition, needed: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Where each shard finds those nodes, among the rows that `extend` gives."""
        located = []
        for shard, by_source in enumerate(_wanted(partition, needed)):
            rows, first = partition.slots.copy(), partition.size
            for pairs, length in self.rounds:
                for source in (source for source, target in pairs if target == shard):
                    rows[by_source[source]] = first + np.arange(len(by_source[source]))
                first += length
            located.append(rows[needed[shard]])
        return located

    @property
    def size(self) -> int:
        return sum(length for _, length in self.rounds)

    def extend(self, own: Float[Array, "own width"]) -> Float[Array, "_ width"]:
        """A shard's own rows, and then the copies."""
        copies = (
            jax.lax.ppermute(rows, SPACE, pairs)
            for rows, pairs in self._by_round(own[self.sent[...]])
        )
        return jnp.concatenate([own, *copies])

    def fold(self, extended: Float[Array, "_ width"]) -> Float[Array, "own width"]:
        """The transpose of `extend`: each copy is added to its original."""
        own, copies = jnp.split(extended, [len(extended) - self.size])
        returned = (
            jax.lax.ppermute(rows, SPACE, [pair[::-1] for pair in pairs])
            for rows, pairs in self._by_round(copies)
        )
        return own.at[self.sent[...]].add(jnp.concatenate([own[:0], *returned]))

    def _by_round(self, rows: Array) -> list[tuple[Array, Any]]:
        ends = np.cumsum([length for _, length in self.rounds], dtype=int)
        pairs = [pairs for pairs, _ in self.rounds]
        return list(zip(jnp.split(rows, ends)[:-1], pairs, strict=True))


def _wanted(
    partition: Partition, needed: Sequence[np.ndarray]
) -> list[list[np.ndarray]]:
    """By the shard that needs them, and then by the other shard that has them."""
    shards = range(partition.count)
    return [
        [nodes[(owners == source) & (source != target)] for source in shards]
        for target, nodes in enumerate(map(np.unique, needed))
        for owners in [partition.owners[nodes]]
    ]


def _rounds(
    wanted: Sequence[Sequence[np.ndarray]],
) -> tuple[tuple[tuple[tuple[int, int], ...], int], ...]:
    """The (source, target) pairs of each round, and its length."""
    left, rounds = np.array([list(map(len, row)) for row in wanted]).T, []
    while left.any():
        matched = np.transpose(
            scipy.optimize.linear_sum_assignment(left**2, maximize=True)
        )
        matched = matched[left[*matched.T] > 0]
        rounds.append(
            (tuple(map(tuple, matched.tolist())), int(left[*matched.T].max()))
        )
        left[*matched.T] = 0
    return tuple(rounds)


def copy_to_shards(tree: PyTree) -> PyTree:
    """Each array as one row for each shard. Its gradient is summed over them here."""
    copy = functools.partial(jax.tree.map, lambda x: x[None])
    return manually(copy, PartitionSpec(), BY_SHARD)(tree)


def on_shards(
    function: Callable[..., Array], module: nnx.Module, rows: PyTree, shared: PyTree
) -> Array:
    """`function(module, rows, shared)` on each shard's rows, which gives rows.

    The module's `PerShard` constants and its cache are rows too.
    """
    graphdef, own, *rest = nnx.split(module, (PerShard, nnx.Cache), ...)

    def local(split: PyTree, whole: PyTree) -> Array:
        return function(nnx.merge(graphdef, split[0], *whole[0]), split[1], whole[1])

    whole = PartitionSpec()
    return manually(local, (BY_SHARD, whole), BY_SHARD)((own, rows), (rest, shared))
