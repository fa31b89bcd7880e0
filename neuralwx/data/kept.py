"""Decoded frames, kept within a budget so that none is decoded twice in a short while."""

import collections
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

logger = logging.getLogger(__name__)

# Frames that share a chunk are kept together, if so many such runs fit the budget.
_FEWEST_RUNS = 8
# With fewer stretches of time to draw from, batches would be too much alike.
_FEWEST_STRETCHES = 4


class KeptFrames:
    """The runs of neighbouring frames that were last asked for, as many as fit.

    A run is read whole, and by one thread: others that need it wait.

    Args:
      read: gives the frames at ascending positions, of which there are `count`.
      budget: the bytes to keep.
      frame_bytes, source_bytes: of a frame, and of what is read to make it.
      chunk_length: the frames that are decoded together.
      cheap_frames: how many different frames will be asked for, if reading is quick.
    """

    def __init__(
        self,
        read: Callable[[list[int]], np.ndarray],
        count: int,
        *,
        budget: int,
        frame_bytes: int,
        source_bytes: int,
        chunk_length: int,
        cheap_frames: int = 0,
    ):
        self._read, self._count, self._chunk_length = read, count, chunk_length
        self._capacity = budget // frame_bytes
        if chunk_length == 1 and cheap_frames > 2 * self._capacity:
            self._capacity = 0  # Keeping each would cost more than the few hits save.
        fits = min(_FEWEST_RUNS * chunk_length, count) <= self._capacity
        # A run is read on the data's own grid, which may be much finer.
        fits &= source_bytes * min(chunk_length, count) <= budget
        self._length = chunk_length if fits else 1
        self._most_runs = (
            count if count <= self._capacity else self._capacity // self._length
        )
        self._runs: collections.OrderedDict[int, Future] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __getitem__(self, positions: list[int]) -> np.ndarray:
        """A new array."""
        if len(positions) > self._capacity:
            return self._read(positions)
        with self._lock:
            wanted = sorted({position // self._length for position in positions})
            new: dict[int, Future] = {
                run: Future() for run in wanted if run not in self._runs
            }
            self._runs.update(new)
            futures = {run: self._runs[run] for run in wanted}
            for run in wanted:
                self._runs.move_to_end(run)
            while len(self._runs) > self._most_runs:
                self._runs.popitem(last=False)
        if new:
            self._fill(new)
        places = (divmod(position, self._length) for position in positions)
        return np.stack([futures[run].result()[offset] for run, offset in places])

    def pools(
        self, firsts: np.ndarray, lasts: np.ndarray
    ) -> tuple[np.ndarray, int] | None:
        """For windows between these positions: the run of each, and how many can be in use.

        None where any order reads as fast as any other, or none is good.
        """
        firsts, lasts = firsts // self._length, lasts // self._length
        runs = self._capacity // self._length
        if self._chunk_length == 1 or lasts.max() - firsts.min() < runs:
            return None
        count = runs // (1 + (lasts - firsts).max())
        if self._length > 1 and count >= _FEWEST_STRETCHES:
            return firsts, int(count)
        logger.warning(
            f"The data has {self._chunk_length} times to a chunk, and data.memory_gb holds "
            "too few chunks, so they are decoded again and again. Raise it, or use prepare."
        )
        return None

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
