"""What goes wrong around a run: the disk, a checkpoint, the data, a second run."""

import dataclasses
import os
import resource
import shutil
import signal
import threading

import chex
import jax
import numpy as np
import pytest
import toy

from neuralwx import UserError, storage
from neuralwx.training import checkpoints
from neuralwx.training.run_folder import RunFolder, saved_steps
from neuralwx.training.state import TrainState
from neuralwx.training.stopping import Terminated


@dataclasses.dataclass
class Troubled(toy.Points):
    """Calls `trouble` when example 7 is read, on the first `times` occasions."""

    trouble: object = None
    times: int = 1

    def __getitem__(self, index):
        if index == 7 and self.times:
            self.times -= 1
            self.trouble()
        return super().__getitem__(index)


def train(run, source=None, steps=12, **options):
    stage = toy.stage(steps, source=source or toy.Points())
    return toy.train(run, [stage], eval_every=0, **options)


def fail():
    raise OSError("Stale file handle")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(storage, "_SECONDS_BEFORE_RETRIES", (0, 0))
    monkeypatch.setattr(storage, "_LEASE_RENEWAL_SECONDS", 0.1)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    run = tmp_path_factory.mktemp("calm")
    return run, train(run)


def assert_ends_as(calm, run):
    chex.assert_trees_all_equal(train(run), calm[1])
    assert toy.history(storage.locate(run)) == toy.history(calm[0])


def test_sigterm_saves_and_stops(tmp_path, calm):
    source = Troubled(trouble=lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Terminated):
        train(tmp_path, source, checkpoint_every=99)
    assert saved_steps(tmp_path)[-1] == len(toy.history(tmp_path))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_ends_as(calm, tmp_path)


def test_a_passing_read_error_is_reported_and_changes_nothing(tmp_path, calm, caplog):
    chex.assert_trees_all_equal(
        train(tmp_path, Troubled(trouble=fail, times=2)), calm[1]
    )
    assert "tried again in 0 s: Stale file handle" in caplog.text


def test_a_lasting_read_error_saves_every_update_before_it(tmp_path, calm):
    with pytest.raises(UserError, match="Cannot read the data: Stale file handle"):
        train(tmp_path, Troubled(trouble=fail, times=99))
    assert saved_steps(tmp_path)[-1] == len(toy.history(tmp_path)) > 0
    assert_ends_as(calm, tmp_path)


@pytest.mark.parametrize("limit", [600, 2000])  # Below a checkpoint's files, and above.
def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(
    tmp_path, calm, caplog, limit
):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    log_every = 99 if limit < 1000 else 1
    source = Troubled(
        trouble=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    )
    try:
        with pytest.raises(UserError, match=r"--workdir=\S+: [\w (]*File too large"):
            train(tmp_path, source, log_every=log_every)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "Traceback" not in caplog.text
    chex.assert_trees_all_equal(train(tmp_path), calm[1])


def flip_a_bit(folder):
    largest = max((folder / "ema").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


DAMAGE = {
    "bit": flip_a_bit,
    "lost": lambda folder: shutil.rmtree(folder / "optimizer"),
    "record": lambda folder: (folder / "record.json").write_text("{"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    tmp_path, calm, caplog, kind
):
    run = shutil.copytree(calm[0], tmp_path / "run")
    DAMAGE[kind](run / "checkpoints" / "12")
    assert_ends_as(calm, run)
    assert "step 12 is damaged" in caplog.text and "from step 8" in caplog.text
    assert list((run / "checkpoints").glob("12.damaged-*/weights"))


def test_damage_among_many_arrays_prints_no_traceback(tmp_path, capfd):
    weights = {str(i): np.random.default_rng(i).random(40_000) for i in range(60)}
    kept = checkpoints.Checkpoints(tmp_path)
    kept.save(1, TrainState(weights, {}, ()), {}, lookback=False)
    kept.wait()
    largest = max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(bytes(50) + largest.read_bytes()[50:])
    with pytest.raises(checkpoints.Damaged):
        kept.read(1, "weights")
    assert "Traceback" not in capfd.readouterr().err


def test_an_update_during_a_save_does_not_change_what_is_saved(tmp_path):
    update = jax.jit(lambda x: x + 1, donate_argnums=0)
    weights, gate = update(np.zeros(10**5, np.float32)), threading.Event()
    kept = checkpoints.Checkpoints(tmp_path)
    kept._writer.submit(gate.wait, 30)
    kept.save(1, TrainState({"x": weights}, {}, ()), {}, lookback=False)
    update(weights).block_until_ready()
    gate.set()
    kept.wait()
    assert (kept.read(1, "weights")["x"] == 1).all()


def test_a_disk_that_cannot_be_read_is_not_taken_for_damage(
    tmp_path, calm, monkeypatch
):
    run = shutil.copytree(calm[0], tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_restore", lambda folder: fail())
        patch.setattr(checkpoints, "_read_files", lambda folder: fail())
        with pytest.raises(UserError, match=r"Cannot read .*12: Stale file handle"):
            train(run)
    assert saved_steps(run) == saved_steps(calm[0])


def test_sigterm_in_an_evaluation_loses_no_update_and_the_evaluation_is_made_again(
    tmp_path,
):
    stages = [toy.stage(7)]
    toy.train(tmp_path / "calm", stages, held_out=toy.Points(30))
    held_out = Troubled(30, trouble=lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Terminated):
        toy.train(tmp_path / "run", stages, held_out=held_out)
    assert saved_steps(tmp_path / "run")[-1] == 5 and not toy.history(
        tmp_path / "run", "eval"
    )
    toy.train(tmp_path / "run", stages, held_out=held_out)
    assert toy.history(tmp_path / "run") == toy.history(tmp_path / "calm")
    assert (
        len(
            {checkpoints.Checkpoints(tmp_path / x).best_step() for x in ("run", "calm")}
        )
        == 1
    )


def test_a_run_that_ended_while_another_was_starting_is_not_cleared(tmp_path):
    late = RunFolder(tmp_path, {})
    train(tmp_path, steps=1)
    with pytest.raises(UserError, match="Another process"), late.claim({}):
        pass
    assert saved_steps(tmp_path) == [0, 1]


def test_a_run_at_a_url_resumes_and_is_leased_to_one_process(tmp_path, calm):
    url = f"file://{tmp_path}"
    with pytest.raises(UserError, match="Cannot read"):
        train(url, Troubled(trouble=fail, times=99))
    with (
        RunFolder(url, {}).claim({}),
        pytest.raises(UserError, match="Another process"),
    ):
        train(url)
    (tmp_path / ".lock").write_text("The lease of a process that was killed")
    assert_ends_as(calm, url)


def test_the_optimiser_and_the_average_can_be_spread_over_the_batch_axis(
    tmp_path, calm
):
    state = train(tmp_path, devices=4, shard_optimizer=True)
    shapes = [
        x.addressable_data(0).shape for x in jax.tree.leaves(state) if x.ndim == 2
    ]
    assert shapes == [(3, 4), (3, 1), (3, 1), (3, 1)]
    chex.assert_trees_all_close(*jax.device_get((state, calm[1])), atol=1e-5)


def test_a_dry_run_prints_each_stage_and_writes_nothing(tmp_path, capsys):
    folder = RunFolder(tmp_path / "run", {}, dry_run=True)
    with pytest.raises(SystemExit, match="0"):
        toy.fit_in(
            folder, [toy.stage(3), toy.stage(5)], toy.Linear(), jax.devices()[:2], None
        )
    title, _, *rows, last = capsys.readouterr().out.splitlines()
    assert "Compiled for cpu. For each of 2 device(s)" in title
    assert [row.split()[:3] for row in rows] == [["0", "3", "16"], ["1", "5", "16"]]
    assert last.split()[0] == "evaluation" and not (tmp_path / "run").exists()
