"""Channels: the horizontal fields of a dataset, each a variable at a level."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

# The attribute of a field that has only some of its dataset's levels.
STORED_LEVELS = "stored_levels"


class Channel(NamedTuple):
    variable: str
    level: float | None = None  # hPa

    def __str__(self) -> str:
        return (
            self.variable if self.level is None else f"{self.variable}@{self.level:g}"
        )

    @property
    def title(self) -> str:
        name = self.variable.replace("_", " ")
        return name if self.level is None else f"{name}, {self.level:g} hPa"

    def of(self, data: xr.Dataset) -> xr.DataArray:
        field = data[self.variable]
        return field if self.level is None else field.sel(level=self.level, drop=True)


def ordered(channels: Iterable[Channel]) -> tuple[Channel, ...]:
    """By name, then by level, so that the order in a file or a config never matters."""
    return tuple(sorted(set(channels), key=lambda c: (c.variable, c.level or 0)))


def by_variable(channels: Sequence[Channel]) -> dict[str, list[int]]:
    """The positions of each variable's channels."""
    positions: dict[str, list[int]] = {}
    for position, channel in enumerate(channels):
        positions.setdefault(channel.variable, []).append(position)
    return positions


def channels_of(
    data: xr.Dataset, variables: Iterable[str], levels: Iterable[float] = ()
) -> tuple[Channel, ...]:
    """The variables' channels at `levels`, or at the levels that they all have."""
    variables = sorted(variables)
    levels = [float(x) for x in list(levels) or _common_levels(data, variables)]
    return ordered(
        Channel(name, level)
        for name in variables
        for level in (levels if "level" in require(data, name).dims else [None])
    )


def levels_of(field: xr.DataArray) -> np.ndarray:
    """The levels at which a field was stored. It is NaN at the dataset's others."""
    if "level" not in field.dims:
        return np.array([])
    levels = field["level"].values
    return levels[np.isin(levels, field.attrs.get(STORED_LEVELS, levels))]


def _common_levels(data: xr.Dataset, variables: Sequence[str]) -> np.ndarray:
    aloft = [name for name in variables if "level" in require(data, name).dims]
    if not aloft:
        return np.array([])
    common = functools.reduce(np.intersect1d, (levels_of(data[x]) for x in aloft))
    if not len(common):
        raise UserError(f"{', '.join(aloft)} have no level in common; choose fewer.")
    if fewer := [x for x in aloft if len(levels_of(data[x])) > len(common)]:
        logger.info(
            f"Taking the {len(common)} levels that all variables have; "
            f"there are more of {', '.join(fewer)}."
        )
    return common


def require(data: xr.Dataset, variable: str) -> xr.DataArray:
    if variable not in data.data_vars:
        names = ", ".join(sorted(map(str, data.data_vars)))
        raise UserError(f"The data has no variable {variable}. It has {names}.")
    return data[variable]


def level_index(data: xr.Dataset, channel: Channel) -> int | None:
    """Where the channel lies on the data's level axis; None for a surface field."""
    has_levels = "level" in require(data, channel.variable).dims
    if channel.level is None and not has_levels:
        return None
    if channel.level is None:
        raise UserError(
            f"{channel.variable} has levels in the data, but not in the model."
        )
    levels = levels_of(data[channel.variable])
    matches = np.flatnonzero(np.isclose(levels, channel.level))
    if not len(matches):
        raise UserError(
            f"The data has no {channel.variable} at {channel.level:g} hPa. Its levels "
            f"are {levels.tolist()}."
        )
    return int(np.flatnonzero(data["level"].values == levels[matches[0]])[0])
