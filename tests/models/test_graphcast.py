import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from synthetic import plain_task, public_store
from toy import history

import neuralwx
from neuralwx.configuration import from_config, load_config
from neuralwx.data.channels import Channel
from neuralwx.data.task import Moments
from neuralwx.layers.grid_mesh import Decoder, Encoder
from neuralwx.layers.mlp import MLP
from neuralwx.layers.processors import MessagePassing
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.graphcast import GraphCast, GraphCastOptions
from neuralwx.models.normalization import (
    History,
    ResidualNormalization,
    neighbour_differences,
)
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.training.state import weights_of
from neuralwx.weather.selection import DataOptions, open_splits
from neuralwx.weather.stages import Phase, plan_stages
from neuralwx.weather.tasks import measure_task

TASK = plain_task([("a",), ("b",)])
TINY = GraphCastOptions(mesh_refinements=1, width=8, layers=1)
STATE = History(
    jax.random.normal(jax.random.key(0), (2, 2, 8, 16)), jnp.zeros((2, 0, 8, 16))
)
KEY = jax.random.key(1)


@pytest.mark.parametrize(
    "size, published, inputs",
    [
        ("0.25deg", 36_348_131, 474),
        ("1deg", 35_979_347, 186),
        ("operational", 35_977_299, 184),
    ],
)
def test_paper_presets_have_the_published_parameters_less_the_unused(
    tmp_path, size, published, inputs
):
    config = load_config(f"graphcast:{size}")
    store = public_store(tmp_path / "era5.zarr", config, hourly=size == "0.25deg")
    config.data.update(path=str(store), train_period="", eval_period="", grid="")
    data = from_config(DataOptions, config.data)
    task, _ = measure_task(data, open_splits(data)[0], TASK.grid)
    blueprint = Blueprint(GraphCast, from_config(GraphCastOptions, config.model), task)
    count = sum(
        x.size for x in jax.eval_shape(lambda: weights_of(blueprint.build())).values()
    )
    decoder_mesh_block, rows_that_meet_zeros = 526_336, (inputs - 3) * 512
    assert count == published - decoder_mesh_block - rows_that_meet_zeros


def test_paper_presets_have_the_three_phase_schedule():
    config = load_config("graphcast:0.25deg")
    phases = [from_config(Phase, phase) for phase in config.phases]
    optimizer = from_config(OptimizerOptions, config.optimizer)
    first, *rest = plan_stages(phases, config.steps, optimizer, id, lambda steps: steps)
    rates = [first.schedule(step) for step in (0, 500, 1000, 150_500, 300_000)]
    assert (first.steps, first.source, config.batch_size) == (300_000, 1, 32)
    assert rates == pytest.approx([0, 5e-4, 1e-3, 5e-4, 0], abs=1e-9)
    assert [(x.steps, x.source) for x in rest] == [(1000, n) for n in range(2, 13)]
    assert [x.schedule(500) for x in rest] == pytest.approx([3e-7] * 11)


@pytest.mark.slow
def test_the_papers_preset_trains_on_an_hourly_store_with_smaller_sizes(
    train, tmp_path
):
    store = public_store(tmp_path / "era5.zarr", load_config("graphcast"), hourly=True)
    run = train(
        "graphcast:0.25deg", tmp_path / "run", f"data.path={store}", "data.grid=8x4",
        "data.train_period=2020-01-01/2020-01-06", "data.eval_period=2020-01-07/2020-01-08",
        "model.width=8", "model.layers=1", "model.mesh_refinements=0", "steps=3", "batch_size=1",
    )  # fmt: skip
    assert history(run, "eval")[0]["rmse/total_precipitation_6hr/6h"] > 0


def test_the_planet_turns_at_random_in_training_only_and_is_turned_back(monkeypatch):
    options = dataclasses.replace(TINY, random_longitude=True)
    model = Blueprint(GraphCast, options, TASK).build()
    ramp = jnp.arange(16.0)
    monkeypatch.setattr(MLP, "project", lambda self, index, x: x)
    monkeypatch.setattr(MessagePassing, "__call__", lambda *_: None)
    monkeypatch.setattr(Encoder, "embed", lambda *_: ())
    monkeypatch.setattr(MessagePassing, "embed", lambda *_: ())
    monkeypatch.setattr(Decoder, "embed", lambda *_: ())
    monkeypatch.setattr(
        Encoder, "__call__", lambda self, _, inputs, *rest: (inputs, None)
    )
    monkeypatch.setattr(
        Decoder,
        "__call__",
        lambda self, _, grid, *rest: grid[:, :2] + jnp.tile(ramp, 8)[:, None],
    )

    def ramps():
        states = (
            model.advance(STATE, STATE.forcings[0], jax.random.key(k)) for k in range(3)
        )
        return np.array([x.frames[1] - STATE.frames.sum(0) for x in states]).round(3)

    assert (ramps() == ramp).all()
    model.train()
    assert (np.sort(ramps()) == ramp).all() and (ramps() != ramps()[0]).any()


@pytest.mark.parametrize("multimesh, edges", [(True, 60 + 240), (False, 240)])
def test_messages_pass_on_every_mesh_or_on_the_finest(multimesh, edges):
    model = Blueprint(
        GraphCast, dataclasses.replace(TINY, multimesh=multimesh), TASK
    ).build()
    assert len(model.processor.edges.senders[...]) == edges


@pytest.mark.slow
def test_the_transformer_can_be_the_processor(train, waves_path, tmp_path):
    run = train(
        "graphcast:tiny", tmp_path, f"data.path={waves_path}", "model.processor=transformer",
        "model.hops=2", "model.heads=2", "model.layers=1", "phases[0].rollout_steps=(1,)",
        "optimizer.learning_rate=1e-2", "eval_leads=6h",
    )  # fmt: skip
    first, last = history(run, "train")
    assert last["loss"] < first["loss"]
    assert neuralwx.load(run).weights["processor/layers/0/output_kernel"].any()


def test_neighbours_wrap_in_longitude_and_stop_at_the_poles():
    fields = STATE.frames
    east, west, north, south = neighbour_differences(fields, 2)[4:]
    np.testing.assert_array_equal(east, np.roll(fields, -2, -1) - fields)
    np.testing.assert_array_equal(west, np.roll(fields, 2, -1) - fields)
    np.testing.assert_array_equal(
        north, fields[:, :, np.minimum(np.arange(8) + 2, 7)] - fields
    )
    np.testing.assert_array_equal(
        south, fields[:, :, np.maximum(np.arange(8) - 2, 0)] - fields
    )


def test_outputs_are_changes_except_for_fields_that_are_no_input():
    statistics = {
        Channel("a"): Moments(10.0, 4.0, 2.0),
        Channel("b"): Moments(7.0, 3.0, 5.0),
    }
    task = plain_task([("a",), ("b",)], statistics=statistics, output_only=("b",))
    normalization = ResidualNormalization(task)
    a = STATE.frames[:, 0]
    np.testing.assert_allclose(
        normalization.inputs(STATE, STATE.forcings[0]), (a - 10) / 4
    )
    predicted = normalization.prediction(STATE, jnp.ones((2, 8, 16)))
    np.testing.assert_allclose(predicted, [a[1] + 2, np.full((8, 16), 10.0)])
