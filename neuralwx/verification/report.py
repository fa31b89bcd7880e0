"""The report: scorecard, tables and plots in one HTML file that needs no network."""

import base64
import importlib.resources
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from neuralwx.data.channels import Channel
from neuralwx.data.names import LEAD
from neuralwx.storage import Location, locate, write_atomically
from neuralwx.verification import plots
from neuralwx.verification.channels import all_channels, headline_channels
from neuralwx.verification.display import (
    format_value,
    headline_leads,
    lead_hours,
    metric_title,
    score_units,
)
from neuralwx.verification.metrics import is_defined
from neuralwx.verification.pairing import Pairing
from neuralwx.verification.plots.style import png
from neuralwx.verification.reading import Reader, TruthReader
from neuralwx.verification.scorecards import Scorecard
from neuralwx.verification.scores import Verification
from neuralwx.verification.tables import metrics_in

_MAPPED_CHANNELS = 4
_MAPPED_LEAD = np.timedelta64(72, "h")


def write_report(
    path: str | os.PathLike | Location,
    verification: Verification,
    *,
    title: str,
    history: plots.History | None = None,
) -> None:
    """Writes the report, replacing any file at `path`.

    Args:
        path: The HTML file.
        verification: What `verify` returned.
        title: The heading.
        history: The rows of a run's `metrics.jsonl`, for training curves.
    """
    scores, pairing = verification.scores, verification.pairing
    headlines = headline_channels(scores[pairing.variables])
    channels = all_channels(scores)
    brief = scores.isel({LEAD: headline_leads(scores)})
    main = "crps" if verification.rank_histograms else "rmse"
    leading = [x for x in ("crps", "rmse", "acc") if x in scores.indexes["metric"]]
    others = verification.scorecard["against"].values.tolist()
    cards = [Scorecard.of(verification, name) for name in others]
    has_more = len(channels) > len(headline_channels(scores, 10))
    page = _template().render(
        title=title,
        account=scores.attrs,
        starts=scores["starts"].values,
        hours=lead_hours(brief),
        members=pairing.members,
        sources=scores["source"].values.tolist(),
        cards=cards,
        full_cards=[
            Scorecard.of(verification, x, channels) for x in others if has_more
        ],
        main=metric_title(main),
        headlines=[row for x in headlines for row in _rows(brief, x, leading)],
        by_metric=[row for x in headlines for row in _rows(brief, x)],
        by_region=[
            row
            for x in headlines
            for row in _rows(brief, x, [main], scores["region"].values[1:].tolist())
        ],
        by_level=[r for x in channels if has_more for r in _rows(brief, x, ["rmse"])],
        curves=[(x.title, _png(plots.skill_curves(scores, x))) for x in headlines],
        maps=list(_maps(pairing, headlines[:_MAPPED_CHANNELS])),
        ranks=main == "crps" and _png(plots.rank_histograms(verification)),
        spectra=_png(plots.power_spectra(verification)),
        training=history and _png(plots.training_curves(history)),
    )
    write_atomically(locate(path), page.encode(errors="replace"))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    source = importlib.resources.files("neuralwx.verification") / "report.html.jinja"
    return environment.from_string(source.read_text(encoding="utf-8"))


def _rows(
    scores: xr.Dataset,
    channel: Channel,
    metrics: Sequence[str] | None = None,
    regions: Sequence[str] = ("global",),
) -> Iterator[dict[str, Any]]:
    """A table row for each metric and region, with each source's values at each lead."""
    field = channel.of(scores)
    members = field["members"].to_series().to_dict()
    for metric in metrics or metrics_in(field):
        factor, units = score_units(field, metric)
        values = field.sel(metric=metric, region=list(regions)).values * factor
        for index, region in enumerate(regions):
            cells = [
                list(map(format_value, own))
                if is_defined(metric, source, members[source], region)
                else [""] * len(own)
                for source, own in zip(members, values[:, index], strict=True)
            ]
            detail = metric_title(metric) if region == "global" else region
            yield {
                "channel": channel.title,
                "detail": detail,
                "units": units,
                "cells": cells,
            }


def _maps(pairing: Pairing, channels: list[Channel]) -> Iterator[tuple[str, str]]:
    """Captions and images for the earliest start at the lead nearest three days."""
    distance = np.abs(pairing.leads.values - _MAPPED_LEAD) / _MAPPED_LEAD
    distances = np.where(pairing.cases, distance, np.inf)
    start, lead = map(int, np.unravel_index(distances.argmin(), distances.shape))
    valid, grid = pairing.starts[start] + pairing.leads[[lead]], pairing.grid
    for channel in channels:
        forecast, truth = channel.of(pairing.first), channel.of(pairing.truth)
        members = Reader(forecast, grid).members(start, np.array([lead]))
        (observed,) = TruthReader(truth, grid).stream(valid)
        figure = plots.error_maps(
            xr.DataArray(
                members.reshape(-1, *grid.shape), grid.coords, ("number", *grid.coords)
            ),
            xr.DataArray(observed.reshape(grid.shape), grid.coords, attrs=truth.attrs),
        )
        caption = (
            f"{channel.title}: {lead_hours(forecast)[lead]:g} h from "
            f"{pairing.starts[start]:%Y-%m-%d %H:%M}, valid {valid[0]:%Y-%m-%d %H:%M} UTC"
        )
        yield caption, _png(figure)


def _png(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(png(figure)).decode()
