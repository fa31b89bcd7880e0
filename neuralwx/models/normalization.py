"""Between physical fields and the inputs and outputs of a network on grid nodes."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.layers.message_passing import Constant
from neuralwx.models.simulator import Sampler

_WINDOWS_FOR_MINIMA = 32


class History(NamedTuple):
    """The state of an autoregressive model: its last few frames, oldest first."""

    frames: Float[Array, "frame channel latitude longitude"]
    forcings: Float[Array, "frame forcing latitude longitude"]

    def append(self, frame: Array, forcings: Array) -> "History":
        return History(
            jnp.concatenate([self.frames[1:], frame[None]]),
            jnp.concatenate([self.forcings[1:], forcings[None]]),
        )


def input_labels(task: Task) -> list[tuple[Channel, int | None]]:
    """What each row of `ResidualNormalization.inputs` holds: a channel and its frame.

    Frames count from the oldest, and the predicted one follows the inputs. Static
    fields have none.
    """
    return [
        *(
            (c, frame)
            for frame in range(task.input_frames)
            for c in task.input_channels
        ),
        *(
            (Channel(name), frame)
            for frame in range(task.input_frames + 1)
            for name in task.forcings
        ),
        *((c, None) for c in task.static),
    ]


def fill_name(channel: Channel) -> str:
    """Among a task's constants: the value that a network reads where there is none."""
    return f"fill/{channel}"


def filled_with_minima(task: Task, sample: Sampler) -> Task:
    """Fills each masked channel with its least value, as GenCast does sea temperature.

    A patchy input gets the mask that the sampled windows share.
    """
    patchy = [c for c in task.input_channels if c.variable in task.patchy]
    channels = list(
        dict.fromkeys([*patchy, *(c for c in task.input_channels if c in task.missing)])
    )
    if not channels:
        return task
    positions = [task.channels.index(c) for c in channels]
    windows = sample(task.step, _WINDOWS_FOR_MINIMA)
    least = functools.reduce(np.fmin, (each.targets[0, positions] for each in windows))
    fields = dict(zip(channels, least, strict=True))
    minima = {fill_name(c): np.array(np.nanmin(x), float) for c, x in fields.items()}
    masks = {c: np.isnan(fields[c]) for c in patchy if np.isnan(fields[c]).any()}
    return dataclasses.replace(
        task, constants={**minima, **task.constants}, missing={**masks, **task.missing}
    )


def neighbour_differences(
    fields: Float[Array, "frame channel latitude longitude"], reach: int
) -> list[Float[Array, "frame channel latitude longitude"]]:
    """The fields 1 to `reach` points east, west, north and south, less their own values."""
    rows, columns = fields.shape[2:]
    padded = jnp.pad(fields, [(0, 0), (0, 0), (reach, reach), (0, 0)], "edge")
    padded = jnp.pad(padded, [(0, 0), (0, 0), (0, 0), (reach, reach)], "wrap")
    return [
        padded[..., i : i + rows, j : j + columns] - fields
        for distance in range(1, reach + 1)
        for i, j in reach + distance * np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
    ]


class ResidualNormalization(nnx.Module):
    """Inputs are (x − μ)/σ. An output y stands for x + σ_Δ·y, or μ + σ·y if x is no input.

    Missing values enter as the task's fill value, or else the mean. A prediction is
    missing wherever a frame that the model needs is.

    Args:
      differences: give each older frame as its distance from the newest, over σ_Δ.
        The change in a step is small beside σ, and slow to learn from two states.
      neighbours: also give, over σ_Δ, how the newest frame and those distances differ
        at up to this many grid points away. Advection needs these gradients, and a
        coarse mesh blurs them.

    Attributes:
      input_count: the rows of `inputs`; first come those of `input_labels`.
    """

    def __init__(self, task: Task, *, differences: bool = False, neighbours: int = 0):
        def column(values: np.ndarray) -> Constant:
            return Constant(jnp.asarray(values[:, None, None]))

        forcings = [Channel(name) for name in task.forcings]
        static = np.reshape(list(task.static.values()), (-1, *task.grid.shape))
        mean, scale = task.means(list(task.static)), task.scales(list(task.static))
        self.static = Constant(
            jnp.nan_to_num((static - mean[:, None, None]) / scale[:, None, None])
        )
        self.mean = column(task.means(task.channels))
        self.scale = column(task.scales(task.channels))
        fills = [
            task.constants.get(fill_name(c), task.statistics[c].mean)
            for c in task.channels
        ]
        self.fill = column(np.array(fills))
        self.optional_frames = task.optional_frames
        self.output_scale = column(task.output_scales)
        self.difference_scale = column(task.error_scales)
        self.forcing_mean = column(task.means(forcings))
        self.forcing_scale = column(task.scales(forcings))
        self.is_input = tuple(c in task.input_channels for c in task.channels)
        self.differences, self.neighbours = differences, neighbours
        frame_rows = task.input_frames * len(task.input_channels)
        self.input_count = len(input_labels(task)) + 4 * neighbours * frame_rows

    def encode(self, frames: Array, forcings: Array) -> History:
        dtype = self.mean.dtype
        return History(jnp.asarray(frames, dtype), jnp.asarray(forcings, dtype))

    def inputs(
        self, history: History, forcings: Float[Array, "forcing latitude longitude"]
    ) -> Float[Array, "input latitude longitude"]:
        frames = jnp.where(jnp.isnan(history.frames), self.fill[...], history.frames)
        frames = (frames - self.mean[...]) / self.scale[...]
        changes = history.frames.at[:-1].subtract(history.frames[-1])
        changes /= self.difference_scale[...]
        if self.differences:
            frames = changes.at[-1].set(frames[-1])
        forcings = jnp.concatenate([history.forcings, forcings[None]])
        forcings = (forcings - self.forcing_mean[...]) / self.forcing_scale[...]
        around = neighbour_differences(changes, self.neighbours)
        return jnp.concatenate(
            [
                self._rows(frames),
                *forcings,
                self.static[...],
                *map(self._rows, around),
            ]
        )

    def _rows(self, frames: Array) -> Array:
        if not all(self.is_input):
            frames = frames[:, np.flatnonzero(self.is_input)]
        return jnp.where(jnp.isnan(frames), 0, frames).reshape(-1, *frames.shape[2:])

    def prediction(
        self, history: History, outputs: Float[Array, "channel latitude longitude"]
    ) -> Float[Array, "channel latitude longitude"]:
        base = self._base(history)
        return base + self.output_scale[...] * outputs.astype(base.dtype)

    def target(
        self, history: History, frame: Float[Array, "channel latitude longitude"]
    ) -> Float[Array, "channel latitude longitude"]:
        """The outputs that would predict `frame`, and 0 where it is missing."""
        outputs = (frame - self._base(history)) / self.difference_scale[...]
        return jnp.where(jnp.isnan(outputs), 0, outputs)

    def _base(self, history: History) -> Array:
        is_missing = jnp.isnan(history.frames[self.optional_frames :]).any(axis=0)
        newest = jnp.where(is_missing, jnp.nan, history.frames[-1])
        return jnp.where(np.array(self.is_input)[:, None, None], newest, self.mean[...])
