"""GraphCast in float32: the loss and its gradient, and one step of a forecast."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import ours
from benchmarks.race import matmul_rate, peer_settings, race
from benchmarks.workloads import S, Workload


def train(rounds: int) -> dict[str, Any]:
    return _compare("train", S, rounds, passes=3)


def forecast(rounds: int) -> dict[str, Any]:
    return _compare("forecast", S, rounds, passes=1)


def _compare(work: str, workload: Workload, rounds: int, passes: int) -> dict[str, Any]:
    peer = weights = None
    if importlib.util.find_spec("graphcast"):
        from benchmarks import graphcast_peer as peer

        weights = peer.create(workload.coarse()).weights()

    def at(batch_size: int) -> dict[str, Any]:
        case = dataclasses.replace(workload, batch_size=batch_size)
        peers = {
            name: functools.partial(peer.side, work, case, flags)
            for name, flags in peer_settings("deepmind").items()
            if peer
        }
        result = race(
            functools.partial(getattr(ours, work), case, weights), peers, rounds, 1e-3
        )
        rate = passes * _operations(case) / result["seconds"]["ours"]
        return result | {"matmul_share": round(rate / matmul_rate(), 2)}

    result = at(workload.batch_size)
    return result | ({"batch_1": at(1)} if workload.batch_size > 1 else {})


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
