import numpy as np
import pandas as pd
import pytest
import xarray as xr

from neuralwx import UserError, score
from neuralwx.verification import bootstrap
from neuralwx.verification.scorecards import Scorecard
from neuralwx.verification.scores import verify

PRESSURE = "mean_sea_level_pressure"


def test_forecasts_are_compared_on_what_they_share(truth, make_forecast, make_truth):
    times = truth["time"].values
    new = make_forecast(truth, times[10:20], (6, 12)) + xr.DataArray(
        [0, 2], dims="number"
    )
    old = make_forecast(truth[[PRESSURE]], times[12:24], (12, 18)) + 3
    new[PRESSURE][:2] = old[PRESSURE][-4:] = np.nan

    result = verify({"new": new, "old": old}, truth)

    scores = result.scores
    assert list(scores) == [PRESSURE]
    assert scores["members"].to_series().to_dict() == {
        "new": 2,
        "old": 1,
        "persistence": 1,
        "climatology": 1,
    }
    assert scores["starts"].values.tolist() == [8]
    card = result.scorecard[PRESSURE].sel(against="old", region="europe")
    np.testing.assert_allclose(card.sel(metric="rmse"), 1 - 3)
    np.testing.assert_allclose(card.sel(metric="crps"), 0 - 3)
    assert result.rank_histograms["source"].values.tolist() == ["new"]
    cell = Scorecard.of(result, "old").rows[0].cells[0][0]
    assert (cell.text, cell.verdict) == ("−67", "better")
    assert "new" in repr(result)


def test_forecasts_are_scored_on_the_coarsest_grid(make_truth, make_forecast):
    coarse, fine = (
        xr.full_like(make_truth(shape=shape)[[PRESSURE]], 1e5)
        for shape in [(8, 4), (16, 8)]
    )
    sharp = make_forecast(fine) + xr.DataArray(np.resize([7, -3], 16), dims="longitude")
    scores = score({"sharp": sharp, "blunt": make_forecast(coarse) + 1}, fine)
    rmse = scores[PRESSURE].sel(metric="rmse", region="global")
    np.testing.assert_allclose(rmse[:2, 0], [2, 1], 1e-2)
    assert scores.regridded == "sharp from 16x8, truth from 16x8"


def test_few_starts_give_a_difference_but_no_interval(forecast, truth):
    result = verify(forecast, truth)
    card = result.scorecard[PRESSURE].sel(metric="rmse", against="persistence")
    rmse = result.scores[PRESSURE].sel(metric="rmse", source="persistence")
    np.testing.assert_allclose(card.sel(estimate="difference"), -rmse)
    assert card.sel(estimate=["low", "high"]).isnull().all()


@pytest.mark.parametrize(("count", "lead"), [(14, "1D"), (60, "3D"), (730, "10D")])
def test_intervals_cover_the_truth_when_neighbouring_starts_share_errors(count, lead):
    starts, lead = pd.date_range("2020", periods=count, freq="12h"), pd.Timedelta(lead)
    span, trials = lead // pd.Timedelta("12h"), 2000
    noise = np.random.default_rng(0).normal(size=(count + span - 1, 2, trials))
    errors = np.lib.stride_tricks.sliding_window_view(noise, span, axis=0).sum(axis=-1)
    batches = bootstrap.batch_of_each_start(np.ones((count, 1), bool))
    firsts = np.flatnonzero(np.diff(batches, prepend=-1))
    sums = {"weight": np.ones_like(errors), "error": errors}
    sums = {name: np.add.reduceat(x, firsts) for name, x in sums.items()}

    difference, low, high = bootstrap.differences(sums, starts, lead)["bias"]

    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.995
    assert np.mean(high - low) < 3 * 3.92 * difference.std()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: {"a": f.isel(time=[0]), "b": f.isel(time=[1])}, "no start that"),
        (lambda f: {"persistence": f}, "cannot be called"),
        (lambda f: [f, f], "by name"),
        (lambda f: {}, "no forecast"),
    ],
)
def test_mistakes_in_a_comparison_are_named(forecast, truth, spoil, message):
    with pytest.raises(UserError, match=message):
        score(spoil(forecast), truth)
