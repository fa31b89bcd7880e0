"""Time to a held-out loss: `graphcast:small`'s recipe against the paper's, at one size."""

import functools
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from ml_collections import ConfigDict

from benchmarks.race import new_process, worst_of
from neuralwx.command import keep_freed_memory
from neuralwx.configuration import load_config, to_config
from neuralwx.data.held_suarez import cached_simulation
from neuralwx.models.graphcast import GraphCast, GraphCastOptions
from neuralwx.parallel.compilation import cache_compilations
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import RunFolder
from neuralwx.weather.config import weather_config
from neuralwx.weather.stages import Phase

_UPDATES = 800  # of the paper's recipe
_RATE, _FACTOR = 3e-3, 3.0  # where the search for its best rate begins, and its stride
_SEEDS = 0, 1, 2


class _Curve(NamedTuple):
    seconds_per_update: float
    losses: dict[int, float]  # by step: the better of the weights' and their EMA's


def time_to_loss(rounds: int, data: str | None = None) -> dict[str, Any]:
    """On the simulated atmosphere, and on `data` too if it is given."""
    paths = {"simulated": str(cached_simulation())} | ({"real": data} if data else {})
    return worst_of({name: _compare(path) for name, path in paths.items()})


def _compare(path: str) -> dict[str, Any]:
    """The loss to reach is the one at which the paper's recipe ends, for each seed."""

    @functools.cache
    def run(seed: int, rate: float | None) -> _Curve:
        with new_process() as process:
            curve = process.submit(_train, path, seed, rate).result()
        print(path, seed, rate, curve, file=sys.stderr, flush=True)
        return curve

    def rate(power: int) -> float:
        return _RATE * _FACTOR**power

    def final(power: int) -> float:
        return run(_SEEDS[0], rate(power)).losses[_UPDATES]

    power = 0
    while (best := min(power, power - 1, power + 1, key=final)) != power:
        power = best
    seeds = [_reached(run(seed, rate(power)), run(seed, None)) for seed in _SEEDS]
    return {
        "ratio": statistics.median(x["ratio"] for x in seeds),
        "papers_rate": rate(power),
        "seeds": seeds,
    }


def _reached(paper: _Curve, ours: _Curve) -> dict[str, Any]:
    target, theirs = paper.losses[_UPDATES], _UPDATES * paper.seconds_per_update
    steps = min((k for k, x in ours.losses.items() if x <= target), default=math.inf)
    return {
        "ratio": round(theirs / (steps * ours.seconds_per_update), 2),
        "loss": round(target, 4),
        "our_updates": steps if steps < math.inf else None,
        "papers_seconds": round(theirs, 1),
    }


def _train(path: str, seed: int, papers_rate: float | None) -> _Curve:
    keep_freed_memory()
    cache_compilations()
    config = _papers(papers_rate) if papers_rate else _ours()
    config.data.path = path
    config.update(seed=seed, eval_leads=("6h",), eval_starts=12, final_eval_starts=12)
    config.update(log_every=20, images_every=0, tensorboard=False)
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch("neuralwx.weather.experiment.report"),
    ):
        config.experiment(config, RunFolder(workdir, config))
        rows = read_history(Path(workdir))
    losses: dict[int, float] = {}
    for row in rows:
        if row["split"] in ("eval", "eval_ema"):
            losses[row["step"]] = min(row["loss"], losses.get(row["step"], math.inf))
    times = [row["seconds_per_step"] for row in rows if row["split"] == "train"]
    return _Curve(statistics.median(times), losses)


def _ours() -> ConfigDict:
    """Its single-step phase, with a schedule half as long as the paper's."""
    config = load_config("graphcast:small")
    config.update(phases=config.phases[:1], steps=_UPDATES // 2, eval_every=20)
    return config


def _papers(rate: float) -> ConfigDict:
    """Its inputs, first weights, AdamW and cosine, with a warm-up for a short run."""
    small = load_config("graphcast:small").model
    sizes = {name: small[name] for name in ("mesh_refinements", "width", "layers")}
    config = weather_config(GraphCast, GraphCastOptions(**sizes))
    config.optimizer.learning_rate = rate
    config.update(steps=_UPDATES, eval_every=0, phases=(to_config(Phase(warmup=0.05)),))
    return config
