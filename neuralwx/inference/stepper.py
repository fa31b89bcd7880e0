"""Running a simulator on arrays, one compiled step at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.models.simulator import Simulator, rollout, step_key
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.hosts import is_leader
from neuralwx.parallel.mesh import AXES, by_example, replicated
from neuralwx.parallel.placement import (
    from_leader,
    gathered,
    own_shards,
    place,
    shardings_of,
)
from neuralwx.training.state import Skeleton, Weights, fill_cache, weights_of

# An array for each member, stacked or not.
Rows = np.ndarray | Sequence[np.ndarray]
# For each member, the bytes of each array of its state.
StoredState = list[list[np.ndarray]]


class Step(NamedTuple):
    """After a step: the fields that are kept and, of all, the greatest size and the NaN.

    Attributes:
      fields: of each member, as they came from its device.
      state: on the leader, if it was asked for.
    """

    fields: list[Float[np.ndarray, "kept latitude longitude"]]
    peaks: Float[np.ndarray, "member channel"]
    gaps: Int[np.ndarray, "member channel"]
    state: StoredState | None = None


class Resumption(NamedTuple):
    """The state after so many steps. Only the leader need have it."""

    steps: int
    state: StoredState | None


class Selection(NamedTuple):
    """The channels to keep, by position, and the least value that each may have.

    Attributes:
      masked: those of the kept ones that are NaN where their mask is set.
    """

    positions: Int[np.ndarray | Array, " kept"]
    floors: Float[np.ndarray | Array, " kept"]
    masked: Int[np.ndarray | Array, " masked"]
    masks: Bool[np.ndarray | Array, "masked latitude longitude"]

    @classmethod
    def of(cls, task: Task, kept: Sequence[Channel]) -> "Selection":
        floors = [0 if c.variable in task.non_negative else -np.inf for c in kept]
        masks = {i: task.missing[c] for i, c in enumerate(kept) if c in task.missing}
        return cls(
            np.array([task.channels.index(c) for c in kept]),
            np.array(floors, np.float32),
            np.array(list(masks), int),
            np.array(list(masks.values()), bool).reshape(-1, *task.grid.shape),
        )

    def apply(self, fields: Array) -> Float[Array, "kept latitude longitude"]:
        kept = jnp.maximum(fields[self.positions], self.floors[:, None, None])
        holed = jnp.where(self.masks, jnp.nan, kept[self.masked])
        return kept.at[self.masked].set(holed).astype(jnp.float32)


class Stepper:
    """A model compiled for one step, with one member on each group of x × y devices.

    One program serves every start, lead and ensemble size.

    Args:
      model: already split, if `x` or `y` is above 1.

    Attributes:
      size: the members that run at once.
      own: those of them that this process has a device of.
      layout: `size`, `x` and `y`, on which the shape of a stored state depends.
    """

    def __init__(
        self,
        model: Simulator,
        devices: Sequence[Any],
        x: int = 1,
        y: int = 1,
        precision: str = "float32",
    ):
        self._mesh = mesh = Mesh(np.reshape(devices, (-1, 1, 1, x, y)), AXES)
        self.size, self.own = mesh.shape["batch"], own_shards(mesh, "batch")
        self.layout = [self.size, x, y]
        parts = Skeleton.of(model), weights_of(model)
        self._skeleton, self._weights = place(parts, shardings_of(parts, mesh))
        self._cached: Skeleton | None = None
        self._cache = jit(_cache, precision)
        self._encode = jit(_on_each(mesh, _encode))
        self._advance = jit(
            _on_each(mesh, _advance),
            precision,
            donate_argnums=1,
            out_shardings=(None, by_example(mesh)),
        )
        self._member = jit(_member, out_shardings=replicated(mesh))

    def fill_cache(self) -> None:
        cached = self._cache(self._skeleton, self._weights)
        constants = [*self._skeleton.constants, *cached.constants]
        self._cached = dataclasses.replace(cached, constants=constants)

    def run(
        self,
        frames: Rows,
        forcings: Iterator[Rows],
        keys: PRNGKeyArray,
        selection: Selection | None = None,
        resumption: Resumption | None = None,
        wants_state: Callable[[], bool] = lambda: False,
    ) -> Iterator[Step]:
        """Takes rows for the `own` members, and gives steps of them all.

        Args:
          forcings: the inputs', then those of each step that is still to be taken.
          wants_state: asked at each step. All processes must answer alike.
        """
        first = next(forcings)  # Unusable data says so before anything is compiled.
        if self._cached is None:
            self.fill_cache()
        model = self._cached, self._weights
        keys = self._placed(keys)
        state = self._encode(model, self._placed(frames), self._placed(first), keys)
        skipped = resumption.steps if resumption else 0
        if resumption:
            state = self._restored(resumption.state, state)
        del frames, resumption
        selections = jax.tree.map(
            lambda x: self._placed([x] * len(self.own)), selection
        )
        previous = None
        for done, forcing in enumerate(forcings, skipped):
            now, counts = map(self._placed, (forcing, np.full(len(self.own), done)))
            state, step = self._advance(model, state, now, keys, counts, selections)
            coming = jax.copy_to_host_async([self._local_parts(x) for x in step])
            if previous is not None:  # Fetched while the devices work on the next.
                yield _fetched(*previous)
            previous = coming, self._stored(state) if wants_state() else None
        assert previous is not None
        yield _fetched(*previous)

    def _local_parts(self, array: Array) -> list[Array]:
        """On one device each, since joining them on the host would copy them."""
        if not array.is_fully_addressable:
            array = gathered(array, self._mesh)
        parts = {x.index[0].start or 0: x.data for x in array.addressable_shards}
        return [parts[first] for first in sorted(parts)]

    def _stored(self, state: PyTree) -> StoredState:
        """A member at a time, so that no device has to hold them all."""
        stored = []
        for row in range(self.size):
            leaves = self._member(state, row)
            if is_leader():
                stored.append(
                    [np.ravel(x).view(np.uint8) for x in map(np.asarray, leaves)]
                )
        return stored

    def _restored(self, stored: StoredState | None, like: PyTree) -> PyTree:
        shapes, rows = jax.eval_shape(_member, like, 0), []
        for row in range(self.size):
            leaves = stored and [
                x.view(shape.dtype).reshape(shape.shape)
                for x, shape in zip(stored[row], shapes, strict=True)
            ]
            leaves = from_leader(leaves, shapes)
            if row in self.own:
                rows.append(leaves)

        def restore(old: Array, *parts: np.ndarray) -> Array:
            new = self._placed(parts)
            if _is_key(old):
                new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
            return jax.device_put(new, old.sharding)

        olds, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, map(restore, olds, *rows))

    def _placed(self, rows: Any) -> Array:
        """Each of the `own` rows goes straight to its devices."""

        def shard(index: Any) -> Any:
            return rows[np.searchsorted(self.own, index[0].start or 0)][None]

        shape = (self.size, *rows[0].shape)
        return jax.make_array_from_callback(shape, by_example(self._mesh), shard)


def member_keys(seed: int, starts: np.ndarray, members: np.ndarray) -> PRNGKeyArray:
    """A key for each pair of a start and a member's number."""
    minutes = starts.astype("datetime64[m]").astype(np.int64).astype(np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), minutes)
    return jax.vmap(jax.random.fold_in)(keys, members)


def _fetched(parts: list[list[Array]], state: StoredState | None) -> Step:
    fields, peaks, gaps = (
        [row for x in each for row in np.asarray(x)] for each in parts
    )
    return Step(fields, np.array(peaks), np.array(gaps), state)


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _member(state: PyTree, row: Any) -> list[Array]:
    """Its arrays, as a sum over the members: indexing would gather them all first."""

    def pick(x: Array) -> Array:
        x = jax.random.key_data(x) if _is_key(x) else x
        chosen = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) == row
        return x.sum(axis=0, where=chosen, dtype=x.dtype)

    return list(map(pick, jax.tree.leaves(state)))


def _on_each(mesh: Mesh, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def local(model: tuple[Skeleton, Weights], arguments: PyTree) -> PyTree:
        skeleton, weights = model
        result = function(
            skeleton.bind(weights), *jax.tree.map(lambda x: x[0], arguments)
        )
        return jax.tree.map(lambda x: x[None], result)

    whole, split = PartitionSpec(), PartitionSpec("batch")
    mapped = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(whole, split),
        out_specs=split,
        axis_names={"batch"} if mesh.size > mesh.shape["batch"] else set(AXES),
        check_vma=False,
    )

    def on_each(model: tuple[Skeleton, Weights], *arguments: PyTree) -> PyTree:
        return mapped(model, arguments)

    on_each.__name__ = function.__name__.strip("_")  # For logs and profiles.
    return on_each


def _cache(skeleton: Skeleton, weights: Weights) -> Skeleton:
    """With the cache as its only constant: any other would come back as a copy."""
    model = skeleton.bind(weights)
    fill_cache(model)
    return dataclasses.replace(
        Skeleton.of(model), constants=[nnx.state(model, nnx.Cache)]
    )


def _encode(
    model: Simulator, frames: Array, forcings: Array, key: PRNGKeyArray
) -> PyTree:
    return model.encode(frames, forcings, step_key(key, 0))


def _advance(
    model: Simulator,
    state: PyTree,
    forcings: Array,
    key: PRNGKeyArray,
    done: Array,
    selection: Selection | None,
) -> tuple[PyTree, tuple[Array, ...]]:
    state, (fields,) = rollout(model, state, forcings, key, done)
    checks = jnp.nanmax(abs(fields), axis=(1, 2)), jnp.isnan(fields).sum(axis=(1, 2))
    return state, (selection.apply(fields) if selection else fields, *checks)
