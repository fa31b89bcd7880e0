"""FGN in float32: the CRPS of two members and its gradient, and one member's step."""

import functools
import importlib.util
from typing import Any

from benchmarks import ours
from benchmarks.attention import race_fastest_attention
from benchmarks.race import new_process, race
from benchmarks.workloads import F


def _compare(work: str, rounds: int) -> dict[str, Any]:
    side = functools.partial(getattr(ours, work), F)
    if not importlib.util.find_spec("weathernext"):
        return race(side, {}, rounds, 0)
    with new_process() as process:
        weights = process.submit(_peer, "weights", F).result()
    return race_fastest_attention(
        functools.partial(side, weights),
        functools.partial(_peer, "side", work, F),
        rounds,
    )


def _peer(function: str, *arguments: Any) -> Any:
    """It cannot share a process with `graphcast`, as both register xarray with JAX."""
    from benchmarks import fgn_peer

    return getattr(fgn_peer, function)(*arguments)


train = functools.partial(_compare, "train")
forecast = functools.partial(_compare, "forecast")
