"""Shuffled training windows, from a Zarr store to the device, beside Grain over xarray."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import xarray as xr

import neuralwx
from benchmarks.race import Side, race
from benchmarks.workloads import Workload
from neuralwx.data.channels import by_variable
from neuralwx.data.frames import Frames
from neuralwx.data.task import Task
from neuralwx.data.windows import Windows
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.batches import Feeder
from neuralwx.training.order import shuffled

_TIMES, _BATCH, _FRAMES = 960, 4, 3
# The store is five times what our loader may keep, so that it cannot serve from memory.
_KEPT_FRAMES = _TIMES // 5
_BATCHES_TIMED = 24
_GRAIN_THREADS = (2, 8)


def run(rounds: int) -> dict[str, Any]:
    cases = {}
    for name, length in (("one_time_to_a_chunk", 1), ("long_chunks", 16)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.zarr")
            _write(path, length)
            peers = {
                f"grain_{n}_threads": functools.partial(_peer, path, n)
                for n in _GRAIN_THREADS
            }
            cases[name] = race(functools.partial(_ours, path), peers, rounds, 1e-9)
    return {"ratio": min(case["ratio"] for case in cases.values()), **cases}


def _task() -> Task:
    """GraphCast's 83 channels, less the computed forcings, which the peer does not make."""
    task = Workload("graphcast:1deg", "120x61").task()
    return Task(task.grid, task.step, 2, task.channels, (), task.statistics)


def _write(path: Path, length: int) -> None:
    """Smooth fields with noise in their last bits, in WeatherBench 2's format."""
    task, rng = _task(), np.random.default_rng(0)
    times = np.datetime64("2020", "ns") + np.arange(_TIMES) * task.step
    for first in range(0, _TIMES, 96):
        shape = (96, len(task.channels), *task.grid.shape)
        values = 280 + rng.standard_normal(shape, np.float32).cumsum(axis=-1) / 4
        data = task.to_dataset(values, ["time"], task.channels)
        data = data.assign_coords(time=times[first : first + 96])
        if first:
            data.to_zarr(path, append_dim="time")
        else:
            chunks = {k: {"chunks": (length, *x.shape[1:])} for k, x in data.items()}
            data.to_zarr(path, zarr_format=2, encoding=chunks)


def _side(batches: Iterator[Any], example: np.ndarray) -> Side:
    """The sides shuffle in their own ways, so they are compared on the first window."""

    def call() -> None:
        for _ in range(_BATCHES_TIMED):
            jax.block_until_ready(next(batches))

    return Side(call, lambda _: {"window": example})


def _ours(path: Path) -> Side:
    task, data = _task(), neuralwx.open_dataset(path)
    budget = _KEPT_FRAMES * 4 * len(task.channels) * np.prod(task.grid.shape)
    frames = Frames(data, task.channels, task.grid, budget=int(budget), used=_TIMES)
    windows = Windows(frames, task, frames.times[1:-1], _FRAMES - 2)
    feeder = Feeder(windows, create_mesh(devices=jax.devices()[:1]), _BATCH)
    batches = feeder.batches(shuffled(windows, _BATCH, [0], 0))
    return _side((x.arrays for x in batches), np.concatenate(windows.whole(0)[:2]))


def _peer(path: Path, threads: int) -> Side:
    data, names = xr.open_zarr(path, chunks=None), list(by_variable(_task().channels))

    def window(first: int) -> np.ndarray:
        frames = data.isel(time=slice(first, first + _FRAMES)).load()
        fields = (frames[name].values for name in names)
        return np.concatenate(
            [x.reshape(_FRAMES, -1, *x.shape[-2:]) for x in fields], 1
        )

    windows = (
        grain.MapDataset.range(_TIMES - _FRAMES + 1).shuffle(0).repeat().map(window)
    )
    options = grain.ReadOptions(threads, prefetch_buffer_size=4 * _BATCH)
    batches = windows.to_iter_dataset(options).batch(_BATCH).map(jax.device_put)
    return _side(iter(batches), window(0))
