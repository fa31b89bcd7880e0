"""Whole training steps of the paper's recipes. Each takes a minute or more to compile."""

import jax
import numpy as np
import pytest
import xarray as xr
from layouts import gradients_on, worst_error
from synthetic import HOUR, START, atmosphere
from toy import history

import neuralwx
from neuralwx.data.public import LEVELS_37
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.state import weights_of

pytestmark = pytest.mark.slow

SIZES = (
    "data.grid=TL15", "model.dynamics_wavenumbers=10", "model.layers=4", "model.width=8",
    "model.blocks=1", "model.convolution_width=4", "model.convolution_outputs=2",
    "batch_size=1", "eval_starts=1", "final_eval_starts=1",
)  # fmt: skip


@pytest.fixture(scope="module")
def public_store(tmp_path_factory):
    """Hourly around the turn of 2018, with latitude descending and statics in time."""
    path = tmp_path_factory.mktemp("arco") / "era5.zarr"
    data = atmosphere(24 * 11, levels=LEVELS_37, hours=1).sortby(
        "latitude", ascending=False
    )
    data["time"] = np.datetime64("2017-12-23", "ns") + (data["time"].values - START)
    data = data.assign_coords(
        {x: data[x].astype(np.float32) for x in ("latitude", "longitude")}
    )
    for name in ("geopotential_at_surface", "land_sea_mask"):
        data[name] = data[name].expand_dims(time=data["time"])
    data.chunk(time=1).to_zarr(path, zarr_format=2)
    return path


def test_era5_updates_across_a_stage_boundary(train, public_store, tmp_path):
    run = train(
        "era5", tmp_path, f"data.path={public_store}", *SIZES, "steps=2", "log_every=1"
    )
    rows = history(run, "train")
    assert [row["stage"] for row in rows] == [0, 1]
    assert all(row["grad_norm"] > 0 and row["learning_rate"] > 0 for row in rows)
    assert history(run, "eval")[0]["crps/geopotential@500/24h"] > 0


def test_the_deterministic_recipe_ends_by_training_the_decoder_alone(
    train, public_store, tmp_path
):
    shares = [f"phases[{i}].share={float(i in (1, 7))}" for i in range(8)]
    run = train(
        "neuralgcm:2.8deg", tmp_path, f"data.path={public_store}", *SIZES, *shares,
        "phases[1].rollout_steps=(1,)", "phases[7].rollout_steps=(1,)", "eval_leads=6h",
        "steps=2", "log_every=1", "lookback_steps=1",
    )  # fmt: skip
    first, last = history(run, "train")
    assert sum(name.startswith("term/") and x > 0 for name, x in first.items()) == 5
    assert [name for name in last if name.startswith("term/")] == ["term/0/mse"]
    like = neuralwx.load(run).weights
    start, middle, end = (Checkpoints(run).read(step, "weights") for step in range(3))

    def changed(before, after):
        return {
            name.split("/")[0] for name in like if (before[name] != after[name]).any()
        }

    assert changed(start, middle) == {
        "encoder",
        "memory_encoder",
        "physics",
        "dynamics",
        "decoder",
    }
    assert changed(middle, end) == {"decoder"}


@jax.enable_x64(True)
def test_losses_and_gradients_do_not_depend_on_the_mesh(
    planned, tmp_path, record_property
):
    atmosphere().to_netcdf(tmp_path / "data.nc")
    terms = "({'kind': 'crps'}, {'kind': 'crps', 'degrees': 8}, {'kind': 'mse', 'space': 'model'})"
    model, (stage,), _ = planned(
        "neuralgcm:tiny", f"data.path={tmp_path}/data.nc", "precision=float64", "members=4",
        f"phases[0].loss={terms}",
    )  # fmt: skip

    def results(devices, microbatch, **shards):
        numbers, compiled = gradients_on(
            model, weights_of(model), stage, devices, microbatch, **shards
        )
        return numbers, compiled.cost_analysis()["flops"]

    expected, operations = results(1, 0)
    for microbatch, shards in (
        (0, {"ensemble": 4}),
        (1, {"ensemble": 2, "z": 2}),
        (0, {"z": 2, "x": 2, "y": 2}),
    ):
        actual, each = results(8, microbatch, **shards)
        worst = worst_error(actual, expected)
        record_property(str(shards), (worst, each / operations))
        assert worst < 1e-8
        assert each < operations / 4  # The work is divided, not repeated.


def test_the_published_demonstration_fine_tunes(train, tmp_path):
    pytest.importorskip("neuralgcm")
    from benchmarks.neuralgcm_peer import DEMO, FILES

    frame = neuralwx.open_dataset(FILES / "era5_tl31_19590102T00.nc").load()
    data = xr.concat([frame * (1 + 1e-3 * k) for k in range(6)], "time")
    data.assign_coords(time=START + np.arange(6) * 6 * HOUR).to_netcdf(
        tmp_path / "data.nc"
    )
    run = train(
        "neuralgcm:tiny", tmp_path / "run", f"data.path={tmp_path}/data.nc", f"init_from={DEMO}",
        "data.eval_period=2020-01-02/2020-01-02", "steps=1", "members=1", "eval_leads=6h",
        "optimizer.name=adamw", "optimizer.learning_rate=1e-5", "eval_starts=1", "final_eval_starts=1",
    )  # fmt: skip
    before, after = (neuralwx.load(path).weights for path in (DEMO, run))
    change = max(np.abs(after[name] - x).max() for name, x in before.items())
    assert change == pytest.approx(1e-5, rel=0.2)
