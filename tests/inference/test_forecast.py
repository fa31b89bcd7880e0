import json
import logging
import pickle
import shutil

import jax
import numpy as np
import pytest
import xarray as xr
from synthetic import HOUR, waves

import neuralwx
from neuralwx import UserError

PRESSURE = "mean_sea_level_pressure"
DATA = waves()


@pytest.fixture(scope="module")
def model(tiny_run, tmp_path_factory):
    """From a copy: a run needs nothing outside its folder."""
    return neuralwx.load(
        shutil.copytree(tiny_run, tmp_path_factory.mktemp("moved") / "run")
    )


@pytest.mark.parametrize("given", [str, neuralwx.open_dataset])
def test_a_forecast_does_not_replace_its_own_data(model, tmp_path, given):
    DATA.to_netcdf(path := tmp_path / "data.nc")
    with pytest.raises(UserError, match="among the inputs"):
        model.forecast(given(path), lead="6h", out=path, overwrite=True)


def test_two_frames_are_enough_and_short_forecasts_are_prefixes(model):
    data = DATA.isel(time=[10, 11]).drop_vars("land_sea_mask")
    long = model.forecast(data, lead="10d")
    assert long["temperature"].dims == (
        "time",
        "prediction_timedelta",
        "level",
        "latitude",
        "longitude",
    )
    assert long["time"] == DATA["time"][11]
    np.testing.assert_array_equal(
        long["prediction_timedelta"], np.arange(6, 241, 6) * HOUR
    )
    assert np.isfinite(long.to_dataarray()).all()
    for steps in (1, 2):
        short = model.forecast(data, lead=f"{6 * steps}h")
        xr.testing.assert_identical(short, long.isel(prediction_timedelta=slice(steps)))


def test_starts_together_equal_starts_alone_with_no_new_compilation(model, caplog):
    starts, one = "2020-01-02T00/2020-01-03T00/12h", jax.devices()[:1]
    together = model.forecast(DATA, start=starts, lead="12h", devices=one)
    assert together.sizes["time"] == 3
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for start in together["time"].values:
            alone = model.forecast(DATA, start=start, lead="12h")
            xr.testing.assert_identical(alone, together.sel(time=[start]))
    assert "Compiling" not in caplog.text


def test_chosen_variables_and_levels_are_those_of_the_whole(model):
    whole = model.forecast(DATA, lead="6h")
    chosen = model.forecast(DATA, lead="6h", variables=["t", PRESSURE], levels=[850.0])
    xr.testing.assert_identical(
        chosen, whole[[PRESSURE, "temperature"]].sel(level=[850])
    )


def test_a_model_and_its_forecast_say_what_they_are(model):
    assert repr(model).startswith("<GraphCast, ")
    for line in ("Step: 6h", "Levels (hPa): 500, 850", "Weights: ema, of step 20"):
        assert line in " ".join(repr(model).split())
    attributes = model.forecast(DATA, lead="6h").attrs
    assert (
        attributes["model"] == "GraphCast"
        and attributes["weights"] == "ema, of step 20"
    )
    assert len(attributes["weights_sha256"]) == 64


def test_rain_is_never_negative(model):
    rain = model.forecast(DATA, lead="2d")["total_precipitation_6hr"]
    assert rain.min() == 0 < rain.max()


def test_other_conventions_give_the_same_forecast(model):
    other = DATA.assign_coords(longitude=(DATA["longitude"] + 180) % 360 - 180)
    other = other.sortby("longitude").sortby(["latitude", "level"], ascending=False)
    other = other.assign_coords(level=other["level"] * 100).astype(float)
    other[PRESSURE] = (other[PRESSURE] / 100).assign_attrs(units="hPa")
    other["temperature"] = (other["temperature"] - 273.15).assign_attrs(units="degC")
    other = other.rename({PRESSURE: "msl", "temperature": "t", "time": "valid_time"})
    xr.testing.assert_allclose(*(model.forecast(x, lead="12h") for x in (other, DATA)))


def test_input_on_another_grid_is_regridded(model):
    fine, coarse = (model.forecast(x, lead="6h") for x in (waves(grid="64x32"), DATA))
    assert abs(fine[PRESSURE] - coarse[PRESSURE]).max() < 0.2 * DATA[PRESSURE].std()


@pytest.mark.parametrize(
    "data, arguments, message",
    [
        (DATA.assign({PRESSURE: DATA[PRESSURE] / 100}), {}, f"{PRESSURE} .* hPa"),
        (DATA.drop_vars("temperature"), {}, "no variable temperature"),
        (DATA.sel(level=[500]), {}, "no temperature at 850 hPa"),
        (DATA.isel(time=[3]), {}, "needs the time 2020-01-01T12"),
        (DATA.where(DATA["latitude"] < 70), {}, "missing values"),
        (DATA, {"start": "2031-01-01"}, "Choose another start"),
        (DATA, {"start": "01/02/2020"}, "start"),
        (DATA, {"lead": "7h"}, "no multiple"),
        (DATA, {"lead": 5}, "6h or 5d"),
        (DATA, {"lead": "999999d"}, "before the year 2262"),
        (DATA, {"lead": "9000d", "members": 10**6}, "GB.*`out`"),
        (DATA, {"variables": "rain"}, "'rain', but .* only mean_sea"),
        (DATA, {"variables": []}, "variables is empty"),
        (DATA, {"levels": "500,high"}, "500,high. Give hPa"),
        (DATA, {"levels": "500,300"}, "300, but .* only 500, 850 hPa"),
        (DATA, {"variables": "msl", "levels": 500}, "no levels"),
        (DATA, {"seed": 2**64}, "seed"),
        (DATA, {"members": 4}, "deterministic"),
    ],
)
def test_mistakes_are_named(model, data, arguments, message):
    with pytest.raises(UserError, match=message):
        model.forecast(data, **{"lead": "6h"} | arguments)


def test_ema_is_the_default_and_raw_weights_differ(tiny_run, model):
    name = "decoder/output_mlp/kernels/0"
    ema, raw, best = (
        neuralwx.load(tiny_run, weights=x).weights[name] for x in ("ema", "raw", "best")
    )
    assert (model.weights[name] == ema).all() and (best == ema).all()
    assert (raw != ema).any()


def test_a_run_imports_nothing_that_it_names(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    path = run / "model" / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"class": "os.system"}))
    with pytest.raises(UserError, match="model_class"):
        neuralwx.load(run)


def test_a_damaged_checkpoint_is_named_and_untrained_weights_never_stand_in(
    tiny_run, tmp_path, capfd
):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    largest = max(
        (run / "checkpoints/20/ema").rglob("d/*"), key=lambda x: x.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(UserError, match="checkpoints/20 is damaged"):
        neuralwx.load(run)
    assert "Traceback" not in capfd.readouterr().err
    shutil.rmtree(run / "checkpoints/20")
    with pytest.raises(UserError, match="no checkpoint with trained"):
        neuralwx.load(run)


def test_pickles_and_later_formats_are_refused(tiny_run, tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps({}))
    for name in ("objects.npz", "pickle.npz"):
        with pytest.raises(UserError, match="plain arrays"):
            neuralwx.load(tmp_path / name)
    (tmp_path / "config.json").write_text('{"format_version": 99, "config": {}}')
    with pytest.raises(UserError, match="Upgrade"):
        neuralwx.load(tmp_path)
