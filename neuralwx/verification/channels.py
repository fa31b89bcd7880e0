"""The channels of a set of scores, and which ones to show first."""

import xarray as xr

from neuralwx.data.channels import Channel
from neuralwx.data.names import long_name
from neuralwx.errors import UserError

# In the order in which operational scorecards give them.
_HEADLINES = (
    ("geopotential", 500),
    ("temperature", 850),
    ("mean_sea_level_pressure", None),
    ("2m_temperature", None),
    ("total_precipitation_24hr", None),
    ("total_precipitation_12hr", None),
    ("total_precipitation_6hr", None),
    ("10m_wind_speed", None),
    ("specific_humidity", 700),
    ("wind_vector", 850),
    ("u_component_of_wind", 850),
    ("10m_wind_vector", None),
)


def all_channels(scores: xr.Dataset) -> list[Channel]:
    return [
        Channel(str(name), level)
        for name, field in scores.items()
        for level in (
            field["level"].values.tolist() if "level" in field.dims else [None]
        )
    ]


def find_channel(scores: xr.Dataset, wanted: Channel | str) -> Channel:
    """A variable's name alone stands for its usual level."""
    if isinstance(wanted, str) and (name := long_name(wanted, scores)) in scores:
        return headline_channels(scores[[name]])[0]
    known = all_channels(scores)
    if wanted not in known:
        raise UserError(f"There is no {wanted}, only {', '.join(map(str, known))}.")
    return known[known.index(wanted)]  # type: ignore[arg-type]


def headline_channels(scores: xr.Dataset, count: int = 6) -> list[Channel]:
    """One channel for each of the best-known variables, at or near its usual level."""
    usual = dict(_HEADLINES)
    rank = {name: index for index, name in enumerate(usual)}

    def order(channel: Channel) -> tuple[int, float]:
        level = usual.get(channel.variable) or 500
        return rank.get(channel.variable, len(rank)), abs((channel.level or 0) - level)

    channels = sorted(all_channels(scores), key=order)
    chosen: dict[str, Channel] = {}
    for channel in channels:
        # Some data sets have a variable on a few of their levels only.
        if channel.variable not in chosen and channel.of(scores).notnull().any():
            chosen[channel.variable] = channel
    return list(chosen.values())[:count] or channels[:1]
