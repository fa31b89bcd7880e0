import functools
import http.server
import os
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from synthetic import atmosphere, plain_task
from toy import history

import neuralwx
from neuralwx import UserError
from neuralwx.configuration import from_config, load_config
from neuralwx.data.channels import Channel
from neuralwx.data.masks import apply_masks
from neuralwx.models.neuralgcm import units
from neuralwx.models.neuralgcm.options import NeuralGCMOptions
from neuralwx.models.neuralgcm.planet import CLOCK, REQUIRED, Planet
from neuralwx.pretrained.pickles import read_pickle
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.weather.stages import Phase, plan_stages

SEA = "sea_surface_temperature"
DATA = atmosphere()
DATA["2m_temperature"] = DATA["temperature"].sel(level=850, drop=True) + 8
START = DATA["time"].values[-8]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "atmosphere.nc"
    DATA.to_netcdf(path)
    return path


@pytest.fixture(scope="module")
def run(train, path, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("neuralgcm")
    return train(
        "neuralgcm:tiny", workdir, f"data.path={path}", "log_every=1", "eval_leads=6h"
    )


@pytest.fixture(scope="module")
def model(run):
    return neuralwx.load(run)


def test_training_lowers_the_loss_and_evaluates_the_ensemble(run):
    losses = [row["loss"] for row in history(run, "train")]
    assert np.mean(losses[-3:]) < 0.99 * np.mean(losses[:3])
    (row,) = history(run, "eval_ema")
    assert all(
        row[f"{x}/geopotential@500/6h"] > 0 for x in ("rmse", "crps", "spread_skill")
    )


def test_a_forecast_has_the_upper_air_and_surface_outputs_only(model):
    both = model.forecast(DATA, lead="12h", members=2, start=START)
    assert set(both) == set(DATA) - {
        SEA,
        "sea_ice_cover",
        "land_sea_mask",
        "geopotential_at_surface",
    }
    assert (
        np.isfinite(both.to_dataarray()).all() and both["specific_humidity"].min() >= 0
    )


def test_the_sea_is_held_fixed_unless_followed_and_the_output_says_so(model):
    forecast = functools.partial(model.forecast, start=START, lead="3d", members=2)
    warmed = DATA.assign({SEA: DATA[SEA] + 5 * (DATA["time"] > START)})
    held, followed = forecast(warmed), forecast(warmed, follow_forcings=True)
    xr.testing.assert_identical(held, forecast(DATA.sel(time=[START])))
    assert "held fixed from the start" in held.attrs["forcings"]
    assert "until 2020-01-15T18:00, then held fixed" in followed.attrs["forcings"]
    assert not followed.equals(held)
    with pytest.raises(UserError, match=f"no variable {SEA}"):
        forecast(DATA.drop_vars(SEA))


def test_global_mean_pressure_can_be_held_fixed(model):
    forecast = model.forecast(
        DATA, lead="5d", surface_pressure=True, fix_mean_pressure=True
    )
    weights = np.polynomial.legendre.leggauss(forecast.sizes["latitude"])[1] / 2
    means = forecast["surface_pressure"].values[0].mean(axis=-1, dtype=float) @ weights
    assert means[0] == pytest.approx(1e5, rel=0.05) and np.ptp(means) < 0.2


def test_land_takes_the_nearest_sea_value_under_the_stored_mask():
    channel, mask = Channel(SEA), np.zeros((8, 16), bool)
    mask[4, [15, 0, 1]] = mask[[3, 5], 15] = mask[[3, 5], 0] = mask[[3, 5], 1] = True
    task = plain_task([], forcings=(SEA,), missing={channel: mask})
    values = np.where(mask, 273.15, np.arange(16.0))[None, None]
    assert apply_masks(task, (channel,), values) is None
    assert values[0, 0, 4, [15, 1]].tolist() == [14, 2]
    assert apply_masks(task, (channel,), values * np.nan) == (0, channel)


def test_an_isothermal_atmosphere_goes_to_sigma_levels_and_back():
    levels = np.arange(300.0, 1051, 25)
    channels = sorted((name, level) for name in REQUIRED for level in levels)
    task = plain_task(channels, "TL7", input_frames=1, forcings=CLOCK)
    planet = Planet(NeuralGCMOptions(layers=64, dynamics_wavenumbers=5), task)
    ones, cosine = (
        np.ones((len(levels), *task.grid.shape)),
        np.cos(np.deg2rad(task.grid.latitude)),
    )
    z = 1004 * 2 / 7 * 250 * np.log(1000 / levels)[:, None, None]
    frame = jnp.concatenate(
        [z * ones, 250 * ones, 20 * cosine[:, None] * ones, 0 * ones]
    )

    @jax.jit
    def there_and_back(frame):
        flat, reference = jnp.zeros(planet.sphere.nodal_shape), jnp.asarray(240.0)
        state = planet.to_sigma(planet.split(frame), flat, reference)
        pressure = planet.surface_pressure(state)
        return planet.join(
            planet.to_pressure(state, flat, reference), pressure
        ), pressure

    result, pressure = there_and_back(frame)
    np.testing.assert_allclose(pressure * units.PRESSURE, 1e5, rtol=1e-4)
    errors = np.abs(result - frame).reshape(4, -1).max(axis=1)
    assert (errors < [200, 0.01, 0.01, 0.01]).all()


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["model.time_step=4h"], "does not divide the data's step of 6h"),
        (["data.variables=temperature,geopotential"], "needs u_component_of_wind"),
        (["data.levels=500"], "two or more"),
        (["data.grid="], "Gaussian"),
        (["model.dynamics_wavenumbers=99"], "holds 16"),
        (["model.noise_hours=1,2"], "noise_kilometres"),
        (["mesh.z=3"], "does not divide the model's 4 layers. 1 would"),
        (["mesh.ensemble=3"], "does not divide members"),
        (["loss[0].kind=bias", "batch_size=6"], "microbatch_size=0"),
    ],
)
def test_mistakes_are_named(train, path, tmp_path, overrides, message):
    devices = 3 if overrides[0].startswith("mesh") else 1
    with pytest.raises(UserError, match=message):
        train(
            "neuralgcm:tiny",
            tmp_path / "run",
            f"data.path={path}",
            *overrides,
            devices=devices,
        )
    assert not (tmp_path / "run").exists()


def test_era5_names_a_forcing_that_the_data_lacks(train, tmp_path):
    DATA.drop_vars(SEA).to_netcdf(tmp_path / "data.nc")
    with pytest.raises(UserError, match=f"no variable {SEA}"):
        train(
            "era5",
            tmp_path,
            f"data.path={tmp_path}/data.nc",
            "data.train_period=",
            "data.eval_period=",
        )


def test_era5_says_within_seconds_that_its_data_cannot_be_reached(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr("neuralwx.data.paths._PATIENCE_SECONDS", 1)
    silent = http.server.HTTPServer(
        ("127.0.0.1", 0), http.server.BaseHTTPRequestHandler
    )
    url = f"http://127.0.0.1:{silent.server_port}/era5.zarr"
    for _ in ("never answers", "is closed"):
        start = time.monotonic()
        with silent, pytest.raises(UserError, match=f"Cannot reach {url}"):
            train("era5", tmp_path, f"data.path={url}")
        assert time.monotonic() - start < 30


def test_era5_has_the_papers_schedule():
    config = load_config("era5")
    phases = [from_config(Phase, phase) for phase in config.phases]
    optimizer = from_config(OptimizerOptions, config.optimizer)
    stages = plan_stages(phases, config.steps, optimizer, id, lambda steps: 6 * steps)
    starts = np.cumsum([0, *(stage.steps for stage in stages)])

    def at(step):
        index = np.searchsorted(starts, step, "right") - 1
        return stages[index].source, float(stages[index].schedule(step - starts[index]))

    expected = {
        499: (6, 0.2495e-3), 1000: (12, 0.5e-3), 2000: (18, 1e-3), 15_000: (48, 1e-3),
        25_000: (72, 0.5e-3), 35_000: (96, 0.25e-3), 42_000: (120, 0.5**2.7 * 1e-3),
    }  # fmt: skip
    assert starts[-1] == 43_000
    for step, pair in expected.items():
        assert at(step) == pytest.approx(pair, rel=1e-4)


class Command:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_pickle_cannot_run_code(tmp_path):
    path, mark = tmp_path / "model.pkl", tmp_path / "mark"
    for content in (
        Command(os.mkdir, (str(mark),)),
        Command(np.save, (str(mark), 1)),
        {"params": np.array([Command(os.mkdir, (str(mark),))])},
        {"params": Command(np.ndarray, ((1,), "O", b"12345678"))},
        {"params": {}},
    ):
        path.write_bytes(pickle.dumps(content))
        with pytest.raises(UserError, match=r"model\.pkl is n"):
            neuralwx.load(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_arrays_are_read_as_numpy_reads_them(tmp_path, protocol):
    x = np.arange(6.0).reshape(2, 3)
    arrays = {
        "plain": x,
        "scalar": np.float32(2),
        "fortran": x.T,
        "swapped": x.astype(">i4"),
        "jax": jnp.asarray(x),
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"nested": arrays}, protocol))
    np.testing.assert_equal(
        read_pickle(tmp_path / "a.pkl")["nested"], jax.device_get(arrays)
    )
