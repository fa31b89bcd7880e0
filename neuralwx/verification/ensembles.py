"""What the members of one field come to at each point, in a single pass over them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

# Members times points that are worked on together, so as to stay in a core's cache.
_TILE_VALUES = 2**17


class Summary(NamedTuple):
    """With x the M members and o the truth.

    Attributes:
        error: x̄ − o.
        absolute_error: The mean of |xᵢ − o|.
        distance: The mean of |xᵢ − xⱼ| over pairs of distinct members.
        variance: With the divisor M − 1.
        rank: How many members are below the truth.
        energy: The mean of ‖xᵢ − o‖ less half that of ‖xᵢ − xⱼ‖ over distinct members,
            where ‖·‖² is the weighted sum of squares over all points.
    """

    error: Float[np.ndarray, " point"]
    absolute_error: Float[np.ndarray, " point"]
    distance: Float[np.ndarray, " point"]
    variance: Float[np.ndarray, " point"]
    rank: Int[np.ndarray, " point"]
    energy: float


def count_members(
    where: Bool[np.ndarray, "member point"],
) -> Int[np.ndarray, " point"]:
    """In the narrowest type that holds the count, which is several times as fast."""
    return where.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(len(where)))


def summarize(
    members: Float[np.ndarray, "member point"],
    truth: Float[np.ndarray, " point"],
    weights: Float[np.ndarray, " point"],
    present: Bool[np.ndarray, " point"],
) -> Summary:
    """Points that are not `present` count as if every member equalled the truth.

    Only differences from the truth and from the mean are summed, so float32 members
    keep about seven digits in each result, however large the field's own values.
    """
    count, points = members.shape
    dtype = np.result_type(members, truth)
    error, absolute_error, distance, variance = np.empty((4, points), dtype)
    rank = np.empty(points, np.intp)
    # In sorted members, the k-th smallest is the greater of k − 1 pairs and the lesser
    # of M − k, so the distances of all pairs are one weighted sum.
    signs = (np.arange(1 - count, count, 2) * 2 / (count * (count - 1))).astype(dtype)
    roots = np.sqrt(weights, dtype=dtype)
    products = np.zeros((count + 1, count + 1))

    size = max(_TILE_VALUES // count, 256)
    for tile in (slice(first, first + size) for first in range(0, points, size)):
        # The truth is the last row.
        states = np.empty((count + 1, len(truth[tile])), dtype)
        errors = np.subtract(members[:, tile], truth[tile], out=states[:-1])
        states[-1] = 0
        errors[:, ~present[tile]] = 0
        rank[tile] = count_members(errors < 0)
        absolute_error[tile] = np.abs(errors).sum(axis=0) / count
        error[tile] = errors.sum(axis=0) / count

        states -= error[tile]
        departures = states[:-1]
        variance[tile] = np.einsum("mp,mp->p", departures, departures) / (count - 1)
        # NumPy sorts short contiguous rows with vector instructions.
        ordered = departures.T.copy()
        ordered.sort()
        distance[tile] = ordered @ signs
        states *= roots[tile]
        products += states @ states.T

    squares = np.diag(products)
    apart = np.sqrt(np.maximum(squares + squares[:, None] - 2 * products, 0))
    energy = apart[-1, :-1].mean() - apart[:-1, :-1].sum() / (2 * count * (count - 1))
    return Summary(error, absolute_error, distance, variance, rank, energy)
