"""The scorecard as a figure."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from neuralwx.data.channels import Channel
from neuralwx.errors import UserError
from neuralwx.verification.channels import find_channel
from neuralwx.verification.plots.style import WIDTH, Plot
from neuralwx.verification.scorecards import Scorecard
from neuralwx.verification.scores import Verification

# Inches for a row, and the share of the width that its label takes.
_ROW, _LABELS = 0.27, 0.27


def scorecard(
    verification: Verification,
    against: str | None = None,
    channels: Sequence[Channel | str] = (),
) -> Figure:
    """The first forecast's change in error, in percent, by region and lead.

    It is compared with the second source unless `against` names another. A cell is blue
    where the whole 95% interval is better, and red where it is worse.
    """
    others = verification.scorecard["against"].values.tolist()
    if not others or against not in (None, *others):
        raise UserError(f"against is {against!r}. The other sources are {others}.")
    chosen = [find_channel(verification.scores, x) for x in channels]
    card = Scorecard.of(verification, against or others[0], chosen or None)
    figure = Plot(figsize=(WIDTH, _ROW * (len(card.rows) + 4)))
    axes = figure.add_axes((_LABELS, 0, 0.99 - _LABELS, 1))
    stride = len(card.hours) + 0.4
    axes.set(xlim=(0, stride * len(card.regions)), ylim=(len(card.rows) + 0.5, -3.5))
    axes.set_axis_off()

    def write(x: float, y: float, text: str, **style: Any) -> None:
        style = {"ha": "center", "va": "center", "size": 8, **style}
        axes.text(x, y + 0.5, text, parse_math=False, **style)

    title = (
        f"{card.forecast} against {card.against}: change in error (%), blue if lower"
    )
    write(0, -3.2, title, ha="left", size=11)
    for group, region in enumerate(card.regions):
        write(group * stride + len(card.hours) / 2, -2, region.replace("-", " "))
        for column, hours in enumerate(card.hours):
            write(group * stride + column + 0.5, -1, f"{hours:g} h", size=7)
    for y, row in enumerate(card.rows):
        write(-0.2, y, f"{row.channel}: {row.metric}", ha="right")
        for group, cells in enumerate(row.cells):
            for column, cell in enumerate(cells):
                x = group * stride + column
                axes.add_artist(Rectangle((x, y), 1, 1, fc=cell.colour, ec="white"))
                write(x + 0.5, y, cell.text)
    return figure
