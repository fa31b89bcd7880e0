"""Numbers that are reported beside a loss, as sums that add across batches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mean:
    """`then(total / weight)`. Roots and exponentials come after all the adding.

    `then` may raise, to say that an update is void. The error leaves `fit` on every
    process, before anything of that update is saved or logged.
    """

    total: Any
    weight: Any
    then: Callable[[float], float] = dataclasses.field(
        default=float, metadata={"static": True}
    )


Metrics = Mapping[str, Mean]


def summarize(metrics: Metrics) -> dict[str, float]:
    """The value of each metric, summed over any axes that it still has."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        return {
            name: float(
                mean.then(np.sum(mean.total, dtype=float) / np.sum(mean.weight))
            )
            for name, mean in metrics.items()
        }
