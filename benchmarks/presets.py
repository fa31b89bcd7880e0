"""What each full-size preset needs: `--dry_run`'s figures for its longest rollout."""

import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.sharding import Mesh
from ml_collections import ConfigDict

from benchmarks.race import new_process
from neuralwx.configuration import load_config
from neuralwx.data.names import QUANTITIES
from neuralwx.geometry.grids import Grid
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.estimates import estimate
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.state import weights_of, with_weights
from neuralwx.weather.experiment import Plan, plan_run

_SPACE = {"x": 4, "y": 2}
_GRAPH = {1: {}, 8: _SPACE, 64: _SPACE}
_GCM = {8: {}, 64: _SPACE}
# For each number of devices, the shards. `batch` takes what is left.
LAYOUTS: dict[str, dict[int, dict[str, int]]] = {
    "graphcast:1deg": _GRAPH,
    "gencast:1deg": _GRAPH,
    "fgn:mini": _GRAPH,
    "gencast:mini": _GRAPH,
    "graphcast:0.25deg": _GRAPH,
    "graphcast:operational": _GRAPH,
    "gencast:0.25deg": _GRAPH,
    "fgn:0.25deg": _GRAPH,
    "neuralgcm:stochastic": _GCM | {64: {"ensemble": 2, "x": 2, "y": 2}},
    "neuralgcm:2.8deg": _GCM,
    "neuralgcm:1.4deg": _GCM,
    "neuralgcm:0.7deg": _GCM,
}


def run(rounds: int, names: Sequence[str] = tuple(LAYOUTS)) -> dict[str, Any]:
    """Compiles for virtual CPU devices, in a process for each preset."""
    results = {}
    for name in names:
        with new_process() as process:
            results[name] = process.submit(_measure, name).result()
    return results


def planned(name: str) -> Plan:
    """The preset's longest rollout, at its full size, on made-up data."""
    config = load_config(name)
    phase = max(config.phases, key=lambda phase: max(phase.rollout_steps))
    phase.rollout_steps = (max(phase.rollout_steps),)
    config.phases = (phase,)
    config.eval_leads = (config.data.step,)
    with tempfile.TemporaryDirectory() as folder:
        config.data.update(
            path=str(Path(folder, "data.nc")),
            grid=config.data.grid or "1440x721",
            train_period="",
            eval_period="",
            statistics_samples=1,
        )
        _made_up(config).to_netcdf(config.data.path)
        run = RunFolder(Path(folder, "run"), config, dry_run=True)
        return plan_run(config, run, create_mesh(devices=jax.devices()[:1]))


def on_meshes(
    name: str, plan: Plan, counts: Sequence[int]
) -> Iterator[tuple[Simulator, Mesh]]:
    for count in counts:
        mesh = create_mesh(devices=jax.devices()[:count], **LAYOUTS[name][count])
        model = with_weights(plan.model, weights_of(plan.model))
        if mesh.shape["x"] * mesh.shape["y"] > 1:
            model.split(mesh.shape["x"], mesh.shape["y"])
        yield model, mesh


def _measure(name: str) -> dict[str, Any]:
    # Machine code is never run here, and how it is optimised changes no figure.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    plan = planned(name)
    results: dict[str, Any] = {
        "parameters": sum(x.size for x in weights_of(plan.model).values()),
        "grid_points": math.prod(plan.blueprint.task.grid.shape),
    }
    for model, mesh in on_meshes(name, plan, list(LAYOUTS[name])):
        cost = estimate(model, plan.stages[0], mesh, plan.options)
        gathers = [x.values for x in cost.collectives if x.kind == "all-gather"]
        results[f"{mesh.size} devices"] = {
            "tflop": round(cost.operations / 1e12, 1),
            "held_gib": round(cost.held_bytes / 2**30, 2),
            "temporary_gib": round(cost.temporary_bytes / 2**30, 2),
            "sent_gib": round(cost.sent_bytes / 2**30, 2),
            "values_in_largest_all_gather": max(gathers, default=0),
        }
        print(
            name,
            mesh.size,
            results[f"{mesh.size} devices"],
            file=sys.stderr,
            flush=True,
        )
    return results


def _made_up(config: ConfigDict) -> xr.Dataset:
    """Noise on a coarse grid, over a standard atmosphere."""
    rng, pressure = np.random.default_rng(0), np.array(config.data.levels) / 1000
    coords = {
        "time": np.arange("2020-01-01", "2020-01-21", 6, "datetime64[h]"),
        "level": list(config.data.levels),
        **Grid.named("12x7").coords,
    }
    usual = {
        "temperature": 288 * pressure[:, None, None] ** 0.19,
        "geopotential": 4.35e5 * (1 - pressure[:, None, None] ** 0.19),
    }
    axes = {
        "upper_air": tuple(coords),
        "surface": ("time", "latitude", "longitude"),
        "static": ("latitude", "longitude"),
    }
    fields = {
        name: (
            dims,
            usual.get(name, 0) + 1e-3 * rng.random([len(coords[x]) for x in dims]),
        )
        for name in config.data.variables
        for dims in [axes[QUANTITIES[name].kind]]
    }
    return xr.Dataset(fields, coords)
