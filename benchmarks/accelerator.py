"""The device's tests, and the published sizes in bfloat16 with random weights and data."""

import contextlib
import functools
import itertools
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.race import new_process
from benchmarks.workloads import Workload
from neuralwx.configuration import from_config
from neuralwx.inference.stepper import Stepper
from neuralwx.parallel.mesh import create_mesh, replicated
from neuralwx.training.monitoring import peak_memory_bytes
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.training.options import TrainingOptions
from neuralwx.training.stages import Stage
from neuralwx.training.state import Skeleton, TrainState, weights_of
from neuralwx.training.update import Clock, compile_update
from neuralwx.weather.objectives import create_objective

_TESTS = Path(__file__).parent.parent / "tests" / "test_accelerator.py"
_SMALL = {"mesh_refinements": 2, "width": 48, "layers": 2}
_SECONDS = 590


def run(rounds: int, small: bool = False) -> dict[str, Any]:
    """Each part has a process of its own, for its own peak of memory, and may fail alone."""
    deadline = time.monotonic() + _SECONDS
    graphcast, gencast, fgn = (
        Workload(
            f"{name}:0.25deg",
            "36x19" if small else "1440x721",
            _SMALL if small else {},
            precision="bfloat16",
        )
        for name in ("graphcast", "gencast", "fgn")
    )
    if not small and _alone(deadline, _device).get("device") == "cpu":
        raise SystemExit("JAX finds no GPU or TPU. Try accelerator-small.")
    parts: dict[str, tuple[Any, ...]] = {
        "tests": (_tests,),
        "gencast_30_steps": (_forecast, gencast, 2, 30),
        "graphcast_10_days": (_forecast, graphcast, 40, 40),
        "graphcast_update": (_update, graphcast, min(rounds, 3)),
        "gencast_update": (_update, gencast, min(rounds, 3)),
        "fgn_10_days": (_forecast, fgn, 5, 40),
    }
    results = {name: _alone(deadline, *part) for name, part in parts.items()}
    return results | {"failed": [name for name, x in results.items() if "error" in x]}


run_small = functools.partial(run, small=True)


def _alone(deadline: float, *part: Any) -> dict[str, Any]:
    if (seconds := int(deadline - time.monotonic())) < 1:
        return {"error": "No time was left."}
    with new_process() as process:
        process.submit(signal.alarm, seconds)
        job = process.submit(*part)
        result = (
            {"error": repr(job.exception())[:500]} if job.exception() else job.result()
        )
    print(result, file=sys.stderr, flush=True)
    return result


def _device() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind}


def _tests() -> dict[str, Any]:
    import pytest

    os.environ["NEURALWX_TEST_ACCELERATOR"] = "1"
    with contextlib.redirect_stdout(sys.stderr):
        status = pytest.main(["-q", "--capture=sys", str(_TESTS)])
    return _device() | ({"error": "Tests failed."} if status else {})


def _forecast(workload: Workload, timed: int, steps: int) -> dict[str, Any]:
    """`steps` steps of one member, scaled from `timed` ones, each copied to the host."""
    began = time.perf_counter()
    stepper, batch = (
        Stepper(workload.blueprint().build(), jax.devices()[:1]),
        workload.batch(),
    )
    past, future = np.split(batch.forcings, [2], axis=1)
    keys = jax.random.split(jax.random.key(0), 1)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        forcings = itertools.chain([past], itertools.repeat(future, count))
        for step in stepper.run(batch.inputs, forcings, keys):
            assert np.isfinite(step.peaks).all() and not step.gaps.any()
        return time.perf_counter() - start

    seconds(1)
    ready = time.perf_counter() - began
    return _figures(seconds(timed) * steps / timed, ready) | {"steps_timed": timed}


def _update(workload: Workload, rounds: int) -> dict[str, Any]:
    """A whole update on one example, rematerialised as the preset's first phase is."""
    began = time.perf_counter()
    model, config = workload.blueprint().build(), workload.config
    objective = create_objective(
        workload.task(), config.loss, dict(config.loss_weights), config.members
    )
    optimizer = from_config(OptimizerOptions, config.optimizer)
    stage = Stage(
        1,
        (),
        objective,
        optimizer,
        lambda step: 1e-4,
        attributes={"rematerialize": config.phases[0].rematerialize},
    )
    weights, skeleton = weights_of(model), Skeleton.of(model)
    mesh = create_mesh(devices=jax.devices()[:1])
    update = compile_update(stage, frozenset(weights), mesh, TrainingOptions())
    state = TrainState(
        weights, jax.tree.map(jax.numpy.copy, weights), optimizer(0.0).init(weights)
    )
    state, skeleton, batch = jax.device_put(
        (state, skeleton, workload.batch()), replicated(mesh)
    )
    ends = []
    for step in range(rounds + 1):
        state, (numbers, _) = update(state, skeleton, batch, Clock(step, step, 0))
        assert np.isfinite(numbers["grad_norm"])
        ends.append(time.perf_counter())
    return _figures(statistics.median(np.diff(ends)), ends[0] - began)


def _figures(seconds: float, ready: float) -> dict[str, Any]:
    return _device() | {
        "seconds": round(seconds, 3),
        "seconds_to_build_and_compile": round(ready),
        "peak_gb": round(peak_memory_bytes() / 1e9, 1),
    }
