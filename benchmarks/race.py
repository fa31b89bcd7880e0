"""One process for each side, called in turn, and the median of their ratios."""

import dataclasses
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from neuralwx.command import keep_freed_memory
from neuralwx.layers.linear import matmul
from neuralwx.parallel.compilation import cache_compilations, compiler_options, jit


@dataclasses.dataclass(frozen=True)
class Side:
    """A piece of work, ready to be called.

    Attributes:
      outputs: turns what `call` returns into arrays that the sides must agree on.
      compiled: the program, where there is one, for its memory and operations.
    """

    call: Callable[[], Any]
    outputs: Callable[[Any], Mapping[str, np.ndarray]]
    compiled: Any = None


Builder = Callable[[], Side]
_side: Side  # Of this process.
# A setting that is this many times slower than an earlier one has only one round.
_OUT_OF_THE_RACE = 3


def race(
    ours: Builder,
    peers: Mapping[str, Builder],
    rounds: int,
    tolerance: float,
    over_arrays: Callable[..., Any] = np.max,
) -> dict[str, Any]:
    """`ratio` is the time of the peer's fastest setting over ours; None with no peer.

    The peers take their turns one by one, since together they may not fit in memory.
    Our seconds are those beside the fastest. An array's difference is relative to its largest value.
    """
    own: dict[str, list[float]] = {}
    times: dict[str, list[float]] = {}
    ratios, differences, memory = {}, [], {}
    with new_process() as us:
        starting = us.submit(_start, ours)
        for name, build in peers.items():
            with new_process() as them:
                theirs, memory[name] = them.submit(_start, build).result()
                each = _differences(starting.result()[0], theirs)
                differences.append(float(over_arrays(each)))
                if not differences[-1] <= tolerance:
                    raise SystemExit(
                        f"{name} differs by {differences[-1]:.2g}, over {tolerance}."
                    )
                pairs = [_in_turn(us, them)]
                best = min(ratios.values(), default=np.inf)
                if pairs[0][1] / pairs[0][0] < _OUT_OF_THE_RACE * best:
                    pairs += [_in_turn(us, them) for _ in range(rounds - 1)]
            own[name], times[name] = np.transpose(pairs).tolist()
            each = np.divide(times[name], own[name]).tolist()
            ratios[name] = round(statistics.median(each), 2)
        memory["ours"] = starting.result()[1]
        fastest = min(ratios, key=ratios.__getitem__, default=None)
        times["ours"] = (
            own[fastest] if fastest else [_in_turn(us)[0] for _ in range(rounds)]
        )
    result = {
        "ratio": min(ratios.values(), default=None),
        "ratios": ratios,
        "seconds": {name: round(statistics.median(x), 4) for name, x in times.items()},
        "difference": max(differences, default=None),
    }
    if known := {name: x for name, x in memory.items() if x}:
        result["temporary_mib"] = {name: round(x / 2**20) for name, x in known.items()}
        if (own_bytes := known.pop("ours", 0)) and known:
            result["memory_share"] = round(own_bytes / min(known.values()), 3)
    return result


def worst_of(cases: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    ratios = [case["ratio"] for case in cases.values()]
    return {"ratio": min(ratios) if all(ratios) else None, **cases}


class Trial(NamedTuple):
    seconds: float | None  # None if it would not fit in memory
    temporary_mib: int


def trial(build: Builder) -> Trial:
    """One warm call, with the machine to itself."""
    with new_process() as worker:
        memory = worker.submit(_build, build).result()
        fits = memory < 0.8 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        times = [worker.submit(_time).result() for _ in range(2 if fits else 0)]
        return Trial(round(times[-1], 4) if fits else None, round(memory / 2**20))


def temporary_mib(build: Builder) -> int:
    """Of a program that is compiled and not run."""
    with new_process() as worker:
        return round(worker.submit(_build, build).result() / 2**20)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peer_settings(name: str, precision: str = "float32") -> dict[str, dict[str, Any]]:
    """Compiler options to offer a JAX peer: none, each of ours, and all of them."""
    ours = compiler_options(precision)
    each = {f"{name}_with_{flag}": {flag: x} for flag, x in ours.items()}
    return {name: {}, **each} | ({f"{name}_with_our_flags": ours} if ours else {})


def matmul_rate(precision: str = "float32") -> float:
    """The most operations a second that XLA reaches on this machine."""
    x, product = (
        jnp.ones((2048, 2048), precision),
        jit(lambda x: matmul(x, x), precision),
    )
    return 2 * 2048**3 / min(_seconds(lambda: product(x)) for _ in range(10))


def _build(build: Builder) -> int:
    global _side
    keep_freed_memory()
    cache_compilations()
    _side = build()
    return _side.compiled.memory_analysis().temp_size_in_bytes if _side.compiled else 0


def _start(build: Builder) -> tuple[Mapping[str, np.ndarray], int]:
    memory = _build(build)
    return _side.outputs(jax.device_get(_side.call())), memory


def _in_turn(*workers: ProcessPoolExecutor) -> list[float]:
    return [x.submit(_time).result() for x in workers]


def _time() -> float:
    return _seconds(_side.call)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _differences(
    ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]
) -> list[float]:
    return [np.abs(ours[k] - x).max() / np.abs(x).max() for k, x in theirs.items()]
