"""Arrays that hold every variable along one axis of named channels."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.names import ON_LEVELS, identify


class StoredChannel(NamedTuple):
    position: int
    variable: str
    level: float | None  # hPa
    units: str | None = None
    constant: bool = False


def split_names(
    names: Sequence[str], rename: Mapping[str, str], notes: list[str]
) -> list[tuple[str, float | None]]:
    """The variable and pressure level in each of `t850`, `z_500`, `t2m` and so on.

    `u100` is the wind at 100 hPa if the file has `u100m`, or anything but wind at that
    level. Otherwise it is ERA5's name for the wind at 100 m.
    """
    notes += [f"{x}: renamed to {rename[x]}, as asked" for x in names if x in rename]
    names = [rename.get(name, name) for name in names]
    split: dict[str, tuple[str, float]] = {}
    for name in names:
        match = re.fullmatch(r"(.*?[^\d_])_?(\d+)", name)
        if match and identify(rename.get(match[1], match[1]), ON_LEVELS):
            split[name] = match[1], float(match[2])
    sure = {level for name, (_, level) in split.items() if not identify(name)}
    for name in names:
        match = re.fullmatch(r"(.*?[^\d_])_?(\d+)", name)
        if name in split and identify(name):
            if split[name][1] not in sure and f"{name}m" not in names:
                del split[name]
        # An unknown variable is on levels if its number is a level of a known one.
        elif match and not identify(name) and float(match[2]) in sure - {1, 2, 3}:
            split[name] = match[1], float(match[2])
    return [split.get(name, (name, None)) for name in names]


def unstack(
    stack: xr.Variable, channels: Sequence[StoredChannel], coords: Mapping, chunk: int
) -> list[xr.Dataset]:
    """Datasets from the `channel` axis of `stack`, one for each set of levels."""
    variables: dict[tuple[str, bool], list[StoredChannel]] = {}
    for channel in channels:
        key = channel.variable, channel.level is None
        variables.setdefault(key, []).append(channel)

    groups: dict[tuple, dict[str, xr.Variable]] = {}
    for (name, flat), own in variables.items():
        if flat and len(own) > 1:
            raise ValueError(f"two channels are called {name}")
        if flat:
            field = stack.isel(channel=own[0].position)
            if own[0].constant:
                field = field.isel(time=0, number=0, missing_dims="ignore")
        else:
            own.sort(key=lambda channel: channel.level or 0)
            positions = np.array([channel.position for channel in own])
            field = stack.isel(channel=lazy.as_slice(positions))
            field.dims = tuple("level" if x == "channel" else x for x in field.dims)
        field.attrs = {"units": own[0].units} if own[0].units else {}
        levels = () if flat else tuple(channel.level for channel in own)
        groups.setdefault(levels, {})[name] = lazy.with_times_per_chunk(field, chunk)
    return [
        xr.Dataset(
            fields,
            {**coords, "level": ("level", list(levels), {"units": "hPa"})}
            if levels
            else coords,
        )
        for levels, fields in groups.items()
    ]
