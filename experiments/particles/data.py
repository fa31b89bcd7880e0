"""From a config's `data` to the scenes to train on and those that are held out."""

import dataclasses
import logging
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from neuralwx import UserError

from .files import find_files, read_file
from .fluid import simulated_fluid
from .metadata import PERIODIC, RADIUS, describe_world, read_metadata
from .scenes import Scene, hold_out
from .world import WINDOW, World, is_free

logger = logging.getLogger("neuralwx.particles")

_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """Attributes:
    path: unset, a fluid is simulated, with so many `dimensions`, `scenes` and `frames`.
    stride: frames between the starts of training windows.
    stretches: see `hold_out`.
    radius: 0 takes the metadata's.
    """

    path: str = ""
    eval_path: str = ""
    stride: int = 1
    stretches: int = 0
    radius: float = 0.0
    dimensions: int = 2
    scenes: int = 40
    frames: int = 160

    def __post_init__(self) -> None:
        least = {
            "stride": 1,
            "stretches": 0,
            "radius": 0,
            "scenes": 2,
            "frames": WINDOW,
        }
        for name, limit in least.items():
            if not limit <= (value := getattr(self, name)) < np.inf:
                raise UserError(
                    f"data.{name} is {value}, but must be at least {limit}."
                )
        if self.dimensions not in (2, 3):
            raise UserError(f"data.dimensions is {self.dimensions}. Use 2 or 3.")


@dataclasses.dataclass(frozen=True)
class Data:
    train: list[Scene]
    held_out: list[Scene]
    metadata: dict[str, Any]

    @property
    def scenes(self) -> list[Scene]:
        return self.train + self.held_out

    @property
    def particles(self) -> int:
        """In the largest scene."""
        return max(len(scene.types) for scene in self.scenes)

    def measure(self) -> World:
        # DeepMind's sets of water have 6 types, and all others 9.
        highest = max(int(scene.types.max()) for scene in self.scenes)
        is_water = highest < 6 and self.metadata["kinematic_types"].tolist() == [3]
        type_count = 6 if is_water else max(highest + 1, 9)
        return describe_world(self.metadata, self.train, type_count)

    def check_suits(self, world: World) -> None:
        """Refuses data of another world than that of a model which is trained further."""
        for scene in self.scenes:
            world.check_holds(scene.positions.shape[-1], scene.types, scene.name)
        known = {
            "bounds": np.transpose([world.box.lower, world.box.upper]),
            PERIODIC: world.box.periodic,
            "kinematic_types": world.kinematic_types,
            RADIUS: world.radius,
        }
        if name := _first_conflict(self.metadata, known):
            raise UserError(
                f"The data has {name} {np.asarray(self.metadata[name]).tolist()}, but the "
                f"model was trained with {np.asarray(known[name]).tolist()}."
            )

    def __str__(self) -> str:
        train, held_out = (
            f"{len(scenes):,} scene(s) of {sum(map(len, scenes)):,} frames"
            for scenes in (self.train, self.held_out)
        )
        ends = b"".join(x.positions[len(x) - 1].tobytes() for x in self.scenes)
        return (
            f"{train} to train on and {held_out} held out, with up to {self.particles:,} "
            f"particles (checksum {zlib.crc32(ends):08x})"
        )


def load_data(options: DataOptions) -> Data:
    path = options.path or simulated_fluid(
        options.dimensions, options.scenes, options.frames
    )
    files = _split_files(path, options.eval_path)
    if files[1] and options.stretches:
        raise UserError(f"{files[1][0]} is held out, so leave data.stretches unset.")
    train, held_out = (
        [x for f in part for x in read_file(f, WINDOW)] for part in files
    )
    axes = train[0].positions.shape[-1]
    for scene in train + held_out:
        if scene.positions.shape[-1] != axes:
            raise UserError(f"{scene.name} is not {axes}-D, as {train[0].name} is.")
    metadata = read_metadata(first := files[0][0], axes)
    described = [
        x for x in files[0] + files[1] if x.with_name("metadata.json").exists()
    ]
    for file in {x.parent: x for x in described if x.parent != first.parent}.values():
        if name := _first_conflict(metadata, read_metadata(file, axes)):
            raise UserError(f"The metadata of {first} and {file} differ in {name}.")
    if options.radius:
        metadata[RADIUS] = options.radius
    if not held_out:
        train, held_out = hold_out(train, options.stretches)
    kinematic_types = tuple(map(int, metadata["kinematic_types"]))
    for scenes in (train, held_out):
        if not any(is_free(x.types, kinematic_types).any() for x in scenes):
            raise UserError(
                f"{scenes[0].name} has only walls, of types {list(kinematic_types)}. If "
                "that is wrong, give kinematic_types in metadata.json."
            )
    return Data(train, held_out, metadata)


def _split_files(path: str | Path, eval_path: str) -> tuple[list[Path], list[Path]]:
    """Those to train on and to hold out. `valid` and `test` count beside `train` alone."""

    def named(files: list[Path], split: str) -> list[Path]:
        return [x for x in files if _split_of(x).startswith(split)]

    def held(files: list[Path]) -> list[Path]:
        return named(files, "val") or named(files, "test")

    files = find_files(path)
    is_split = bool(named(files, "train") and held(files))
    train, held_out = (named(files, "train"), held(files)) if is_split else (files, [])
    if eval_path and (others := find_files(eval_path)) != files:
        held_out = (named(others, "train") and held(others)) or others
        train = [x for x in train if not any(map(x.samefile, held_out))]
    if not train:
        raise UserError(f"data.eval_path leaves nothing of {path} to train on.")
    if held_out:
        logger.info(
            f"Training on {len(train)} of {len(files)} file(s), and holding out "
            f"{held_out[0]}{f' and {len(held_out) - 1} more' * (len(held_out) > 1)}"
        )
    return train, held_out


def _split_of(file: Path) -> str:
    """A word of its name, as in `water_valid_1.npz`, or else its folder's whole name."""
    words = [*re.findall("[a-z]+", file.stem.lower()), file.parent.name.lower()]
    return next((word for word in words if word in _SPLITS), "")


def _first_conflict(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    for name in ("bounds", PERIODIC, "kinematic_types", RADIUS):
        if (
            name in ours
            and name in theirs
            and not np.array_equal(ours[name], theirs[name])
        ):
            return name
    return None
