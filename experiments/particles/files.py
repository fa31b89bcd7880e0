"""Scenes from TFRecord, HDF5 and `.npz` files, which are told apart by their content."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from neuralwx import UserError
from neuralwx.data.paths import expand, kind_of

from . import tfrecords
from .scenes import Scene, checked_scene
from .world import GIVEN

_SUFFIXES = (".tfrecord", ".tfrecords", ".h5", ".hdf5", ".npz")


def read_scenes(
    paths: str | os.PathLike[str], least_frames: int = GIVEN
) -> list[Scene]:
    """Of the files that `paths` names: files, folders or globs, with commas between."""
    return [x for file in find_files(paths) for x in read_file(file, least_frames)]


def find_files(paths: str | os.PathLike[str]) -> list[Path]:
    if "://" in str(paths).replace("file://", ""):
        raise UserError(f"{paths} is not local. Copy the particle data to a disk.")
    files = []
    for path in map(Path, expand(paths)):
        if not path.is_dir():
            files += [path] * (path.name != "metadata.json")
            continue
        found = (x for x in path.glob("[!.]*") if x.suffix.lower() in _SUFFIXES)
        files += sorted(found, key=_natural_order)
    if not files:
        raise UserError(f"{paths} has no .tfrecord, .h5 or .npz file.")
    return list({file.resolve(): file for file in files}.values())


def read_file(path: Path, least_frames: int) -> list[Scene]:
    try:
        scenes = [
            checked_scene(positions, types, name, least_frames)
            for name, positions, types in _trajectories(path)
        ]
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    if not scenes:
        raise UserError(
            f"{path} has no array named position, of shape (frames, particles, axes)."
        )
    return scenes


def _trajectories(path: Path) -> Iterator[tuple[str, Any, Any]]:
    with path.open("rb") as file:
        head = file.read(16)
    if not head:
        raise UserError(f"{path} is empty.")
    if tfrecords.is_header(head):
        return tfrecords.read_trajectories(path)
    match kind_of(path):
        case "zip":
            return _paired(_npz_arrays(path), path)
        case "hdf5":
            return _paired(_hdf5_arrays(path), path)
    raise UserError(f"{path} is not an uncompressed TFRecord, an HDF5 file or an .npz.")


def _npz_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return {name: np.asarray(x) for name, x in arrays.items()}
    except ValueError as error:
        if "pickle" not in str(error):
            raise OSError(error) from error
        raise UserError(
            f"{path} holds pickled objects, and loading them could run code. If you trust "
            "it, save its contents again as plain arrays position and particle_type."
        ) from None


def _hdf5_arrays(path: Path) -> dict[str, h5py.Dataset]:
    """They stay on disk, and keep the file open."""
    file, names = h5py.File(path), list[str]()
    file.visit(names.append)
    return {name: x for name in names if isinstance(x := file[name], h5py.Dataset)}


def _paired(arrays: Mapping[str, Any], path: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each `position` with the `particle_type` of the same prefix, or else type 0."""
    for name in sorted(arrays, key=_natural_order):
        if match := re.fullmatch("(.*)positions?", name):
            names = (f"{match[1]}particle_type{s}" for s in ("", "s"))
            types = next((arrays[x] for x in names if x in arrays), 0)
            yield f"{path} ({name})", arrays[name], types


def _natural_order(name: object) -> str:
    """Puts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
