"""Runs one function for each block of times through dask, here or on a cluster."""

import concurrent.futures
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.threaded
import xarray as xr
from dask.callbacks import Callback
from tqdm.auto import tqdm

from neuralwx.data import lazy
from neuralwx.errors import UserError

# What a task reads at once, and the most that it reads so as to take a chunk whole.
_READ_BYTES, _CHUNK_BYTES = 2**24, 2**28
_MOST_TIMES = 64
_THREADS = 4
_PATIENCE_SECONDS = 8


def time_blocks(data: xr.Dataset) -> list[slice]:
    """Stretches of time, each small enough for one variable of it to be read at once."""
    if not len(data):
        return []
    count = data.sizes["time"]
    frame = 4 * max(field.size for field in data.values()) // count
    chunk = max(map(lazy.times_per_chunk, data.values()))
    size = max(min(_READ_BYTES // frame, _MOST_TIMES) // chunk, 1) * chunk
    size = min(size, max(_CHUNK_BYTES // frame, 1))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@dataclasses.dataclass(frozen=True)
class Runner:
    """Calls a function for each index, on a `distributed.Client` or else in threads."""

    client: Any
    progress: bool

    def __call__(
        self,
        function: Callable[[int], Any],
        indices: Sequence[int],
        total: int,
        title: str,
    ) -> list:
        """The results, in order. The bar counts what is not in `indices` as done."""
        if not indices:
            return []
        done = total - len(indices)
        with tqdm(
            desc=title,
            total=total,
            initial=done,
            unit="block",
            disable=not self.progress,
        ) as bar:
            run = self._on_cluster if self.client else self._in_threads
            return run(_Opaque(function), indices, bar.update)

    def _in_threads(
        self, work: "_Opaque", indices: Sequence[int], tick: Callable
    ) -> list:
        graph = {("block", index): (work, index) for index in indices}
        # Leaving the pool waits for its threads, so none writes after a failure.
        with (
            concurrent.futures.ThreadPoolExecutor(
                min(_THREADS, os.cpu_count() or 1)
            ) as pool,
            Callback(posttask=lambda *_: tick()),
        ):
            return list(dask.threaded.get(graph, list(graph), pool=pool))

    def _on_cluster(
        self, work: "_Opaque", indices: Sequence[int], tick: Callable
    ) -> list:
        from distributed import as_completed

        # As a task of its own, the dataset is sent once and outlives any one worker.
        shared = self.client.submit(_same, work, pure=False)
        futures = self.client.map(_call, indices, work=shared, pure=False)
        try:
            for future in as_completed(futures, loop=self.client.loop):
                future.result()
                tick()
            return self.client.gather(futures)
        finally:
            self.client.cancel(futures)


@contextlib.contextmanager
def runner(cluster: Any, progress: bool) -> Iterator[Runner]:
    """`cluster` is None, a scheduler's address, or a dask cluster or client."""
    if not cluster or hasattr(cluster, "submit"):
        yield Runner(cluster or None, progress)
        return
    try:
        from distributed import Client
    except ImportError:
        raise UserError(
            "--cluster needs dask's scheduler: pip install distributed."
        ) from None
    try:
        client = Client(cluster, timeout=_PATIENCE_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No dask scheduler answers at {cluster}; --cluster looks like tcp://HOST:8786."
        ) from error
    with client:
        yield Runner(client, progress)


class _Opaque:
    """Keeps dask from looking into a function's arguments for graphs and arrays."""

    def __init__(self, function: Callable[[int], Any]):
        self._function = function

    def __call__(self, index: int) -> Any:
        return self._function(index)


def _same(work: _Opaque) -> _Opaque:
    return work


def _call(index: int, work: _Opaque) -> Any:
    return work(index)
