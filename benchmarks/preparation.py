"""How the time and memory of `prepare` and of the statistics grow with the data."""

import concurrent.futures
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import netCDF4
import numpy as np

_TIMES = (200, 2000)
_LEVELS, _ROWS, _COLUMNS = 4, 91, 180
_MOST_ROUNDS = 2


def scaling(rounds: int) -> dict:
    """The best of two runs on a record and on one ten times as long, each run in a fresh process.

    Memory is the process's peak resident size, libraries included, as Linux gives it.
    """
    rounds = min(rounds, _MOST_ROUNDS)
    runs: dict[str, dict[int, list]] = {}
    with tempfile.TemporaryDirectory() as name:
        for count in _TIMES:
            source = _write(Path(name, f"{count}.nc"), count)
            for _ in range(rounds):
                with concurrent.futures.ProcessPoolExecutor(
                    1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
                ) as pool:
                    for work in (_prepare, _compute_statistics):
                        samples = runs.setdefault(work.__name__[1:], {})
                        sample = pool.submit(work, source).result()
                        samples.setdefault(count, []).append(sample)

    result: dict = {"times": _TIMES, "rounds": rounds, "failed": False}
    for task, samples in runs.items():
        seconds, megabytes = (
            [min(run[i] for run in samples[count]) for count in _TIMES]
            for i in range(2)
        )
        result[task] = {
            "seconds": [round(x, 2) for x in seconds],
            "peak_megabytes": [round(x) for x in megabytes],
            "time_ratio": round(seconds[1] / seconds[0], 1),
            "memory_ratio": round(megabytes[1] / megabytes[0], 2),
        }
        result["failed"] |= result[task]["time_ratio"] > 15
        result["failed"] |= result[task]["memory_ratio"] > 1.25
    return result


def _write(path: Path, count: int) -> Path:
    """Six-hourly temperature on a 2° grid, north first."""
    random = np.random.default_rng(0)
    axes = {
        "time": 6 * np.arange(count),
        "level": np.linspace(250, 1000, _LEVELS),
        "lat": np.linspace(90, -90, _ROWS),
        "lon": np.arange(_COLUMNS) * 360 / _COLUMNS,
    }
    with netCDF4.Dataset(path, "w") as file:
        for axis, values in axes.items():
            file.createDimension(axis, len(values))
            file.createVariable(axis, "f8", (axis,))[:] = values
        file["time"].units = "hours since 2000-01-01"
        field = file.createVariable("t", "f4", tuple(axes))
        for index in range(count):
            field[index] = 250 + 50 * random.random(field.shape[1:], np.float32)
    return path


def _prepare(source: Path) -> tuple[float, float]:
    from neuralwx import prepare_dataset

    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        out = Path(folder, "out.zarr")
        # So that imports and first calls are not timed.
        day = {"period": "2000-01-01/2000-01-01", "progress": False}
        prepare_dataset(source, out.with_stem("day"), grid="64x32", **day)
        return _measure(
            lambda: prepare_dataset(source, out, grid="64x32", progress=False)
        )


def _compute_statistics(source: Path) -> tuple[float, float]:
    from neuralwx import open_dataset
    from neuralwx.data.channels import channels_of
    from neuralwx.data.frames import Frames
    from neuralwx.data.statistics import compute_statistics
    from neuralwx.geometry.grids import Grid

    data = open_dataset(source)
    frames = Frames(data, channels_of(data, ["temperature"]), Grid.of(data))
    times, step = frames.times, np.timedelta64(6, "h")
    return _measure(lambda: compute_statistics(frames, times, step, len(times)))


def _measure(work: Callable[[], object]) -> tuple[float, float]:
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    # getrusage would give the parent's peak if that were higher.
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak[0]) * 1024 / 1e6
