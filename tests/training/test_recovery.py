import dataclasses
import re

import numpy as np
import pytest
import toy
from toy import FAULTS, faulty

from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.recovery import Restarts, TrainingDiverged


def run_with(run, objective, steps=20, **options):
    return toy.train(
        run, [toy.stage(steps, loss=objective)], microbatch_size=0, **options
    )


def returns(caplog):
    return [int(step) for step in re.findall(r"Resuming from step (\d+)", caplog.text)]


def assert_nothing_spoilt(run):
    checkpoints = Checkpoints(run)
    for step in checkpoints.steps:
        for item in ("weights", "ema", "optimizer"):
            arrays = checkpoints.read(step, item).values()
            assert arrays and all(np.isfinite(x).all() for x in arrays)


@pytest.fixture(autouse=True)
def log_progress(caplog):
    caplog.set_level("INFO", "neuralwx")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    run = tmp_path_factory.mktemp("calm")
    return run_with(run, toy.objective), toy.history(run, "train")


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_rolls_back_and_takes_another_path(tmp_path, caplog, calm, kind):
    run_with(tmp_path, faulty(kind, (12, 0)))
    rows = toy.history(tmp_path, "train")
    assert returns(caplog) == [8]
    assert [row["step"] for row in rows] == list(range(1, 21))
    losses, usual = ([row["loss"] for row in each] for each in (rows, calm[1]))
    assert losses[:8] == pytest.approx(usual[:8]) and max(losses) < 100
    assert [row["index"] for row in rows[8:]] != [row["index"] for row in calm[1][8:]]
    assert_nothing_spoilt(tmp_path)


def test_a_fault_between_log_lines_is_seen(tmp_path, caplog):
    run_with(tmp_path, faulty("spike", (10, 0)), log_every=20)
    assert returns(caplog) == [4]


def test_an_early_fault_returns_to_the_weights_that_the_run_began_with(
    tmp_path, caplog
):
    tuned = toy.stage(4, loss=faulty("nan", (2, 0)), rate=1e-6)
    state = toy.train(tmp_path, [tuned], model=toy.Linear(7.0), microbatch_size=0)
    assert returns(caplog) == [0]
    np.testing.assert_allclose(state.weights["kernel"], 7, atol=1e-4)


def test_a_fault_that_always_returns_goes_further_back_then_stops(
    tmp_path, caplog, calm
):
    with pytest.raises(TrainingDiverged, match="after 3 restarts"):
        run_with(tmp_path, faulty("nan", *[(17, k) for k in range(9)]))
    assert returns(caplog) == [12, 8, 4]
    assert (
        Checkpoints(tmp_path).steps[-1] == 15
    )  # The best. Step 16 made the bad weights.
    assert_nothing_spoilt(tmp_path)


def test_the_count_clears_after_progress(tmp_path, caplog):
    run_with(tmp_path, faulty("nan", (5, 0), (18, 1), (31, 2)), 32, max_restarts=1)
    assert returns(caplog) == [0, 12, 24]


def test_a_rollback_that_was_killed_is_finished_on_resuming(tmp_path, caplog):
    run_with(tmp_path, toy.objective, 12)
    planned = Restarts().after_fault(13, "loss is nan", [0, 4, 8, 12], toy.OPTIONS)
    planned.write(tmp_path)
    run_with(tmp_path, toy.objective)
    assert returns(caplog) == [8]
    assert Restarts.read(tmp_path) == dataclasses.replace(planned, returning_to=None)
