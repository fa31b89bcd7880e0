"""What the plots share: sizes, colours, labels and rows of panels."""

from typing import Any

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
    "truth": {"color": "black", "linewidth": 1.3},
}


def line_style(source: str, position: int) -> dict[str, Any]:
    """A forecast's colour follows its position among the sources."""
    colour = _FORECAST_COLOURS[position % len(_FORECAST_COLOURS)]
    own = {"color": colour, "linewidth": 2.0, "zorder": 2 + 1 / (1 + position)}
    return {"label": source, **_FIXED_STYLES.get(source, own)}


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
