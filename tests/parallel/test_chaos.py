"""Two processes that are killed again and again."""

import random
import re
import signal
import time

import chex
import jax
import pytest
import toy
from jobs import finished, started

from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import RunFolder, saved_steps
from neuralwx.training.state import TrainState

HEARTBEAT = 8


def stored(run):
    checkpoints = Checkpoints(run)
    last = checkpoints.steps[-1]
    return {item: checkpoints.read(last, item) for item in TrainState._fields}


def is_saving(run):
    folders = (run / "checkpoints").glob("*")
    return any(not (folder / "record.json").exists() for folder in folders)


def disturb(arguments, run, blows, steps, devices, seed):
    """Gives what was seen of each blow: its moment, and the seconds until all had gone."""
    rng, seen = random.Random(seed), []
    for index, (number, victim, moment) in enumerate(blows):
        reached = max(saved_steps(run), default=0)
        share = max((steps - 20 - reached) // (len(blows) - index), 1)
        step = reached + rng.randint(1, share)
        with started(*arguments, f"--workdir={run}", devices=devices) as job:

            def wait_for(condition, job=job):
                while not condition():
                    assert all(x.poll() is None for x in job), [x.text() for x in job]
                    time.sleep(0.002)

            if moment == "start":
                wait_for(lambda job=job: "device(s) of 2" in job[0].text())
                time.sleep(rng.uniform(0, 1))
            else:
                wait_for(lambda job=job: "step/s" in job[0].text())
                wait_for(
                    lambda n=step: any(x["step"] >= n for x in read_history(run)[-1:])
                )
                if moment == "save":
                    wait_for(lambda: is_saving(run))
                time.sleep(rng.uniform(0, 0.03))
            job[victim].send_signal(number)
            began = time.monotonic()
            statuses = [process.wait(120) for process in job]
            seen.append((number.name, moment, round(time.monotonic() - began, 1)))
            assert 0 not in statuses
            if number == signal.SIGTERM and moment != "start":
                assert statuses == [143, 143], [x.text() for x in job]
                (saved,) = re.findall(r"Saved step (\d+) and stopped", job[0].text())
                assert (
                    saved_steps(run)[-1] == int(saved) == read_history(run)[-1]["step"]
                )
    return seen


def assert_survives(arguments, folder, blows, steps, devices):
    arguments = (
        "train",
        *arguments,
        f"--config.steps={steps}",
        f"--heartbeat_seconds={HEARTBEAT}",
    )
    calm, troubled = folder / "calm", folder / "troubled"
    logs = finished(*arguments, f"--workdir={calm}", devices=devices)
    seen = disturb(arguments, troubled, blows, steps, devices, 0)
    finished(*arguments, f"--workdir={troubled}", devices=devices)
    chex.assert_trees_all_equal(stored(troubled), stored(calm))
    assert toy.history(troubled) == toy.history(calm)
    return logs, seen


def test_a_few_blows_and_a_nan_change_nothing(tmp_path):
    blows = [
        (signal.SIGKILL, 0, "save"),
        (signal.SIGTERM, 1, "step"),
        (signal.SIGKILL, 1, "step"),
    ]
    logs, _ = assert_survives([f"--config={toy.__file__}"], tmp_path, blows, 60, 1)
    assert "At step 12 loss is nan" in logs[0] and "step" not in logs[1]

    # It also goes on with another number of processes and devices.
    folder = RunFolder(tmp_path / "calm", toy.get_config())
    stages = [toy.stage(30), toy.stage(31, rate=0.0)]
    state = toy.fit_in(folder, stages, toy.Linear(), jax.devices()[:4], None)
    chex.assert_trees_all_equal(state.weights, stored(tmp_path / "troubled")["weights"])


@pytest.mark.slow
def test_fifty_blows_to_a_model_split_over_hosts_change_nothing(
    tmp_path, waves_path, record_property
):
    rng = random.Random(1)
    blows = [
        (
            rng.choice([signal.SIGKILL, signal.SIGTERM]),
            rng.randrange(2),
            rng.choice(["start", "step", "step", "save", "save"]),
        )
        for _ in range(50)
    ]
    fields = (
        f"data.path={waves_path}", "mesh.y=2", "log_every=1", "checkpoint_every=5",
        "lookback_steps=20", "eval_every=100", "eval_starts=1", "final_eval_starts=1",
    )  # fmt: skip
    arguments = ["--config=graphcast:tiny", *(f"--config.{x}" for x in fields)]
    record_property("blows", assert_survives(arguments, tmp_path, blows, 800, 1)[1])
