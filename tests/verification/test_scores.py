import logging
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from neuralwx import UserError, open_dataset, score
from neuralwx.data import lazy
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.verification import reading
from neuralwx.verification.tables import to_frame

LEAD = "prediction_timedelta"
PRESSURE = "mean_sea_level_pressure"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "neuralwx")
    return caplog


def pick(scores, metric="rmse", source="forecast", region="global", name=PRESSURE):
    return scores[name].sel(source=source, metric=metric, region=region).values


def plain_scores(forecast, truth, south, north):
    """One variable's scores straight from their definitions, by source and metric."""
    forecast, truth = forecast.astype(float), truth.astype(float)
    latitude = truth["latitude"]
    half = float(latitude[1] - latitude[0]) / 2
    upper, lower = (np.deg2rad((latitude + h).clip(-90, 90)) for h in (half, -half))
    area = (np.sin(upper) - np.sin(lower)) * ((latitude >= south) & (latitude <= north))

    forecast = forecast.rename(time="start")
    valid = forecast["start"] + forecast[LEAD]
    dates = truth["time"].dt.floor("D")
    other = (dates < forecast["start"].min().dt.floor("D")) | (dates > valid.max())
    climate = truth[other.values].groupby("time.hour").mean().sel(hour=valid.dt.hour)
    observed = truth.sel(time=valid).drop_vars("time")
    initial = truth.sel(time=forecast["start"]).drop_vars("time")
    weight = area * (observed.notnull() & initial.notnull())

    def mean(values):
        axes = ["start", "latitude", "longitude"]
        return ((values * weight).sum(axes) / weight.sum(axes)).transpose(..., LEAD)

    sources = {"forecast": forecast, "persistence": initial, "climatology": climate}
    for source, predicted in sources.items():
        yield source, "rmse", mean((predicted - observed) ** 2) ** 0.5
        yield source, "mae", mean(abs(predicted - observed))
        yield source, "bias", mean(predicted - observed)
        if source != "climatology":
            f, o = predicted - climate, observed - climate
            yield source, "acc", mean(f * o) / (mean(f**2) * mean(o**2)) ** 0.5


@pytest.mark.parametrize("seed", range(3))
def test_random_cases_match_the_plain_form(
    seed, make_truth, make_forecast, monkeypatch
):
    random = np.random.default_rng(seed)
    for limit in ("_LEVEL_VALUES", "_READ_VALUES", "_KEPT_VALUES"):
        monkeypatch.setattr(reading, limit, int(random.choice([1, 3000, 10**6])))
    truth = make_truth(shape=random.integers(5, 12, 2).tolist(), count=60, seed=seed)
    starts = random.choice(truth["time"].values[20:28], 3, replace=False)
    hours = random.choice([6, 12, 18, 24, 48], 3, replace=False)
    forecast = make_forecast(truth, starts, hours)
    for name in forecast:
        forecast[name] += random.normal(1, 3, forecast[name].shape)
        truth[name].values[random.random(truth[name].shape) < 0.1] = np.nan
    forecast = forecast.transpose(*random.permutation(list(forecast.dims)))

    scores = score(forecast, truth)

    bounds = [(-90, 90), (-20, 20), (20, 90), (-90, -20)]
    for name in forecast:
        for region, limits in zip(scores["region"].values[:4], bounds, strict=True):
            plain = plain_scores(forecast[name].sortby(LEAD), truth[name], *limits)
            for source, metric, expected in plain:
                found = pick(scores, metric, source, region, name)
                np.testing.assert_allclose(
                    found, expected, rtol=1e-5, atol=5e-3 * (metric == "bias") + 1e-5
                )


def test_result_has_the_documented_layout(forecast, truth):
    scores = score(forecast, truth)
    assert scores["temperature"].dims == ("source", "metric", "region", "level", LEAD)
    assert scores[PRESSURE].dims == ("source", "metric", "region", LEAD)
    assert (scores["temperature"].units, scores[PRESSURE].units) == ("K", "Pa")
    np.testing.assert_allclose(pick(scores, "acc"), 1)


@pytest.mark.parametrize(("errors", "rmse"), [([2, 2], 2), ([1, 3], 5**0.5)])
def test_the_root_comes_last(forecast, truth, errors, rmse):
    forecast[PRESSURE] += xr.DataArray(errors, dims="time")
    scores = score(forecast, truth)
    np.testing.assert_allclose(pick(scores), rmse)
    np.testing.assert_allclose(pick(scores, "bias"), 2)


def test_a_polar_row_weighs_as_much_as_its_cap(forecast, truth):
    forecast[PRESSURE].loc[{"latitude": 90}] += 1
    cap = (1 - np.sin(np.deg2rad(75))) / 2
    np.testing.assert_allclose(pick(score(forecast, truth), "bias"), cap)


def test_coordinates_rounded_to_float32_are_scored_in_full(make_truth, make_forecast):
    truth = make_truth(shape=(7, 14))
    forecast = make_forecast(truth)
    forecast[PRESSURE] += np.arange(14.0 * 7).reshape(14, 7)
    rounded = truth.assign_coords(
        {axis: truth[axis].astype(np.float32) for axis in ("latitude", "longitude")}
    )
    xr.testing.assert_identical(score(forecast, rounded), score(forecast, truth))


def test_truth_on_a_finer_grid_is_regridded(make_truth, make_forecast):
    coarse, fine = make_truth(shape=(8, 4)), make_truth(shape=(16, 8))
    forecast = make_forecast(xr.full_like(coarse, 272)[["temperature"]])
    fine["temperature"][:] = 270 + np.resize([5, -5], 16)
    scores = score(forecast, fine)
    np.testing.assert_allclose(pick(scores, name="temperature"), 2, rtol=1e-4)
    assert scores.regridded == "truth from 16x8"


def test_cases_past_the_end_are_left_out_for_every_source(truth, make_forecast, log):
    starts = ["2020-01-09T00", "2020-01-10T00"]
    forecast = make_forecast(truth, starts, hours=(6, 24, 96))
    scores = score(forecast, truth)
    assert scores["starts"].values.tolist() == [2, 1]
    assert "Left out 3 of 6 cases" in log.text
    alone = score(forecast.isel(time=[0]), truth)
    np.testing.assert_allclose(scores[PRESSURE][..., 1], alone[PRESSURE][..., 1])


def test_a_repeated_time_is_not_trusted(forecast, truth):
    repeat = truth.sel(time=["2020-01-06T06"]) + 1
    scores = score(forecast, xr.concat([truth, repeat], "time"))
    assert scores["starts"].values.tolist() == [1, 2, 2]
    np.testing.assert_array_equal(pick(scores), 0)


def test_a_start_that_the_truth_lacks_is_left_out(forecast, truth):
    scores = score(forecast, truth.sel(time=slice("2020-01-06T06", None)))
    assert scores["starts"].values.tolist() == [1, 1, 1]


def test_without_any_start_only_persistence_is_left_out(forecast, truth):
    scores = score(
        forecast.isel(time=[0]), truth.sel(time=slice("2020-01-06T06", None))
    )
    assert scores["source"].values.tolist() == ["forecast", "climatology"]


def test_land_and_unwritten_times_leave_sum_and_weight(forecast, truth):
    forecast[PRESSURE] += 2
    forecast[PRESSURE][..., :3] = truth[PRESSURE][..., :3] = np.nan
    truth[PRESSURE].loc[{"time": "2020-01-06T06"}] = np.nan
    np.testing.assert_allclose(pick(score(forecast, truth)), 2)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_bad_forecast_value_spoils_its_own_scores_only(forecast, truth, fault):
    forecast[PRESSURE][0, 1, -1, 0] = fault
    scores = score(forecast, truth)
    assert np.isfinite(pick(scores)).tolist() == [True, False, True]
    assert np.isfinite(pick(scores, region="tropics")).all()
    assert np.isfinite(pick(scores, source="persistence")).all()


def test_an_ensemble_is_scored_by_its_mean(forecast, truth):
    ensemble = forecast + xr.DataArray([-1, 5], {"number": [0, 1]})
    ensemble[PRESSURE][0, 0, 0, 0, 0] = np.nan
    scores = score(ensemble, truth)
    np.testing.assert_allclose(pick(scores), [np.nan, 2, 2])
    assert scores["members"].values.tolist() == [2, 1, 1]


def test_only_shared_variables_and_levels_are_scored(forecast, truth, log):
    scores = score(forecast, truth[["temperature"]].sel(level=[850]))
    assert list(scores) == ["temperature"]
    assert scores["level"].values.tolist() == [850]
    assert PRESSURE in log.text
    assert "500 hPa" in log.text


def test_one_start_and_lead_may_be_selected_as_scalars(forecast, truth):
    scores = score(forecast.isel({"time": 0, LEAD: 1}), truth)
    np.testing.assert_array_equal(pick(scores), [0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f, t: (f, t.isel(time=slice(4))), "none of those times"),
        (lambda f, t: (f, t * np.nan), "only missing values"),
        (lambda f, t: (f[[PRESSURE]], t[["temperature"]]), "No variable and level"),
        (
            lambda f, t: (f[["temperature"]], t.assign_coords(level=[200, 300])),
            "200, 300 hPa",
        ),
        (lambda f, t: (t, f), "no prediction_timedelta axis in the forecast"),
        (lambda f, t: (f, f), "Give analyses"),
    ],
)
def test_mistakes_are_named(forecast, truth, spoil, message):
    with pytest.raises(UserError, match=message):
        score(*spoil(forecast, truth))


def test_each_time_of_a_store_is_read_once(truth, make_forecast, tmp_path, monkeypatch):
    truth = truth[[PRESSURE]]
    forecast = make_forecast(truth, truth["time"].values[20:26])
    truth.to_zarr(tmp_path / "truth.zarr", zarr_format=2)
    forecast.to_netcdf(tmp_path / "forecast.nc")
    times, read = [], reading.Reader.__call__

    def watch(reader, **positions):
        if LEAD not in positions:
            times.extend(np.arange(truth.sizes["time"])[positions["time"]])
        return read(reader, **positions)

    expected = score(forecast, truth)
    monkeypatch.setattr(reading.Reader, "__call__", watch)
    found = score(tmp_path / "forecast.nc", tmp_path / "truth.zarr")
    xr.testing.assert_allclose(found, expected)
    assert len(times) == len(set(times)) > 0


def test_baselines_on_era5_are_the_published_ones(shared, make_forecast):
    truth = open_dataset(shared("data/era5_winter/msl.zarr"))
    starts = pd.date_range("2026-02-01T00", "2026-02-07T12", freq="12h")
    february = truth.sel(time="2026-02").compute()
    scores = score(make_forecast(february, starts, (6, 24, 72)), truth)
    assert pick(scores, source="persistence").round().tolist() == [251, 566, 842]
    assert pick(scores, source="climatology").round().tolist() == [720, 729, 742]


def test_regions_are_boxes_that_may_span_greenwich(make_truth, make_forecast):
    truth = make_truth(shape=(36, 19))[[PRESSURE]]
    forecast = make_forecast(truth)
    forecast[PRESSURE] += (forecast["longitude"] == 350) * 6.0
    bias = score(forecast, truth)[PRESSURE].sel(source="forecast", metric="bias")
    expected = {"europe": 6 / 6, "north-atlantic": 6 / 7, "extra-tropics": 6 / 36}
    np.testing.assert_allclose(
        bias.sel(region=list(expected))[:, 0], [*expected.values()]
    )
    own = score(forecast, truth, regions={"iberia": (36, 44, -10, 4)})
    assert own["region"].values.tolist() == ["global", "iberia"]
    np.testing.assert_allclose(pick(own, "bias", region="iberia"), 3)


def test_winds_are_scored_as_vectors_and_as_speeds(forecast, truth):
    def wind(like, u, v):
        like = like["temperature"].drop_attrs()
        return xr.Dataset({"u": xr.full_like(like, u), "v": xr.full_like(like, v)})

    scores = score(wind(forecast, 6, 8), wind(truth, -3, -4))
    np.testing.assert_allclose(pick(scores, name="wind_vector"), 15)
    np.testing.assert_allclose(pick(scores, name="wind_speed"), 5)
    assert set(to_frame(scores[["wind_vector"]])["metric"]) == {"rmse"}


def test_other_names_for_the_axes_give_the_same_scores(forecast, truth):
    ensemble = forecast + xr.DataArray([-1, 5], {"number": [0, 1]})
    expected = score(ensemble, truth)
    known = ensemble.rename(
        {"number": "realization", LEAD: "step", "time": "init_time"}
    )
    xr.testing.assert_identical(score(known, truth), expected)
    odd = ensemble.rename({"number": "sample", LEAD: "horizon"})
    with pytest.raises(UserError, match="sample=number"):
        score(odd, truth, rename={"horizon": LEAD})
    rename = {"sample": "number", "horizon": LEAD}
    xr.testing.assert_identical(score(odd, truth, rename=rename), expected)


def test_a_forecast_of_valid_times_is_given_its_start(truth, make_forecast):
    plain = truth.sel(time=slice("2020-01-06T06", "2020-01-06T12")) + 2
    expected = score(make_forecast(truth, ["2020-01-06"], (6, 12)) + 2, truth)
    xr.testing.assert_identical(score(plain, truth, start="2020-01-06"), expected)


def test_a_grib_forecast_is_scored(shared):
    path = shared("data/files/pl_regular_ll.grib")
    truth = open_dataset(path).isel({LEAD: 0}, drop=True) + 1
    scores = score(path, truth, variables=["temperature"], levels=[500])
    np.testing.assert_allclose(pick(scores, "bias", name="temperature"), [[-1]], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": ["atlantis"]}, "no region 'atlantis'"),
        ({"regions": {"box": (50, 40, 0, 10)}}, "south, north, west, east"),
        ({"regions": {"box": (1, 2, 3, 4)}}, "holds no point"),
        ({"thresholds": {"snow": 1}}, "snow, which is not scored"),
        ({"thresholds": {PRESSURE: np.nan}}, "Give numbers"),
        ({"variables": ["snow"]}, "no variable snow"),
        ({"levels": [300]}, "500, 850 hPa"),
        ({"start": "2020-01-06"}, "Leave start out"),
        ({"climatology_period": "2020/2021/2022"}, "Give a period"),
        ({"climatology_period": "1990/2019"}, "no unscored dates"),
    ],
)
def test_mistaken_options_are_named(forecast, truth, options, message):
    with pytest.raises(UserError, match=message):
        score(forecast, truth, **options)


def test_memory_does_not_grow_with_the_starts(make_truth, monkeypatch):
    monkeypatch.setattr(reading, "_READ_VALUES", 2**18)
    truth = make_truth(shape=(64, 32), count=60)[[PRESSURE]]

    def peak(starts):
        coords = {
            "time": truth["time"].values[:starts],
            "number": np.arange(64),
            LEAD: pd.to_timedelta([6], unit="h"),
            **{axis: truth[axis].values for axis in ("latitude", "longitude")},
        }
        sizes = {axis: len(labels) for axis, labels in coords.items()}
        ones = np.broadcast_to(np.float32(1), list(sizes.values()))
        field = lazy.from_reader(sizes, np.float32, lambda key: ones[key].copy(), {})
        tracemalloc.start()
        score(xr.Dataset({PRESSURE: field}, coords), truth, regions=[])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The longer forecast is 30 MB, and the shorter 4 MB.
    assert peak(56) < peak(8) + 5e6


@pytest.mark.parametrize("coarse", ["forecast", "truth"])
def test_a_perfect_wind_on_another_grid_has_no_error(make_truth, make_forecast, coarse):
    like = make_truth(shape=(16, 9))["temperature"].drop_attrs() - 270
    fine = xr.Dataset({"u_component_of_wind": like, "v_component_of_wind": -like})
    sides = {"forecast": fine, "truth": fine.assign(wind_speed=abs(like) * 2**0.5)}
    sides[coarse] = regrid(fine, Grid.equiangular(8, 5))
    scores = score(make_forecast(sides["forecast"]), sides["truth"])
    for name in ("u_component_of_wind", "wind_speed"):
        np.testing.assert_allclose(pick(scores, name=name), 0, atol=1e-5)


def test_a_variable_that_no_start_has_loses_only_persistence(make_forecast, truth):
    forecast = make_forecast(truth, ["2020-01-06T00"]) + 2
    truth[PRESSURE].loc["2020-01-06T00"] = np.nan
    scores = score(forecast, truth)
    np.testing.assert_allclose(pick(scores), 2)
    assert np.isnan(pick(scores, source="persistence")).all()


def test_rain_that_cannot_be_summed_is_left_out_and_named(forecast, truth):
    forecast["total_precipitation_6hr"] = 0 * forecast[PRESSURE].drop_attrs()
    truth["total_precipitation"] = 0 * truth[PRESSURE].drop_attrs()
    assert score(forecast, truth).not_scored == "total_precipitation_6hr"
    chosen = score(forecast, truth, variables="msl,temperature", levels="850")
    assert list(chosen) == [PRESSURE, "temperature"] and chosen["level"] == 850
    assert "not_scored" not in chosen.attrs


@pytest.mark.parametrize("side", [0, 1])
def test_pressure_in_hectopascals_without_units_is_refused(forecast, truth, side):
    sides = [forecast[[PRESSURE]], truth]
    sides[side] = (sides[side] / 100).drop_attrs()
    with pytest.raises(UserError, match=f"{('forecast', 'truth')[side]}, but .* hPa"):
        score(*sides)


def test_a_region_needs_all_four_bounds(forecast, truth):
    with pytest.raises(UserError, match="south, north, west, east"):
        score(forecast, truth, regions={"alps": (43, 49, 5)})
