import functools
import json
import shutil
from unittest import mock

import chex
import jax
import jobs
import numpy as np
import pytest
import toy
from PIL import Image

from neuralwx import UserError
from neuralwx.configuration import load_config
from neuralwx.experiments.particles.animation import animate
from neuralwx.experiments.particles.data import DataOptions, load_data
from neuralwx.experiments.particles.rollouts import Forecaster
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.saved_run import SavedRun


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def train(workdir, *overrides, size="tiny", devices=1, **folder):
    config = load_config(f"particles:{size}", [f"--config.{x}" for x in overrides])
    mesh = functools.partial(create_mesh, devices=jax.devices()[:devices])
    with mock.patch("neuralwx.training.runs.create_mesh", mesh):
        config.experiment(config, RunFolder(workdir, config, **folder))
    return workdir


def scores(run):
    return json.loads((run / "rollouts.json").read_text())["position_mse"]


SHORT = "steps=6", "batch_size=1", "log_every=1", "schedule.name=constant"
CRAMPED = "edge_capacity=1024"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("particles") / "run", *SHORT, CRAMPED)


def test_a_run_ends_with_scores_and_an_animation_and_loads(finished):
    assert {"position_mse", "velocity_mse"} < set(toy.history(finished, "eval_ema")[0])
    assert [len(x) for x in scores(finished).values()] == [20, 20]
    with Image.open(finished / "rollout.gif") as animation:
        assert animation.n_frames == 10
    forecaster = Forecaster.load(finished)
    scene = load_data(DataOptions(scenes=3, frames=60)).held_out[0]
    forecast = forecaster.roll_out(scene.positions, scene.types, 2)
    np.testing.assert_allclose(forecast, scene.positions[6:8], atol=3e-3)


def test_a_list_that_overflows_in_training_grows(finished):
    capacity = json.loads((finished / "edge_capacity.json").read_text())["edges"]
    capacity = capacity["training"]
    assert [row["step"] for row in toy.history(finished, "train")] == [1, 2, 3, 4, 5, 6]
    assert 1024 < max(row["edges"] for row in toy.history(finished)) <= capacity
    assert not any(row["dropped_edges"] for row in toy.history(finished))


@pytest.mark.slow
def test_a_run_whose_list_grew_is_the_same_as_one_with_room(finished, tmp_path):
    roomy = toy.history(train(tmp_path, *SHORT))
    chex.assert_trees_all_close(toy.history(finished), roomy, rtol=1e-3)


def test_a_3d_animation_moves():
    data = load_data(DataOptions(dimensions=3, scenes=2, frames=20))
    path, types = data.train[0].positions[::10], data.train[0].types
    gifs = {animate(data.measure(), x, path, types) for x in (path, path[::-1])}
    assert len(gifs) == 2 and all(gif.startswith(b"GIF") for gif in gifs)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("noise_std=-1", "noise_std"),
        ("eval_leads=6h", "eval_leads"),
        ("model.features=other", "model.features"),
        ("data.dimensions=4", "data.dimensions"),
        ("data.path=absent", "absent does not exist"),
        ("members=2", "no use for members"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(
    tmp_path, override, message
):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


def test_a_model_is_not_trained_further_in_another_world(finished, tmp_path):
    with pytest.raises(UserError, match="is 3-D, but the model 2-D"):
        train(tmp_path, f"init_from={finished}", "data.dimensions=3")
    with pytest.raises(UserError, match=r"trained with 0\.015"):
        train(tmp_path, f"init_from={finished}", "data.radius=0.02")


@pytest.mark.slow
def test_a_resumed_run_ends_exactly_like_one_that_went_through(tmp_path):
    fields = *SHORT, CRAMPED, "eval_every=3", "final_eval_starts=2"
    train(tmp_path / "whole", *fields, "eval_every=0")
    shutil.copytree(train(tmp_path / "half", *fields, "steps=3"), tmp_path / "resumed")
    train(tmp_path / "resumed", *fields)
    chex.assert_trees_all_equal(
        *(SavedRun(tmp_path / name).weights() for name in ("whole", "resumed"))
    )


@pytest.mark.slow
def test_devices_and_rematerialisation_change_no_loss_or_gradient(tmp_path):
    fields = "steps=3", "log_every=1", "precision=float64", "data.dimensions=3"
    one = train(tmp_path / "one", *fields)
    two = train(tmp_path / "two", *fields, "rematerialize=True", devices=2)
    chex.assert_trees_all_close(toy.history(one), toy.history(two), rtol=1e-6)


@pytest.mark.slow
def test_two_processes_grow_their_lists_together(tmp_path):
    fields = "steps=3", "log_every=1", CRAMPED
    flags = (f"--config.{x}" for x in fields)
    jobs.finished("train", "--config=particles:tiny", f"--workdir={tmp_path}/2", *flags)
    one = toy.history(train(tmp_path / "1", *fields))
    chex.assert_trees_all_close(toy.history(tmp_path / "2"), one, rtol=1e-3)


@pytest.mark.slow
def test_a_dry_run_in_bfloat16_writes_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "precision=bfloat16", dry_run=True)
    assert "GFLOP" in capsys.readouterr().out and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_small_soon_has_half_the_error_of_constant_velocity(tmp_path):
    errors = scores(train(tmp_path, "steps=1000", size="small"))
    assert errors["forecast"][19] < errors["constant_velocity"][19] / 2
