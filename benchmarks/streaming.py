"""The host memory of a long forecast, and how soon the command has written a step."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from neuralwx.geometry.grids import Grid

_DAYS = (40, 400)
_MOST_ROUNDS = 3
_MOST_SECONDS, _MOST_GROWTH = 10.0, 1.05


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def run(rounds: int) -> dict:
    """The `forecast` command on `graphcast:small`, trained for one step on a 2.5° grid.

    The time is the best of a whole command of one step, from its start to its exit. The
    caches, Python's bytecode among them, have been filled by one such command. Memory is
    the peak resident size, libraries included.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {
            "NEURALWX_CACHE": str(folder / "cache"),
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

        def command(module: str, *flags: str) -> Usage:
            return _measure(["-m", f"neuralwx.{module}", *flags], environment)

        def forecast(lead: str) -> Usage:
            return command(
                "forecast", f"--model={folder}/run", f"--data={data}", f"--lead={lead}",
                f"--out={folder}/out.zarr", "--overwrite",
            )  # fmt: skip

        data = _write(folder / "data.zarr")
        fields = f"data.path={data}", "steps=1", "eval_leads=6h", "final_eval_starts=1"
        command(
            "train", "--config=graphcast:small", f"--workdir={folder}/run",
            *(f"--config.{x}" for x in fields),
        )  # fmt: skip
        forecast("6h")
        warm = min(forecast("6h") for _ in range(min(rounds, _MOST_ROUNDS)))
        short, long = (forecast(f"{days}d") for days in _DAYS)
        size = xr.open_zarr(folder / "out.zarr").nbytes
    growth = long.peak_megabytes / short.peak_megabytes
    return {
        "first_step_seconds": round(warm.seconds, 1),
        "first_step_cpu_seconds": round(warm.cpu_seconds, 1),
        "days": _DAYS,
        "seconds": [round(x.seconds) for x in (short, long)],
        "peak_megabytes": [round(x.peak_megabytes) for x in (short, long)],
        "memory_ratio": round(growth, 3),
        "longer_output_megabytes": round(size / 1e6),
        "failed": warm.seconds > _MOST_SECONDS or growth > _MOST_GROWTH,
    }


def _write(path: Path) -> Path:
    """Forty six-hourly frames of noise, in two variables."""
    grid, random = Grid.named("144x73"), np.random.default_rng(0)
    fields = {
        name: (("time", *grid.coords), random.normal(mean, std, (40, *grid.shape)))
        for name, mean, std in (("msl", 1e5, 1e3), ("t2m", 280, 10))
    }
    times = xr.date_range("2020-01-01", periods=40, freq="6h")
    data = xr.Dataset(fields, {"time": times, **grid.coords}).astype(np.float32)
    data.chunk(time=1).to_zarr(path, zarr_format=2)
    return path


def _measure(arguments: list[str], environment: dict[str, str]) -> Usage:
    """Through a small parent, since Linux counts a parent's peak in its child's."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "x = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(x.ru_utime + x.ru_stime, x.ru_maxrss * 1024 / 1e6)"
    )
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", parent, sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return Usage(time.perf_counter() - began, *map(float, done.stdout.split()[-2:]))
