"""Moving arrays between the hosts and a mesh that may span several of them."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from neuralwx.parallel.hosts import is_leader
from neuralwx.parallel.mesh import replicated
from neuralwx.parallel.partitions import BY_SHARD, PerShard


def shardings_of(tree: PyTree, mesh: Mesh) -> PyTree:
    """Replicated, but for `PerShard` constants."""

    def choose(node: Any) -> Any:
        spec = BY_SHARD if isinstance(node, PerShard) else PartitionSpec()
        return jax.tree.map(lambda _: NamedSharding(mesh, spec), node)

    return jax.tree.map(choose, tree, is_leaf=lambda x: isinstance(x, PerShard))


def spread_over_batch(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """On the first axis that `batch` divides. No shape depends on the mesh."""
    for axis, size in enumerate(shape):
        if size % mesh.shape["batch"] == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))
    return replicated(mesh)


def shapes_of(tree: PyTree, shardings: PyTree) -> PyTree:
    """What `place` would give, to trace with."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(_identity, tree),
        shardings,
    )


def place(tree: PyTree, shardings: PyTree) -> PyTree:
    """Arrays that every process has whole."""
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)
    # `device_put` would send every array to every host, to compare them.
    return jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(
            x.shape, sharding, x.__getitem__
        ),
        tree,
        shardings,
    )


def own_shards(mesh: Mesh, axis: str) -> np.ndarray:
    """The positions on `axis` at which this process has a device."""
    is_own = np.isin(mesh.device_ids, [device.id for device in mesh.local_devices])
    return np.unique(np.nonzero(is_own)[mesh.axis_names.index(axis)])


def fetch(tree: PyTree) -> PyTree:
    """Whole NumPy arrays, on every process. All must call it."""
    return jax.device_get(fetchable(tree))


def fetchable(tree: PyTree) -> PyTree:
    """Still on the devices, but such that any one process can fetch it. All must call it."""
    leaves = jax.tree.leaves(tree)
    if all(x.is_fully_addressable or x.is_fully_replicated for x in leaves):
        return tree
    return gathered(tree, leaves[0].sharding.mesh)


def gathered(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.jit(_identity, out_shardings=replicated(mesh))(tree)


def place_from_leader(tree: PyTree | None, like: PyTree) -> PyTree:
    """The leader's arrays, with the shardings of `like`."""
    return place(from_leader(tree, like), jax.tree.map(lambda x: x.sharding, like))


def from_leader(tree: PyTree | None, like: PyTree) -> PyTree:
    """The leader's arrays, bit for bit. The others need only their shapes and types."""
    if jax.process_count() == 1:
        return tree
    if not is_leader():
        tree = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)

    def to_words(x: np.ndarray) -> np.ndarray:
        return np.frombuffer(np.asarray(x).tobytes() + bytes(-x.nbytes % 4), np.uint32)

    def from_words(words: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.frombuffer(words.astype(np.uint32), x.dtype, x.size).reshape(x.shape)

    # The broadcast is a sum, which would turn −0 into 0.
    words = jax.tree.map(to_words, tree)
    # On a TPU pod the leader need not be the process whose index is 0.
    words = multihost_utils.broadcast_one_to_all(words, is_source=is_leader())
    return jax.tree.map(from_words, words, tree)


def _identity(tree: PyTree) -> PyTree:
    return tree
