"""Stores of anemoi-datasets: one array of dates, variables, members and points."""

import functools
import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorstore
import xarray as xr
import zarr

from neuralwx.data import lazy, stores
from neuralwx.data.conventions import Contents
from neuralwx.data.formats.stacks import StoredChannel, split_names, unstack
from neuralwx.data.names import identify
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)


def is_anemoi(group: zarr.Group) -> bool:
    return bool({"variables", "name_to_index"} & set(group.attrs)) and all(
        name in group for name in ("data", "dates", "latitudes", "longitudes")
    )


def open_anemoi(
    path: str,
    source: str,
    group: zarr.Group,
    context: tensorstore.Context,
    rename: Mapping[str, str],
) -> Contents:
    array = group["data"]
    if not isinstance(array, zarr.Array) or array.ndim != 4:
        raise UserError(
            f"{source} is an anemoi store of tables or trajectories, not of maps."
        )
    latitudes, longitudes, dates = (
        np.asarray(group[name]) for name in ("latitudes", "longitudes", "dates")
    )
    coords: dict = _grid(latitudes, longitudes, source)
    points = stores.open_shared_array(
        path, array, ("time", "channel", "number", "point"), context
    )
    shape = len(coords["latitude"]), len(coords["longitude"])
    sizes = {axis: points.sizes[axis] for axis in points.dims[:3]}
    stack = lazy.from_reader(
        sizes | dict(zip(coords, shape, strict=True)),
        points.dtype,
        functools.partial(_read, points, shape),
        {},
    )
    if stack.sizes["number"] == 1:
        stack = stack.isel(number=0)
    else:
        coords["number"] = np.arange(stack.sizes["number"])

    attributes: dict = dict(group.attrs)
    notes: list[str] = []
    missing = np.array(attributes.get("missing_dates") or [], dates.dtype)
    present = np.flatnonzero(~np.isin(dates, missing))
    if len(present) < len(dates):
        notes.append("time: left out the dates that the store lists as missing")
    coords["time"] = dates[present]
    channels = _channels(attributes, rename, source, notes)
    stack = stack.isel(time=lazy.as_slice(present))
    parts = unstack(stack, channels, coords, array.chunks[0])
    return Contents(source, parts, notes, frozenset({"tp"}))


def _grid(latitudes: np.ndarray, longitudes: np.ndarray, source: str) -> dict:
    columns = int(np.argmax(latitudes != latitudes[0])) or len(latitudes)
    if not len(latitudes) % columns:
        rows, meridians = (x.reshape(-1, columns) for x in (latitudes, longitudes))
        if np.allclose(rows, rows[:, :1]) and np.allclose(meridians, meridians[:1]):
            return {"latitude": rows[:, 0], "longitude": meridians[0]}
    raise UserError(
        f"{source} is on a reduced, projected or unstructured grid; build it on a "
        "regular one, as with 'grid: [1, 1]' in its recipe."
    )


def _read(points: xr.Variable, shape: tuple[int, int], key: lazy.Key) -> np.ndarray:
    values = points[key[:3]].values
    return lazy.crop(values.reshape(*values.shape[:3], *shape), key)


def _channels(
    attributes: dict, rename: Mapping[str, str], source: str, notes: list[str]
) -> list[StoredChannel]:
    index = attributes.get("name_to_index", {})
    names = attributes.get("variables") or sorted(index, key=index.get)
    requested = (attributes.get("data_request") or {}).get("param_level") or {}
    on_model_levels = {f"{name}_{level}" for name, level in requested.get("ml", [])}
    channels, left_out = [], []
    for position, (variable, level) in enumerate(split_names(names, rename, notes)):
        name = names[position]
        details = (attributes.get("variables_metadata") or {}).get(name, {})
        mars = details.get("mars", {})
        if mars.get("levtype") == "ml" or name in on_model_levels:
            left_out.append(name)
            continue
        if name not in rename:
            if mars.get("levtype") == "pl" and mars.get("levelist"):
                level = float(mars["levelist"])
                variable = name.removesuffix(f"_{mars['levelist']}")
            elif mars.get("levtype"):
                variable, level = name, None
            if name in ("tp", "tisr") and (hours := _hours(details.get("period"))):
                variable = f"{name}_{hours:g}hr"
        constant = bool(details.get("constant_in_time")) and not identify(variable)
        channels.append(
            StoredChannel(position, variable, level, details.get("units"), constant)
        )
    if left_out:
        if not any(identify(channel.variable) for channel in channels):
            raise UserError(
                f"{source} is on model levels; build it on pressure levels."
            )
        notes.append(f"{len(left_out)} fields on model levels: left out")
        logger.warning(f"{source}: left out {len(left_out)} fields on model levels.")
    return channels


def _hours(period: list | None) -> float | None:
    """The length of an accumulation, whose ends are hours or text such as '6h'."""
    if not period:
        return None
    first, last = (
        pd.Timedelta(
            f"{end}h" if str(end).lstrip("-").isdigit() else str(end).replace("d", "D")
        )
        for end in period
    )
    return (last - first) / pd.Timedelta("1h")
