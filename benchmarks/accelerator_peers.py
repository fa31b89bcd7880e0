"""Published sizes beside DeepMind's code, on one accelerator, with all arrays on it."""

import dataclasses
import functools
import os
from typing import Any

from benchmarks import gencast, gencast_peer, graphcast_peer, ours
from benchmarks.race import race
from benchmarks.workloads import Workload

# The sides share the card, and JAX would give the first three quarters of it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Relative to an array's largest value. Their sums over edges are in bfloat16 too.
_TOLERANCE = 0.3


def _graphcast(work: str, preset: str, grid: str, rounds: int) -> dict[str, Any]:
    workload = Workload(preset, grid, precision="bfloat16")
    weights = graphcast_peer.create(workload.coarse()).weights()
    peer = functools.partial(graphcast_peer.side, work, workload, {})
    side = functools.partial(getattr(ours, work), workload, weights)
    return race(side, {"deepmind": peer}, rounds, _TOLERANCE)


def _gencast(work: str, rounds: int) -> dict[str, Any]:
    """Theirs has no bfloat16. Its float32 products are rounded to the card's default."""
    theirs = Workload("gencast:1deg", "360x181")
    weights = gencast_peer.create(theirs.coarse()).weights()
    peer = functools.partial(gencast_peer.side, work, theirs, "triblockdiag_mha", {})
    workload = dataclasses.replace(theirs, precision="bfloat16")
    side = functools.partial(gencast.our_side, work, workload, weights)
    return race(side, {"deepmind": peer}, rounds, _TOLERANCE)


graphcast_train = functools.partial(_graphcast, "train", "graphcast:1deg", "360x181")
graphcast_step = functools.partial(_graphcast, "step", "graphcast:0.25deg", "1440x721")
gencast_train = functools.partial(_gencast, "train")
gencast_step = functools.partial(_gencast, "step")
