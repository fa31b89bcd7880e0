"""What the plots share: sizes, colours, units and rows of panels."""

import re
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Inches. Margins are fixed, since solving for them takes longer than the drawing.
WIDTH = 12.0
# Okabe and Ito's colours, which stay apart in all common kinds of colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
PINK, YELLOW, SKY = "#cc79a7", "#e69f00", "#56b4e9"

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def in_display_units(field: xr.DataArray) -> tuple[xr.DataArray, str]:
    """A field and its units for people to read: 4e-5 `s**-1` becomes 4 and 10⁻⁵ s⁻¹."""
    factor, units = display_units(field.values, field.attrs.get("units", ""))
    return field * factor, units


def display_units(values: np.ndarray, units: str) -> tuple[float, str]:
    """The factor that makes the values easy to read, and their units after it."""
    units = re.sub(
        r"(?<=[A-Za-z])(?:\*\*|\^)?(-?\d)\b",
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


def row_of_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, 3.0))
    right = 0.985 if count > 1 else 0.5
    margins = {"left": 0.06, "right": right, "bottom": 0.16, "top": 0.88, "wspace": 0.3}
    panels = list(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=9)
    return figure, panels


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    """Names a panel and its axes. Users' text is never taken for mathematics."""
    # Positions are given, since finding them lays out every tick once more.
    axes.set_title(title, loc="left", y=1, fontsize=11, parse_math=False)
    axes.set_xlabel(x, fontsize=9, parse_math=False)
    axes.set_ylabel(y, fontsize=9, parse_math=False)


def legend(axes: Axes, **options: Any) -> None:
    # Handles are given, or a name that begins with "_" would be left out.
    lines = [x for x in axes.lines if not str(x.get_label()).startswith("_child")]
    names = [str(line.get_label()) for line in lines]
    box = axes.legend(lines, names, fontsize=8, edgecolor="none", **options)
    for text in box.get_texts():
        text.set_parse_math(False)
