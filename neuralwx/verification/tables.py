"""Scores as tables: for spreadsheets, for NetCDF and for the terminal."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from neuralwx.data.names import LEAD
from neuralwx.verification.channels import headline_channels
from neuralwx.verification.display import format_value, headline_leads, lead_hours
from neuralwx.verification.metrics import is_defined

COLUMNS = ["source", "metric", "variable", "level", "region", "lead_hours", "value"]

# Spreadsheets run a cell that starts with one of these as a formula.
_FORMULA = re.compile(r"^(?=\s*[=+\-@]|[\t\r\n])")
_NOT_IN_NETCDF_NAMES = re.compile(r"^\W|[/\x00-\x1f\x7f]|\s$")


def metrics_in(field: xr.DataArray) -> list[str]:
    """Those of the metric axis that apply to this variable."""
    metrics = field["metric"].values.tolist()
    return [x for x in metrics if x in field.attrs.get("metrics", x).split()]


def to_frame(scores: xr.Dataset) -> pd.DataFrame:
    """A row for each score that is defined, with `COLUMNS`.

    Surface variables have a NaN level.
    """
    members = scores["members"].to_series().to_dict()
    hourly = scores.assign_coords({LEAD: lead_hours(scores)})
    frames = []
    for name, field in hourly.rename({LEAD: "lead_hours"}).items():
        field = field.sel(metric=metrics_in(field))
        field = field.transpose("source", "metric", "region", ...)
        labels = pd.MultiIndex.from_product([field[x].values for x in field.dims[:3]])
        defined = [is_defined(y, x, members[x], z) for x, y, z in labels]
        rows = field.to_series()[np.repeat(defined, field.size // len(labels))]
        frames.append(rows.rename("value").reset_index().assign(variable=name))
    return pd.concat(frames, ignore_index=True).reindex(columns=COLUMNS)


def write_csv(path: Path, scores: xr.Dataset) -> None:
    def as_text(name: str) -> str:
        return _FORMULA.sub("'", name)

    formats = dict.fromkeys(["source", "variable", "region"], as_text) | {
        "level": lambda level: "" if pd.isna(level) else f"{level:g}",
        "lead_hours": "{:.10g}".format,
    }
    frame = to_frame(scores)
    for column, form in formats.items():
        codes, labels = pd.factorize(frame[column], use_na_sentinel=False)
        frame[column] = labels.map(form).take(codes)
    frame.to_csv(path, index=False, na_rep="nan")


def write_netcdf(
    path: Path, scores: xr.Dataset, groups: Mapping[str, xr.Dataset]
) -> None:
    """The scores at the root, and each of `groups` that is not empty under its name.

    A group's sources are not the root's, so that axis gets a name of its own.
    """
    _with_legal_names(scores).to_netcdf(path, engine="netcdf4")
    for name, data in groups.items():
        if data and all(data.sizes.values()):
            if "source" in data.dims:
                data = data.rename(source=f"{name}_source")
            _with_legal_names(data).to_netcdf(path, "a", group=name, engine="netcdf4")


def _with_legal_names(data: xr.Dataset) -> xr.Dataset:
    """A name that NetCDF forbids moves to `long_name`."""
    for name in list(map(str, data.data_vars)):
        if (legal := _NOT_IN_NETCDF_NAMES.sub("_", name)) != name:
            while legal in data:
                legal += "_"
            renamed = data[name].assign_attrs(long_name=name)
            data = data.drop_vars(name).assign({legal: renamed})
    return data


def summary(scores: xr.Dataset) -> str:
    """The headline channels at a few leads, as text: RMSE, or an ensemble's CRPS."""
    brief = scores.sel(region="global").isel({LEAD: headline_leads(scores)})
    metric = "crps" if "crps" in scores.indexes["metric"] else "rmse"
    sources = scores["source"].values.tolist()
    width = max(len(name) for name in [*sources, "  spread/skill"]) + 2

    def row(label: str, cells: Iterable[str]) -> str:
        return f"{label:<{width}}" + "".join(f"{cell:>10}" for cell in cells)

    lines = [row(f"Global {metric.upper()}", (f"{x:g} h" for x in lead_hours(brief)))]
    for channel in headline_channels(brief.sel(metric=metric)):
        field = channel.of(brief)
        units = field.attrs.get("units")
        lines.append(f"{channel.title} ({units})" if units else channel.title)
        for source, members in zip(sources, scores["members"].values, strict=True):
            own = field.sel(source=source)
            values = own.sel(metric=metric).values
            lines.append(row(f"  {source}", map(format_value, values)))
            if members > 1:
                ratios = own.sel(metric="spread_skill").values
                lines.append(row("    spread/skill", map(format_value, ratios)))
    return "\n".join(lines)
