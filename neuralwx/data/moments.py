"""Moments of fields in a form that can be pooled over any set of times.

Along the axis of length 3 lie the count of finite values, their mean, and their sum of
squared deviations from it (Chan et al. 1979).
"""

import numpy as np
from jaxtyping import Float


def pair_starts(times: np.ndarray, step: np.timedelta64) -> np.ndarray:
    """The times that have another one step later."""
    return times[np.isin(times + step, times)]


def moments_of(
    fields: Float[np.ndarray, "channel latitude longitude"],
) -> Float[np.ndarray, "3 channel"]:
    moments = np.zeros((3, len(fields)))
    for index, field in enumerate(fields):
        finite = np.isfinite(field)
        values = (field.ravel() if finite.all() else field[finite]).astype(np.float64)
        if values.size:
            values -= (mean := values.sum() / values.size)
            moments[:, index] = values.size, mean, np.einsum("i,i", values, values)
    return moments


def pair_moments(
    first: Float[np.ndarray, "channel latitude longitude"],
    second: Float[np.ndarray, "channel latitude longitude"],
) -> Float[np.ndarray, "2 3 channel"]:
    """Of the first frame, and of the change to the second."""
    with np.errstate(invalid="ignore"):
        return np.stack([moments_of(first), moments_of(second - first)])


def pool(
    moments: Float[np.ndarray, "sample *batch 3 channel"],
) -> Float[np.ndarray, "*batch 3 channel"]:
    counts, means, squares = np.moveaxis(moments, -2, 0)
    count = counts.sum(0)
    # Measured from one of the means, so that a constant field has no spread at all.
    origin = np.take_along_axis(means, counts.argmax(0)[np.newaxis], 0)[0]
    mean = origin + (counts * (means - origin)).sum(0) / np.maximum(count, 1)
    return np.stack([count, mean, (squares + counts * (means - mean) ** 2).sum(0)], -2)


def standard_deviation(
    moments: Float[np.ndarray, "*batch 3 channel"],
) -> Float[np.ndarray, "*batch channel"]:
    return np.sqrt(moments[..., 2, :] / np.maximum(moments[..., 0, :], 1))


class MapSums:
    """At each point, the sum and the count of the finite values that were added."""

    def __init__(self, shape: tuple[int, ...]):
        self.totals, self.counts = np.zeros(shape), np.zeros(shape, np.int32)

    def add(self, fields: np.ndarray) -> None:
        finite = np.isfinite(fields)
        np.add(self.totals, fields, out=self.totals, where=finite)
        self.counts += finite

    @property
    def means(self) -> np.ndarray:
        """NaN where there never was a value."""
        counts = np.where(self.counts, self.counts, np.nan)
        return (self.totals / counts).astype(np.float32)
