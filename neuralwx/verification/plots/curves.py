"""Skill against lead, rank histograms and spectra."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neuralwx.data.channels import Channel
from neuralwx.data.names import LEAD, listed
from neuralwx.errors import UserError
from neuralwx.verification.channels import find_channel, headline_channels
from neuralwx.verification.display import (
    display_units,
    lead_hours,
    metric_title,
    score_units,
)
from neuralwx.verification.metrics import is_defined
from neuralwx.verification.plots.style import label, legend, line_style, row_of_panels
from neuralwx.verification.scores import Verification
from neuralwx.verification.spectra import WAVENUMBER
from neuralwx.verification.tables import metrics_in

# The first four that a variable has are drawn.
_USUAL_METRICS = ("crps", "rmse", "spread_skill", "seeps", "acc", "bias")
_USUAL_LEAD_HOURS = 72


def skill_curves(
    scores: xr.Dataset | Verification,
    channel: Channel | str,
    region: str = "global",
    metrics: str | Sequence[str] | None = None,
) -> Figure:
    """A panel for each metric against lead, with a line for each source.

    The panel of RMSE also has each ensemble's spread. A variable's name alone stands for
    its usual level.
    """
    scores = scores.scores if isinstance(scores, Verification) else scores
    channel = find_channel(scores, channel)
    field = channel.of(_in_region(scores, region))
    known = metrics_in(field)
    usual = [x for x in _USUAL_METRICS if x in known][:4]
    metrics = listed(metrics, "metrics") if metrics else usual
    if unknown := [x for x in metrics if x not in known]:
        raise UserError(f"{channel} has no {unknown[0]}. It has {', '.join(known)}.")
    hours = lead_hours(field)
    in_days = hours.max() > 120
    leads = hours / 24 if in_days else hours
    marker = "o" if len(leads) <= 16 else ""
    members = field["members"].to_series()
    figure, panels = row_of_panels(len(metrics))
    for metric, axes in zip(metrics, panels, strict=True):
        factor, units = score_units(field, metric)
        curves = field.sel(metric=metric).values * factor
        title = metric_title(metric)
        for position, (source, count) in enumerate(members.items()):
            style = line_style(str(source), position)
            if is_defined(metric, str(source), count, region):
                axes.plot(leads, curves[position], marker=marker, markersize=3, **style)
            if metric == "rmse" and count > 1 and "spread" in known:
                spread = field.sel(metric="spread").values[position] * factor
                style |= {"label": f"{source}: spread", "linewidth": 1.1}
                axes.plot(leads, spread, "-.", **style)
                title = "RMSE of the mean, and spread"
        label(axes, title, "Lead (days)" if in_days else "Lead (hours)", units)
        axes.set_xlim(0, 1.04 * leads.max() or 1)
        steps = [1, 2, 5, 10] if in_days else [1, 1.2, 2.4, 3, 6, 10]
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=steps, integer=True))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        _scale_metric(axes, metric, curves)
    legend(figure)
    return figure


def rank_histograms(
    verification: Verification,
    channels: Sequence[Channel | str] = (),
    hours: float = _USUAL_LEAD_HOURS,
    region: str = "global",
) -> Figure:
    """Where the truth falls among the members, at the lead nearest `hours`.

    Frequencies are relative to a calibrated ensemble's, so that sizes can be compared.
    """
    if not verification.rank_histograms:
        raise UserError("Rank histograms need an ensemble, with a number axis.")
    data = _in_region(_at_lead(verification.rank_histograms, hours), region)
    channels = [find_channel(data, x) for x in channels] or headline_channels(data, 4)
    members = verification.pairing.members
    figure, panels = row_of_panels(len(channels))
    for channel, axes in zip(channels, panels, strict=True):
        for source in data["source"].values.tolist():
            bins = members[source] + 1
            shares = channel.of(data).sel(source=source).values[:bins] * bins
            style = line_style(source, list(members).index(source))
            edges, heights = np.linspace(0, 1, bins + 1), np.append(shares, shares[-1])
            axes.plot(edges, heights, drawstyle="steps-post", **style)
            axes.fill_between(
                edges, heights, step="post", fc=style["color"], alpha=0.12
            )
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(xlim=(0, 1), ylim=(0, max(axes.get_ylim()[1], 2)))
        axes.set_xticks([0, 0.5, 1], ["below all", "median", "above all"])
        lead = f"Truth among members at {lead_hours(data):g} h"
        label(axes, channel.title, lead, "Relative frequency")
    legend(figure)
    return figure


def power_spectra(
    verification: Verification,
    channels: Sequence[Channel | str] = (),
    hours: float = _USUAL_LEAD_HOURS,
) -> Figure:
    """Zonal power between 30° and 60°, at the lead nearest `hours`."""
    data = _at_lead(verification.spectra, hours).isel({WAVENUMBER: slice(1, None)})
    channels = [find_channel(data, x) for x in channels] or headline_channels(data, 4)
    figure, panels = row_of_panels(len(channels))
    for channel, axes in zip(channels, panels, strict=True):
        field = channel.of(data)
        for position, source in enumerate(field["source"].values.tolist()):
            power = field.values[position]
            # Logarithms on a plain axis: log ticks take longer than all the rest.
            decades = np.log10(np.where(power > 0, power, np.nan))
            axes.plot(
                np.log10(field[WAVENUMBER]), decades, **line_style(source, position)
            )
        ticks = [k for k in (1, 3, 10, 30, 100, 300) if k <= field.sizes[WAVENUMBER]]
        axes.set_xticks(np.log10(ticks), list(map(str, ticks)))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        units = display_units(np.ones(1), field.attrs.get("units", ""))[1]
        x = f"Zonal wavenumber, at {lead_hours(data):g} h"
        label(axes, channel.title, x, f"log₁₀ power, {units}".rstrip(", "))
    legend(figure)
    return figure


def _in_region(data: xr.Dataset, region: str) -> xr.Dataset:
    if region not in (known := data["region"].values.tolist()):
        raise UserError(f"There is no region {region!r}. Give {', '.join(known)}.")
    return data.sel(region=region)


def _at_lead(data: xr.Dataset, hours: float) -> xr.Dataset:
    return data.isel({LEAD: np.abs(lead_hours(data) - hours).argmin()})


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
    elif 0 < 10 * np.nan_to_num(curves[-1]).max(initial=0) < axes.get_ylim()[1]:
        # A forecast that blows up would flatten the baselines.
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
