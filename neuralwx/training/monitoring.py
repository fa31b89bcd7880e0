"""Progress, timing, memory and profiler traces."""

import contextlib
import logging
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from tqdm.contrib.logging import logging_redirect_tqdm


def logging_above_bars() -> contextlib.AbstractContextManager[None]:
    package = logging.getLogger("neuralwx")
    return logging_redirect_tqdm([package] if package.handlers else [])


def peak_memory_bytes() -> int:
    """Of the fullest device, or of the process where devices keep no count."""
    counts = [device.memory_stats() for device in jax.local_devices()]
    if all(counts):
        return max(count["peak_bytes_in_use"] for count in counts)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class Stopwatch:
    """Time spent on updates, and on waiting for their data, since it was last read."""

    def __init__(self) -> None:
        self._updates = 0
        self._seconds = {"seconds_per_step": 0.0, "data_wait_seconds": 0.0}

    def stepping(self, updates: int) -> contextlib.AbstractContextManager[None]:
        self._updates += updates
        return self._timing("seconds_per_step")

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self._timing("data_wait_seconds")

    def read(self) -> dict[str, float]:
        """Means for one update."""
        means = {name: total / self._updates for name, total in self._seconds.items()}
        self._updates, self._seconds = 0, dict.fromkeys(means, 0.0)
        return means

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start


class Profiler:
    """Traces the updates numbered in `steps`, for XProf or Perfetto."""

    def __init__(self, folder: str, steps: range):
        self._folder = folder
        self._steps = steps
        self._tracing = False

    def before(self, step: int, state: Any) -> None:
        if (step in self._steps) == self._tracing:
            return
        jax.block_until_ready(state)
        if self._tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._folder)
            self._tracing = True

    def close(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            self._tracing = False
