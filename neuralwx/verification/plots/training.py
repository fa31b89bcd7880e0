"""Training curves."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neuralwx.errors import UserError
from neuralwx.storage import locate
from neuralwx.training.history import read_history
from neuralwx.verification.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    label,
    legend,
    row_of_panels,
)

History = Sequence[Mapping[str, Any]]

_SPLITS = {
    "eval_train": ("training data", GREY),
    "eval": ("held-out data", ORANGE),
    "eval_ema": ("held-out data, EMA weights", GREEN),
}


def training_curves(history: History | pd.DataFrame | str | os.PathLike) -> Figure:
    """Losses and the learning rate against step, of a run's folder or its metrics' rows.

    A stage averages its loss over its own rollout length, so the training loss is
    smoothed within stages and never across them.
    """
    if isinstance(history, str | os.PathLike):
        run, history = history, read_history(locate(history))
        if not history:
            raise UserError(f"{run} is not the folder of a run that has metrics.")
    table = pd.DataFrame(history)
    table = table.reindex(columns=["step", "split", "stage", "loss", "learning_rate"])
    table = table.astype({"loss": float, "learning_rate": float}).sort_values("step")
    train = table[table["split"] == "train"].fillna({"stage": 0})
    evaluations = table[table["split"].isin(list(_SPLITS))].dropna(subset="loss")
    rates = train.dropna(subset="learning_rate")
    figure, panels = row_of_panels(1 + (len(evaluations) > 0) + (len(rates) > 0))

    stages = [rows for _, rows in train.groupby("stage")]
    for rows in stages:
        window = rows["loss"].rolling(1 + len(rows) // 20, center=True, min_periods=1)
        marker = "." if len(rows) == 1 else None
        panels[0].plot(rows["step"], rows["loss"], color=BLUE, alpha=0.25, lw=0.7)
        panels[0].plot(rows["step"], window.mean(), color=BLUE, marker=marker)
    _label_loss(panels[0], "Training loss, and its running mean", train["loss"])
    if len(evaluations):
        for split, (name, colour) in _SPLITS.items():
            if len(rows := evaluations[evaluations["split"] == split]):
                panels[1].plot(rows["step"], rows["loss"], ".-", c=colour, label=name)
        legend(figure)
        _label_loss(panels[1], "Evaluation loss", evaluations["loss"])
    if len(rates):
        panels[-1].plot(rates["step"], rates["learning_rate"], color=BLUE)
        label(panels[-1], "Learning rate", "Step")
        panels[-1].set_ylim(bottom=0)
    for axes in panels:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        for rows in stages[1:]:
            axes.axvline(rows["step"].iloc[0], color=GREY, linewidth=0.6, ls="--")
    return figure


def _label_loss(axes: Axes, title: str, losses: pd.Series) -> None:
    label(axes, title, "Step")
    if losses.min() > 0 and losses.max() > 10 * losses.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
