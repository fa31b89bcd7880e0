"""GraphCast: the loss and its gradient, a forecast's step, a rollout, and the graphs."""

import dataclasses
import functools
import importlib.util
import math
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import ours
from benchmarks.race import (
    Builder,
    Side,
    matmul_rate,
    peer_settings,
    race,
    temporary_mib,
    worst_of,
)
from benchmarks.workloads import M, S, Workload
from neuralwx.models.graphcast import GraphCast

# The peers' sums are in bfloat16 too, which spoils the gradients of a few arrays.
_AGREEMENT = {"float32": (1e-3, np.max), "bfloat16": (0.1, np.median)}


def _both_sizes(work: str, precision: str, rounds: int) -> dict[str, Any]:
    """M takes ten times as long as S, and so has fewer rounds."""
    cases = {"S": (S, rounds), "M": (M, math.ceil(rounds / 3))}
    return worst_of(
        {
            name: compare(work, dataclasses.replace(x, precision=precision), count)
            for name, (x, count) in cases.items()
        }
    )


train = functools.partial(_both_sizes, "train", "float32")
forecast = functools.partial(_both_sizes, "forecast", "float32")
train_bfloat16 = functools.partial(_both_sizes, "train", "bfloat16")
forecast_bfloat16 = functools.partial(_both_sizes, "forecast", "bfloat16")


def rollout(rounds: int) -> dict[str, Any]:
    """Of 12 steps and one example, rematerialised as the 0.25° preset is.

    S's whole batch is then compiled, on the peer's leanest setting.
    """
    whole = dataclasses.replace(S, steps=12, rematerialize=GraphCast.parts)
    case = dataclasses.replace(whole, batch_size=1)
    weights, peers = _deepmind("train", case)
    side = functools.partial(ours.train, case, weights)
    result = race(side, peers, math.ceil(rounds / 9), 1e-2)
    memory = {"ours": temporary_mib(functools.partial(ours.train, whole))}
    if peers:
        leanest = min(peers, key=result["temporary_mib"].get)
        memory[leanest] = temporary_mib(_deepmind("train", whole)[1][leanest])
    return result | {"whole_batch_temporary_mib": memory}


def graphs(rounds: int) -> dict[str, Any]:
    """At 0.25°. DeepMind's take a minute, so there is one round."""
    case, peers = Workload("graphcast:0.25deg", "1440x721", {"layers": 1}), {}
    if importlib.util.find_spec("graphcast"):
        from benchmarks import graphcast_peer

        peers["deepmind"] = functools.partial(graphcast_peer.graphs, case)
    return race(functools.partial(_our_graphs, case), peers, 1, 1e-4)


def compare(work: str, workload: Workload, rounds: int) -> dict[str, Any]:
    weights, peers = _deepmind(work, workload)
    if importlib.util.find_spec("physicsnemo"):
        from benchmarks import graphcast_nvidia

        for name, compiled in (("physicsnemo", False), ("physicsnemo_compiled", True)):
            peers[name] = functools.partial(
                graphcast_nvidia.side, work, workload, weights, compiled
            )
    side = functools.partial(getattr(ours, work), workload, weights)
    result = race(side, peers, rounds, *_AGREEMENT[workload.precision])
    operations = (3 if work == "train" else 1) * _operations(workload)
    rate = operations / result["seconds"]["ours"]
    return result | {"matmul_share": round(rate / matmul_rate(workload.precision), 2)}


def _deepmind(work: str, workload: Workload) -> tuple[Any, dict[str, Builder]]:
    """Its weights and its settings, if it is installed."""
    if not importlib.util.find_spec("graphcast"):
        return None, {}
    from benchmarks import graphcast_peer as peer

    settings = peer_settings("deepmind", workload.precision)
    if workload.steps == 1:  # It then has no barriers, which one of our flags is for.
        settings = {k: x for k, x in settings.items() if "_with_xla" not in k}
    return peer.create(workload.coarse()).weights(), {
        name: functools.partial(peer.side, work, workload, flags)
        for name, flags in settings.items()
    }


def _our_graphs(workload: Workload) -> Side:
    """A whole model is built, with an empty cache, which it fills."""
    blueprint = workload.blueprint()

    def build() -> dict[str, np.ndarray]:
        with tempfile.TemporaryDirectory() as os.environ["NEURALWX_CACHE"]:
            model = jax.block_until_ready(blueprint.build())
        return {
            part: np.array(getattr(model, part).edges.senders.shape)
            for part in model.parts
        }

    return Side(build, dict)


def _operations(workload: Workload) -> float:
    """Of a forward pass, by XLA's count. A gradient takes three times as many."""
    model, batch = ours.build(workload), workload.batch()

    def count(function: Callable[[Any], Any]) -> float:
        return jax.jit(function).lower(model).cost_analysis()["flops"]

    def step(model: Any) -> Any:
        state = model.encode(batch.inputs[0], batch.forcings[0, :2], jax.random.key(0))
        return model.advance(state, batch.forcings[0, 2], jax.random.key(0))

    whole = count(step)
    model.fill_cache()
    return whole + (workload.batch_size - 1) * count(step)
