"""A whole training run, beside its own compiled update called bare."""

import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from neuralwx.command import keep_freed_memory
from neuralwx.configuration import load_config
from neuralwx.data.held_suarez import cached_simulation
from neuralwx.parallel.compilation import cache_compilations
from neuralwx.training import fit
from neuralwx.training.run_folder import RunFolder

_STRETCH, _BARE = 100, 40  # updates


def overhead(rounds: int) -> dict[str, Any]:
    """`graphcast:small` on single steps, saving ten times as often as the preset.

    `overhead` is the loop's: loader, logging, checks and checkpoints. `other_seconds` are
    spent once in a run: opening, statistics, compiling, the evaluation and the report.
    """
    keep_freed_memory()
    cache_compilations()
    config = load_config("graphcast:small")
    config.data.path = str(cached_simulation())
    config.phases = config.phases[:1]
    config.update(steps=rounds * _STRETCH, checkpoint_every=_STRETCH, eval_every=0)
    config.images_every = 0
    timer, compile_update = _Timer(), fit.compile_update
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(fit, "compile_update", lambda *x: timer(compile_update(*x))),
    ):
        start = time.perf_counter()
        config.experiment(config, RunFolder(workdir, config))
        whole = time.perf_counter() - start
    bare, looping = (sum(x) / len(x) for x in (timer.bare, timer.looping))
    return {
        "overhead": round(looping / bare - 1, 3),
        "seconds_per_update": {"run": round(looping, 5), "bare": round(bare, 5)},
        "other_seconds": round(
            whole - rounds * (_STRETCH * looping + _BARE * bare), 1
        ),
    }


class _Timer:
    """Times stretches of the run, and stops it after each to call the update bare.

    A stretch ends half-way between checkpoints, when none is being written.
    """

    def __init__(self) -> None:
        self.looping: list[float] = []
        self.bare: list[float] = []
        self._resumed: float | None = None

    def __call__(self, update: Callable[..., Any]) -> Callable[..., Any]:
        def timed(state: Any, skeleton: Any, batch: Any, clock: Any) -> Any:
            if clock.step % _STRETCH == _STRETCH // 2:
                self._pause(update, state, skeleton, batch, clock)
            return update(state, skeleton, batch, clock)

        return timed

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
