"""Schedules for fields on the sphere that suit a CPU. They change no value.

They stand aside on accelerators, and where fields are sharded in space.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

_CACHED_VALUES = 2**18


def stored(x: Array) -> Array:
    """`x`, computed once and row by row before anything reads it.

    XLA would fuse the work into every transposition or reshape that follows, where it
    is repeated and not vectorised. Joining the leading axes fixes the order in memory.
    """
    if not _applies():
        return x
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def by_meridian(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of columns on (..., longitude, latitude), in pieces that stay in cache.

    The gradient computes each piece again, which is quicker than fetching it.
    """
    if not _applies() or x.size < _CACHED_VALUES:
        return function(x)
    piece = jax.checkpoint(lambda x: function(x), prevent_cse=False)
    return jnp.moveaxis(jax.lax.map(piece, stored(jnp.moveaxis(x, -2, 0))), 0, -2)


def by_point(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of columns, with longitude and latitude as one axis.

    A weight's gradient that sums over two axes would first transpose its inputs.
    """
    if not _applies():
        return function(x)
    y = function(x.reshape(*x.shape[:-2], -1))
    return y.reshape(*y.shape[:-1], *x.shape[-2:])


def _applies() -> bool:
    shards = jax.sharding.get_abstract_mesh().shape
    is_whole = all(shards.get(axis, 1) == 1 for axis in "zxy")
    return is_whole and jax.default_backend() == "cpu"
