"""What the plots share: sizes, colours, labels and rows of panels."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Inches. Margins are fixed, since solving for them takes longer than the drawing.
WIDTH = 12.0
# Okabe and Ito's colours, which stay apart in all common kinds of colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
_FORECAST_COLOURS = (BLUE, GREEN, "#cc79a7", "#e69f00", "#56b4e9")
_FIXED_STYLES: dict[str, dict[str, Any]] = {
    "persistence": {"color": ORANGE, "linewidth": 1.3, "linestyle": "--"},
    "climatology": {"color": GREY, "linewidth": 1.3, "linestyle": ":"},
    "truth": {"color": "black", "linewidth": 1.0, "zorder": 4},
}


class Plot(Figure):
    """A figure that a notebook shows whether or not pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        return png(self)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with np.errstate(all="ignore"):
        figure.savefig(buffer, format="png", dpi=120, metadata={"Software": None})
    return buffer.getvalue()


def line_style(source: str, position: int) -> dict[str, Any]:
    """A forecast's colour follows its position among the sources."""
    colour = _FORECAST_COLOURS[position % len(_FORECAST_COLOURS)]
    own = {"color": colour, "linewidth": 2.0, "zorder": 2 + 1 / (1 + position)}
    return {"label": source, **_FIXED_STYLES.get(source, own)}


def row_of_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Plot(figsize=(WIDTH, 3.2))
    right = 0.97 if count > 1 else 0.5
    margins = {"left": 0.06, "right": right, "bottom": 0.15, "top": 0.82, "wspace": 0.3}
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


def legend(figure: Figure) -> None:
    """Names each labelled line once, in a row above the panels."""
    lines = {str(x.get_label()): x for axes in figure.axes for x in axes.lines}
    lines = {name: x for name, x in lines.items() if not name.startswith("_child")}
    box = figure.legend(
        list(lines.values()),
        list(lines),
        loc="upper left",
        bbox_to_anchor=(0.05, 1.02),
        ncols=max(len(lines), 1),
        fontsize=9,
        frameon=False,
    )
    for text in box.get_texts():
        text.set_parse_math(False)
