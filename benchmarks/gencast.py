"""GenCast in float32: one sampled step, the loss and its gradient, and how both grow."""

import functools
import importlib.util
import math
from typing import Any
from unittest import mock

from benchmarks import ours
from benchmarks.attention import race_fastest_attention
from benchmarks.race import Side, race, worst_of
from benchmarks.workloads import TRAINING_LEVEL, G, Workload
from neuralwx.models.gencast import GenCast, GenCastOptions

_PAPER_WIDTH = 512
# The peer's sampled step takes minutes, so one stands for this many rounds.
_SAMPLE_ROUNDS = 15


def sample(rounds: int, **sizes: int) -> dict[str, Any]:
    return _compare("forecast", G.resized(**sizes), math.ceil(rounds / _SAMPLE_ROUNDS))


def train(rounds: int) -> dict[str, Any]:
    cases = {
        f"mesh_{r}": _compare("train", G.resized(mesh_refinements=r), rounds)
        for r in (4, 5)
    }
    return worst_of(cases)


wide_sample = functools.partial(sample, width=_PAPER_WIDTH, noise_levels=5)


def wide_train(rounds: int) -> dict[str, Any]:
    return _compare("train", G.resized(width=_PAPER_WIDTH, mesh_refinements=4), rounds)


def scaling(rounds: int) -> dict[str, Any]:
    """Ours alone. Each refinement has four times the nodes, on the same grid."""
    results = {}
    for refinements in (4, 5, 6):
        case = G.resized(mesh_refinements=refinements, noise_levels=2)
        training, sampling = (
            race(functools.partial(our_side, work, case, None), {}, rounds, 0)
            for work in ("train", "forecast")
        )
        results[f"mesh_{refinements}"] = {
            "nodes": 10 * 4**refinements + 2,
            "train_seconds": training["seconds"]["ours"],
            "train_temporary_mib": training["temporary_mib"]["ours"],
            "seconds_per_sampler_call": round(sampling["seconds"]["ours"] / 3, 4),
        }
    return results


def _compare(work: str, workload: Workload, rounds: int) -> dict[str, Any]:
    side = functools.partial(our_side, work, workload)
    if not importlib.util.find_spec("graphcast"):
        return race(functools.partial(side, None), {}, rounds, 0)
    from benchmarks import gencast_peer as peer

    weights = peer.create(workload.coarse()).weights()
    return race_fastest_attention(
        functools.partial(side, weights),
        functools.partial(peer.side, work, workload),
        rounds,
        shorter=functools.partial(peer.side, work, workload.resized(noise_levels=2)),
    )


def our_side(work: str, workload: Workload, weights: Any) -> Side:
    """Noise is still drawn, and so timed, but the peer's fixed field takes its place."""
    fixed, draw = workload.noise(), GenCast.noise
    mock.patch.object(GenCast, "noise", lambda *x: 0 * draw(*x) + fixed).start()
    level = GenCastOptions.training_level
    mock.patch.object(
        GenCastOptions, "training_level", lambda *x: 0 * level(*x) + TRAINING_LEVEL
    ).start()
    return getattr(ours, work)(workload, weights)
