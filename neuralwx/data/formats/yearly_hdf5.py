"""PhysicsNeMo's and Makani's HDF5 files: a year each, described by a `data.json`."""

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.conventions import Contents
from neuralwx.data.formats.stacks import StoredChannel, split_names, unstack
from neuralwx.errors import UserError

_AXES = ("time", "channel", "latitude", "longitude")
_DESCRIPTIONS = ("data.json", "metadata/data.json", "metadata.json")


def open_yearly_hdf5(
    path: str, source: str, rename: Mapping[str, str]
) -> Contents | None:
    """None for HDF5 of another kind. What a file says of itself goes before data.json."""
    path = os.path.abspath(path)
    description = _description(path)
    key = str(description.get("h5_path", "fields"))
    given = description.get("coords") or description.get("coord") or {}
    with h5py.File(path, "r") as file:
        if not isinstance(array := file.get(key), h5py.Dataset):
            if "h5_path" in description and "_NCProperties" not in file.attrs:
                raise UserError(
                    f"{source} has no array {key!r}, the h5_path of its description; "
                    f"it has {', '.join(file)}."
                )
            return None
        shape, dtype, chunks = array.shape, array.dtype, array.chunks
        labels: dict = {
            name: file[name][...] if name in file else given.get(name)
            for name in ("channel", "lat", "lon")
        }
        seconds = file["timestamp"][...] if "timestamp" in file else None
    stated = [x[:3] for x in description.get("dims", _AXES)]
    if len(shape) != 4 or stated != [axis[:3] for axis in _AXES] or dtype.kind != "f":
        raise UserError(
            f"{source} has {key} that are not floats by time, channel, lat and lon."
        )
    for (name, values), size in zip(labels.items(), shape[1:], strict=True):
        if values is None:
            raise UserError(
                f"{source} does not label its {name} axis; put a data.json beside it with "
                "dhours, and with channel, lat and lon under coords."
            )
        if len(values) != size:
            raise UserError(
                f"{source} has {size} entries on its {name} axis, but its description "
                f"lists {len(values)}."
            )
        if name != "channel" and np.asarray(values).dtype.kind not in "fiu":
            raise UserError(
                f"{source} is described with a {name} that is not a number."
            )
    notes: list[str] = []
    if seconds is None:
        times = _times_of_year(path, source, description.get("dhours"), shape[0])
        notes.append(f"time: every {description['dhours']} h from the file's 1 January")
    else:
        times = np.round(seconds).astype(np.int64).astype("datetime64[s]")
    names = [x.decode() if isinstance(x, bytes) else str(x) for x in labels["channel"]]
    channels = [
        StoredChannel(position, *channel)
        for position, channel in enumerate(split_names(names, rename, notes))
    ]
    files = xr.backends.CachingFileManager(h5py.File, path, mode="r")
    read = functools.partial(_read, files, key)
    stack = lazy.from_reader(
        dict(zip(_AXES, shape, strict=True)),
        np.promote_types(dtype, np.float32),
        read,
        {},
    )
    coords = {"time": times, "latitude": labels["lat"], "longitude": labels["lon"]}
    parts = unstack(stack, channels, coords, chunks[0] if chunks else 1)
    return Contents(source, parts, notes, frozenset({"tp"}))


def description_path(path: str) -> Path | None:
    """The description in the file's folder, or in the one above `train` and `test`."""
    folders = Path(path).absolute().parents[:2]
    options = (folder / name for folder in folders for name in _DESCRIPTIONS)
    return next((option for option in options if option.is_file()), None)


def _description(path: str) -> dict:
    if (found := description_path(path)) is None:
        return {}
    try:
        return dict(json.loads(found.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{found} is not a JSON object ({error}).") from error


def _times_of_year(path: str, source: str, hours: object, count: int) -> np.ndarray:
    years = re.findall(r"(?<!\d)[12]\d{3}(?!\d)", Path(path).stem)
    if len(years) != 1:
        raise UserError(f"{source} has no times; name it for its year, as in 2018.h5.")
    if not isinstance(hours, int | float) or not hours > 0:
        raise UserError(
            f"{source} has no times; give data.json a number of hours as dhours."
        )
    year = np.datetime64(years[0])
    times = year + np.arange(count) * np.timedelta64(round(hours * 3600), "s")
    if count and times[-1] >= year + np.timedelta64(1, "Y"):
        raise UserError(
            f"{source} has {count} times, more than a year holds at dhours={hours}; "
            "correct data.json."
        )
    return times


def _read(
    files: xr.backends.CachingFileManager, name: str, key: lazy.Key
) -> np.ndarray:
    with files.acquire_context() as file:
        array = file[name]
        times = np.arange(array.shape[0])[key[0]]
        wanted, order = np.unique(
            np.arange(array.shape[1])[key[1]], return_inverse=True
        )
        frames = []
        for time in times:
            maps = array[time, lazy.as_slice(wanted)]
            # HDF5 reads what was never written as zeros, which no whole state is.
            if not maps[0].any() and not array[time].any():
                maps[:] = np.nan
            frames.append(lazy.crop(maps, key)[lazy.as_slice(order)])
    return np.stack(frames)
