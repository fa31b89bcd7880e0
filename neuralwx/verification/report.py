"""The report: tables, skill curves and maps in one HTML file that needs no network."""

import base64
import importlib.resources
import io
import os
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from neuralwx.data.channels import Channel
from neuralwx.data.opening import Paths
from neuralwx.geometry.grids import Grid
from neuralwx.storage import Location, locate, write_atomically
from neuralwx.verification import plots
from neuralwx.verification.channels import all_channels, headline_channels
from neuralwx.verification.pairing import (
    LEAD,
    Pairing,
    TruthReader,
    forecast_fields,
    pair,
)
from neuralwx.verification.tables import format_value, headline_leads, lead_hours

_MAPPED_CHANNELS = 4
_MAPPED_LEAD = np.timedelta64(72, "h")


def write_report(
    path: str | os.PathLike | Location,
    scores: xr.Dataset,
    forecast: Paths,
    truth: Paths,
    *,
    title: str,
    history: plots.History | None = None,
) -> None:
    """Writes the report on a forecast, replacing any file at `path`.

    Args:
        path: The HTML file.
        scores: What `score` returned.
        forecast: The forecast that was scored, or some of its starts. One is mapped.
        truth: Its truth.
        title: The heading.
        history: The rows of a run's `metrics.jsonl`, for training curves.
    """
    headlines = headline_channels(scores)
    channels = all_channels(scores)
    brief = scores.isel({LEAD: headline_leads(scores)})
    rmse = brief.sel(metric="rmse")
    page = _template().render(
        title=title,
        account=scores.attrs,
        starts=scores["starts"].values,
        last_lead=lead_hours(scores)[-1],
        leads=lead_hours(brief),
        sources=list(scores["source"].values),
        headlines=[_row(each.title, each, rmse, "global") for each in headlines],
        regions=[
            _row(f"{each.title}: {region.replace('-', ' ')}", each, rmse, region)
            for each in headlines
            for region in scores["region"].values[1:]
        ],
        everything=[_row(each.title, each, rmse, "global") for each in channels],
        curves=[
            (each.title, _png(plots.skill_curves(scores, each))) for each in headlines
        ],
        maps=list(_maps(pair(forecast, truth), headlines[:_MAPPED_CHANNELS])),
        training=_png(plots.training_curves(history)) if history else None,
    )
    write_atomically(locate(path), page.encode())


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["value"] = format_value
    source = importlib.resources.files("neuralwx.verification") / "report.html.jinja"
    return environment.from_string(source.read_text(encoding="utf-8"))


def _row(label: str, channel: Channel, rmse: xr.Dataset, region: str) -> dict[str, Any]:
    """A table row: for each lead, every source's RMSE and how the forecast did."""
    field, units = plots.in_display_units(channel.of(rmse).sel(region=region))
    cells = [
        (values, _verdict(*values)) for values in field.transpose(LEAD, ...).values
    ]
    return {"label": label, "units": units, "cells": cells}


def _verdict(forecast: float, *baselines: float) -> str:
    known = [baseline for baseline in baselines if not np.isnan(baseline)]
    if not known or forecast == min(known):
        return ""
    return "better" if forecast < min(known) else "worse"


def _maps(pairing: Pairing, channels: list[Channel]) -> Iterator[tuple[str, str]]:
    """Captions and images for the earliest start at the lead nearest three days."""
    distance = np.abs(pairing.leads.values - _MAPPED_LEAD) / _MAPPED_LEAD
    distances = np.where(pairing.cases, distance, np.inf)
    start, lead = map(int, np.unravel_index(distances.argmin(), distances.shape))
    valid = pairing.starts[start] + pairing.leads[[lead]]
    grid = Grid.of(pairing.forecast)
    for channel in channels:
        forecast, truth = channel.of(pairing.forecast), channel.of(pairing.truth)
        (predicted,) = forecast_fields(forecast, start, np.array([lead]))
        (observed,) = TruthReader(truth, grid).stream(valid)
        figure = plots.error_maps(
            xr.DataArray(
                predicted[:, 0].mean(axis=0), grid.coords, attrs=forecast.attrs
            ),
            xr.DataArray(observed[0], grid.coords, attrs=truth.attrs),
        )
        caption = (
            f"{channel.title}: {lead_hours(forecast)[lead]:g} h from "
            f"{pairing.starts[start]:%Y-%m-%d %H:%M}, valid {valid[0]:%Y-%m-%d %H:%M} UTC"
        )
        yield caption, _png(figure)


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
