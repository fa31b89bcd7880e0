"""The world of a data set: what its `metadata.json` states, and the rest measured."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from neuralwx import UserError
from neuralwx.data.moments import moments_of, pool, standard_deviation
from neuralwx.data.paths import kind_of

from .scenes import Scene, Windows
from .world import PADDING, Box, Vector, World, is_free

logger = logging.getLogger("neuralwx.particles")

RADIUS, PERIODIC = "default_connectivity_radius", "periodic_boundary_conditions"
_STATISTICS = ("vel_mean", "vel_std", "acc_mean", "acc_std")
_NEIGHBOURS = {2: 8, 3: 16}  # within a radius that is measured


def read_metadata(file: Path, axes: int) -> dict[str, Any]:
    """The entries beside `file` that matter here, as checked arrays."""
    path = file.with_name("metadata.json")
    try:
        stated = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} as a JSON object: {error}.") from None
    # LagrangeBench numbers its walls differently from DeepMind.
    # Sets that it has converted keep DeepMind's numbers, and their `sequence_length`.
    is_lagrangebench = kind_of(file) == "hdf5" and "sequence_length" not in stated
    stated.setdefault("kinematic_types", [1, 2] if is_lagrangebench else [3])
    vector = f"{axes} numbers", lambda x: x.shape == (axes,)
    rules = dict.fromkeys(_STATISTICS, vector) | {
        "dim": (f"{axes}, like the positions", lambda x: x.shape == () and x == axes),
        "bounds": (
            f"{axes} pairs of a lower and a greater upper bound",
            lambda x: x.shape == (axes, 2) and (x[:, 0] < x[:, 1]).all(),
        ),
        RADIUS: ("a number above 0", lambda x: x.shape == () and x > 0),
        # Some 2-D sets of LagrangeBench give three.
        PERIODIC: (f"{axes} booleans", lambda x: x.ndim == 1 and len(x) >= axes),
        "kinematic_types": ("a list of types", lambda x: x.ndim == 1),
    }
    entries = {}
    for name, (wanted, holds) in rules.items():
        if stated.get(name) is None:
            continue
        try:
            entries[name] = value = np.array(stated[name], float)
        except (ValueError, TypeError):
            value = np.array(np.nan)
        if not (np.isfinite(value).all() and holds(value)):
            raise UserError(f"In {path}, {name} must be {wanted}.")
    entries[PERIODIC] = entries.get(PERIODIC, np.zeros(axes))[:axes] != 0
    if entries[PERIODIC].any() and "bounds" not in entries:
        raise UserError(f"{path} makes the box periodic, so it must give its bounds.")
    if file.with_name("force.py").exists():
        logger.warning(f"The force.py beside {file} is code, and is not run.")
    return entries


def describe_world(
    metadata: Mapping[str, Any], train: Sequence[Scene], type_count: int
) -> World:
    """Whatever the metadata lacks is measured on the training scenes alone."""
    kinematic_types = tuple(map(int, metadata["kinematic_types"]))
    radius = float(metadata.get(RADIUS) or _radius(train))
    bounds = metadata["bounds"] if "bounds" in metadata else _extent(train, radius)
    lower, upper = map(_vector, bounds.T)
    box = Box(lower, upper, tuple(metadata[PERIODIC].tolist()))
    if missing := [x for x in (RADIUS, "bounds", *_STATISTICS) if x not in metadata]:
        logger.info(f"Measuring {', '.join(missing)} on the training data")
    if set(missing) & set(_STATISTICS):
        metadata = {**_statistics(train, box, kinematic_types), **metadata}
    return World(
        box,
        radius,
        type_count,
        kinematic_types,
        _vector(metadata["vel_mean"]),
        _spread(metadata["vel_std"], radius),
        _vector(metadata["acc_mean"]),
        _spread(metadata["acc_std"], radius),
    )


def _radius(scenes: Sequence[Scene]) -> float:
    """That within which the median particle has a fair number of others."""
    distances = []
    for window in Windows(scenes, max(len(x.types) for x in scenes), 1, most=16):
        points = window.positions[0, window.types != PADDING]
        rank = max(min(_NEIGHBOURS[points.shape[1]] + 1, len(points)), 1)
        distances.append(KDTree(points).query(points, [rank])[0])
    if not (radius := float(np.median(np.concatenate(distances)))) > 0:
        raise UserError("The particles suggest no radius. Set data.radius.")
    return radius


def _extent(scenes: Sequence[Scene], radius: float) -> np.ndarray:
    ends = [
        end(piece[:, scene.types != PADDING], axis=(0, 1), initial=initial)
        for scene in scenes
        for piece in scene.pieces()
        for end, initial in ((np.min, np.inf), (np.max, -np.inf))
    ]
    lower, upper = np.min(ends[::2], axis=0), np.max(ends[1::2], axis=0)
    room = radius * (lower == upper)
    return np.stack([lower - room, upper + room], axis=1)


def _statistics(
    scenes: Sequence[Scene], box: Box, kinematic_types: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Of the free particles, on each axis."""
    moments = []
    for scene in scenes:
        for index, piece in enumerate(scene.pieces()):
            velocities = box.velocities(piece[:, is_free(scene.types, kinematic_types)])
            # The piece before has had the first velocity.
            new = velocities[bool(index) :], np.diff(velocities, axis=0)
            moments.append([moments_of(np.moveaxis(x, -1, 0)) for x in new])
    pooled = pool(np.array(moments))
    values = (x for each in pooled for x in (each[1], standard_deviation(each)))
    return dict(zip(_STATISTICS, values, strict=True))


def _spread(std: np.ndarray, radius: float) -> Vector:
    """An axis on which nothing varies takes the scale of the others.

    LagrangeBench states a spread of exactly 1 for such an axis.
    """
    std = std if (std == 1).all() else np.where(std == 1, 0, std)
    least = 1e-9 * radius
    return _vector(
        np.where(std > least, std, std.max() if std.max() > least else radius)
    )


def _vector(values: np.ndarray) -> Vector:
    return tuple(values.tolist())
