"""Every score against WeatherBench-X's, and the CRPS against the `scores` package's."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from neuralwx import open_dataset, score
from neuralwx.geometry.grids import latitude_weights
from neuralwx.verification.scores import verify

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

LEAD = "prediction_timedelta"
RAIN = "total_precipitation_24hr"
WIND = ["u_component_of_wind", "v_component_of_wind"]


def by_calendar(mean, times):
    """A climatology that changes from day to day and from hour to hour."""
    days = xr.DataArray(np.unique(times.dt.dayofyear), dims="dayofyear")
    hours = xr.DataArray(np.unique(times.dt.hour), dims="hour")
    climatology = mean * (1 + 1e-4 * np.sin(days + hours))
    return climatology.assign_coords(dayofyear=days, hour=hours).astype(np.float32)


@pytest.fixture(scope="module")
def winter(shared, make_forecast):
    """A lagged ensemble: the analyses at the start and at four times before it."""
    truth = open_dataset(shared("data/era5_winter")).sel(time="2026-01").compute()
    starts = pd.date_range("2026-01-20", periods=2, freq="36h")
    forecast = make_forecast(truth, starts, -6 * np.arange(5)).rename({LEAD: "number"})
    forecast = forecast.assign_coords(number=np.arange(5)).expand_dims(
        {LEAD: pd.to_timedelta([6, 48], unit="h")}
    )
    return forecast, truth, by_calendar(truth.mean("time"), truth["time"])


@pytest.fixture(scope="module")
def members(shared, make_forecast):
    """Nine of ERA5's members forecast the tenth, with made-up wind and rain."""
    data = open_dataset(shared("data/files/era5-levels-members.grib")).compute()
    random, like = np.random.default_rng(0), data["temperature"].drop_attrs()
    for name in WIND:
        data[name] = like.copy(data=random.normal(0, 8, like.shape).astype(np.float32))
    like = like.isel(level=0, drop=True)
    rain = random.gamma(0.5, 0.006, like.shape) * (random.random(like.shape) < 0.6)
    data[RAIN] = like.copy(data=rain.astype(np.float32))
    truth = data.isel(number=0, drop=True)
    forecast = make_forecast(
        data.drop_isel(number=0), data["time"].values[:2], (12, 24)
    )
    climatology = by_calendar(truth.mean("time"), truth["time"])
    for suffix, most in (("dry_fraction", 1), ("threshold", 0.01)):
        values = random.uniform(0.05 * most, most, climatology[RAIN].shape)
        climatology[f"{RAIN}_seeps_{suffix}"] = climatology[RAIN].copy(data=values)
    return forecast, truth, climatology


def theirs(forecast, truth, climatology, thresholds):
    """In float64, since their float32 mean of members can be 1e-5 from the exact one."""
    from weatherbenchX import aggregation
    from weatherbenchX.metrics import (
        categorical,
        deterministic,
        probabilistic,
        wrappers,
    )

    from benchmarks import evaluate_peer as peer

    def brier(threshold, variables):
        binary = wrappers.ContinuousToBinary("both", threshold, "threshold", "any")
        metric = wrappers.WrappedMetric(peer.of_mean(deterministic.MSE()), [binary])
        return wrappers.SubselectVariables(metric, variables)

    def run(metrics, *aggregator):
        data = (x.astype(np.float64) for x in (forecast, truth))
        return peer.evaluate(*data, metrics, *aggregator)

    metrics = peer.deterministic_metrics(climatology)
    if RAIN in forecast:
        metrics["seeps"] = peer.of_mean(categorical.SEEPS([RAIN], climatology))
        metrics["vector"] = peer.of_mean(deterministic.WindVectorRMSE(*WIND, "wind"))
    if "number" not in forecast.dims:
        return run(metrics)
    metrics |= peer.ensemble_metrics()
    metrics["crps_biased"] = probabilistic.CRPSEnsemble(fair=False)
    values = run(metrics)
    for name, threshold in thresholds.items():
        values |= run({f"brier>{threshold:g}": brier(threshold, [name])})

    def above_normal(field):
        valid = field["valid_time"] if "valid_time" in field.coords else None
        valid = field["init_time"] + field["lead_time"] if valid is None else valid
        when = {"hour": valid.dt.hour, "dayofyear": valid.dt.dayofyear}
        return field - climatology[field.name].sel(when).reset_coords(drop=True)

    anomalies = wrappers.Inline("both", above_normal, "anomaly")
    values |= run(
        {"brier": wrappers.WrappedMetric(brier(0, list(forecast)), [anomalies])}
    )

    # Their norm is a plain sum of squares, so the fields carry the area weights.
    area = truth["latitude"].copy(data=latitude_weights(truth["latitude"].values))
    roots = np.sqrt(area / area.sum() / truth.sizes["longitude"])
    weighted = wrappers.Inline("both", lambda field: field * roots, "weighted")
    energy = probabilistic.EnergyScore(["latitude", "longitude"])
    metrics = {"energy": wrappers.WrappedMetric(energy, [weighted])}
    energies = run(metrics, aggregation.Aggregator(["init_time"]))
    return values | {k: x.expand_dims(region=["global"]) for k, x in energies.items()}


def differences(forecast, truth, climatology):
    """Each score's largest, relative to its value.

    Bias and ACC pass through zero, so theirs are relative to the MAE and to 1.
    """
    thresholds = {name: float(f"{x.mean().item():.4g}") for name, x in truth.items()}
    result = verify(forecast, truth, climatology=climatology, thresholds=thresholds)
    scores = result.scores.sel(source="forecast")
    found = {}
    for key, expected in theirs(forecast, truth, climatology, thresholds).items():
        metric, name = key.rsplit(".", 1)
        if metric == "rank_histogram":
            ours = result.rank_histograms[name].sel(source="forecast")
        elif metric == "vector":
            ours = scores["wind_vector"].sel(metric="rmse")
        else:
            ours = scores[name].sel(metric=metric)
        ours = ours.sel(region=expected["region"])
        expected = expected.squeeze(set(expected.dims) - set(ours.dims))
        ours, expected = xr.align(ours, expected.transpose(*ours.dims), join="exact")
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(expected), key)
        size = abs(expected)
        if metric in ("bias", "acc"):
            size = scores[name].sel(metric="mae") if metric == "bias" else 1
        found[key] = float((abs(ours - expected) / (size + 1e-30)).max())
    return found


@pytest.mark.parametrize("case", ["winter", "members", "one member"])
def test_each_score_is_weatherbench_xs(request, case):
    pytest.importorskip("weatherbenchX")
    forecast, *others = request.getfixturevalue(
        "winter" if case == "winter" else "members"
    )
    if case == "one member":
        forecast = forecast.isel(number=0, drop=True)
    found = differences(forecast, *others)
    assert len(found) == {"winter": 28, "members": 72, "one member": 27}[case]
    assert {key: x for key, x in found.items() if not x < 1e-5} == {}


@pytest.mark.parametrize("case", ["winter", "members"])
def test_the_crps_is_that_of_the_scores_package(request, case):
    crps = pytest.importorskip("scores.probability").crps_for_ensemble
    forecast, truth, _ = request.getfixturevalue(case)
    ours = score(forecast, truth, regions=[]).sel(source="forecast", region="global")
    forecast = forecast.rename(time="start").astype(np.float64)
    observed = truth.sel(time=forecast["start"] + forecast[LEAD])
    area = truth["latitude"].copy(data=latitude_weights(truth["latitude"].values))
    over = {"reduce_dims": ["start", "latitude", "longitude"], "weights": area}
    for name in forecast:
        for metric, method in (("crps", "fair"), ("crps_biased", "ecdf")):
            expected = crps(
                forecast[name], observed[name], "number", method=method, **over
            )
            found = ours[name].sel(metric=metric)
            np.testing.assert_allclose(found, expected.transpose(*found.dims), 1e-5)
