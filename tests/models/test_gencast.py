import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from synthetic import HOUR, plain_task, public_store, waves
from toy import history

import neuralwx
from neuralwx import UserError
from neuralwx.configuration import from_config, load_config
from neuralwx.data.channels import Channel
from neuralwx.data.windows import Window
from neuralwx.losses.denoising import denoising_loss
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.gencast import GenCast, GenCastOptions
from neuralwx.models.normalization import History, ResidualNormalization
from neuralwx.training.state import weights_of
from neuralwx.weather.denoising import DenoisingObjective
from neuralwx.weather.selection import DataOptions, open_splits
from neuralwx.weather.tasks import measure_task

SEA, RAIN = "sea_surface_temperature", "total_precipitation_12hr"
DATA = waves()
DATA[SEA] = (DATA["temperature"].sel(level=850, drop=True) + 5).where(
    DATA["land_sea_mask"] == 0
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "waves.nc"
    DATA.to_netcdf(path)
    return path


@pytest.fixture(scope="module")
def run(train, path, tmp_path_factory):
    return train(
        "gencast:tiny", tmp_path_factory.mktemp("gencast"), f"data.path={path}", "data.step=12h",
        f"data.variables={SEA},temperature,land_sea_mask", f"data.output_only={RAIN}",
        "steps=60", "optimizer.learning_rate=1e-2", "eval_leads=24h", "eval_every=30",
    )  # fmt: skip


def test_training_lowers_the_loss_and_scores_sampled_forecasts(run):
    first, last = (row["loss"] for row in history(run, "eval_train"))
    assert np.isfinite(first) and last < 3
    row = history(run, "eval_ema")[-1]
    assert all(row[f"{x}/{RAIN}/24h"] > 0 for x in ("rmse", "crps", "spread_skill"))
    assert (run / "report.html").exists()


def test_land_stays_missing_and_rain_is_an_output_only(run):
    model = neuralwx.load(run)
    data = DATA.drop_vars("total_precipitation_6hr")
    forecast = model.forecast(data, lead="24h")
    assert (forecast[SEA].isnull() == (DATA["land_sea_mask"] > 0)).all()
    assert forecast[RAIN].min() >= 0 and forecast[RAIN].max() > 0
    xr.testing.assert_identical(
        forecast, model.forecast(data.fillna(273.15), lead="24h")
    )
    task = model.blueprint.task
    assert task.constants[f"fill/{SEA}"] == pytest.approx(
        float(DATA[SEA].min()), abs=0.3
    )
    both = 2 * float(DATA["total_precipitation_6hr"].mean())
    assert task.statistics[Channel(RAIN)].mean == pytest.approx(both, rel=0.05)


def test_a_fine_tune_can_change_the_mesh_and_the_sampler(planned, run, path):
    model, *_ = planned(
        "gencast:tiny", f"data.path={path}", f"init_from={run}", "model.mesh_refinements=2",
        "model.noise_levels=5",
    )  # fmt: skip
    options = model.options
    assert (options.mesh_refinements, options.noise_levels) == (2, 5)


def test_a_fine_tune_cannot_change_the_width(planned, run, path):
    with pytest.raises(UserError, match=r"model\.width changed"):
        planned(
            "gencast:tiny",
            f"data.path={path}",
            f"init_from={run}",
            "model.width=8",
        )


def test_a_fine_tune_on_a_finer_grid_takes_its_coast(planned, run, tmp_path):
    fine = waves(grid="32x16")
    fine[SEA] = (
        fine["temperature"].sel(level=850, drop=True).where(fine["land_sea_mask"] == 0)
    )
    fine.to_netcdf(tmp_path / "fine.nc")
    _, (stage,), _ = planned(
        "gencast:tiny", f"data.path={tmp_path}/fine.nc", f"init_from={run}"
    )
    is_missing = np.isnan(stage.source.whole(0).inputs).any(axis=(0, 1))
    assert (
        is_missing[fine["land_sea_mask"].values > 0].all() and is_missing.mean() < 0.5
    )


def test_missing_values_enter_as_the_fill_and_have_a_target_of_zero():
    task = plain_task([("a",)], "4x2", constants={"fill/a": np.array(-3.0)})
    normalization = ResidualNormalization(task)
    frames = (
        jnp.ones((2, 1, 2, 4)).at[0, 0, 0, 0].set(jnp.nan).at[1, 0, 0, 1].set(jnp.nan)
    )
    state = History(frames, frames[:, :0])
    inputs = normalization.inputs(state, state.forcings[0])
    np.testing.assert_array_equal(inputs, np.nan_to_num(frames[:, 0], nan=-3))
    np.testing.assert_array_equal(
        normalization.target(state, 3 * jnp.ones((1, 2, 4)))[0, 0], [0, 0, 2, 2]
    )
    np.testing.assert_array_equal(
        normalization.prediction(state, jnp.ones((1, 2, 4)))[0, 0],
        [np.nan, np.nan, 2, 2],
    )


def test_the_loss_is_weighted_by_level_and_its_metrics_are_not():
    task = plain_task([("a",), ("b",)])
    errors = jnp.ones((2, 1, 2, 8, 16)) * jnp.array([1.0, 3.0])[:, None, None]
    loss, metrics = denoising_loss(task, {"b": 0.1}, errors, jnp.array([[0.5], [2.0]]))
    assert float(loss) == pytest.approx((5 + 1.25) / 2 * (1 + 0.9))
    assert float(metrics["loss/b"].total / metrics["loss/b"].weight) == pytest.approx(9)


def test_a_network_of_zeros_has_a_loss_of_one_on_unit_gaussian_changes():
    task = plain_task([("a",)])
    options = GenCastOptions(
        mesh_refinements=0, width=4, layers=1, start_from_persistence=True
    )
    model, rng = Blueprint(GenCast, options, task).build(), np.random.default_rng(0)
    inputs = rng.normal(size=(400, 2, 1, 8, 16))
    batch = Window(
        inputs,
        inputs[:, 1:] + rng.normal(size=(400, 1, 1, 8, 16)),
        np.zeros((400, 3, 0, 8, 16)),
    )
    objective = jax.jit(DenoisingObjective(task, {}))
    loss, _ = objective(model, batch, jax.random.split(jax.random.key(0), 400))
    assert float(loss) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("size, mesh", [("mini", 4), ("1deg", 5), ("0.25deg", 6)])
def test_paper_presets_have_the_published_parameters_less_the_unused(
    tmp_path, size, mesh
):
    config = load_config(f"gencast:{size}")
    store = public_store(tmp_path / "era5.zarr", config, hourly=False)
    config.data.update(path=str(store), train_period="", eval_period="", grid="")
    data, options = (
        from_config(DataOptions, config.data),
        from_config(GenCastOptions, config.model),
    )
    task, _ = measure_task(data, open_splits(data)[0], plain_task([]).grid)
    blueprint = Blueprint(
        GenCast, dataclasses.replace(options, mesh_refinements=1), task
    )
    count = sum(
        x.size for x in jax.eval_shape(lambda: weights_of(blueprint.build())).values()
    )
    decoder_mesh_block, rows_that_meet_zeros = 2 * 513 * 512 + 17 * 1024, 264 * 512
    assert count == 57_492_612 - decoder_mesh_block - rows_that_meet_zeros
    assert (options.mesh_refinements, task.step, len(task.channels)) == (
        mesh,
        12 * HOUR,
        84,
    )


@pytest.mark.parametrize(
    "override, message",
    [
        ("phases[0].rollout_steps=(2,)", "rollout_steps must be 1"),
        ("model.heads=3", "does not divide"),
        ("model.hops=0", "model.hops"),
        ("model.noise_levels=0", "noise_levels"),
        ("model.min_noise=100", "min_noise"),
        ("model.churn=-1", "churn"),
    ],
)
def test_mistakes_are_named(train, path, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train("gencast:tiny", tmp_path / "run", f"data.path={path}", override)
