"""Confidence intervals for differences of scores, by a circular block bootstrap.

Errors of neighbouring starts are correlated, so starts are resampled in blocks (Politis
and Romano 1992), and the same blocks for both sources of a difference.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.special
from jaxtyping import Bool, Float, Int

from neuralwx.verification.metrics import metrics_of

ESTIMATES = ("difference", "low", "high")
CONFIDENCE = 0.95

# More starts than this are merged with their neighbours, which bounds the memory.
_BATCHES = 48
_RESAMPLES = 400
_FEWEST_BATCHES = 4


def batch_of_each_start(
    cases: Bool[np.ndarray, "start lead"],
) -> Int[np.ndarray, " start"]:
    scored = cases.any(axis=1)
    order = np.maximum(np.cumsum(scored) - 1, 0)
    return order * min(_BATCHES, scored.sum()) // scored.sum()


def differences(
    sums: Mapping[str, Float[np.ndarray, "batch source *field"]],
    starts: pd.DatetimeIndex,
    lead: pd.Timedelta,
) -> dict[str, Float[np.ndarray, "estimate source-1 *field"]]:
    """Each metric of the first source less that of each other one, with its interval.

    The interval is Student's, about the difference, with the bootstrap's standard error.
    Percentiles of the resamples would be much too narrow where there are few blocks.

    Args:
        sums: The statistics at one lead, in the batches that have cases.
        starts: The starts of those cases.
        lead: That lead.
    """
    count = len(sums["weight"])
    length = _block_length(starts, lead, count) if count >= _FEWEST_BATCHES else 0
    draws = _draws(count, length)
    metrics = metrics_of({name: np.tensordot(draws, x, 1) for name, x in sums.items()})
    results = {}
    for name, values in metrics.items():
        apart = values[:, :1] - values[:, 1:]
        margin = (
            apart[1:].std(axis=0) * _errors_to_bound(count / length)
            if length
            else np.nan
        )
        results[name] = np.array([apart[0], apart[0] - margin, apart[0] + margin])
    return results


def _block_length(starts: pd.DatetimeIndex, lead: pd.Timedelta, batches: int) -> int:
    """In batches. Forecasts whose spans overlap, or nearly do, share their errors.

    A block only as long as that would still miss a third of the variance.
    """
    overlapping = (lead + pd.Timedelta(days=1)) / (starts[1:] - starts[:-1]).median()
    length = max(2 * overlapping, len(starts) ** (1 / 3)) * batches / len(starts)
    return min(math.ceil(length), batches // 2)


def _errors_to_bound(blocks: float) -> float:
    # Overlapping blocks have half as many degrees of freedom again as separate ones.
    quantile = scipy.special.stdtrit(1.5 * (blocks - 1), (1 + CONFIDENCE) / 2)
    return quantile * math.sqrt(blocks / (blocks - 1))


@functools.cache
def _draws(count: int, length: int) -> Float[np.ndarray, "resample batch"]:
    """How often each batch is taken: once in the first row, at random in the others."""
    if not length:
        return np.ones((1, count))
    blocks = math.ceil(count / length)
    firsts = np.random.default_rng(0).integers(count, size=(_RESAMPLES, blocks, 1))
    taken = ((firsts + np.arange(length)) % count).reshape(_RESAMPLES, -1)[:, :count]
    return np.array([np.ones(count), *(np.bincount(x, minlength=count) for x in taken)])
