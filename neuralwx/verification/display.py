"""Numbers, units and leads as people like to read them."""

import re

import numpy as np
import xarray as xr

from neuralwx.data.names import LEAD
from neuralwx.verification.metrics import has_units

_HEADLINE_HOURS = (24, 72, 120, 240)
_TITLES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "acc": "Anomaly correlation",
    "seeps": "SEEPS",
    "crps": "CRPS",
    "crps_biased": "CRPS, biased form",
    "energy": "Energy score",
    "rmse_unbiased": "RMSE, unbiased form",
    "spread_skill": "Spread/skill",
    "brier": "Brier score, above normal",
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def metric_title(metric: str) -> str:
    plain = metric.replace("brier>", "Brier score, above ")
    return _TITLES.get(metric, plain[:1].upper() + plain[1:])


def lead_hours(data: xr.Dataset | xr.DataArray) -> np.ndarray:
    return data[LEAD].values / np.timedelta64(1, "h")


def headline_leads(data: xr.Dataset | xr.DataArray) -> list[int]:
    """Indices of up to five leads: the first, round numbers of days, and the last."""
    hours = lead_hours(data)
    later = np.flatnonzero(hours > 0).tolist() or [len(hours) - 1]
    if len(later) <= 5:
        return later
    usual = np.flatnonzero(np.isin(hours, _HEADLINE_HOURS)).tolist()
    return sorted({later[0], *usual[:3], later[-1]})


def format_value(value: float) -> str:
    """Three significant digits, or the nearest whole number from 100 to a million."""
    return f"{value:.0f}" if 99.95 <= abs(value) < 1e6 else f"{value:#.3g}"


def score_units(field: xr.DataArray, metric: str) -> tuple[float, str]:
    """`display_units` for a metric of one channel. They suit its RMSE."""
    if not has_units(metric):
        return 1.0, ""
    sizes = field.sel(metric="rmse") if "rmse" in field.indexes["metric"] else field
    return display_units(sizes.values, field.attrs.get("units", ""))


def display_units(values: np.ndarray, units: str) -> tuple[float, str]:
    """The factor that makes the values easy to read, and their units after it.

    4e-5 `s**-1` is shown as 4 in 10⁻⁵ s⁻¹.
    """
    units = re.sub(
        r"(?<=[A-Za-z)])(?:\*\*|\^)?(-?\d)\b",
        lambda power: power[1].translate(_SUPERSCRIPTS),
        str(units),
    )
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if not 1e-30 < largest < 0.1:
        return 1.0, units
    if units == "m":
        return 1e3, "mm"
    exponent = int(np.floor(np.log10(largest)))
    return 10.0**-exponent, f"10{str(exponent).translate(_SUPERSCRIPTS)} {units}"
