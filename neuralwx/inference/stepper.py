"""Running a simulator on arrays, one compiled step at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from neuralwx.models.simulator import Simulator, rollout, step_key
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import AXES, by_example
from neuralwx.parallel.placement import fetch, own_shards, place, shardings_of
from neuralwx.training.state import Skeleton, Weights, fill_cache, weights_of


class Step(NamedTuple):
    """After a step: the fields that are kept and, of all, the greatest size and the NaN."""

    fields: Float[np.ndarray, "member kept latitude longitude"]
    peaks: Float[np.ndarray, "member channel"]
    gaps: Int[np.ndarray, "member channel"]


class Selection(NamedTuple):
    """The channels to keep, by position, and the least value that each may have."""

    positions: Int[np.ndarray | Array, " kept"]
    floors: Float[np.ndarray | Array, " kept"]


class Stepper:
    """A model compiled for one step, with one member on each group of x × y devices.

    One program serves every start, lead and ensemble size.

    Args:
      model: already split, if `x` or `y` is above 1.

    Attributes:
      size: the members that run at once.
      own: those of them that this process has a device of.
    """

    def __init__(
        self, model: Simulator, devices: Sequence[Any], x: int = 1, y: int = 1
    ):
        self._mesh = mesh = Mesh(np.reshape(devices, (-1, 1, 1, x, y)), AXES)
        self.size, self.own = mesh.shape["batch"], own_shards(mesh, "batch")
        parts = Skeleton.of(model), weights_of(model)
        self._skeleton, self._weights = place(parts, shardings_of(parts, mesh))
        self._cached: Skeleton | None = None
        self._cache = jit(_cache)
        self._encode = jit(_on_each(mesh, _encode))
        self._advance = jit(_on_each(mesh, _advance), donate_argnums=1)

    def fill_cache(self) -> None:
        cached = self._cache(self._skeleton, self._weights)
        constants = [*self._skeleton.constants, *cached.constants]
        self._cached = dataclasses.replace(cached, constants=constants)

    def run(
        self,
        frames: np.ndarray,
        forcings: Iterator[np.ndarray],
        keys: PRNGKeyArray,
        selection: Selection | None = None,
    ) -> Iterator[Step]:
        """Takes arrays that lead with the `own` members, and gives steps of them all.

        `forcings` gives the inputs', then each step's.
        """
        first = next(forcings)  # Unusable data says so before anything is compiled.
        if self._cached is None:
            self.fill_cache()
        model = self._cached, self._weights
        keys = self._placed(keys)
        state = self._encode(model, self._placed(frames), self._placed(first), keys)
        selections = jax.tree.map(
            lambda x: self._placed(np.tile(x, (len(self.own), 1))), selection
        )
        previous = None
        for done, forcing in enumerate(forcings):
            forcing, counts = map(self._placed, (forcing, np.full(len(self.own), done)))
            state, step = self._advance(model, state, forcing, keys, counts, selections)
            if previous is not None:  # Fetched while the devices work on the next.
                yield Step(*fetch(previous))
            previous = jax.copy_to_host_async(step)
        yield Step(*fetch(previous))

    def _placed(self, rows: Any) -> Any:
        if len(self._mesh.local_devices) == self._mesh.size:
            return rows

        def shard(index: Any) -> Any:
            first = np.searchsorted(self.own, index[0].start or 0)
            return rows[first : first + 1]

        shape = (self.size, *rows.shape[1:])
        return jax.make_array_from_callback(shape, by_example(self._mesh), shard)


def member_keys(seed: int, starts: np.ndarray, members: np.ndarray) -> PRNGKeyArray:
    """A key for each pair of a start and a member's number."""
    minutes = starts.astype("datetime64[m]").astype(np.int64).astype(np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), minutes)
    return jax.vmap(jax.random.fold_in)(keys, members)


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
    return lambda model, *arguments: mapped(model, arguments)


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
    if selection:
        fields = jnp.maximum(
            fields[selection.positions], selection.floors[:, None, None]
        )
    return state, (fields, *checks)
