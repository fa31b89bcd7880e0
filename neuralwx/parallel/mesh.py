"""The device mesh, and mapping over its axes."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from neuralwx.errors import UserError

AXES = ("batch", "ensemble", "z", "x", "y")


def create_mesh(
    *,
    ensemble: int = 1,
    z: int = 1,
    x: int = 1,
    y: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """A mesh over `AXES`. The `batch` axis takes the devices that are left."""
    devices = jax.devices() if devices is None else devices
    shards = (ensemble, z, x, y)
    if min(shards) < 1 or len(devices) % math.prod(shards):
        given = {
            f"mesh.{k}": n for k, n in zip(AXES[1:], shards, strict=True) if n != 1
        }
        raise UserError(
            f"{' × '.join(given)} is {' × '.join(map(str, given.values()))}, "
            f"which must divide the number of devices, {len(devices)}."
        )
    shape = (len(devices) // math.prod(shards), *shards)
    return Mesh(arrange_devices(shape, devices), AXES)


def arrange_devices(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """The slow links, between TPU slices or GPU machines, go to the first axes."""
    slices = collections.Counter(getattr(x, "slice_index", 0) for x in devices)
    if len(slices) == 1 or len(set(slices.values())) > 1:
        devices = sorted(devices, key=lambda x: x.process_index)
        return mesh_utils.create_device_mesh(
            shape, devices, allow_split_physical_axes=True
        )
    between: list[int] = []
    for size in shape:
        between.append(math.gcd(size, len(slices) // math.prod(between)))
    return mesh_utils.create_hybrid_device_mesh(
        (np.array(shape) // between).tolist(),
        between,
        devices,
        allow_split_physical_axes=True,
    )


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_example(mesh: Mesh) -> NamedSharding:
    """Splits the leading axis over `batch`."""
    return NamedSharding(mesh, PartitionSpec("batch"))


def sharded_on(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """While a function is traced: the mesh that `constrain` and `map_over` go by."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def constrain(x: Any, *axes: str | tuple[str, ...]) -> Any:
    """Splits the last dimensions of `x` over mesh axes, where it has such dimensions."""
    if not _split_axes():
        return x
    last = zip(x.shape[::-1], axes[::-1], strict=False)
    spec = [axis if size > 1 else None for size, axis in last][::-1]
    free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(spec))
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*free, *spec))


def map_over(axis: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` over the leading axis of every argument, which lies on mesh axis `axis`."""

    def mapped(*arguments: Any) -> Any:
        if len(jax.tree.leaves(arguments)[0]) == 1:
            # Batched gathers and scatters are slower than plain ones, even at size 1.
            single = function(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: x[None], single)
        if axis not in _split_axes():
            return jax.vmap(function)(*arguments)
        return jax.vmap(
            lambda *each: jax.tree.map(constrain, function(*each)), spmd_axis_name=axis
        )(*arguments)

    return mapped


def on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the mesh from `function`, as a kernel that the compiler cannot split needs.

    Under `map_over`, a device takes its own examples and members, one after another.
    """
    function = jax.custom_batching.sequential_vmap(function)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not mesh.auto_axes:
        return function
    return manually(function, PartitionSpec(), PartitionSpec())


def manually(function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    """`shard_map` over all the axes that are still the compiler's to partition."""
    return jax.shard_map(
        function,
        in_specs=inputs,
        out_specs=outputs,
        axis_names=set(jax.sharding.get_abstract_mesh().auto_axes),
        check_vma=False,
    )


def _split_axes() -> list[str]:
    """Those that the compiler partitions over: not one that `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]
