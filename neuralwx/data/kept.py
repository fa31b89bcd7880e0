"""Decoded frames, kept within a budget so that none is decoded twice in a short while."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np


class KeptFrames:
    """The `capacity` runs of `length` frames that were last asked for.

    A run is read whole, and by one thread: others that need it wait.

    Args:
      read: gives the frames at ascending positions, of which there are `count`.
    """

    def __init__(
        self,
        read: Callable[[list[int]], np.ndarray],
        count: int,
        length: int,
        capacity: int,
    ):
        self._read, self._count = read, count
        self._length, self._capacity = length, capacity
        self._runs: collections.OrderedDict[int, Future] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __getitem__(self, positions: Sequence[int]) -> np.ndarray:
        """A new array."""
        with self._lock:
            wanted = sorted({position // self._length for position in positions})
            new: dict[int, Future] = {
                run: Future() for run in wanted if run not in self._runs
            }
            self._runs.update(new)
            futures = {run: self._runs[run] for run in wanted}
            for run in wanted:
                self._runs.move_to_end(run)
            while len(self._runs) > self._capacity:
                self._runs.popitem(last=False)
        if new:
            self._fill(new)
        places = (divmod(position, self._length) for position in positions)
        return np.stack([futures[run].result()[offset] for run, offset in places])

    def clear(self) -> None:
        with self._lock:
            self._runs.clear()

    def _fill(self, futures: dict[int, Future]) -> None:
        runs = [
            range(self._count)[run * self._length :][: self._length] for run in futures
        ]
        try:
            frames = self._read([position for run in runs for position in run])
        except BaseException as error:
            with self._lock:
                for run, future in futures.items():
                    self._runs.pop(run, None)
                    future.set_exception(error)
            raise
        parts = np.split(frames, np.cumsum(list(map(len, runs)))[:-1])
        for future, part in zip(futures.values(), parts, strict=True):
            # A view would keep all its neighbours in memory.
            future.set_result(part.copy() if len(parts) > 1 else part)
