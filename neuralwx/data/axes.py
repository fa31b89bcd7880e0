"""Finds a file's axes, by their names and CF attributes, and renames them."""

import re
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import xarray as xr

from neuralwx.data.names import AXES
from neuralwx.errors import UserError

_STARTS = ("forecast_reference_time", "init_time", "initial_time", "reftime")
_HEIGHTS = r"height(_above_ground)?\d*|heightaboveground|level|z?lev"
_MODEL_LEVELS = r"hybrid|sigma|model.?level"
_AXIS_UNITS = {
    "latitude": r"degrees?_?n(orth)?",
    "longitude": r"degrees?_?e(ast)?",
    "level": r"h?pa|mb|mbar|millibars?",
}


def in_order(axes: Iterable[Hashable]) -> list[Hashable]:
    """The axes in the library's order, with any that it does not know first."""
    axes = list(axes)
    return [x for x in axes if x not in AXES] + [x for x in AXES if x in axes]


def renamed(dataset: xr.Dataset, names: Mapping[Hashable, Hashable]) -> xr.Dataset:
    """Renames variables and axes at once, also in what is known of the chunks."""
    variables = {}
    for name, variable in dataset.variables.items():
        variable = variable.to_base_variable()
        chunks = variable.encoding.get("preferred_chunks", {})
        variable.dims = tuple(names.get(axis, axis) for axis in variable.dims)
        variable.encoding["preferred_chunks"] = {
            names.get(axis, axis): size for axis, size in chunks.items()
        }
        variables[names.get(name, name)] = variable
    coords = [names.get(name, name) for name in dataset.coords]
    return xr.Dataset(
        {name: x for name, x in variables.items() if name not in coords},
        xr.Coordinates({name: variables[name] for name in coords}, indexes={}),
        dataset.attrs,
    )


def split_by_axes(dataset: xr.Dataset) -> list[xr.Dataset]:
    """Parts with one time and level axis each: THREDDS has `time1` and `isobaric2`."""
    found = {
        axis: [x for x in _candidates(dataset, axis) if x in dataset.dims]
        for axis in ("time", "level")
    }
    rivals = {name for names in found.values() if len(names) > 1 for name in names}
    if not rivals:
        return [dataset]
    rows = _candidates(dataset, "latitude")[:1]
    plane = {axis for name in rows for axis in dataset.variables[name].dims}
    groups: dict[frozenset, list[Hashable]] = {}
    for name, field in dataset.data_vars.variables.items():
        if plane <= set(field.dims):
            groups.setdefault(frozenset(rivals & set(field.dims)), []).append(name)
    return [dataset[names] for names in groups.values()]


def name_axes(dataset: xr.Dataset, source: str, notes: list[str]) -> xr.Dataset:
    """Renames the axes, and drops other coordinates except a scalar `height` in metres."""
    if "batch" in dataset.dims:
        if dataset.sizes["batch"] != 1:
            raise UserError(
                f"{source} holds a batch of {dataset.sizes['batch']} examples; "
                "choose one with .isel(batch=0)."
            )
        dataset = dataset.isel(batch=0, drop=True)
    dataset, height = _without_height(_with_months_apart(dataset, notes))
    maps = [field for field in dataset.data_vars.variables.values() if field.ndim > 1]
    used = {axis for field in maps for axis in field.dims}
    # A file of surface fields may still describe its model's levels.
    idle = [x for x in _candidates(dataset, "level") if x in set(dataset.dims) - used]
    dataset = dataset.drop_dims(idle)
    found = _find_axes(dataset)
    _check_grid(dataset, found, source)
    _check_vertical(dataset, used | {found.get("level", "")}, source)

    names: dict[Hashable, Hashable] = {}
    for axis, name in found.items():
        names |= dict.fromkeys((name, *dataset.variables[name].dims), axis)
        if name != axis:
            notes.append(f"{name}: is the axis {axis}")
    names |= {x: "number" for x in dataset.dims if x in AXES["number"]}
    if "time" in dataset.dims and "time" not in names and "time" in found:
        dataset = dataset.squeeze("time")
    dataset = dataset.set_coords(list(found.values()))
    dataset = dataset.drop_vars(
        name
        for name in dataset.coords
        if name not in found.values()
        and (name not in dataset.dims or name in names or name in found)
    )
    dataset = renamed(dataset, names)
    for axis in AXES:
        if dataset.sizes.get(axis) == 0:
            raise UserError(f"{source} has an empty {axis} axis.")
        if axis in dataset.dims and axis not in dataset.coords and axis != "number":
            raise UserError(f"{source} has a {axis} axis but no values for it.")
    return dataset if height is None else dataset.assign_coords(height=height)


def _candidates(dataset: xr.Dataset, axis: str) -> list[Hashable]:
    """The variables that could label `axis`, the likeliest first."""
    spelled = {str(name).lower(): name for name in dataset.variables}
    found = [spelled[name] for name in (axis, *AXES[axis]) if name in spelled]
    for name, variable in dataset.variables.items():
        units = str(variable.attrs.get("units")).lower()
        if axis in ("latitude", "longitude"):
            fits = variable.ndim <= 2 and variable.attrs.get("standard_name") == axis
            fits |= variable.ndim == 1 and bool(re.fullmatch(_AXIS_UNITS[axis], units))
        elif axis == "level":
            fits = name in dataset.coords and variable.dims in ((), (name,))
            fits &= bool(re.fullmatch(_AXIS_UNITS[axis], units))
            # Not the reference pressure of a hybrid coordinate.
            fits &= bool(variable.ndim or re.search("pres|isobar", str(name).lower()))
        else:
            fits = axis == "time" and variable.dims == (name,) and _is_dates(variable)
        if fits and name not in found:
            found.append(name)
    return found


def _find_axes(dataset: xr.Dataset) -> dict[str, Hashable]:
    """The variable that labels each axis. A forecast's time is its start."""
    variables = dataset.variables
    options = {
        axis: [x for x in _candidates(dataset, axis) if variables[x].ndim <= 1]
        for axis in AXES
    }
    found = {axis: names[0] for axis, names in options.items() if names}
    # A member or lead that varies along another axis only describes that axis.
    times = {"time", *AXES["time"]}
    for axis in ("number", "prediction_timedelta"):
        if axis in found and times & set(variables[found[axis]].dims):
            del found[axis]
    starts = [
        x for x in (*_STARTS, "time") if x in variables and variables[x].ndim <= 1
    ]
    if "prediction_timedelta" in found and starts:
        return found | {"time": starts[0]}
    if (
        "prediction_timedelta" in found
        and not variables[found["prediction_timedelta"]].ndim
    ):
        del found["prediction_timedelta"]
    # The Climate Data Store dates fields by `valid_time`, DeepMind by `datetime`.
    dates = [name for name in options["time"] if _is_dates(variables[name])]
    if dates:
        found["time"] = "valid_time" if "valid_time" in dates else dates[0]
    return found


def _is_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return hasattr(variable.values.flat[0], "calendar")
    return variable.dtype.kind == "M"


def _with_months_apart(dataset: xr.Dataset, notes: list[str]) -> xr.Dataset:
    """A climatology's months belong to no year, and so are no time axis."""
    time = dataset.variables.get("time")
    if (
        time is None
        or str(time.attrs.get("units")).lower() not in ("month", "months")
        or not np.isin(time.values, range(1, 13)).all()
    ):
        return dataset
    notes.append("time: holds months of no year; is the axis month")
    dataset = dataset.assign_coords(time=time.values.astype(np.int64))
    return renamed(dataset, {"time": "month"})


def _without_height(dataset: xr.Dataset) -> tuple[xr.Dataset, float | None]:
    """Takes away the one height, such as 2 m, of a field near the ground."""
    for name, variable in dataset.coords.variables.items():
        if (
            variable.size == 1
            and re.fullmatch(_HEIGHTS, str(name).lower())
            and variable.attrs.get("units") in ("m", "meters", "metres")
        ):
            dataset = dataset.squeeze(variable.dims).drop_vars([name])
            return dataset, float(variable.values.item())
    return dataset, None


def _check_grid(dataset: xr.Dataset, found: dict[str, Hashable], source: str) -> None:
    for axis in ("latitude", "longitude"):
        if axis not in found and _candidates(dataset, axis):
            raise UserError(
                f"{source} is on a projected or curvilinear grid, whose {axis} varies "
                "along two axes; regrid it to a latitude-longitude grid."
            )
        if axis not in found or not dataset.variables[found[axis]].ndim:
            raise UserError(
                f"{source} has no {axis} axis; if one of its axes is that, say so with "
                f"rename, or else regrid it to a latitude-longitude grid."
            )
    if dataset[found["latitude"]].dims == dataset[found["longitude"]].dims:
        raise UserError(
            f"{source} is a list of points, as on a reduced or unstructured grid; "
            "regrid it to a latitude-longitude grid."
        )


def _check_vertical(dataset: xr.Dataset, axes: set[Hashable], source: str) -> None:
    """Hybrid levels are often labelled in hPa, but do not lie at those pressures."""
    for name in axes:
        attributes = dataset.variables[name].attrs if name in dataset.variables else {}
        words = (name, attributes.get("long_name"), attributes.get("standard_name"))
        if "formula_terms" in attributes or re.search(
            _MODEL_LEVELS, str(words).lower()
        ):
            raise UserError(
                f"{source} is on model levels ({name}); interpolate it to pressure levels."
            )
