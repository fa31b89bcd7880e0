"""Writes datasets so that a path holds a whole result or none."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorstore
import xarray as xr

from neuralwx.data.stores import ZARR_MARKERS
from neuralwx.errors import UserError

# A chunk holds one entry of each of these axes, and the whole of any other.
_FRAME_AXES = ("time", "number", "prediction_timedelta")


def check_output(
    path: str | os.PathLike, overwrite: bool, suffixes: Sequence[str] = (".zarr", ".nc")
) -> None:
    """Raises now what `save_dataset` would raise after the work is done."""
    if "://" in os.fspath(path):
        raise UserError(f"Cannot write to the URL {path}; give a local path.")
    path = Path(path).expanduser()
    if path.suffix not in suffixes:
        raise UserError(f"The output {path} must end in {' or '.join(suffixes)}.")
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists; choose another path or pass --overwrite.")
    try:
        if path.is_dir() and any(path.iterdir()) and not _is_store(path):
            raise UserError(
                f"{path} is a folder but not a Zarr store, so it is not overwritten; "
                "choose another path."
            )
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def check_not_an_input(path: str | os.PathLike, files: Iterable[str]) -> None:
    target = Path(path).expanduser().resolve()
    if any(Path(file).is_relative_to(target) for file in files):
        raise UserError(f"{path} is among the inputs; choose another --out.")


def save_dataset(
    dataset: xr.Dataset, path: str | os.PathLike, *, overwrite: bool = False
) -> None:
    """Writes float32 fields to NetCDF (.nc) or a consolidated Zarr store (.zarr).

    A Zarr chunk holds all levels of one time, member and lead.
    """
    dataset = dataset.drop_encoding()
    encoding: dict = {
        name: {"dtype": np.float32} if field.dtype.kind == "f" else {}
        for name, field in dataset.data_vars.items()
    }
    with replacing(path, overwrite=overwrite) as draft:
        if draft.suffix == ".nc":
            dataset.to_netcdf(draft, engine="netcdf4", encoding=encoding)
            return
        for name, field in dataset.data_vars.items():
            encoding[name]["chunks"] = frame_chunks(field)
        # Consolidated metadata is outside Zarr 3's specification, and warns there.
        # Chunks of zeros are written too, since an unwritten chunk reads as NaN.
        dataset.to_zarr(
            draft,
            zarr_format=2,
            consolidated=True,
            encoding=encoding,
            write_empty_chunks=True,
            align_chunks=True,
        )


def frame_chunks(field: xr.DataArray) -> tuple[int, ...]:
    return tuple(1 if x in _FRAME_AXES else size for x, size in field.sizes.items())


def open_to_write(array: Path) -> tensorstore.TensorStore:
    """An array of a Zarr 2 store. Each chunk is put in place whole, even one of NaN."""
    spec = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": f"{array}/"},
        "store_data_equal_to_fill_value": True,
    }
    return tensorstore.open(spec, open=True).result()


@contextlib.contextmanager
def replacing(path: str | os.PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Gives a hidden path to write, which becomes `path` if the block succeeds."""
    check_output(path, overwrite)
    target = Path(path).expanduser().resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
        try:
            draft = folder / f"new{Path(path).suffix}"
            yield draft
            publish(draft, path, overwrite)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def publish(draft: Path, path: str | os.PathLike, overwrite: bool) -> None:
    """Renames `draft` to `path`. What was there may be left beside the draft."""
    # Another process may have taken the path while this one was writing.
    check_output(path, overwrite, [draft.suffix])
    target, aside = Path(path).expanduser().resolve(), draft.with_name("old")
    # Only a file can replace a file in one step.
    try:
        if target.exists() and (target.is_dir() or draft.is_dir()):
            target.rename(aside)
        draft.replace(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)


def _is_store(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ZARR_MARKERS)
