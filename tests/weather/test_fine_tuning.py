import jax
import numpy as np
import pytest
import xarray as xr
from synthetic import atmosphere, random_weights, waves

import neuralwx
from neuralwx import UserError
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import step_key
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.run_folder import read_model_files
from neuralwx.training.state import TrainState, with_weights

PRESSURE = "mean_sea_level_pressure"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "atmosphere.nc"
    atmosphere(40, "16x8").to_netcdf(path)
    return path


def outputs(model, stage, run):
    """Of one call of the network, by channel. Each channel's noise is its own."""
    task, window = (
        Blueprint.from_files(read_model_files(run), run).task,
        stage.source[3],
    )

    @jax.jit
    def call(model, window):
        key = step_key(jax.random.key(0), 1)
        state = model.encode(window.inputs, window.forcings[:2], key)
        network = model.network(state, window.forcings[2], key)
        if not hasattr(model, "denoiser"):
            return model.predict(network, key)
        noisy = model.normalization.target(state, window.targets[0])
        return model.denoiser(network)(noisy, jax.numpy.ones(()))

    return dict(zip(map(str, task.channels), call(model, window), strict=True))


@pytest.mark.parametrize("name", ["graphcast", "gencast", "fgn"])
def test_added_variables_and_levels_leave_the_old_outputs_unchanged(
    planned, path, tmp_path, caplog, name
):
    caplog.set_level("INFO", "neuralwx")
    shared = (
        f"{name}:tiny",
        f"data.path={path}",
        "data.mean_fields=True",
        "model.neighbours=1",
    )
    old, new = tmp_path / "old", tmp_path / "new"
    model, (stage, *_), _ = planned(
        *shared,
        "data.variables=geopotential,temperature",
        "data.levels=250,850",
        workdir=old,
    )
    weights = random_weights(model)
    checkpoints = Checkpoints(old)
    checkpoints.save(1, TrainState(weights, weights, ()), {}, lookback=False)
    checkpoints.wait()
    before = outputs(with_weights(model, weights), stage, old)

    model, (stage, *_), _ = planned(
        *shared, "data.variables=temperature,specific_humidity,geopotential,land_sea_mask",
        "data.levels=850,500,250", f"init_from={old}", workdir=new,
    )  # fmt: skip
    with pytest.raises(UserError, match="has to learn the variables that were added"):
        planned(*shared, "data.levels=250,500", f"init_from={old}", "frozen=^encoder")
    after = outputs(model, stage, new)
    assert len(after) == 9
    for channel, expected in before.items():
        np.testing.assert_allclose(after[channel], expected, atol=1e-4)
    assert (
        "Loaded: geopotential@250,850; temperature@250,850\nAdded: geopotential@500; "
        "land_sea_mask; specific_humidity@250,500,850; temperature@500\nDropped: nothing"
    ) in caplog.text


def test_inherited_rain_is_summed_when_only_levels_are_chosen(
    planned, tiny_run, tmp_path
):
    hourly = waves(120, hours=1).rename(total_precipitation_6hr="total_precipitation")
    hourly.to_netcdf(tmp_path / "hourly.nc")
    planned(
        "graphcast:tiny", f"data.path={tmp_path / 'hourly.nc'}", f"init_from={tiny_run}",
        "data.levels=850", "data.eval_period=2020-01-04/2020-01-05", workdir=tmp_path / "run",
    )  # fmt: skip
    task = Blueprint.from_files(read_model_files(tmp_path / "run"), "run").task
    assert "total_precipitation_6hr" in map(str, task.channels)


@pytest.mark.slow
def test_a_run_goes_on_with_fewer_variables_another_mesh_and_its_optimiser(
    train, tiny_run, waves_path, tmp_path, caplog
):
    caplog.set_level("INFO", "neuralwx")
    run = train(
        "graphcast:tiny", tmp_path, f"data.path={waves_path}", f"init_from={tiny_run}",
        f"data.variables={PRESSURE}", "model.mesh_refinements=2", "init_optimizer=True",
        "frozen=^encoder", "steps=2", "phases[0].rollout_steps=(1,)", "eval_leads=6h",
    )  # fmt: skip
    assert "Dropped: temperature@500,850; total_precipitation_6hr" in caplog.text
    model = neuralwx.load(run, weights="raw")
    assert model.blueprint.options.mesh_refinements == 2
    assert list(model.forecast(waves_path, lead="6h")) == [PRESSURE]
    first = Checkpoints(run).read(0, "weights")
    changed = {
        k.split("/")[0] for k, x in first.items() if (x != model.weights[k]).any()
    }
    assert changed == {"processor", "decoder"}
    source, kept = (
        Checkpoints(each).read(step, "optimizer")
        for each, step in ((tiny_run, 20), (run, 0))
    )
    bias = "1/nu/decoder/output_mlp/biases/1"
    assert kept["1/count"] == 20 and kept[bias] == source[bias][0] > 0


@pytest.mark.parametrize(
    "fields, message",
    [
        (["model.width=32"], r"with its model\.width changed"),
        (["frozen=nothing"], "no weight's name has a match"),
        (["frozen=/"], "leaves nothing to train"),
        (["init_optimizer=True", "optimizer.name=muon"], "of another kind"),
    ],
)
def test_what_cannot_be_taken_over_is_named(
    train, tiny_run, waves_path, tmp_path, fields, message
):
    with pytest.raises(UserError, match=message):
        train(
            "graphcast:tiny",
            tmp_path,
            f"data.path={waves_path}",
            f"init_from={tiny_run}",
            *fields,
        )


@pytest.mark.parametrize("field", ["path", "eval_path"])
def test_data_in_other_units_is_refused_before_training(
    planned, tiny_run, waves_path, tmp_path, field
):
    data = waves()
    data[PRESSURE] /= 100
    data.to_netcdf(tmp_path / "hpa.nc")
    paths = {"path": waves_path, field: tmp_path / "hpa.nc"}
    with pytest.raises(UserError, match=f"{PRESSURE} averages .* Is it in hPa"):
        planned(
            "graphcast:tiny",
            f"init_from={tiny_run}",
            *(f"data.{k}={x}" for k, x in paths.items()),
        )


def test_gaps_repeats_and_holes_are_counted_before_training(planned, tmp_path, caplog):
    data = waves()
    data[PRESSURE][[30, 40, 77], 2, 2] = np.nan
    xr.concat(
        [data.drop_isel(time=[5, 6, 9]), data.isel(time=[20])],
        "time",
        data_vars="minimal",
    ).to_netcdf(tmp_path / "data.nc")
    planned("graphcast:tiny", f"data.path={tmp_path}/data.nc")
    assert "The training period lacks 3 time(s) and repeats 1" in caplog.text
    assert "2 of the 68 training times that were checked have NaN" in caplog.text
