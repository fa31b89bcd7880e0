"""Finding the fastest of DeepMind's attention kernels, which are slow to race in full."""

import functools
import math
from collections.abc import Callable
from typing import Any

from benchmarks.race import Builder, Side, race, trial
from neuralwx.parallel.compilation import compiler_options

# (attention, compiler options) → their side
Kernels = Callable[[str, dict[str, Any]], Side]
# Their third kernel is for TPUs alone.
_KERNELS = ("triblockdiag_mha", "mha")


def race_fastest_attention(
    ours: Builder, peer: Kernels, rounds: int, shorter: Kernels | None = None
) -> dict[str, Any]:
    """Tries each setting once, on `shorter` work if there is any, and races the best."""
    settings = {
        attention + suffix: (attention, flags)
        for attention in _KERNELS
        for suffix, flags in (("", {}), ("_with_our_flags", compiler_options()))
    }
    trials = {
        name: trial(functools.partial(shorter or peer, *setting))
        for name, setting in settings.items()
    }
    fastest = min(trials, key=lambda name: trials[name].seconds or math.inf)
    peers = {fastest: functools.partial(peer, *settings[fastest])}
    result = race(ours, peers if trials[fastest].seconds else {}, rounds, 1e-3)
    if own := result.get("temporary_mib", {}).get("ours"):
        least = min(x.temporary_mib for x in trials.values())
        result["memory_share"] = round(own / least, 3)
    return result | {"trials": {name: x._asdict() for name, x in trials.items()}}
