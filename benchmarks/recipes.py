"""Time to a held-out loss: `graphcast:small`'s recipe against the paper's, at one size."""

import functools
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from ml_collections import ConfigDict

from benchmarks.race import Side, new_process, race, worst_of
from benchmarks.training import around_updates, train
from neuralwx.configuration import load_config, to_config
from neuralwx.data.held_suarez import cached_simulation
from neuralwx.models.graphcast import GraphCast, GraphCastOptions
from neuralwx.weather.config import weather_config
from neuralwx.weather.stages import Phase

_UPDATES = 500  # of the paper's recipe
_RATE, _FACTOR = 3e-3, 3.0  # where the search for its best rate begins, and its stride
_SEEDS = 0, 1, 2


def time_to_loss(rounds: int, data: str | None = None) -> dict[str, Any]:
    """On the simulated atmosphere, and on `data` too if it is given."""
    paths = {"simulated": str(cached_simulation())} | ({"real": data} if data else {})
    return worst_of({name: _compare(path, rounds) for name, path in paths.items()})


def _compare(path: str, rounds: int) -> dict[str, Any]:
    """The loss to reach is the one at which the paper's recipe ends, for each seed."""

    @functools.cache
    def losses(seed: int, rate: float | None) -> dict[int, float]:
        with new_process() as process:
            curve = process.submit(_losses, path, seed, rate).result()
        print(path, seed, rate, curve, file=sys.stderr, flush=True)
        return curve

    def rate(power: int) -> float:
        return _RATE * _FACTOR**power

    def final(power: int) -> float:
        return losses(_SEEDS[0], rate(power))[_UPDATES]

    power = 0
    while (best := min(power, power - 1, power + 1, key=final)) != power:
        power = best
    targets = [losses(seed, rate(power))[_UPDATES] for seed in _SEEDS]
    updates = [
        min((k for k, x in losses(seed, None).items() if x <= target), default=math.inf)
        for seed, target in zip(_SEEDS, targets, strict=True)
    ]
    ours, papers = (functools.partial(_update, path, x) for x in (None, rate(power)))
    speed = race(ours, {"paper": papers}, 5 * rounds, 0)
    ratios = [round(speed["ratio"] * _UPDATES / count, 2) for count in updates]
    return {
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "losses": [round(x, 4) for x in targets],
        "our_updates": [x if x < math.inf else None for x in updates],
        "papers_rate": rate(power),
        "seconds_per_update": speed["seconds"],
    }


def _losses(path: str, seed: int, papers_rate: float | None) -> dict[int, float]:
    """Held out, by step: the better of the weights' and their EMA's."""
    losses: dict[int, float] = {}
    for row in _train(path, seed, papers_rate):
        if row["split"] in ("eval", "eval_ema"):
            losses[row["step"]] = min(row["loss"], losses.get(row["step"], math.inf))
    return losses


def _update(path: str, papers_rate: float | None) -> Side:
    """A run's first update, to be called again and again."""

    class Caught(Exception):
        pass

    def catch(update: Callable[..., Any], *arguments: Any) -> None:
        raise Caught(update, *arguments)

    try:
        with around_updates(catch):
            _train(path, _SEEDS[0], papers_rate)
    except Caught as caught:
        update, state, *inputs = caught.args

    def call() -> Any:
        nonlocal state
        state, results = update(state, *inputs)
        return results

    return Side(
        call, lambda results: {"is_finite": np.isfinite(results[0]["loss"]) + 0}
    )


def _train(path: str, seed: int, papers_rate: float | None) -> list[dict[str, Any]]:
    config = _papers(papers_rate) if papers_rate else _ours()
    config.data.path = path
    config.update(seed=seed, eval_leads=("6h",), eval_starts=12, final_eval_starts=12)
    config.update(images_every=0, tensorboard=False)
    with mock.patch("neuralwx.weather.experiment.report"):
        return train(config)


def _ours() -> ConfigDict:
    """Its single-step phase, with a schedule two fifths as long as the paper's."""
    config = load_config("graphcast:small")
    config.update(phases=config.phases[:1], steps=2 * _UPDATES // 5, eval_every=20)
    return config


def _papers(rate: float) -> ConfigDict:
    """Its inputs, first weights, AdamW and cosine, with a warm-up for a short run."""
    small = load_config("graphcast:small").model
    sizes = {name: small[name] for name in ("mesh_refinements", "width", "layers")}
    config = weather_config(GraphCast, GraphCastOptions(**sizes))
    config.optimizer.learning_rate = rate
    config.update(steps=_UPDATES, eval_every=0, phases=(to_config(Phase(warmup=0.05)),))
    return config
