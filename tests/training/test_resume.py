import dataclasses
import functools
from unittest import mock

import chex
import jax
import pytest
import toy
from flax import nnx

from neuralwx import UserError
from neuralwx.training import history
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.run_folder import RunFolder


class Killed(BaseException):
    pass


def stop_after(step):
    """Stops training when it has logged the update after `step`."""
    append = history.append_history

    def append_and_stop(run, now, *arguments):
        append(run, now, *arguments)
        if now > step:
            raise Killed

    return mock.patch.object(history, "append_history", append_and_stop)


def stages():
    other = dataclasses.replace(toy.ADAM, b1=0.5)
    return [toy.stage(7), toy.stage(6, optimizer=other), toy.stage(7, optimizer=other)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return toy.train(run, stages()), toy.history(run)


@pytest.mark.parametrize("step", [0, 6, 7, 8, 13, 19])
def test_a_resumed_run_is_bit_identical_around_stage_boundaries(
    tmp_path, undisturbed, step
):
    with stop_after(step), pytest.raises(Killed):
        toy.train(tmp_path, stages(), checkpoint_every=max(step, 2))
    assert Checkpoints(tmp_path).steps[-1] == step
    chex.assert_trees_all_equal(toy.train(tmp_path, stages()), undisturbed[0])
    assert toy.history(tmp_path) == undisturbed[1]


def test_a_run_resumes_on_other_devices(tmp_path, undisturbed):
    with stop_after(9), pytest.raises(Killed):
        toy.train(tmp_path, stages(), devices=4, shard_optimizer=True)
    state = toy.train(tmp_path, stages(), devices=2)
    chex.assert_trees_all_close(*jax.device_get((state, undisturbed[0])), atol=1e-5)


def test_a_finished_run_is_left_as_it_is(tmp_path):
    first, rows = toy.train(tmp_path), history.read_history(tmp_path)
    chex.assert_trees_all_equal(toy.train(tmp_path), first)
    assert history.read_history(tmp_path) == rows


def test_the_best_checkpoint_outlives_a_resume_and_a_nan_score(tmp_path, undisturbed):
    for scores in ({1: 3.0, 2: 1.0, 3: 2.0}, {4: float("nan"), 5: None, 6: 1.5}):
        checkpoints = Checkpoints(tmp_path, buffer_size=2)
        for step, score in scores.items():
            checkpoints.save(step, undisturbed[0], {}, lookback=False)
            if score is not None:
                checkpoints.set_score(step, score)
        checkpoints.close()
    assert Checkpoints(tmp_path).steps == [2, 5, 6]
    assert Checkpoints(tmp_path).best_step() == 2


def started(run, config):
    with RunFolder(run, config).claim({}):
        (run / "checkpoints" / "0").mkdir(parents=True)
        (run / "checkpoints" / "0" / "record.json").write_text("{}")


def test_a_changed_config_is_refused_by_the_name_of_the_field(tmp_path):
    config = {"model": {"width": 8}, "data": {"variables": ("a",)}, "log_every": 1}
    started(tmp_path, config)
    assert RunFolder(tmp_path, config | {"log_every": 5}).resuming
    with pytest.raises(UserError, match=r"model\.width is 16, .* started with 8"):
        RunFolder(tmp_path, config | {"model": {"width": 16}})
    with pytest.raises(UserError, match=r"data\.variables"):
        RunFolder(tmp_path, config | {"data": {"variables": ("a", "b")}})


def test_files_that_are_no_run_are_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        RunFolder(tmp_path, {})
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["model", "checkpoints", "wandb"])
def test_a_folder_of_the_users_own_is_never_deleted(tmp_path, name, overwrite):
    (tmp_path / name).mkdir()
    (tmp_path / name / "mine.py").write_text("mine")
    with pytest.raises(UserError, match=f"{name} is not part of a run"):
        RunFolder(tmp_path, {}, overwrite)


def test_a_link_is_used_if_empty_and_never_emptied(tmp_path):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    run.mkdir()
    scratch.mkdir()
    (run / "checkpoints").symlink_to(scratch)
    with RunFolder(run, {}).claim({}):
        (run / "checkpoints" / "0").mkdir()
    assert (scratch / "0").exists()
    with pytest.raises(UserError, match="checkpoints is a link"):
        RunFolder(run, {}, overwrite=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    first, second = RunFolder(tmp_path, {}), RunFolder(tmp_path, {})
    with first.claim({}), pytest.raises(UserError, match="Another"), second.claim({}):
        pass


def test_a_run_goes_on_when_more_steps_renumber_its_stages(tmp_path):
    only_bias = functools.partial(toy.stage, trainable=nnx.PathContains("bias"))
    first = toy.train(tmp_path, [toy.stage(1), only_bias(2)])
    second = toy.train(tmp_path, [toy.stage(1), toy.stage(1), only_bias(3)])
    assert (second.weights["kernel"] == first.weights["kernel"]).all()
    assert second.weights["bias"] != first.weights["bias"]
