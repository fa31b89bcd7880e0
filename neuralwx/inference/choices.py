"""Checking what a forecast is asked for, against the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralwx.data.channels import Channel
from neuralwx.data.names import listed, listed_levels, long_name
from neuralwx.data.task import Task
from neuralwx.data.times import count_steps, format_time, parse_duration
from neuralwx.errors import UserError
from neuralwx.models.blueprint import Blueprint
from neuralwx.parallel.mesh import create_mesh

_LAST_TIME = np.datetime64("2261-12-31", "s")


def choose_leads(task: Task, lead: object, starts: np.ndarray) -> np.ndarray:
    duration = parse_duration(lead, "lead")
    steps = count_steps(duration, task.step, "lead")
    longest = np.timedelta64(pd.Timedelta.max.days, "D")
    if duration > min(_LAST_TIME - starts[-1].astype("datetime64[s]"), longest):
        raise UserError(
            f"lead is {lead}, from {format_time(starts[-1])}. A forecast can last at most "
            "292 years, and must end before the year 2262."
        )
    return np.arange(1, steps + 1) * task.step


def choose_channels(
    offered: Sequence[Channel],
    variables: str | Sequence[str] | None,
    levels: str | float | Sequence[float] | None,
) -> list[Channel]:
    """In the order of `offered`. `levels` leaves surface fields as they are."""
    chosen = list(offered)
    if variables is not None:
        known = dict.fromkeys(c.variable for c in offered)
        names = set()
        for name in listed(variables, "variables"):
            names.add(long_name(name, known))
            if not names <= known.keys():
                raise UserError(
                    f"variables has {name!r}, but the model predicts only {', '.join(known)}."
                )
        chosen = [c for c in chosen if c.variable in names]
    if levels is not None:
        there = {f"{c.level:g}": c.level for c in chosen if c.level is not None}
        wanted: set[float | None] = {None}
        for level in listed_levels(levels):
            label = f"{level:g}"
            if label not in there:
                have = f"only {', '.join(there)} hPa" if there else "no levels"
                raise UserError(
                    f"levels has {label}, but the chosen variables have {have}."
                )
            wanted.add(there[label])
        chosen = [c for c in chosen if c.level in wanted]
    return chosen


def choose_devices(
    blueprint: Blueprint, devices: Sequence[Any] | None, members: int, x: int, y: int
) -> tuple[Any, ...]:
    """No more than there is work for, unless that would leave a process with none."""
    mesh = create_mesh(x=x, y=y, devices=devices)
    blueprint.model_class.check_mesh(blueprint.options, blueprint.task.grid, mesh.shape)
    every = tuple(mesh.devices.flat)
    return every if mesh.is_multi_process else every[: members * x * y]
