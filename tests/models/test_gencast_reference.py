"""Against DeepMind's own outputs. Every size and setting comes from the files."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import nnx
from synthetic import HOUR

import neuralwx
from neuralwx import UserError
from neuralwx.data.static import adopt_grid
from neuralwx.geometry.grids import Grid
from neuralwx.inference.initial_states import InitialStates
from neuralwx.models.gencast import GenCast
from neuralwx.training.state import with_weights

pytestmark = pytest.mark.reference

LIMIT = 1e-4
SEA = "sea_surface_temperature"


@pytest.fixture(scope="module")
def case(shared):
    return shared("reference/gencast")


def test_gencast_denoiser_reproduces_the_reference(case):
    published = neuralwx.load(case / "params.npz", stats=case / "stats")
    data = neuralwx.open_dataset(case / "input.nc")
    task = adopt_grid(published.blueprint.task, data, Grid.of(data))
    model = GenCast(
        published.blueprint.options, task, dtype="float32", rngs=nnx.Rngs(0)
    )
    model = with_weights(model, published.weights)
    initial, key = InitialStates(data, task, None), jax.random.key(0)
    past, future = initial.forcings(initial.starts[0], np.array([task.step]))
    state = model.encode(
        *map(jnp.asarray, (initial.read(initial.starts[0]), past)), key
    )
    expected = xr.load_dataset(case / "denoiser.nc")

    def stacked(fields, prefix):
        named = fields.rename(
            {f"{prefix}_{c.variable}": c.variable for c in task.channels}
        )
        return np.stack([c.of(named).values for c in task.channels])

    @jax.jit
    def denoise(noisy, level):
        return model.denoiser(model.network(state, jnp.asarray(future[0]), key))(
            noisy, level
        )

    for level in expected["noise_level"].values:
        ours = denoise(stacked(expected, "z"), level)
        errors = abs(ours - stacked(expected.sel(noise_level=level), "denoised"))
        assert errors[:, ~expected["tie"].values].max() < LIMIT


def test_gencast_command_forecasts_an_ensemble_with_no_sea_over_land(
    case, command, tmp_path
):
    result = command(
        "forecast", f"--model={case}/params.npz", f"--data={case}/input.nc",
        "--lead=24h", "--members=2", f"--out={tmp_path}/out.nc",
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    forecast = neuralwx.open_dataset(tmp_path / "out.nc").load()
    land = neuralwx.open_dataset(case / "input.nc")[SEA].isnull().any("time")
    assert list(forecast["prediction_timedelta"] / HOUR) == [12, 24]
    assert land.any() and (forecast[SEA].isnull() == land).all()
    others = forecast.drop_vars(SEA).to_dataarray()
    assert "total_precipitation_12hr" in forecast and np.isfinite(others).all()
    assert (others.std("number") > 0).mean() > 0.99


@pytest.mark.slow
def test_gencast_weights_are_the_start_of_a_fine_tune(case, train, tmp_path):
    data = neuralwx.open_dataset(case / "input.nc").load()
    longer = data.isel(time=np.arange(48) % 2)
    longer["time"] = data["time"].values[0] + np.arange(48) * 6 * HOUR
    longer["total_precipitation_6hr"] = xr.full_like(
        longer["2m_temperature"], 1e-3
    ).drop_attrs()
    longer.to_netcdf(tmp_path / "data.nc")
    run = train(
        "gencast:tiny", tmp_path / "run", f"data.path={tmp_path}/data.nc",
        f"init_from={case}/params.npz", "steps=1", "optimizer.learning_rate=0.0",
        "eval_leads=12h", "eval_members=1", "eval_starts=1", "final_eval_starts=1",
    )  # fmt: skip
    published = neuralwx.load(case / "params.npz").forecast(data, lead="12h")
    ours = neuralwx.load(run).forecast(data.fillna(273.15), lead="12h")
    xr.testing.assert_allclose(
        ours[["temperature", SEA]], published[["temperature", SEA]]
    )


def test_gencast_needs_its_table_of_minima(case, tmp_path):
    shutil.copytree(
        case / "stats", tmp_path / "stats", ignore=shutil.ignore_patterns("min*")
    )
    with pytest.raises(UserError, match=r"stats has no min_by_level\.nc"):
        neuralwx.load(case / "params.npz", stats=tmp_path / "stats")
