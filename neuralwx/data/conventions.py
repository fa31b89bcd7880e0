"""Puts one file's contents into the library's names, units and axes, lazily."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.axes import in_order, name_axes, renamed, split_by_axes
from neuralwx.data.channels import STORED_LEVELS
from neuralwx.data.coordinates import sort_axes
from neuralwx.data.identification import KEPT_NAME, choose_names, is_forecast
from neuralwx.data.names import QUANTITIES, identify, implied_units
from neuralwx.data.units import conversion
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Contents:
    """What a file holds, as it is stored.

    Attributes:
      source: what messages call the file.
      parts: its variables, grouped so that each group shares its axes.
      notes: each conversion made so far.
      unsure: variables whose name does not say enough, and which therefore keep it.
    """

    source: str
    parts: Sequence[xr.Dataset]
    notes: list[str] = dataclasses.field(default_factory=list)
    unsure: frozenset[str] = frozenset()


def standardize(contents: Contents, rename: Mapping[str, str]) -> list[xr.Dataset]:
    """The parts in the conventions, ready to be merged.

    Variables have ERA5's long names and SI units. Axes ascend, in the order time,
    number, prediction_timedelta, level (hPa), latitude, longitude (in [0, 360)).
    Static fields have no time axis. One member, or a lead of zero, stays a scalar.
    """
    source, notes = contents.source, contents.notes
    parts = [
        sort_axes(name_axes(piece, source, notes), source, notes)
        for part in contents.parts
        for piece in split_by_axes(_as_asked(part, rename, contents))
    ]
    parts = [part for x in parts if len(part := _only_fields(x, contents))]
    if not parts:
        raise UserError(f"{source} has no variable on its latitudes and longitudes.")
    names = choose_names(parts, contents.unsure, notes)
    originals = {new: old for old, new in rename.items()}
    return [
        _convert(part, own, originals, contents)
        for part, own in zip(parts, names, strict=True)
    ]


def _as_asked(
    dataset: xr.Dataset, rename: Mapping[str, str], contents: Contents
) -> xr.Dataset:
    present = {*dataset.variables, *dataset.dims}
    names: dict = {old: new for old, new in rename.items() if old in present}
    after = [names.get(name, name) for name in dataset.variables]
    for old, new in names.items():
        if after.count(new) > 1:
            raise UserError(
                f"Renaming {old} gives {contents.source} two variables called {new}; "
                "rename the other one too."
            )
        contents.notes.append(f"{old}: renamed to {new}, as asked")
    return renamed(dataset, names) if names else dataset


def _convert(
    dataset: xr.Dataset,
    names: Mapping[str, str],
    originals: Mapping[str, str],
    contents: Contents,
) -> xr.Dataset:
    kinds = {
        name: QUANTITIES[name].kind for name in names.values() if name in QUANTITIES
    }
    # A scalar level is that of an unknown variable, unless the file mixes kinds.
    unknown_kind = "surface" if "surface" in kinds.values() else "upper_air"
    scalars = [axis for axis, x in dataset.coords.variables.items() if not x.ndim]
    kept = ["number"] if is_forecast(dataset) else ["number", "prediction_timedelta"]
    promoted = [
        x
        for x in ("time", "prediction_timedelta", "level")
        if x in scalars and x not in kept
    ]

    fields = {}
    for stored, name in names.items():
        field = dataset.variables[stored].copy(deep=False)
        chunk = lazy.times_per_chunk(field)
        if name != stored:
            contents.notes.append(f"{stored}: is {name}")
        if "expver" in field.dims:
            # Final and preliminary ERA5, each NaN at the times that the other has.
            order = np.argsort(dataset["expver"].values)
            field = lazy.first_valid([field.isel(expver=i) for i in order])
            contents.notes.append(
                "expver: merged, final values before preliminary ones"
            )
        kind = kinds.get(name, unknown_kind)
        if kind == "static":
            if "time" in field.dims:
                contents.notes.append(f"{name}: is static; dropped its time axis")
            field = _without_time(field)
        else:
            for axis in promoted:
                if axis != "level" or kind == "upper_air":
                    field = lazy.add_axis(field, axis)
        field = _in_si_units(
            field, name, originals.get(stored, stored), stored, contents
        )
        if name not in QUANTITIES and identify(name):
            field.attrs = {**field.attrs, KEPT_NAME: name}
        field = lazy.transpose(field, in_order(field.dims))
        fields[name] = lazy.with_times_per_chunk(field, chunk)

    used = {axis for field in fields.values() for axis in field.dims}
    coords: dict = {
        axis: (axis, np.atleast_1d(coordinate.values), coordinate.attrs)
        for axis, coordinate in dataset.coords.variables.items()
        if axis in used
    }
    coords |= {axis: dataset.variables[axis].values for axis in kept if axis in scalars}
    return xr.Dataset(fields, coords, dataset.attrs)


def _only_fields(dataset: xr.Dataset, contents: Contents) -> xr.Dataset:
    """Leaves out what is not a map of numbers, such as cell bounds and labels."""
    others = [
        str(name)
        for name, variable in dataset.data_vars.variables.items()
        if not {"latitude", "longitude"} <= set(variable.dims)
        or variable.dtype.kind not in "fiub"
    ]
    if named := [name for name in others if not name.endswith(("bnds", "bounds"))]:
        contents.notes.append(f"{', '.join(named)}: left out (not fields)")
        logger.info("%s: left out %s (not fields).", contents.source, ", ".join(named))
    return dataset.drop_vars(others)


def _without_time(field: xr.Variable) -> xr.Variable:
    repeats = [
        axis for axis in ("number", "prediction_timedelta") if axis in field.dims
    ]
    field = field.isel(dict.fromkeys(repeats, 0))
    if "time" not in field.dims:
        return field
    # ARCO's time axis runs decades beyond its data at both ends.
    count = field.sizes["time"]
    times = sorted({0, count // 2, count - 1})
    return lazy.first_valid([field.isel(time=time) for time in times])


def _in_si_units(
    field: xr.Variable, name: str, original: str, stored: str, contents: Contents
) -> xr.Variable:
    """`original` is the file's name for the field, and `stored` that after `rename`."""
    if name not in QUANTITIES or (target := QUANTITIES[name].units) is None:
        return field
    units = str(field.attrs.get("units") or "").strip()
    if not units:
        units = implied_units(stored) or implied_units(original) or target
        contents.notes.append(f"{name}: has no units; taken to be in {units}")
    factors = conversion(units, target)
    if factors is None:
        raise UserError(
            f"{contents.source} has {original} in {units!r}, which cannot be converted "
            f"to {target!r}, the units of {name}; convert or rename the variable."
        )
    if factors != (1.0, 0.0):
        contents.notes.append(f"{name}: converted from {units} to {target}")
        dtype = np.promote_types(field.dtype, np.float32)
        field = lazy.pointwise(functools.partial(_affine, *factors), field, dtype=dtype)
        # The others describe the values as they were stored.
        field.attrs = {k: v for k, v in field.attrs.items() if k == STORED_LEVELS}
    field.attrs = {**field.attrs, "units": target}
    return field


def _affine(scale: float, offset: float, values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) * scale + offset
