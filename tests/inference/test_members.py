"""Members and starts, for each stochastic model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from synthetic import HOUR, START, atmosphere, plain_task, random_weights

from neuralwx.inference.forecaster import Forecaster
from neuralwx.inference.stepper import member_keys
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator, step_key
from neuralwx.training.run_folder import read_model_files

DATA = atmosphere(40)
STARTS = np.array(["2021-01-15T00", "2021-04-15T06", "2021-07-15T12"], "datetime64[ns]")
# The same two frames before each start, so that only the time differs.
SEASONS = DATA.isel(time=[0, 1] * 3).assign_coords(
    time=(STARTS[:, None] + np.array([-6, 0]) * HOUR).ravel()
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "atmosphere.nc"
    DATA.to_netcdf(path)
    return path


@pytest.fixture(scope="module", params=["gencast", "fgn", "neuralgcm"])
def forecast(request, planned, path, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    model, *_ = planned(f"{request.param}:tiny", f"data.path={path}", workdir=run)
    forecaster = Forecaster(
        Blueprint.from_files(read_model_files(run), run),
        random_weights(model, 0.01),
        model,
    )
    return functools.partial(
        forecaster.forecast, SEASONS, lead="12h", devices=jax.devices()[:1]
    )


def test_starts_together_equal_each_alone(forecast):
    together = forecast(start=STARTS, members=2)
    assert (
        np.isfinite(together["temperature"]).all() and "failures" not in together.attrs
    )
    for start in STARTS:
        xr.testing.assert_identical(
            forecast(start=start, members=2), together.sel(time=[start])
        )


def test_a_member_depends_on_the_seed_the_start_and_its_number_alone(forecast):
    def temperature(**arguments):
        return forecast(**{"start": STARTS[0], "members": 4} | arguments)[
            "temperature"
        ].values[0]

    four = temperature()
    assert len({member.tobytes() for member in four}) == 4
    np.testing.assert_array_equal(temperature(members=8)[:4], four)
    np.testing.assert_array_equal(temperature(members=1), four[0])
    np.testing.assert_allclose(
        temperature(members=6, devices=jax.devices()[:4])[:4], four, 1e-6
    )
    for other in (temperature(seed=1), temperature(start=STARTS[1])):
        noises = [(x - x.mean(axis=0)).ravel() for x in (four, other)]
        assert np.corrcoef(noises)[0, 1] < 0.95


class ThirdIsUnstable(Simulator):
    stochastic = True

    def __init__(self, growth):
        self.growth = growth

    def encode(self, frames, forcings, key):
        is_third = key == step_key(
            member_keys(0, np.array([START]), np.array([2]))[0], 0
        )
        return frames[-1], jnp.where(is_third, self.growth, 1.0)

    def advance(self, state, forcings, key):
        fields, growth = state
        return fields.at[1, 3, 4].multiply(growth), growth

    def decode(self, state):
        return state[0]


@pytest.mark.parametrize("growth, lead", [(10.0, "18h"), (np.nan, "6h")])
def test_a_member_that_blows_up_is_named_and_the_others_are_kept(caplog, growth, lead):
    task = plain_task([("a",), ("b",)], input_frames=1)
    data = task.to_dataset(np.full((1, 2, 8, 16), 2.0), ["time"], task.channels)
    model = Forecaster(
        Blueprint(ThirdIsUnstable, None, task), {}, ThirdIsUnstable(growth)
    )
    forecast = model.forecast(data.assign_coords(time=[START]), lead="24h", members=4)
    np.testing.assert_array_equal(
        forecast["b"][0, :, -1, 3, 4], [2, 2, 2 * growth**4, 2]
    )
    message = f"Member 2 from 2020-01-01T00:00 blew up in b after {lead}."
    assert forecast.attrs["failures"] == message and message in caplog.text
