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
from neuralwx.parallel.mesh import replicated
from neuralwx.training.state import Skeleton, Weights, fill_cache, weights_of


class Step(NamedTuple):
    """After a step: the fields that are kept and, of all, the greatest size and the NaN."""

    fields: Float[np.ndarray, "device kept latitude longitude"]
    peaks: Float[np.ndarray, "device channel"]
    gaps: Int[np.ndarray, "device channel"]


class Selection(NamedTuple):
    """The channels to keep, by position, and the least value that each may have."""

    positions: Int[np.ndarray | Array, " kept"]
    floors: Float[np.ndarray | Array, " kept"]


class Stepper:
    """A model compiled for one step, with one member on each device.

    One program serves every start, lead and ensemble size.
    """

    def __init__(self, model: Simulator, devices: Sequence[Any]):
        mesh = Mesh(np.array(devices), ("member",))
        self.size = mesh.size
        parts = Skeleton.of(model), weights_of(model)
        self._skeleton, self._weights = jax.device_put(parts, replicated(mesh))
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
        """Every array leads with the device. `forcings` gives the inputs', then each step's."""
        first = next(forcings)  # Unusable data says so before anything is compiled.
        if self._cached is None:
            self.fill_cache()
        model = self._cached, self._weights
        state = self._encode(model, frames, first, keys)
        selections = jax.tree.map(lambda x: np.tile(x, (self.size, 1)), selection)
        previous = None
        for done, forcing in enumerate(forcings):
            counts = np.full(self.size, done)
            state, step = self._advance(model, state, forcing, keys, counts, selections)
            if previous is not None:  # Fetched while the devices work on the next.
                yield Step(*jax.device_get(previous))
            previous = jax.copy_to_host_async(step)
        yield Step(*jax.device_get(previous))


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

    whole, split = PartitionSpec(), PartitionSpec("member")
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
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
