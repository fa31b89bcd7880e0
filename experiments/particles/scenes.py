"""Trajectories, the part of them that is held out, and the windows cut from them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from neuralwx import UserError

from .world import PADDING, WINDOW

_FRAMES_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Scene:
    """One trajectory.

    Attributes:
      positions: (frame, particle, axis). They may lie on disk until they are sliced.
      name: for messages.
    """

    positions: Any
    types: Int[np.ndarray, " particle"]
    name: str = "The scene"

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, frames: slice) -> "Scene":
        return dataclasses.replace(self, positions=self.positions[frames])

    def pieces(self) -> Iterator[Float[np.ndarray, "frame particle axis"]]:
        """A few frames at a time. Each piece repeats the last two of the one before."""
        for start in range(0, max(len(self) - 2, 1), _FRAMES_AT_ONCE):
            yield np.asarray(self.positions[start : start + _FRAMES_AT_ONCE + 2], float)


def checked_scene(positions: Any, types: Any, name: str, least_frames: int) -> Scene:
    """`types` may be one for all the particles."""
    shape, types = positions.shape, np.asarray(types)
    if len(shape) != 3 or shape[2] not in (2, 3) or not shape[1]:
        raise UserError(
            f"{name} has positions of shape {shape}. Give (frames, particles, 2 or 3)."
        )
    if shape[0] < least_frames:
        raise UserError(f"{name} has {shape[0]} frames, but needs {least_frames}.")
    if positions.dtype.kind not in "fiu" or types.dtype.kind not in "fiu":
        raise UserError(f"{name} has positions or types that are not real numbers.")
    if types.size != 1 and types.squeeze().shape != shape[1:2]:
        raise UserError(
            f"{name} has {shape[1]} particles, but types of shape {types.shape}."
        )
    if not np.isin(types, range(PADDING, 256)).all():
        raise UserError(
            f"{name} has types that are not whole numbers from 0 to 255, or {PADDING} for "
            "padding."
        )
    scene = Scene(positions, np.resize(types, shape[1]).astype(np.int32), name)
    if not all(np.isfinite(x[:, scene.types != PADDING]).all() for x in scene.pieces()):
        raise UserError(f"{name} has positions that are NaN or infinite.")
    return scene


def hold_out(scenes: list[Scene], stretches: int) -> tuple[list[Scene], list[Scene]]:
    """The scenes to train on, and the last tenth of them. No frame is in both.

    With `stretches`, each scene is cut into so many parts, and the last tenth of each
    part's frames is held out. A scene that is alone is one such part.
    """
    if len(scenes) > 1 and not stretches:
        kept = len(scenes) * 9 // 10
        return scenes[:kept], scenes[kept:]
    train, held_out, parts = [], [], stretches or 1
    for scene in scenes:
        tenth = len(scene) // (10 * parts)
        if tenth < WINDOW:
            raise UserError(
                f"{scene.name} has {len(scene)} frames, but holding out {parts} stretch(es) "
                f"takes {10 * WINDOW * parts}. Give data.eval_path, or more frames."
            )
        cuts = (len(scene) * part // parts for part in range(parts + 1))
        for start, stop in itertools.pairwise(cuts):
            train.append(scene[start : stop - tenth])
            held_out.append(scene[stop - tenth : stop])
    return train, held_out


class Window(NamedTuple):
    """Consecutive frames. A batch has one more axis in front."""

    positions: Float[Array | np.ndarray, "*batch frame particle axis"]
    types: Int[Array | np.ndarray, "*batch particle"]


class Windows:
    """Each run of so many frames in the scenes, padded to so many particles.

    Args:
      stride: frames from one window's start to the next.
      most: if there are more windows, so many are taken, evenly spread.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        particles: int,
        frames: int = WINDOW,
        stride: int = 1,
        most: int | None = None,
    ):
        self._scenes, self._particles, self._frames = scenes, particles, frames
        self._starts = [range(0, len(x) - frames + 1, stride) for x in scenes]
        self._firsts = np.cumsum([0, *map(len, self._starts)])
        self._all = int(self._firsts[-1])
        self._count = min(self._all, most or self._all)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Window:
        """In new arrays."""
        index = (2 * range(self._count)[index] + 1) * self._all // (2 * self._count)
        number = int(np.searchsorted(self._firsts, index, "right")) - 1
        scene = self._scenes[number]
        start = self._starts[number][index - self._firsts[number]]
        missing = (0, self._particles - len(scene.types))
        frames = np.asarray(scene.positions[start : start + self._frames], float)
        positions = np.pad(frames, [(0, 0), missing, (0, 0)])
        types = np.pad(scene.types, missing, constant_values=PADDING)
        positions[:, types == PADDING] = 0
        return Window(positions, types)

    def __iter__(self) -> Iterator[Window]:
        return (self[index] for index in range(len(self)))
