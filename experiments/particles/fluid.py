"""Data for when there is none: blocks of water thrown into a tank with a moving paddle.

The water is weakly compressible smoothed-particle hydrodynamics (Monaghan 1994), with the
kernel (1 − r/R)². Lengths and gravity are those of DeepMind's Water, and time is in frames.
"""

import io
import json
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from neuralwx.cache import cache_directory
from neuralwx.storage import write_atomically

from .metadata import RADIUS

WATER, WALL = 5, 3
_VERSION = 1  # of the physics, so that a change is not hidden by the cache

_RADIUS, _SPACING, _GRAVITY = 0.015, 0.0085, 6e-5
_STIFFNESS, _VISCOSITY, _WALL_STIFFNESS, _WALL_FRICTION = 2.5e-3, 0.12, 0.25, 0.25
_SUBSTEPS = 3
_LOWER = 0.1
# For 2 and 3 axes: the tank's side, the range of particles along a block's side, and
# the density above which there is pressure.
_TANKS = {2: (0.3, (11, 15), 0.9), 3: (0.14, (5, 7), 1.55)}


def simulated_fluid(axes: int, scenes: int, frames: int) -> Path:
    """The folder of a data set in the cache, which is simulated if it is not there."""
    folder = cache_directory() / f"fluid-{_VERSION}-{axes}d-{scenes}x{frames}"
    folder.mkdir(exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        if not (folder / "scenes.npz").exists():
            bounds = [[_LOWER, _LOWER + _TANKS[axes][0]]] * axes
            metadata = json.dumps({"bounds": bounds, RADIUS: _RADIUS})
            write_atomically(folder / "metadata.json", metadata.encode())
            arrays = simulate(axes, scenes, frames)
            np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
            write_atomically(folder / "scenes.npz", content.getvalue())
    return folder


def simulate(axes: int, scenes: int, frames: int) -> dict[str, np.ndarray]:
    """`N/position` and `N/particle_type` for each scene N. Axis 1 points up."""
    starts = [_start(axes, np.random.default_rng(seed)) for seed in range(scenes)]
    positions, velocities, types = map(np.concatenate, zip(*starts, strict=True))
    owners = np.repeat(np.arange(scenes), [len(start[0]) for start in starts])
    # All the tanks are stepped together, as if they stood in a row.
    places = np.outer(owners, np.eye(axes)[0])
    is_water, paddles = (types == WATER)[:, None], velocities.copy()
    path = np.empty((frames, *positions.shape), np.float32)
    for frame in range(frames):
        path[frame] = positions
        tree = KDTree(positions + places, balanced_tree=False)
        pairs = tree.query_pairs(1.2 * _RADIUS, output_type="ndarray").T.copy()
        for _ in range(_SUBSTEPS):
            accelerations = _accelerations(positions.T, velocities.T, *pairs).T
            velocities = np.where(
                is_water,
                velocities + accelerations / _SUBSTEPS,
                paddles * np.cos(frame / 16),
            )
            positions = positions + velocities / _SUBSTEPS
    return {
        f"{scene}/{name}": x
        for scene in range(scenes)
        for name, x in (
            ("position", path[:, owners == scene]),
            ("particle_type", types[owners == scene]),
        )
    }


def _start(axes: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """The positions, velocities and types of a block of water, and of a paddle below it."""
    side, (fewest, most), _ = _TANKS[axes]

    def lattice(shape: np.ndarray, spacing: float) -> np.ndarray:
        return np.indices(tuple(shape)).reshape(axes, -1).T * spacing

    paddle = lattice(np.array([1, most // 2, most][:axes]), _SPACING / 2)
    water = lattice(rng.integers(fewest, most + 1, axes), _SPACING)
    water += rng.normal(0, _SPACING / 20, water.shape)
    least, room = np.full(axes, _RADIUS), side - 2 * _RADIUS - water.max(axis=0)
    least[1], room[1] = _RADIUS + paddle[:, 1].max(), side / 8
    water += least + room * rng.random(axes)
    paddle += side * rng.uniform(0.3, 0.7, axes) * (np.arange(axes) != 1)
    counts = len(water), len(paddle)
    speeds = rng.normal(0, 1e-3, axes), rng.uniform(-1e-3, 1e-3) * np.eye(axes)[0]
    return (
        _LOWER + np.concatenate([water, paddle]),
        np.repeat(speeds, counts, axis=0),
        np.repeat([WATER, WALL], counts),
    )


def _accelerations(
    positions: Float[np.ndarray, "axis particle"],
    velocities: Float[np.ndarray, "axis particle"],
    first: np.ndarray,
    second: np.ndarray,
) -> Float[np.ndarray, "axis particle"]:
    """From gravity, the walls, and the pressure and viscosity between pairs."""
    axes, count = positions.shape
    side, _, rest_density = _TANKS[axes]

    def differences(x: np.ndarray) -> np.ndarray:
        return x.take(first, axis=1) - x.take(second, axis=1)

    def gathered(x: np.ndarray, sign: int) -> np.ndarray:
        return np.bincount(first, x, count) + sign * np.bincount(second, x, count)

    offsets = differences(positions)
    distances = np.sqrt(np.sum(offsets**2, axis=0)) + 1e-12
    nearness = np.maximum(1 - distances / _RADIUS, 0)
    pressures = _STIFFNESS * np.maximum(gathered(nearness**2, 1) - rest_density, 0)
    forces = (pressures[first] + pressures[second]) * nearness / distances * offsets
    forces -= _VISCOSITY * nearness * differences(velocities)
    accelerations = np.stack([gathered(force, -1) for force in forces])
    inside = np.clip(positions, _LOWER + _RADIUS / 2, _LOWER + side - _RADIUS / 2)
    depths = inside - positions
    accelerations += _WALL_STIFFNESS * depths
    accelerations -= _WALL_FRICTION * np.abs(depths) / (_RADIUS / 8) * velocities
    accelerations[1] -= _GRAVITY
    return accelerations
