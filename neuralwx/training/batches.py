"""From a source to batches on the mesh. A process reads only what its devices need."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, PyTree

from neuralwx.errors import UserError
from neuralwx.parallel.blocks import Blocks
from neuralwx.parallel.hosts import together
from neuralwx.parallel.placement import own_shards
from neuralwx.storage import patiently
from neuralwx.training.stages import MapSource, Objective, Source

_THREADS = 8
# Batches are read ahead as far as both of these allow on a device, and always by one.
_BATCHES_AHEAD, _BYTES_AHEAD = 4, 2**28
# Examples tried in place of an unusable one, before the source is given up.
_STAND_INS = 64

Indices = Int[np.ndarray, " example"]


class Batch(NamedTuple):
    """Attributes:
    attempts: for each example, how many were unusable before the one that is there.
    read_on: starts on later batches. Call it once the devices have been given this one,
      since waking the readers can hold up the calling thread for milliseconds.
    """

    arrays: PyTree
    attempts: Indices
    read_on: Callable[[], None] = lambda: None


def bytes_on_a_device(arrays: PyTree) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def batches_ahead(batch: PyTree) -> int:
    fitting = _BYTES_AHEAD // (bytes_on_a_device(batch) or 1)
    return min(max(fitting, 1), _BATCHES_AHEAD)


def blocks_of(source: Source, mesh: Mesh) -> Blocks | None:
    x, y = mesh.shape["x"], mesh.shape["y"]
    if x * y > 1 and isinstance(source, MapSource):
        return Blocks(source.map_shape, x, y)
    return None


def without_padding(objective: Objective, source: Source, mesh: Mesh) -> Objective:
    """The objective, for batches as a `Feeder` gives them."""
    if (blocks := blocks_of(source, mesh)) is None:
        return objective
    return lambda model, batch, keys: objective(
        model, jax.tree.map(blocks.crop, batch), keys
    )


class Feeder:
    """Examples lie on `batch`. Maps lie on `y` and `x`, padded to equal blocks.

    An unusable example gives way to another, which depends on its index alone.
    """

    def __init__(self, source: Source, mesh: Mesh, batch_size: int):
        self._whole = self._source = source
        self._mesh, self._size = mesh, batch_size
        self._uses_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        positions = np.arange(batch_size).reshape(mesh.shape["batch"], -1)
        self._own = positions[own_shards(mesh, "batch")].ravel()
        self._blocks = blocks_of(source, mesh)
        if self._blocks:
            assert isinstance(source, MapSource)
            self._box = [
                range(shards[0] * size, (shards[-1] + 1) * size)
                for axis, size in zip("yx", self._blocks.block_shape, strict=True)
                for shards in [own_shards(mesh, axis)]
            ]
            # A process whose blocks are all padding reads one row, which nothing uses.
            self._source = source.within(
                *(
                    slice(min(own.start, size - 1), min(own.stop, size))
                    for own, size in zip(self._box, source.map_shape, strict=True)
                )
            )

    def shapes(self) -> PyTree:
        """Of a batch, with its shardings. Of maps, it reads a single point."""
        source = self._whole
        if isinstance(source, MapSource):
            source = source.within(slice(1), slice(1))
        return jax.tree.map(self._shape_of, _usable(source, 0, 0)[0])

    def batches(self, order: Iterable[Indices]) -> Generator[Batch, None, None]:
        """Read, stacked and put on the devices in the background. Close it when done."""
        order, ahead = iter(order), 1
        pending: collections.deque[tuple[Indices, Future[Batch]]] = collections.deque()
        with _threads(_THREADS) as readers, _threads(_BATCHES_AHEAD) as loaders:

            def load(indices: Indices, attempts: Indices) -> Future[Batch]:
                return loaders.submit(self._load, readers, indices, attempts)

            def read_ahead() -> None:
                for indices in itertools.islice(order, max(ahead - len(pending), 0)):
                    pending.append((indices, load(indices, np.zeros_like(indices))))

            read_ahead()
            while pending:
                indices, future = pending.popleft()
                attempts, is_agreed = _agree(future)
                while not is_agreed:
                    attempts, is_agreed = _agree(future := load(indices, attempts))
                arrays = future.result().arrays
                ahead = batches_ahead(arrays)
                yield Batch(arrays, attempts, read_ahead)
                read_ahead()

    def _load(self, readers: Executor, indices: Indices, attempts: Indices) -> Batch:
        examples, made = zip(
            *readers.map(
                functools.partial(_usable, self._source),
                indices[self._own],
                attempts[self._own],
            ),
            strict=True,
        )
        attempts = np.full(self._size, -1)
        attempts[self._own] = made
        with jax.enable_x64(self._uses_x64):  # The setting is a thread's own.
            return Batch(jax.tree.map(self._place, *examples), attempts)

    def _shape_of(self, example: Any) -> jax.ShapeDtypeStruct:
        shape, axes = np.shape(example), ["batch"]
        if isinstance(self._whole, MapSource):
            blocks = self._blocks or Blocks(self._whole.map_shape)
            shape = (*shape[:-2], *blocks.padded_shape)
        if self._blocks:
            axes += [*[None] * (len(shape) - 2), "y", "x"]  # type: ignore[list-item]
        return jax.ShapeDtypeStruct(
            (self._size, *shape),
            jax.dtypes.canonicalize_dtype(np.asarray(example).dtype),
            sharding=NamedSharding(self._mesh, PartitionSpec(*axes)),
        )

    def _place(self, *examples: Any) -> jax.Array:
        whole = self._shape_of(examples[0])

        def shard(index: Any) -> np.ndarray:
            rows = np.searchsorted(self._own, np.arange(self._size)[index[0]])
            parts = [self._block(examples[row], index) for row in rows]
            stacked = np.stack(parts) if len(parts) > 1 else np.asarray(parts[0])[None]
            return stacked.astype(whole.dtype, copy=False)

        return jax.make_array_from_callback(whole.shape, whole.sharding, shard)

    def _block(self, maps: np.ndarray, index: tuple[slice, ...]) -> np.ndarray:
        if not self._blocks:
            return maps
        rows, columns = self._blocks.block_shape
        top, left = (
            (each.start or 0) - own.start
            for each, own in zip(index[-2:], self._box, strict=True)
        )
        part = maps[..., top : top + rows, left : left + columns]
        block = np.zeros((*part.shape[:-2], rows, columns), part.dtype)
        block[..., : part.shape[-2], : part.shape[-1]] = part
        return block


def _usable(source: Source, index: int, first_attempt: int) -> tuple[PyTree, int]:
    def candidates() -> Iterator[int]:
        yield index
        count = len(source)
        rng = np.random.default_rng(index)
        yield from rng.choice(count, min(count, _STAND_INS), replace=False)

    for attempt, each in enumerate(candidates()):
        if attempt >= first_attempt:
            example = patiently(
                functools.partial(source.__getitem__, int(each)), "the data"
            )
            if example is not None:
                return example, attempt
    raise UserError(
        f"Example {index} is unusable, as are all that were tried in its place. "
        "Look for missing values in the data."
    )


def _agree(future: Future[Batch]) -> tuple[Indices, bool]:
    """The furthest attempt at each example, and whether all who hold it made that one.

    A hole in one part of a map is seen only by the processes that read that part.
    """
    votes = np.array(together(lambda: future.result().attempts.tolist()))
    furthest = votes.max(axis=0)
    return furthest, bool(((votes == furthest) | (votes < 0)).all())


@contextlib.contextmanager
def _threads(count: int) -> Iterator[Executor]:
    executor = ThreadPoolExecutor(count)
    try:
        yield executor
    finally:
        executor.shutdown(wait=False)
