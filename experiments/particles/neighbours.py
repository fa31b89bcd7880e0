"""The pairs of particles within a radius, found on the device with a cell list."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .world import PADDING, Box, World

# Cells are a little wider than the radius, so that rounding hides no neighbour.
_CELL_WIDTH = 1.01
_MOST_CELLS = 2**30


class Neighbours(NamedTuple):
    """Edges sorted by receiver. Unused ones join the slot after the last particle.

    Attributes:
      needed: the true number of edges. If the list is shorter, it must not be used.
    """

    senders: Int[Array, " edge"]
    receivers: Int[Array, " edge"]
    needed: Int[Array, ""]


def find_neighbours(
    box: Box,
    radius: float,
    positions: Float[Array, "particle axis"],
    is_present: Bool[Array, " particle"],
    capacity: int,
) -> Neighbours:
    """Every ordered pair nearer than `radius`, with each particle and itself.

    The particles are sorted by cell, and round k looks at the kth of each nearby cell.
    There are as many rounds as the fullest cell needs, so a cell cannot overflow.
    """
    count = len(positions)
    is_present &= jnp.isfinite(positions).all(axis=-1)
    own, nearby = _cells(box, radius, positions)
    own, order = jax.lax.sort_key_val(
        jnp.where(is_present, own, _MOST_CELLS), jnp.arange(count, dtype=jnp.int32)
    )
    first, last = jnp.searchsorted(own, jnp.stack([nearby, nearby + 1]))
    sizes = jnp.where(is_present[:, None], last - first, 0)

    def candidates(rank: Array) -> tuple[Array, Array]:
        others = order[jnp.minimum(first + rank, count - 1)]
        offsets = box.displacement(positions[:, None], positions[others])
        return others, (rank < sizes) & (jnp.sum(offsets**2, axis=-1) < radius**2)

    def add_degrees(rank: Array, degrees: Array) -> Array:
        return degrees + candidates(rank)[1].sum(axis=1, dtype=jnp.int32)

    def add_senders(rank: Array, filled: tuple[Array, Array]) -> tuple[Array, Array]:
        senders, cursors = filled
        others, is_near = candidates(rank)
        taken = jnp.cumsum(is_near, axis=1, dtype=jnp.int32)
        slots = jnp.where(is_near, cursors[:, None] + taken - 1, capacity)
        return senders.at[slots].set(others, mode="drop"), cursors + taken[:, -1]

    rounds, unused = sizes.max(), jnp.full(capacity, count, jnp.int32)
    degrees = jax.lax.fori_loop(0, rounds, add_degrees, jnp.zeros(count, jnp.int32))
    ends = jnp.cumsum(degrees, dtype=jnp.int32)
    senders, _ = jax.lax.fori_loop(0, rounds, add_senders, (unused, ends - degrees))
    receivers = jnp.cumsum(jnp.zeros_like(unused).at[ends].add(1, mode="drop"))
    return Neighbours(senders, receivers, ends[-1])


def count_edges(world: World, positions: Any, types: Any) -> int:
    return int(_count_edges(world.box, world.radius, positions, types != PADDING))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _count_edges(box: Box, radius: float, positions: Array, is_present: Array) -> Array:
    return find_neighbours(box, radius, positions, is_present, 1).needed


def with_room(edges: float, spare: float = 0.25) -> int:
    """A capacity for so many edges, and for the share `spare` more."""
    return 64 * math.ceil(max(edges, 1) * (1 + spare) / 64)


def _cells(
    box: Box, radius: float, positions: Float[Array, "particle axis"]
) -> tuple[Int[Array, " particle"], Int[Array, "particle nearby"]]:
    """The number of each particle's cell, and of those around it; −1 beyond a wall."""
    most = int(_MOST_CELLS ** (1 / box.dimensions))
    shape = np.clip(box.sides // (_CELL_WIDTH * radius), 1, most).astype(np.int32)
    strides = np.cumprod([1, *shape[:-1]], dtype=np.int32)
    # A particle that has left the box belongs to the nearest cell.
    scaled = (box.wrap(positions) - np.array(box.lower)) * (shape / box.sides)
    own = jnp.clip(scaled, 0, shape - 1).astype(jnp.int32)
    # On a short periodic axis, a step to either side would reach the same cell.
    steps = [
        range(size) if periodic and size < 3 else (-1, 0, 1)
        for size, periodic in zip(shape, box.periodic, strict=True)
    ]
    nearby = own[:, None] + np.array(list(itertools.product(*steps)), np.int32)
    nearby = jnp.where(np.array(box.periodic), nearby % shape, nearby)
    is_inside = ((nearby >= 0) & (nearby < shape)).all(axis=-1)
    numbers = jnp.where(is_inside, (nearby * strides).sum(axis=-1), -1)
    return (own * strides).sum(axis=-1), numbers
