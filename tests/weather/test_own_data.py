"""Users' own files, through training, forecasting and scoring."""

import numpy as np
import pytest
from synthetic import HOUR, atmosphere, waves

import neuralwx
from neuralwx import UserError
from neuralwx.verification.evaluation import evaluate
from neuralwx.weather.selection import DataOptions, choose_channels, open_splits

PRESSURE = "mean_sea_level_pressure"


def test_a_tenth_of_the_training_period_is_held_out_when_nothing_follows(waves_path):
    times = waves().time.values
    options = DataOptions(path=str(waves_path), train_period="2020-01-16/2020-01-20")
    train, held_out = open_splits(options)
    np.testing.assert_array_equal(train.times, times[60:78])
    np.testing.assert_array_equal(held_out.times, times[78:])


def test_a_prescribed_variable_of_no_known_name_is_refused():
    with pytest.raises(UserError, match=r"data\.prescribed has sst"):
        choose_channels(DataOptions(prescribed=("sst",)), waves())


def test_a_region_is_never_taken_for_the_globe(planned, tiny_run, waves_path, tmp_path):
    region = waves().isel(longitude=slice(8))
    region.to_netcdf(tmp_path / "region.nc")
    model = neuralwx.load(tiny_run)
    for attempt in (
        lambda: planned("graphcast:tiny", f"data.path={tmp_path}/region.nc"),
        lambda: model.forecast(region, lead="6h"),
        lambda: neuralwx.score(region, waves_path),
    ):
        with pytest.raises(UserError, match="globe"):
            attempt()


def test_a_prepared_store_trains_with_its_statistics_as_the_renamed_file_does(
    planned, tmp_path, monkeypatch
):
    waves().rename({PRESSURE: "P"}).to_netcdf(tmp_path / "own.nc")
    neuralwx.prepare_dataset(
        tmp_path / "own.nc", tmp_path / "own.zarr", rename={"P": "msl"}
    )
    own, *_ = planned(
        "graphcast:tiny", f"data.path={tmp_path}/own.nc", "data.rename=P=msl"
    )
    monkeypatch.setattr("neuralwx.weather.tasks.compute_statistics", None)
    prepared, *_ = planned("graphcast:tiny", f"data.path={tmp_path}/own.zarr")
    for name in ("mean", "scale", "output_scale"):
        np.testing.assert_allclose(
            *(getattr(x.normalization, name)[...] for x in (own, prepared)), 1e-6
        )


def test_a_renamed_truth_is_scored_at_the_levels_that_each_variable_has(tmp_path):
    truth = atmosphere(12, moist=False)[["temperature", "geopotential"]]
    forecast = (truth.isel(time=[9]) + 2).assign_coords(time=truth["time"][[8]])
    forecast = forecast.expand_dims(prediction_timedelta=[6 * HOUR], axis=1)
    truth["temperature"].sel(level=[850]).rename("T").to_netcdf(tmp_path / "t.nc")
    truth["geopotential"].to_netcdf(tmp_path / "z.nc")
    scores = evaluate(forecast, f"{tmp_path}/*.nc", tmp_path / "out", rename={"T": "t"})
    rmse = scores.sel(source="forecast", metric="rmse", region="global").squeeze()
    np.testing.assert_allclose(rmse["temperature"], [np.nan, np.nan, 2], 1e-3)
    np.testing.assert_allclose(rmse["geopotential"], 2, 1e-2)
