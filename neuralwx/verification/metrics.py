"""Metrics: the last of WeatherBench-X's three stages.

Pointwise statistics are summed with area weights, the sums add up over starts, and a
metric is a function of the final means. Nothing non-linear happens before that.
"""

import operator
from collections.abc import Callable, Mapping

import numpy as np

Means = Mapping[str, np.ndarray]


def _as_it_is(name: str) -> tuple[str, Callable[[Means], np.ndarray]]:
    return name, operator.itemgetter(name)


# Each metric, with a statistic that shows it to be possible, and its formula.
_METRICS: dict[str, tuple[str, Callable[[Means], np.ndarray]]] = {
    "rmse": ("squared_error", lambda mean: np.sqrt(mean["squared_error"])),
    "mae": _as_it_is("absolute_error"),
    "bias": _as_it_is("error"),
    "acc": (
        "power",
        lambda mean: mean["covariance"] / np.sqrt(mean["power"] * mean["truth_power"]),
    ),
    "activity": ("power", lambda mean: np.sqrt(mean["power"])),
    "seeps": ("seeps", lambda mean: mean["seeps"] / mean["seeps_weight"]),
    "crps": _as_it_is("crps"),
    "crps_biased": _as_it_is("crps_biased"),
    "energy": _as_it_is("energy"),
    "rmse_unbiased": ("variance", lambda mean: np.sqrt(mean["unbiased_error"])),
    "spread": ("variance", lambda mean: np.sqrt(mean["variance"])),
    "spread_skill": (
        "variance",
        lambda mean: np.sqrt(mean["variance"] / mean["unbiased_error"]),
    ),
}


def metrics_of(sums: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Every metric that these weighted sums of statistics allow."""
    means = {name: total / sums["weight"] for name, total in sums.items()}
    metrics = {
        name: formula(means)
        for name, (needed, formula) in _METRICS.items()
        if needed in means
    }
    return metrics | {name: x for name, x in means.items() if name.startswith("brier")}


def has_units(metric: str) -> bool:
    """Whether it is in its variable's units."""
    return not metric.startswith(("acc", "seeps", "spread_skill", "brier"))


def is_defined(metric: str, source: str, members: int, region: str) -> bool:
    """A climatology has no anomalies, and a single state has no spread."""
    if metric in ("rmse_unbiased", "spread", "spread_skill"):
        return members > 1
    if metric in ("acc", "activity", "brier"):
        return source != "climatology"
    return metric != "energy" or region == "global"
