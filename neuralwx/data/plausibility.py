"""Checks of the data against a task, before anything is computed from it."""

import logging

import numpy as np
from jaxtyping import Float

from neuralwx.data.channels import Channel
from neuralwx.data.frames import Frames
from neuralwx.data.masks import apply_masks
from neuralwx.data.statistics import even_sample
from neuralwx.data.task import Task
from neuralwx.data.times import format_time
from neuralwx.data.units import GRAVITY
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

# A whole field's mean this many standard deviations from the usual one is not weather.
_IMPLAUSIBLE = 8.0
UNIT_MISTAKES = {
    "hPa": lambda x: x * 100,
    "°C": lambda x: x + 273.15,
    "metres of height": lambda x: x * GRAVITY,
    "g/kg or mm": lambda x: x / 1000,
    "percent": lambda x: x / 100,
}
# Of a larger period, in bytes as stored, a few frames are checked.
_LARGEST_CHECKED_WHOLE, _SAMPLED = 2**30, 4
_BYTES_AT_ONCE = 2**26


def check_period(frames: Frames, task: Task, times: np.ndarray, period: str) -> None:
    """Counts the frames with holes, and refuses other units."""
    chosen = times[frames.has(times)]
    if len(chosen) * frames.source_bytes > _LARGEST_CHECKED_WHOLE:
        logger.info(
            f"Checking {_SAMPLED} of the {len(chosen)} {period} times for missing values. "
            "`prepare --describe` checks them all."
        )
        chosen = chosen[even_sample(len(chosen), _SAMPLED)]
    holes, means = [], []
    size = max(_BYTES_AT_ONCE // max(frames.source_bytes, frames.frame_bytes), 1)
    for group in (chosen[first:][:size] for first in range(0, len(chosen), size)):
        for time, values in zip(group, frames[group][:, None], strict=True):
            if hole := apply_masks(task, frames.channels, values):
                holes.append(f"{hole[1]} at {format_time(time)}")
            else:
                means.append(_means(values))
    if holes:
        logger.warning(
            f"{len(holes)} of the {len(chosen)} {period} times that were checked have NaN or "
            f"an unwritten chunk, first {holes[0]}. Windows that touch them are skipped."
        )
    for each in (np.min(means, axis=0), np.max(means, axis=0)) if means else ():
        _check_means(task, frames.channels, each)


def check_range(
    task: Task,
    channels: tuple[Channel, ...],
    values: Float[np.ndarray, "frame channel latitude longitude"],
) -> None:
    _check_means(task, channels, _means(values))


def _means(values: np.ndarray) -> Float[np.ndarray, " channel"]:
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return values.sum((0, 2, 3), float, where=present) / present.sum((0, 2, 3))


def _check_means(task: Task, channels: tuple[Channel, ...], means: np.ndarray) -> None:
    # At some levels a field such as cloud water hardly varies, and a sample misjudges it.
    floors: dict[str, float] = {}
    for channel, moments in task.statistics.items():
        floors[channel.variable] = max(
            moments.std / 100, floors.get(channel.variable, 0)
        )
    for channel, mean in zip(channels, means, strict=True):
        usual, std, _ = task.statistics[channel]
        if not (
            std
            and abs(mean - usual) > _IMPLAUSIBLE * max(std, floors[channel.variable])
        ):
            continue
        misses = {
            unit: abs(to_si(mean) - usual) for unit, to_si in UNIT_MISTAKES.items()
        }
        unit = min(misses, key=misses.__getitem__)
        hint = f" Is it in {unit}?" if misses[unit] < 2 * std else ""
        raise UserError(
            f"{channel} averages {mean:.4g}, but {usual:.4g} ± {std:.2g} in the model's "
            f"training data.{hint} Convert it to SI units, or give it a units attribute."
        )
