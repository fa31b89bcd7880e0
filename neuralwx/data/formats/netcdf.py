"""NetCDF 3 and 4."""

import functools
import os
import re

import netCDF4
import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.conventions import Contents
from neuralwx.errors import UserError

# What the NetCDF library gives for floats that were never written.
_DEFAULT_FILL = 9.969209968386869e36


def open_netcdf(path: str, source: str, classic: bool) -> Contents:
    dataset = xr.open_dataset(
        os.path.abspath(path),
        engine="netcdf4",
        cache=False,
        decode_timedelta=False,
        create_default_indexes=False,
    )
    if classic and _is_cut_short(path, dataset):
        raise UserError(f"{source} is cut short; download or write it again.")
    contents = Contents(source, [])
    fields = {}
    for name, field in dataset.data_vars.variables.items():
        if field.ndim < 2:
            continue
        if "scale_factor" in field.encoding:
            contents.notes.append(f"{name}: unpacked from {field.encoding['dtype']}")
        elif field.dtype.kind == "f" and "_FillValue" not in field.encoding:
            mask = functools.partial(_masked, field.dtype.type(_DEFAULT_FILL))
            fields[name] = lazy.pointwise(mask, field, dtype=field.dtype)
            fields[name].encoding = field.encoding
    contents.parts = _by_level(dataset.assign(fields) if fields else dataset)
    return contents


def _is_cut_short(path: str, dataset: xr.Dataset) -> bool:
    """The NetCDF library reads a classic file's lost end as zeros, but not from memory."""
    try:
        with netCDF4.Dataset("mapped", memory=np.memmap(path, mode="r").data) as file:
            for variable in file.variables.values():
                variable[(slice(-1, None),) * variable.ndim]
    except PermissionError:  # Only a few kB follow the header, and opening reads on.
        return os.path.getsize(path) < sum(
            variable.size * np.dtype(variable.encoding["dtype"]).itemsize
            for variable in dataset.variables.values()
        )
    except RuntimeError:
        return True
    return False


def _masked(fill: np.floating, values: np.ndarray) -> np.ndarray:
    unwritten = values == fill
    return np.where(unwritten, np.nan, values) if unwritten.any() else values


def _by_level(dataset: xr.Dataset) -> list[xr.Dataset]:
    """wgrib2 writes a variable for each level, such as `TMP_500mb`."""
    levels: dict[float, dict[str, str]] = {}
    for name in map(str, dataset):
        if match := re.fullmatch(r"([A-Z0-9]+)_(\d+(?:D\d+)?)mb", name):
            levels.setdefault(float(match[2].replace("D", ".")), {})[name] = match[1]
    if not levels:
        return [dataset]
    return [
        dataset.drop_vars([name for names in levels.values() for name in names]),
        *(
            dataset[list(names)]
            .rename(names)
            .assign_coords(level=((), level, {"units": "hPa"}))
            for level, names in levels.items()
        ),
    ]
