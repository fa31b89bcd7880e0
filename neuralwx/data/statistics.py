"""Means and standard deviations of the training period, in bounded memory."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from neuralwx.data.channels import Channel
from neuralwx.data.forcings import RADIATION, compute_forcings
from neuralwx.data.frames import Frames
from neuralwx.data.moments import (
    MapSums,
    moments_of,
    pair_moments,
    pair_starts,
    pool,
    standard_deviation,
)
from neuralwx.data.task import Moments
from neuralwx.data.times import format_duration
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What a sample of frames shows. `mean_fields` is NaN where there never was a value."""

    moments: dict[Channel, Moments]
    mean_fields: Float[np.ndarray, "channel latitude longitude"]

    @property
    def missing(self) -> dict[Channel, Bool[np.ndarray, "latitude longitude"]]:
        masks = zip(self.moments, np.isnan(self.mean_fields), strict=True)
        return {channel: mask for channel, mask in masks if mask.any()}


def even_sample(count: int, size: int) -> np.ndarray:
    """One index from each of `size` equal stretches of range(count).

    Its place in the stretch varies, since a fixed stride could always hit one hour
    of the day or one season.
    """
    if count <= size:
        return np.arange(count)
    borders = np.linspace(0, count, size + 1).astype(int)
    return np.random.default_rng(0).integers(borders[:-1], borders[1:])


def compute_statistics(
    frames: Frames, times: np.ndarray, step: np.timedelta64, samples: int
) -> Statistics:
    """From up to `samples` pairs of frames, `step` apart and both among `times`."""
    firsts = pair_starts(times, step)
    if not len(firsts):
        raise UserError(
            f"No two times of the training period are {format_duration(step)} apart. "
            "Check data.train_period and data.step."
        )
    firsts = firsts[even_sample(len(firsts), samples)]
    import grain  # Slow to import, and a forecast needs none of it.

    pairs = grain.MapDataset.source(firsts).map(
        lambda time: frames[np.array([time, time + step])]
    )
    total = np.zeros((2, 3, len(frames.channels)))
    maps = MapSums((len(frames.channels), *frames.grid.shape))
    reader = pairs.to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=2))
    pairs = tqdm(reader, "Statistics", len(firsts), leave=False, delay=2, disable=None)
    for first, second in pairs:
        total = pool(np.stack([total, pair_moments(first, second)]))
        maps.add(first)
    return summarize(frames.channels, total, maps.means)


def summarize(
    channels: Sequence[Channel],
    moments: Float[np.ndarray, "2 3 channel"],
    mean_fields: Float[np.ndarray, "channel latitude longitude"],
) -> Statistics:
    """From the pooled moments of the values and of their changes."""
    for channel, count in zip(channels, moments[1, 0], strict=True):
        if not count:
            raise UserError(
                f"{channel} has no values in the training period. Leave it out with "
                "data.variables or data.levels, or check data.train_period."
            )
    table = np.column_stack([moments[0, 1], *standard_deviation(moments)]).tolist()
    return Statistics(
        {channel: Moments(*row) for channel, row in zip(channels, table, strict=True)},
        mean_fields,
    )


def field_moments(field: np.ndarray) -> Moments:
    """Of a field that is given to a model and not predicted."""
    moments = moments_of(field.reshape(1, 1, -1))
    return Moments(float(moments[1, 0]), float(standard_deviation(moments)[0]), 0.0)


def forcing_moments(names: Sequence[str]) -> dict[Channel, Moments]:
    """Over a whole year: after one month of training, the next must not look extreme."""
    year = np.arange("2000", "2001", 7 * 24 + 5, dtype="datetime64[h]")
    fields = compute_forcings(names, year, Grid.equiangular(24, 19))
    return {
        Channel(name): field_moments(fields[:, index])
        if name == RADIATION
        else Moments(0.0, 0.5**0.5, 0.0)
        for index, name in enumerate(names)
    }
