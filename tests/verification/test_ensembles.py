import numpy as np
import pytest
import xarray as xr

from neuralwx import UserError, score
from neuralwx.verification import ensembles
from neuralwx.verification.scores import verify
from neuralwx.verification.spectra import zonal_spectrum
from neuralwx.verification.thresholds import parse_thresholds

PRESSURE = "mean_sea_level_pressure"


def offset(forecast, errors):
    return forecast[[PRESSURE]] + xr.DataArray(errors, dims="number")


def globally(scores, source="forecast"):
    return scores[PRESSURE].sel(source=source, region="global")


@pytest.mark.parametrize("count", [2, 3, 17, 300])
def test_one_pass_matches_the_plain_forms(count, monkeypatch):
    monkeypatch.setattr(ensembles, "_TILE_VALUES", 1)
    random, points = np.random.default_rng(count), 300 if count < 100 else 9
    # A small spread about a large mean, with ties, is what float32 finds hardest.
    values = (1e5 + random.normal(0, 0.1, (count + 1, points))).astype(np.float32)
    weights, present = random.random(points), random.random(points) < 0.9
    values[-1, ~present] = np.nan

    found = ensembles.summarize(values[:-1], values[-1], weights, present)

    errors = np.where(present, values[:-1].astype(float) - values[-1], 0)
    pairs, distinct = errors - errors[:, None], count * (count - 1)
    expected = ensembles.Summary(
        errors.mean(axis=0),
        abs(errors).mean(axis=0),
        abs(pairs).sum(axis=(0, 1)) / distinct,
        errors.var(axis=0, ddof=1),
        (errors < 0).sum(axis=0),
        np.sqrt(errors**2 @ weights).mean()
        - np.sqrt(pairs**2 @ weights).sum() / distinct / 2,
    )
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5, atol=1e-8)


def test_members_0_and_2_about_1_have_fair_crps_0_and_biased_a_half(forecast, truth):
    scores = globally(score(offset(forecast, [-1, 1]), truth))
    np.testing.assert_allclose(scores.sel(metric=["crps", "energy"]), 0, atol=1e-6)
    np.testing.assert_allclose(scores.sel(metric="crps_biased"), 0.5)


def test_three_members_have_their_analytic_scores(forecast, truth):
    result = verify(offset(forecast, [-1, 2, 5]), truth)
    expected = {"rmse": 2, "crps": 2 / 3, "spread": 3, "rmse_unbiased": 1}
    for metric, value in (expected | {"spread_skill": 3, "energy": 2 / 3}).items():
        np.testing.assert_allclose(
            globally(result.scores).sel(metric=metric), value, 1e-6
        )
    np.testing.assert_allclose(globally(result.rank_histograms)[0], [0, 1, 0, 0])
    baseline = globally(result.scores, "persistence")
    np.testing.assert_allclose(baseline.sel(metric="crps"), baseline.sel(metric="mae"))
    assert baseline.sel(metric="spread").isnull().all()


def test_a_calibrated_ensemble_has_ratio_one_and_a_flat_histogram(
    make_truth, make_forecast
):
    truths = [make_truth(shape=(128, 64), count=4, seed=seed) for seed in range(5)]
    members = [make_forecast(x[[PRESSURE]], ["2020-01-01"], [6]) for x in truths[1:]]
    result = verify(xr.concat(members, "number"), truths[0])
    scores = globally(result.scores)
    np.testing.assert_allclose(scores.sel(metric="crps"), 500 / np.pi**0.5, 0.04)
    np.testing.assert_allclose(scores.sel(metric="spread_skill"), 1, 0.04)
    np.testing.assert_allclose(globally(result.rank_histograms), 1 / 5, 0.1)


def test_a_bad_member_spoils_counts_too_and_missing_truth_does_not(forecast, truth):
    ensemble = offset(forecast, [-1.0, 2.0, 5.0])
    ensemble[PRESSURE][0, 1, -1, 0, 0] = np.nan
    ensemble[PRESSURE][..., 3, :] = truth[PRESSURE][20:28, :, 3] = np.nan
    result = verify(ensemble, truth, thresholds={"msl": 1e5})
    assert globally(result.scores).notnull().values.tolist() == 13 * [
        [True, False, True]
    ]
    histograms = result.rank_histograms[PRESSURE][0].sel(rank=1)
    np.testing.assert_allclose(histograms.sel(region="global"), [1, np.nan, 1])
    np.testing.assert_allclose(histograms.sel(region="tropics"), 1)


def test_brier_scores_take_thresholds_and_have_defaults(forecast, truth):
    name = "2m_temperature"
    truth, forecast = (
        xr.full_like(x[PRESSURE], 275).drop_attrs().rename(name)
        for x in (truth, forecast)
    )
    ensemble = (forecast + xr.DataArray([-3, 1, 2, 6], dims="number")).rename(name)

    def briers(forecast, **options):
        scores = score(forecast, truth, **options)[name][0, :, 0, 0].to_series()
        return scores.filter(like="brier").to_dict()

    assert briers(ensemble) == pytest.approx({"brier": 9 / 16, "brier>273.15": 1 / 16})
    given = parse_thresholds(["t2m=276", "t2m=280"])
    assert briers(ensemble, thresholds=given) == pytest.approx(
        {"brier": 9 / 16, "brier>276": 1 / 4, "brier>280": 1 / 16}
    )
    assert briers(forecast) == {}
    assert briers(forecast + 2, thresholds={name: 276}) == pytest.approx(
        {"brier>276": 1}
    )


@pytest.mark.parametrize("pair", ["273", "t2m=warm", "=1"])
def test_a_malformed_threshold_is_named(pair):
    with pytest.raises(UserError, match="--thresholds has"):
        parse_thresholds([pair])


def test_a_wave_has_its_power_at_its_wavenumber(make_truth):
    field = make_truth(shape=(16, 7))[PRESSURE][:2]
    wave = xr.zeros_like(field) + 3 + 2 * np.cos(np.deg2rad(5 * field["longitude"]))
    spectrum = zonal_spectrum(wave).sel(latitude=60)
    circle = np.pi * 6_367_500
    np.testing.assert_allclose(
        spectrum[0] / circle, [9, 0, 0, 0, 0, 2, 0, 0, 0], atol=1e-5
    )
    assert spectrum["wavelength"][5] == pytest.approx(circle / 5)


def test_spectra_are_of_members_not_of_their_mean(forecast, truth):
    anomaly = forecast[PRESSURE] - 1e5
    ensemble = xr.concat([1e5 + anomaly, 1e5 - anomaly], "number")
    spectra = verify(ensemble, truth).spectra[PRESSURE][..., 1:]
    rows = zonal_spectrum(anomaly).sel(latitude=[-60, -30, 30, 60]).mean("time")
    expected = rows.weighted(np.cos(np.deg2rad(rows["latitude"]))).mean("latitude")
    for source in ("forecast", "truth"):
        np.testing.assert_allclose(spectra.sel(source=source), expected[..., 1:], 1e-4)
