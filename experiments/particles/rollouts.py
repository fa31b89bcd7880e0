"""Forecasts of many steps, made on the device, and their scores."""

import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from neuralwx import UserError
from neuralwx.parallel.compilation import jit
from neuralwx.training.runs import load_model

from .model import ParticleNetwork, State
from .neighbours import count_edges, with_room
from .scenes import Window, checked_scene
from .world import GIVEN, PADDING, Box

_STEPS_AT_ONCE = 32

Path = Float[np.ndarray, "frame particle axis"]


class Forecaster:
    """Rolls out a network.

    Attributes:
      capacity: edges that the compiled step has room for. It grows as they need.
    """

    def __init__(self, model: ParticleNetwork, capacity: int = 0):
        self.model, self.capacity = model, capacity
        self._advance = jit(
            _advance, jnp.dtype(model.dtype).name, static_argnames="capacity"
        )

    @classmethod
    def load(cls, run: str | os.PathLike[str], **options: Any) -> "Forecaster":
        """Of a run's folder, with the `weights` and `precision` of `load_model`."""
        return cls(load_model(run, ParticleNetwork, **options))

    def roll_out(self, positions: Any, types: Any, steps: int) -> Path:
        """The `steps` frames after the first six of `positions`.

        Of later frames only the walls are read. Walls that stand still need none.
        """
        if steps < 1:
            raise UserError(f"steps is {steps}, but must be at least 1.")
        world = self.model.world
        given, types, path = self._inputs(positions, types, steps)
        state = State(jnp.asarray(given[-1]), jnp.asarray(world.box.velocities(given)))
        self.capacity = self.capacity or with_room(
            count_edges(world, state.positions, types)
        )
        done = 0
        while done < steps:
            part = path[done : done + _STEPS_AT_ONCE]
            padded = np.resize(part, (_STEPS_AT_ONCE, *part.shape[1:]))
            state, frames, made, needed = self._advance(
                self.model, state, types, padded, len(part), capacity=self.capacity
            )
            part[: int(made)] = np.asarray(frames)[: int(made)]
            done += int(made)
            if needed > self.capacity:
                self.capacity = with_room(int(needed))
        return path

    def _inputs(
        self, positions: Any, types: Any, steps: int
    ) -> tuple[Path, np.ndarray, Path]:
        """The given frames, the types, and the frames to come with their walls."""
        world, frames = self.model.world, np.array(positions[: GIVEN + steps], float)
        types = checked_scene(frames[:GIVEN], types, "The scene", GIVEN).types
        world.check_holds(frames.shape[-1], types, "The scene")
        walls = frames[:, ~world.is_free(types) & (types != PADDING)]
        missing = GIVEN + steps - len(frames)
        if not np.isfinite(walls).all() or (missing and np.ptp(walls, axis=0).any()):
            raise UserError(
                f"The walls move, so {steps} steps need their positions in "
                f"{GIVEN + steps} frames."
            )
        frames = np.pad(frames, [(0, missing), (0, 0), (0, 0)], "edge")
        frames[:, types == PADDING] = 0
        frames = frames.astype(jax.dtypes.canonicalize_dtype(float))
        return frames[:GIVEN], types, frames[GIVEN:]


class _Progress(NamedTuple):
    state: State
    path: Float[Array, "frame particle axis"]
    steps: Int[Array, ""]
    needed: Int[Array, ""]


def _advance(
    model: ParticleNetwork,
    state: State,
    types: Int[Array, " particle"],
    path: Float[Array, "frame particle axis"],
    steps: int,
    capacity: int,
) -> _Progress:
    """Fills in the free particles of `path`. It stops before a step that overflows."""
    box, is_free = model.world.box, model.world.is_free(types)[:, None]

    def step(progress: _Progress) -> _Progress:
        state, path, done, _ = progress
        accelerations, needed = model(state, types, capacity)
        velocities = jnp.where(
            is_free,
            state.velocities[-1] + accelerations,
            box.displacement(path[done], state.positions),
        )
        moved = box.wrap(state.positions + velocities)
        if model.options.clamp:
            moved = box.clamp(moved, model.options.wall_margin)
        positions = jnp.where(is_free, moved, path[done])
        history = jnp.concatenate([state.velocities[1:], velocities[None]])
        fits = needed <= capacity
        keep = functools.partial(jnp.where, fits)
        state = jax.tree.map(keep, State(positions, history), state)
        return _Progress(state, path.at[done].set(positions), done + fits, needed)

    def goes_on(progress: _Progress) -> Array:
        return (progress.steps < steps) & (progress.needed <= capacity)

    zero = jnp.int32(0)
    return jax.lax.while_loop(goes_on, step, _Progress(state, path, zero, zero))


def constant_velocity(box: Box, given: Path, steps: int) -> Path:
    leads = np.arange(1, steps + 1)[:, None, None]
    return box.wrap(given[-1] + leads * box.displacement(given[-1], given[-2]))


def position_errors(
    forecaster: Forecaster, windows: Iterable[Window]
) -> dict[str, Float[np.ndarray, " lead"]]:
    """The mean square error over the axes and free particles of all the windows."""
    world, totals, count = forecaster.model.world, [], 0
    for positions, types in windows:
        given, truth = np.split(positions, [GIVEN])
        forecasts = [
            forecaster.roll_out(positions, types, len(truth)),
            constant_velocity(world.box, given, len(truth)),
        ]
        errors = world.box.displacement(np.stack(forecasts), truth)
        errors = errors[:, :, world.is_free(types)]
        totals.append(np.sum(errors**2, axis=(2, 3)))
        count += errors[0, 0].size
    means = np.sum(totals, axis=0) / count
    return dict(zip(("forecast", "constant_velocity"), means, strict=True))
