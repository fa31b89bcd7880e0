import collections
import itertools
import threading

import jax
import numpy as np
import pytest
from synthetic import plain_task, waves

from neuralwx import open_dataset
from neuralwx.data.frames import Frames
from neuralwx.data.kept import KeptFrames
from neuralwx.data.windows import Windows
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training import batches
from neuralwx.training.batches import Feeder
from neuralwx.training.order import shuffled

PRESSURE = "mean_sea_level_pressure"


def long_chunks(tmp_path, frames_kept):
    encoding = {PRESSURE: {"chunks": (10, 8, 16)}}
    waves(400)[[PRESSURE]].to_zarr(
        tmp_path / "data.zarr", zarr_format=2, encoding=encoding
    )
    task = plain_task([(PRESSURE,)])
    data = open_dataset(tmp_path / "data.zarr")
    frames = Frames(data, task.channels, task.grid, budget=frames_kept * 4 * 8 * 16)
    return Windows(frames, task, frames.times[1:-1], 1)


@pytest.mark.parametrize("frames_kept, most_reads", [(400, 1), (100, 2)])
def test_a_long_chunk_is_not_decoded_for_each_window(
    tmp_path, monkeypatch, frames_kept, most_reads
):
    reads, read = collections.Counter(), Frames._read
    monkeypatch.setattr(
        Frames, "_read", lambda self, x: reads.update(x) or read(self, x)
    )
    windows, truth = long_chunks(tmp_path, frames_kept), waves(400)[PRESSURE].values
    order = next(shuffled(windows, len(windows), [0], 0))
    for index in order:
        np.testing.assert_array_equal(windows[index].targets[0, 0], truth[index + 2])
    assert sorted(order) == list(range(398)) and np.median(abs(np.diff(order))) > 30
    assert max(reads.values()) == most_reads


def test_an_order_by_pools_is_new_on_each_pass_and_resumes_anywhere(tmp_path):
    windows = long_chunks(tmp_path, 100)
    whole = next(shuffled(windows, 3 * 398, [0], 0))
    assert set(whole[:40] // 10) != set(whole[398:][:40] // 10)
    for consumed in (1, 397, 398, 500):
        np.testing.assert_array_equal(
            next(shuffled(windows, 500, [0], consumed)), whole[consumed:][:500]
        )


def test_a_budget_too_small_for_the_chunks_is_named(tmp_path, caplog):
    assert long_chunks(tmp_path, 20).pools is None and "data.memory_gb" in caplog.text


def test_a_read_that_failed_is_not_kept():
    outcomes = [np.arange(2.0), OSError()]

    def read(positions):
        if isinstance(outcome := outcomes.pop(), OSError):
            raise outcome
        return outcome

    kept = KeptFrames(read, 2, budget=16, frame_bytes=8, source_bytes=8, chunk_length=2)
    with pytest.raises(OSError):
        kept[[1]]
    assert kept[[1, 0]].tolist() == kept[[1, 0]].tolist() == [1, 0]


@pytest.mark.parametrize("budget, ahead", [(1, 1), (2 * 400, 2), (10**9, 4)])
def test_batches_are_read_ahead_in_the_background_within_a_budget(
    monkeypatch, budget, ahead
):
    monkeypatch.setattr(batches, "_BYTES_AHEAD", budget)
    done, asked = threading.Semaphore(0), []

    class Source:
        def __getitem__(self, index):
            done.release()
            return np.full(100, index, np.float32)

    order = (asked.append(i) or np.array([i]) for i in itertools.count())
    stream = Feeder(Source(), create_mesh(devices=jax.devices()[:1]), 1).batches(order)
    batch = next(stream)
    batch.read_on()
    assert isinstance(batch.arrays, jax.Array)
    assert (
        all(done.acquire(timeout=30) for _ in range(1 + ahead))
        and len(asked) == 1 + ahead
    )
