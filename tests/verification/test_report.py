import html
import io
import re

import numpy as np
import pytest
import xarray as xr

from neuralwx import UserError, score
from neuralwx.data.channels import Channel
from neuralwx.verification import plots
from neuralwx.verification.channels import headline_channels
from neuralwx.verification.display import display_units
from neuralwx.verification.plots.coastlines import coastlines
from neuralwx.verification.report import write_report
from neuralwx.verification.scores import verify

PRESSURE = "mean_sea_level_pressure"
HISTORY = [
    {"step": 1, "split": "train", "stage": 0, "loss": 1.0, "learning_rate": 1e-3},
    {"step": 2, "split": "train", "stage": 0, "loss": None, "learning_rate": 1e-3},
    {"step": 3, "split": "train", "stage": 1, "loss": 5.0, "learning_rate": 1e-4},
    {"step": 3, "split": "eval_ema", "loss": 2.0, "seconds": 1.0},
]


def test_report_is_self_contained_and_shows_the_scores(make_forecast, truth, tmp_path):
    forecast = make_forecast(truth, truth["time"].values[20:26])
    forecast[PRESSURE] += 123
    path = tmp_path / "report.html"
    write_report(path, verify(forecast, truth), title="First", history=HISTORY)
    page = path.read_text(encoding="utf-8")
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == 2 + 2 + 1 + 1
    assert all(link.startswith("data:image/png;base64,") for link in links)
    assert '<td class="first">123</td>' in page
    assert "forecast against persistence" in page
    assert '<td class="first better"' in page
    assert "temperature, 850 hPa" in page
    assert "for the hour of day" in page


def test_users_text_stays_text_and_a_blown_up_forecast_is_drawn(
    forecast, truth, tmp_path
):
    text = r'"><script>$\nonsense{$'
    forecast, truth = (
        data[PRESSURE].assign_attrs(units=text).to_dataset(name=text)
        for data in (forecast, truth.sel(time=slice("2020-01-06", "2020-01-07")))
    )
    forecast[text][:, 2], forecast[text][:, 0] = np.inf, np.nan
    path = tmp_path / "report.html"
    write_report(path, verify(forecast, truth), title=text)
    page = path.read_text(encoding="utf-8")
    assert "<script" not in page
    assert f"<h1>{text}</h1>" in html.unescape(page)
    assert '<td class="first">nan</td>' in page


def test_headlines_are_few_and_the_usual_ones_come_first():
    upper = xr.DataArray(np.ones(3), {"level": [300, 500, 925]})
    names = [f"tracer_{index}" for index in range(9)]
    scores = xr.Dataset(
        {PRESSURE: 1.0, **dict.fromkeys([*names, "temperature", "geopotential"], upper)}
    )
    assert headline_channels(scores, 4) == [
        Channel("geopotential", 500),
        Channel("temperature", 925),
        Channel(PRESSURE),
        Channel("tracer_0", 500),
    ]


def test_skill_curves_draw_the_scores(forecast, truth):
    scores = score(forecast, truth)
    axes = plots.skill_curves(scores, Channel("temperature", 850), "tropics").axes[0]
    rmse = scores["temperature"].sel(metric="rmse", region="tropics", level=850)
    assert [line.get_label() for line in axes.lines] == list(scores["source"].values)
    np.testing.assert_array_equal([line.get_ydata() for line in axes.lines], rmse)
    np.testing.assert_array_equal(axes.lines[0].get_xdata(), [6, 12, 24])


def test_maps_share_a_scale_and_centre_the_error(truth):
    field = truth[PRESSURE][0]
    figure = plots.error_maps(field + 7, field)
    predicted, observed, error = (axes.images[0] for axes in figure.axes[::2])
    assert predicted.get_clim() == observed.get_clim()
    assert error.get_clim() == pytest.approx((-7, 7), rel=0.02)


@pytest.mark.parametrize(
    ("value", "units", "shown"),
    [(4e-5, "s**-1", (4, "10⁻⁵ s⁻¹")), (300, "m2 s-2", (300, "m² s⁻²"))],
)
def test_small_values_move_their_exponent_into_the_units(value, units, shown):
    factor, label = display_units(np.array([value]), units)
    assert (pytest.approx(value * factor), label) == shown


def test_a_forecast_that_blows_up_does_not_flatten_the_baselines(forecast, truth):
    forecast[PRESSURE][:, -1] = 1e30
    figure = plots.skill_curves(score(forecast, truth), Channel(PRESSURE))
    assert figure.axes[0].get_yscale() == "log"


def test_training_loss_is_not_smoothed_across_stages():
    history = [
        {"step": step, "split": "train", "stage": step // 99, "loss": 1 + step // 99}
        for step in range(198)
    ]
    (axes,) = plots.training_curves(history).axes
    assert {tuple(set(line.get_ydata())) for line in axes.lines[:4]} == {(1,), (2,)}


@pytest.mark.parametrize("history", [HISTORY[:1], HISTORY[1:2], HISTORY[3:]])
def test_any_part_of_a_history_can_be_drawn(history):
    plots.training_curves(history).savefig(io.BytesIO(), dpi=20)


def test_field_maps_take_any_layout_and_share_scales_where_that_helps(truth):
    field = truth[PRESSURE][0]
    turned = field.T[:, ::-1].assign_coords(
        longitude=(field["longitude"] + 180) % 360 - 180
    )
    panels = {"one": field, "$_$": turned, "more": field + 50, "error": field - 1e5}
    figure = plots.field_maps(panels, "$_$")
    one, other, more, error = (axes.images[0] for axes in figure.axes[::2])
    np.testing.assert_array_equal(one.get_array(), other.get_array())
    np.testing.assert_array_equal(one.get_array()[:, 4], field.sel(longitude=0))
    assert one.get_clim() == more.get_clim()
    assert sum(error.get_clim()) == 0
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="all has the axes time"):
        plots.field_maps({"all": truth[PRESSURE]})


@pytest.mark.parametrize(
    ("place", "is_coast"),
    [((20, -34.8), True), ((-5.6, 36), True), ((-140, -20), False)],
)
def test_coastlines_pass_known_capes(place, is_coast):
    assert (np.nanmin(np.hypot(*(coastlines() - place).T)) < 1) == is_coast


def test_an_ensembles_plots_draw_its_results(forecast, truth):
    result = verify(forecast + xr.DataArray([-1, 2, 5], dims="number"), truth)
    histogram = plots.rank_histograms(result).axes[0].lines[0]
    np.testing.assert_allclose(histogram.get_ydata()[:4], [0, 4, 0, 0])
    spectrum = (
        plots.power_spectra(result, [Channel(PRESSURE)], hours=12).axes[0].lines[1]
    )
    np.testing.assert_allclose(
        10 ** spectrum.get_ydata(), result.spectra[PRESSURE][1, 1, 1:]
    )
    spread = (
        plots.skill_curves(result.scores, PRESSURE, metrics=["rmse"]).axes[0].lines[1]
    )
    np.testing.assert_allclose(spread.get_ydata(), 3)
    texts = [x.get_text() for x in plots.scorecard(result, "climatology").axes[0].texts]
    assert {"mean sea level pressure: CRPS", "tropics", "24 h", "−100"} < set(texts)


def test_plots_refuse_other_places_and_names(forecast, truth, tmp_path):
    field = truth["mean_sea_level_pressure"].isel(time=0)
    with pytest.raises(UserError, match="different points"):
        plots.error_maps(field[:, :4], field[:, 4:8])
    with pytest.raises(UserError, match="has metrics"):
        plots.training_curves(tmp_path)
    result = verify(forecast, truth)
    assert len(plots.skill_curves(result, "msl", metrics="rmse").axes) == 1
    for wrong in ({"channel": "snow"}, {"channel": "msl", "region": "Europe"}):
        with pytest.raises(UserError, match="There is no"):
            plots.skill_curves(result, **wrong)
