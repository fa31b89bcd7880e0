"""Skill curves, maps and training curves, each a Matplotlib figure."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from neuralwx.data.channels import Channel
from neuralwx.geometry.grids import Grid, latitude_edges
from neuralwx.verification.tables import is_defined, lead_hours

History = Sequence[Mapping[str, Any]]

# Inches. Margins are fixed, since solving for them takes longer than the drawing.
_WIDTH = 12.0
# Bands of colour read like contours; an odd number leaves a neutral one about zero.
_BANDS = 17
# Okabe and Ito's colours, which stay apart in all common kinds of colour blindness.
_BLUE, _ORANGE, _GREEN, _GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
_SOURCE_STYLES: dict[str, dict[str, Any]] = {
    "forecast": {"color": _BLUE, "linewidth": 2.2, "zorder": 3},
    "persistence": {"color": _ORANGE, "linewidth": 1.4, "linestyle": "--"},
    "climatology": {"color": _GREY, "linewidth": 1.4, "linestyle": ":"},
}
_METRIC_TITLES = {"rmse": "RMSE", "acc": "Anomaly correlation", "bias": "Bias"}
_ENSEMBLE_TITLES = {
    "crps": "CRPS",
    "rmse": "RMSE of the mean",
    "spread_skill": "Spread/skill",
}
_SPLITS = {
    "eval_train": ("training data", _GREY),
    "eval": ("held-out data", _ORANGE),
    "eval_ema": ("held-out data, EMA weights", _GREEN),
}
_LEGEND: dict[str, Any] = {"fontsize": 9, "edgecolor": "none", "framealpha": 0.9}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def in_display_units(field: xr.DataArray) -> tuple[xr.DataArray, str]:
    """A field and its units for people to read: 4e-5 `s**-1` becomes 4 and 10⁻⁵ s⁻¹."""
    units = re.sub(
        r"(?<=[A-Za-z])(?:\*\*|\^)?(-?\d)\b",
        lambda power: power[1].translate(_SUPERSCRIPTS),
        str(field.attrs.get("units", "")),
    )
    largest = np.abs(field.values[np.isfinite(field.values)]).max(initial=0)
    if not 1e-30 < largest < 0.1:
        return field, units
    exponent = int(np.floor(np.log10(largest)))
    return field / 10.0**exponent, f"10{str(exponent).translate(_SUPERSCRIPTS)} {units}"


def skill_curves(
    scores: xr.Dataset, channel: Channel, region: str = "global"
) -> Figure:
    """RMSE, ACC and bias against lead; for an ensemble, CRPS, RMSE and spread/skill."""
    field = channel.of(scores).sel(region=region)
    titles = _ENSEMBLE_TITLES if "crps" in field["metric"] else _METRIC_TITLES
    metrics = [metric for metric in titles if metric in field["metric"]]
    hours = lead_hours(field)
    in_days = hours.max() > 120
    leads = hours / 24 if in_days else hours
    marker = "o" if len(leads) <= 16 else None
    figure, panels = _row_of_panels(len(metrics))
    for metric, axes in zip(metrics, panels, strict=True):
        curves = field.sel(metric=metric)
        is_ratio = metric in ("acc", "spread_skill")
        curves, units = (curves, "") if is_ratio else in_display_units(curves)
        for source, values in zip(curves["source"].values, curves.values, strict=True):
            if is_defined(source, metric):
                style = {"marker": marker, "markersize": 3, **_SOURCE_STYLES[source]}
                axes.plot(leads, values, label=source, **style)
        axes.set_title(titles[metric], loc="left", fontsize=11)
        axes.set_xlabel("Lead (days)" if in_days else "Lead (hours)")
        axes.set_xlim(left=0)
        steps = [1, 2, 5, 10] if in_days else [1, 1.2, 2.4, 3, 6, 10]
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, steps=steps, integer=True))
        axes.set_ylabel(units, parse_math=False)
        _scale_metric(axes, metric, curves.values)
    panels[0].legend(**_LEGEND)
    return figure


def error_maps(forecast: xr.DataArray, truth: xr.DataArray) -> Figure:
    """Two fields on one grid and one colour scale, and their difference.

    The truth sets the scale, so a forecast that has blown up does not hide it. Missing
    values are grey.
    """
    forecast, truth = (
        field.transpose("latitude", "longitude").astype(np.float64)
        for field in (forecast, truth)
    )
    grid = Grid.of(forecast)
    both = truth.expand_dims(source=2).copy(data=[forecast.values, truth.values])
    both, units = in_display_units(both)
    predicted, observed = both.values
    error = predicted - observed
    low, high = _robust_range(observed)
    signed = low < 0 < high and max(-low, high) < 4 * min(-low, high)
    scale = _centred(low, high) if signed else Normalize(low, high)
    colours = "PuOr_r" if signed else "viridis"
    layers = [
        ("Forecast", predicted, colours, scale),
        ("Truth", observed, colours, scale),
        ("Forecast − truth", error, "RdBu_r", _centred(*_robust_range(error))),
    ]
    figure = Figure(figsize=(_WIDTH, 3.0))
    images = []
    for column, (title, values, palette, norm) in enumerate(layers):
        axes = figure.add_axes((0.045 + 0.32 * column, 0.3, 0.305, 0.61))
        axes.set_title(title, loc="left", fontsize=11)
        images.append(_draw_map(axes, grid, values, palette, norm))
        axes.tick_params(labelleft=column == 0, labelsize=8)
    for image, left, width in ((images[0], 0.16, 0.395), (images[2], 0.7, 0.275)):
        bar = figure.colorbar(
            image,
            cax=figure.add_axes((left, 0.15, width, 0.04)),
            orientation="horizontal",
            extend="both",
            ticks=ticker.MaxNLocator(6),
            format="{x:.6g}",
        )
        bar.ax.tick_params(labelsize=8)
        bar.set_label(units, parse_math=False, size=9)
    return figure


def training_curves(history: History) -> Figure:
    """Losses and the learning rate against step, from the rows of `metrics.jsonl`.

    A stage averages its loss over its own rollout length, so the training loss is
    smoothed within stages and never across them.
    """
    table = pd.DataFrame(list(history))
    table = table.reindex(columns=["step", "split", "stage", "loss", "learning_rate"])
    table = table.astype({"loss": float, "learning_rate": float}).sort_values("step")
    train = table[table["split"] == "train"].fillna({"stage": 0})
    evaluations = table[table["split"].isin(list(_SPLITS))].dropna(subset="loss")
    rates = train.dropna(subset="learning_rate")
    figure, panels = _row_of_panels(1 + (len(evaluations) > 0) + (len(rates) > 0))

    stages = [rows for _, rows in train.groupby("stage")]
    for rows in stages:
        window = rows["loss"].rolling(1 + len(rows) // 20, center=True, min_periods=1)
        marker = "." if len(rows) == 1 else None
        panels[0].plot(rows["step"], rows["loss"], color=_BLUE, alpha=0.25, lw=0.7)
        panels[0].plot(rows["step"], window.mean(), color=_BLUE, marker=marker)
    _label_loss(panels[0], "Training loss, and its running mean", train["loss"])
    if len(evaluations):
        for split, (label, colour) in _SPLITS.items():
            if len(rows := evaluations[evaluations["split"] == split]):
                panels[1].plot(rows["step"], rows["loss"], ".-", c=colour, label=label)
        panels[1].legend(**_LEGEND)
        _label_loss(panels[1], "Evaluation loss", evaluations["loss"])
    if len(rates):
        panels[-1].plot(rates["step"], rates["learning_rate"], color=_BLUE)
        panels[-1].set_title("Learning rate", loc="left", fontsize=11)
        panels[-1].set_ylim(bottom=0)
    for axes in panels:
        axes.set_xlabel("Step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        for rows in stages[1:]:
            axes.axvline(rows["step"].iloc[0], color=_GREY, linewidth=0.6, ls="--")
    return figure


def _row_of_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, 3.0))
    margins = {
        "left": 0.065,
        "right": 0.985,
        "bottom": 0.16,
        "top": 0.86,
        "wspace": 0.25,
    }
    panels = list(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6", linewidth=0.6)
        axes.tick_params(labelsize=9)
    return figure, panels


def _scale_metric(
    axes: Axes, metric: str, curves: Float[np.ndarray, "source lead"]
) -> None:
    if metric == "acc":
        # By convention, a synoptic forecast is useful above 0.6.
        axes.axhline(0.6, color="black", linewidth=0.6)
        axes.set_ylim(min(axes.get_ylim()[0], 0), 1.02)
    elif metric == "spread_skill":
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.5))
    elif metric == "bias":
        axes.axhline(0, color="black", linewidth=0.6)
    elif 0 < 10 * np.nan_to_num(curves[1:]).max(initial=0) < axes.get_ylim()[1]:
        # A forecast that blows up would flatten the baselines.
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def _label_loss(axes: Axes, title: str, losses: pd.Series) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    if losses.min() > 0 and losses.max() > 10 * losses.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")


def _robust_range(values: np.ndarray) -> tuple[float, float]:
    """A range that a few outliers do not stretch, and that is never empty."""
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0.0, 0.0)
    margin = 0.0 if high > low else 0.01 * abs(high) or 1.0
    return low - margin, high + margin


def _centred(low: float, high: float) -> Normalize:
    limit = max(abs(low), abs(high))
    return Normalize(-limit, limit)


def _draw_map(
    axes: Axes, grid: Grid, values: np.ndarray, palette: str, norm: Normalize
) -> Any:
    half_cell = 180 / len(grid.longitude)
    image = axes.pcolorfast(
        np.append(grid.longitude - half_cell, grid.longitude[-1] + half_cell),
        latitude_edges(grid.latitude),
        np.ma.masked_invalid(values),
        cmap=colormaps[palette].resampled(_BANDS).with_extremes(bad="#bbbbbb"),
        norm=norm,
    )
    axes.set_xticks(range(0, 360, 60), ["0°", "60°E", "120°E", "180°", "120°W", "60°W"])
    axes.set_yticks(range(-60, 90, 30), ["60°S", "30°S", "0°", "30°N", "60°N"])
    return image
