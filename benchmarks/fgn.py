"""FGN in float32: the CRPS of two members and its gradient, and one member's step."""

import functools
import importlib.util
from typing import Any

from benchmarks import ours
from benchmarks.attention import race_fastest_attention
from benchmarks.race import new_process, race
from benchmarks.workloads import F, Workload


def _compare(work: str, workload: Workload, rounds: int) -> dict[str, Any]:
    side = functools.partial(getattr(ours, work), workload)
    if not importlib.util.find_spec("weathernext"):
        return race(side, {}, rounds, 0)
    with new_process() as process:
        weights = process.submit(_peer, "weights", workload).result()
    return race_fastest_attention(
        functools.partial(side, weights),
        functools.partial(_peer, "side", work, workload),
        rounds,
    )


def _peer(function: str, *arguments: Any) -> Any:
    """It cannot share a process with `graphcast`, as both register xarray with JAX."""
    from benchmarks import fgn_peer

    return getattr(fgn_peer, function)(*arguments)


# On mesh 5, DeepMind's gradient needs 23 GiB.
train = functools.partial(_compare, "train", F.resized(mesh_refinements=4))
forecast = functools.partial(_compare, "forecast", F)
