"""The files that a user's paths name, and what kind each is."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import fsspec

from neuralwx.data import stores
from neuralwx.errors import UserError

_PATIENCE_SECONDS = 8
_DRAFTS = {"prepare": "preparing", "forecast": "forecasting"}
_SIGNATURES = {b"CDF": "classic", b"\x89HDF": "hdf5", b"GRIB": "grib", b"PK": "zip"}
HDF5_SUFFIXES = (".h5", ".hdf5", ".h5v")
_GRIB_SUFFIXES = (".grib", ".grib1", ".grib2", ".grb", ".grb1", ".grb2")
FILE_SUFFIXES = (".nc", ".nc4", ".zip", *HDF5_SUFFIXES, *_GRIB_SUFFIXES)


def expand(paths: str | os.PathLike | Sequence[str | os.PathLike]) -> list[str]:
    """The files and stores that `paths` names, each once."""
    found: dict[str, str] = {}
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        text = os.fspath(entry)
        patterns = [text] if os.path.exists(text) else text.split(",")
        for pattern in filter(None, map(str.strip, patterns)):
            for path in _matches(pattern.removeprefix("file://")):
                found.setdefault(
                    path if "://" in path else os.path.realpath(path), path
                )
    if not found:
        raise UserError("No data was given; name a file, a folder or a store.")
    return list(found.values())


def _matches(pattern: str) -> list[str]:
    if "://" not in pattern:
        pattern = os.path.expanduser(pattern)
        if os.path.exists(pattern):
            return [pattern]
        if not glob.has_magic(pattern):
            for command in _DRAFTS:
                if draft_of(pattern, command).exists():
                    raise UserError(
                        f"{pattern} is half written; run the same {command} again to "
                        "finish it."
                    )
            raise UserError(f"{pattern} does not exist.")
        # Other programs leave indexes beside GRIB files.
        matches = [
            x for x in glob.glob(pattern, recursive=True) if not x.endswith(".idx")
        ]
    elif "*" in pattern:
        options = stores.storage_options(pattern) or {}
        try:
            filesystem, path = fsspec.url_to_fs(pattern, **options)
            matches = list(map(filesystem.unstrip_protocol, filesystem.glob(path)))
        except Exception as error:
            raise UserError(f"Cannot list {pattern} ({cause_of(error)}).") from error
    else:
        return [pattern]
    if not matches:
        raise UserError(f"No file matches {pattern}.")
    return sorted(matches)


def kind_of(path: str | os.PathLike) -> str | None:
    """By content, since the Climate Data Store sends zips under any name."""
    if os.path.isdir(path):
        marked = any(Path(path, marker).exists() for marker in stores.ZARR_MARKERS)
        return "zarr" if marked else "folder"
    with open(path, "rb") as file:
        head = file.read(1024)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    # A bulletin has a heading before its first message.
    return "grib" if re.search(rb"GRIB...[\x01\x02]", head, re.DOTALL) else None


def data_files(folder: str | os.PathLike, depth: int = 2) -> Iterator[Path]:
    """The data in a folder and in those up to `depth` below it.

    A file with the suffix of data counts whatever it holds, so that a failed download
    is refused and not passed over.
    """
    for path in sorted(Path(folder).iterdir()):
        if path.name.startswith((".", "__MACOSX")) or not (
            path.is_file() or path.is_dir()
        ):
            continue
        kind = kind_of(path)
        if kind == "folder" and path.suffix != ".zarr":
            yield from data_files(path, depth - 1) if depth else ()
        elif path.suffix.lower() in FILE_SUFFIXES or kind not in (None, "zip"):
            yield path


def fingerprint(path: str | os.PathLike) -> str:
    """Text that changes when a file does, or any file in a folder."""
    if "://" in os.fspath(path):
        return os.fspath(path)
    return f"{os.path.realpath(path)} {digest(path)}"


def digest(path: str | os.PathLike) -> int:
    """Of the names, sizes and modification times at and below `path`, wherever it is."""
    if not os.path.isdir(path):
        return _digest("", os.stat(path))
    with os.scandir(str(os.fspath(path))) as entries:
        return sum(
            _hash(f"{entry.name} {digest(entry)}")
            if entry.is_dir(follow_symlinks=False)
            else _digest(entry.name, entry.stat())
            for entry in entries
        )


def _digest(name: str, status: os.stat_result) -> int:
    return _hash(f"{name} {status.st_size} {status.st_mtime_ns}")


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:8])


def draft_of(out: str | os.PathLike, command: str = "prepare") -> Path:
    """The hidden folder in which that command builds its output."""
    out = Path(out).expanduser().resolve()
    return out.parent / f".{out.name}.{_DRAFTS[command]}"


def check_reachable(url: str) -> None:
    """The libraries below would try again for minutes."""
    filesystem, path = fsspec.url_to_fs(url, **stores.storage_options(url) or {})
    deadline = {"timeout": _PATIENCE_SECONDS} if filesystem.async_impl else {}
    try:
        filesystem.cat_file(f"{path.rstrip('/')}/.zgroup", **deadline)
    except FileNotFoundError:
        pass  # The server has answered, and the store may be of version 3.
    except (OSError, TimeoutError, fsspec.FSTimeoutError) as error:
        raise UserError(
            f"Cannot reach {url} ({cause_of(error)}). Check the network, or give a local "
            "copy as the path."
        ) from error


def cause_of(error: Exception) -> str:
    """The first line of a library's message, less TensorStore's trailing details."""
    lines = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
    return lines.strip().split("\n")[0].rstrip(".")[:300] or type(error).__name__
