import numpy as np
import pandas as pd
import pytest
import xarray as xr

from neuralwx import UserError, score
from neuralwx.verification import climatology
from neuralwx.verification.pairing import pair
from neuralwx.verification.seeps import RainClimate

PRESSURE = "mean_sea_level_pressure"
RAIN = "total_precipitation_6hr"


def bias(scores):
    return scores[PRESSURE].sel(source="climatology", metric="bias", region="global")


def uniform(truth, values):
    """Pressure that varies in time only."""
    field = xr.zeros_like(truth[PRESSURE], float) + xr.DataArray(values, dims="time")
    return field.to_dataset(name=PRESSURE)


def test_scored_dates_never_enter(truth, make_forecast):
    days = truth["time"].dt.day.values
    truth = uniform(truth, 1e5 + 100 * np.isin(days, [6, 7]) + truth["time"].dt.hour)
    everything = (np.datetime64("2020-01-01"), np.datetime64("2020-12-31"))
    for period in (None, everything):
        scores = score(make_forecast(truth), truth, climatology_period=period)
        np.testing.assert_allclose(bias(scores), -100)


def test_a_period_includes_all_of_its_last_day(truth, make_forecast):
    truth = uniform(truth, 1e5 + truth["time"].dt.day.values)
    period = "2020-01-02/2020-01-03"
    scores = score(make_forecast(truth, hours=[6]), truth, climatology_period=period)
    np.testing.assert_allclose(bias(scores), 2.5 - 6)
    assert "4 times" in scores.climatology  # Only 06 and 18 UTC are needed.
    assert "2020-01-02 to 2020-01-03" in scores.climatology


@pytest.mark.parametrize("others", ["absent", "unwritten", "other hours"])
def test_without_other_dates_climatology_and_acc_are_left_out(forecast, truth, others):
    scored = truth.sel(time=slice("2020-01-06", "2020-01-07"))
    given = {
        "absent": scored,
        "unwritten": scored.reindex_like(truth),
        "other hours": truth.sel(time=slice("2020-01-05T18", "2020-01-07")),
    }
    scores = score(forecast, given[others])
    assert scores["source"].values.tolist() == ["forecast", "persistence"]
    assert scores["metric"].values.tolist() == ["rmse", "mae", "bias"]
    assert scores.climatology.startswith("left out")


@pytest.mark.parametrize("start", ["2021-01-05", "2021-07-01"])
def test_a_long_record_uses_the_day_of_year_window(make_truth, make_forecast, start):
    truth = make_truth("2018-01-01", count=1461, every="1D", shape=(4, 3))
    series = truth[PRESSURE][:, 0, 0].to_series().astype(float)
    truth = uniform(truth, series.values)
    period = (np.datetime64("2018-01-01"), np.datetime64("2020-12-31"))
    forecast = make_forecast(truth, [start], [24])

    scores = score(forecast, truth, climatology_period=period)

    years = [series[str(year)].values for year in (2018, 2019, 2020)]
    years = np.array([np.append(year, year[-1])[:366] for year in years])
    valid = pd.Timestamp(start) + pd.Timedelta(days=1)
    offsets = np.arange(-30, 31)
    window = years[:, (valid.day_of_year - 1 + offsets) % 366].mean(axis=0)
    expected = np.average(window, weights=1 - abs(offsets) / 30) - series[valid]
    np.testing.assert_allclose(bias(scores), expected)
    assert "day of year" in scores.climatology


def test_a_climatology_is_of_the_scored_season(make_truth, make_forecast):
    truth = make_truth("2021-01-01", count=360, every="1D", shape=(4, 3))
    truth = uniform(truth, 1e5 + 100 * truth["time"].dt.month.isin([6, 7, 8]).values)
    july = make_forecast(truth, ["2021-07-15"], [24])
    np.testing.assert_allclose(bias(score(july, truth)), 0, atol=1e-6)
    winter_and_july = truth.sel(time=truth["time"].dt.dayofyear.isin([1, 2, 196, 197]))
    assert score(july, winter_and_july).climatology.startswith("left out")


def test_the_dry_fraction_is_of_all_hours(make_truth, make_forecast):
    like = make_truth(count=160)[PRESSURE].drop_attrs()
    truth = (xr.full_like(like, 1e-3) * (like["time"].dt.hour > 0)).to_dataset(
        name=RAIN
    )
    forecast = 0 * make_forecast(truth, hours=[6])
    seeps = score(forecast, truth)[RAIN].sel(source="forecast", metric="seeps")
    np.testing.assert_allclose(seeps, 4 / (1 - 0.25) / 2)  # Dry for heavy.


def test_a_million_times_are_sampled_not_scanned(make_truth, make_forecast):
    times = pd.date_range("1900-01-01", "2050-12-31", freq="h")
    small = make_truth(shape=(4, 3))[[PRESSURE]]
    values = np.broadcast_to(small[PRESSURE].values[0], (len(times), 3, 4))
    truth = xr.Dataset(
        {PRESSURE: (small[PRESSURE].dims, values, {"units": "Pa"})},
        {**small.coords, "time": times},
    )
    sample = climatology.choose_sample(pair(make_forecast(small), truth), None)
    chosen = sample.table["time"]
    assert sample.seasonal
    assert len(chosen) < 2000
    years = chosen.dt.year.value_counts()
    assert set(range(1990, 2020)) <= set(years.index) <= set(range(1990, 2021))
    assert years.max() < 2 * years.mean()


@pytest.fixture
def given(truth):
    """Pressure that is the day of the year plus the hour, and temperature at 850 hPa."""
    axes = xr.Coordinates({"hour": [0, 6, 12, 18], "dayofyear": np.arange(1, 367)})
    zeros = xr.zeros_like(truth.isel(time=0, level=[1]).drop_vars("time"))
    return zeros + (axes["dayofyear"] + axes["hour"])


def test_a_given_climatology_is_looked_up_at_the_valid_time(
    truth, make_forecast, given, tmp_path
):
    given.transpose(..., "longitude", "latitude").to_zarr(
        tmp_path / "c.zarr", zarr_format=2
    )
    truth = xr.zeros_like(truth)
    forecast = make_forecast(truth, ["2020-01-06T12"])
    scores = score(forecast, truth, climatology=tmp_path / "c.zarr")
    np.testing.assert_allclose(bias(scores), [6 + 18, 7 + 0, 7 + 12])
    upper = scores["temperature"].sel(source="climatology", metric="bias")[0, :, 0]
    np.testing.assert_allclose(upper, [np.nan, 24])
    daily = score(forecast, truth, climatology=given.sel(hour=0, drop=True))
    np.testing.assert_allclose(bias(daily), [6, 7, 7])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.rename(dayofyear="day"), "no dayofyear axis"),
        (lambda c: c.sel(hour=[0, 12]), "no hour 6"),
        (lambda c: c[[PRESSURE]].rename({PRESSURE: "other"}), "has none of"),
    ],
)
def test_an_unfit_climatology_is_refused(forecast, truth, given, spoil, message):
    with pytest.raises(UserError, match=message):
        score(forecast, truth, climatology=spoil(given))


def test_seeps_has_the_published_table():
    p, amounts = 0.4, np.array([0.0, 1e-3, 1e-2])
    climate = RainClimate(1e-4, np.full((1, 3), p), np.full((1, 3), 5e-3))
    table = [
        [0, 1 / (1 - p), 4 / (1 - p)],
        [1 / p, 0, 3 / (1 - p)],
        [1 / p + 3 / (2 + p), 3 / (2 + p), 0],
    ]
    np.testing.assert_allclose(2 * climate.errors(0, amounts[:, None], amounts), table)


def test_rain_thresholds_are_the_dry_share_and_the_upper_tercile():
    random = np.random.default_rng(0)
    sample = random.exponential(size=(41, 1, 9)) * random.choice(
        [0, 1, 1, np.nan], (41, 1, 9)
    )
    climate = RainClimate.of(sample.copy(), 0.1)
    wet = np.where(sample > 0.1, sample, np.nan)
    np.testing.assert_allclose(
        climate.wet_threshold, np.nanquantile(wet, 2 / 3, axis=0)
    )
    known = np.isfinite(sample).sum(axis=0)
    np.testing.assert_allclose(
        climate.dry_fraction, 1 - np.isfinite(wet).sum(axis=0) / known
    )


@pytest.mark.parametrize("days", [300, 1500])
def test_without_skill_seeps_is_one(make_truth, make_forecast, days):
    like = make_truth("2018", count=days, every="1D", shape=(32, 16))[PRESSURE]
    random = np.random.default_rng(0)
    rain = random.exponential(3e-3, like.shape) * (random.random(like.shape) < 0.5)
    truth = like.drop_attrs().copy(data=rain).to_dataset(name=RAIN)
    forecast = make_forecast(truth, truth["time"].values[-9:-1], [24])
    seeps = score(forecast, truth)[RAIN].sel(metric="seeps", region="global")
    np.testing.assert_allclose(seeps.squeeze(), [0, 1, 1], 0.07)
