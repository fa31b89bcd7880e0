"""A whole training run, beside its own compiled update called bare."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from neuralwx.command import keep_freed_memory
from neuralwx.configuration import load_config
from neuralwx.data.held_suarez import cached_simulation
from neuralwx.parallel.compilation import cache_compilations
from neuralwx.training import fit
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import RunFolder

_STRETCH, _BARE = 100, 40  # updates


def overhead(rounds: int) -> dict[str, Any]:
    """`graphcast:small` on single steps, with two of its intervals between checkpoints.

    `overhead` is the loop's: loader, logging, checks and checkpoints. `other_seconds` are
    spent once in a run: opening, statistics, compiling, the evaluation and the report.
    """
    config = load_config("graphcast:small")
    config.data.path = str(cached_simulation())
    config.update(phases=config.phases[:1], eval_every=0, images_every=0)
    config.steps = 2 * config.checkpoint_every + _STRETCH
    timer, start = _Timer(), time.perf_counter()
    with around_updates(timer):
        train(config)
    whole = time.perf_counter() - start
    bare, looping = statistics.mean(timer.bare), statistics.mean(timer.looping)
    updating = config.steps * looping + len(timer.bare) * _BARE * bare
    return {
        "overhead": round(looping / bare - 1, 3),
        "seconds_per_update": {"run": round(looping, 5), "bare": round(bare, 5)},
        "other_seconds": round(whole - updating, 1),
    }


def train(config: ConfigDict) -> list[dict[str, Any]]:
    """As the command would, in a folder of which only the metrics are kept."""
    keep_freed_memory()
    cache_compilations()
    with tempfile.TemporaryDirectory() as workdir:
        config.experiment(config, RunFolder(workdir, config))
        return read_history(Path(workdir))


def around_updates(wrapper: Callable[..., Any]) -> Any:
    """Within it, the trainer calls `wrapper(update, *arguments)` for each update."""
    compile_update = fit.compile_update
    return mock.patch.object(
        fit, "compile_update", lambda *x: functools.partial(wrapper, compile_update(*x))
    )


class _Timer:
    """Times stretches of the run, and stops it after each to call the update bare.

    No stretch ends just after a checkpoint, while that is being written.
    """

    def __init__(self) -> None:
        self.looping: list[float] = []
        self.bare: list[float] = []
        self._resumed: float | None = None

    def __call__(self, update: Callable[..., Any], state: Any, *inputs: Any) -> Any:
        if inputs[-1].step % _STRETCH == _STRETCH // 2:
            self._pause(update, state, *inputs)
        return update(state, *inputs)

    def _pause(self, update: Callable[..., Any], state: Any, *inputs: Any) -> None:
        jax.block_until_ready(state)
        if self._resumed:
            self.looping.append((time.perf_counter() - self._resumed) / _STRETCH)
        state = jax.block_until_ready(jax.tree.map(jnp.copy, state))
        start = time.perf_counter()
        for _ in range(_BARE):
            state, _ = update(state, *inputs)
        jax.block_until_ready(state)
        self._resumed = time.perf_counter()
        self.bare.append((self._resumed - start) / _BARE)
