"""Scenes from TFRecord, HDF5 and `.npz` files, which are told apart by their content."""

import hashlib
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
import h5py
import numpy as np

from neuralwx import UserError
from neuralwx.cache import cache_directory, storing
from neuralwx.data.paths import cause_of, expand, kind_of
from neuralwx.data.stores import storage_options

from . import tfrecords
from .scenes import Scene, checked_scene
from .world import GIVEN

_SUFFIXES = (".tfrecord", ".tfrecords", ".h5", ".hdf5", ".npz")
# h5py raises the last two for a damaged index.
_DAMAGE = (OSError, EOFError, zipfile.error, zlib.error, KeyError, RuntimeError)
_LARGEST_UNPACKED = 2**32  # bytes

logger = logging.getLogger("neuralwx.particles")


def read_scenes(
    paths: str | os.PathLike[str], least_frames: int = GIVEN
) -> list[Scene]:
    """Of the files that `paths` names: files, folders or globs, with commas between."""
    return [x for file in find_files(paths) for x in read_file(file, least_frames)]


def find_files(paths: str | os.PathLike[str]) -> list[Path]:
    files = []
    for name in expand(paths):
        path = _local_copy(name) if "://" in name else Path(name)
        if not path.is_dir():
            files += [path] * (path.name != "metadata.json")
            continue
        found = (x for x in path.glob("[!.]*") if x.suffix.lower() in _SUFFIXES)
        # A set that has been converted lies beside its original.
        files += {x.stem: x for x in sorted(found, key=_natural_order)}.values()
    if not files:
        raise UserError(f"{paths} has no .tfrecord, .h5 or .npz file.")
    return list({file.resolve(): file for file in files}.values())


def _local_copy(url: str) -> Path:
    """Of a file or a folder, with its metadata. A file is fetched again once it changes."""
    folder = url.rpartition("/")[0] if url.lower().endswith(_SUFFIXES) else url
    name = url.removeprefix(folder).lstrip("/")
    digest = hashlib.sha256(folder.rstrip("/").encode()).hexdigest()[:16]
    copy = cache_directory() / "particles" / digest / folder.rstrip("/").split("/")[-1]
    try:
        filesystem, root = fsspec.url_to_fs(folder, **storage_options(url) or {})
        listed = [name] if name else filesystem.ls(root, detail=False)
        names = {Path(x).name for x in listed if x.lower().endswith(_SUFFIXES)}
        names |= {x for x in ["metadata.json"] if filesystem.exists(f"{root}/{x}")}
        for each in names:
            stamp, version = copy / f".{each}", filesystem.ukey(f"{root}/{each}")
            if not (stamp.exists() and stamp.read_text() == version):
                logger.info(f"Fetching {folder}/{each}")
                with storing(copy / each) as draft:
                    filesystem.get_file(f"{root}/{each}", str(draft))
                stamp.write_text(version)
    except Exception as error:  # Those of gcsfs and aiohttp are no `OSError`.
        raise UserError(f"Cannot read {url} ({cause_of(error)}).") from error
    if not name:  # Those that the folder no longer has.
        for gone in {x for x in copy.glob("[!.]*") if x.name not in names}:
            gone.with_name(f".{gone.name}").unlink(missing_ok=True)
            gone.unlink()
    return copy / name


def read_file(path: Path, least_frames: int) -> list[Scene]:
    try:
        scenes = [
            checked_scene(positions, types, name, least_frames)
            for name, positions, types in _trajectories(path)
        ]
    except _DAMAGE as error:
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


def _hdf5_arrays(path: Path) -> dict[str, Any]:
    """They stay on disk, unless each window would unpack a chunk of many frames."""
    file, names = h5py.File(path), list[str]()
    file.visit(names.append)
    arrays = {name: x for name in names if isinstance(x := file[name], h5py.Dataset)}
    fits = sum(x.nbytes for x in arrays.values()) <= _LARGEST_UNPACKED
    return {k: x[...] if fits and x.compression else x for k, x in arrays.items()}


def _paired(arrays: Mapping[str, Any], path: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each `position` with the `particle_type` of the same prefix, or else type 0."""
    matches = (re.fullmatch("(.*)positions?", name) for name in arrays)
    prefixes = {match[1]: match[0] for match in matches if match}
    for prefix in sorted(prefixes, key=_natural_order):
        # `next_position` beside `position` is no scene of its own.
        if prefix[: prefix.rfind("/") + 1] in prefixes.keys() - {prefix}:
            continue
        names = (prefix + x + s for x in ("particle_type", "type") for s in ("", "s"))
        types = next((arrays[x] for x in names if x in arrays), 0)
        yield f"{path} ({prefixes[prefix]})", arrays[prefixes[prefix]], types


def _natural_order(name: object) -> str:
    """Puts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
