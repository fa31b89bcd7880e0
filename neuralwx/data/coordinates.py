"""Checks the values on a file's axes, and gives them the library's units and order."""

import re

import numpy as np
import pandas as pd
import xarray as xr

from neuralwx.data.lazy import as_slice
from neuralwx.data.units import conversion
from neuralwx.errors import UserError
from neuralwx.geometry.grids import COORDINATE_TOLERANCE

_ATTRIBUTES = {
    "level": {"units": "hPa"},
    "latitude": {"units": "degrees_north"},
    "longitude": {"units": "degrees_east"},
}
# hPa. Levels without units that go beyond this are in Pa.
_HIGHEST_PRESSURE = 1100


def sort_axes(dataset: xr.Dataset, source: str, notes: list[str]) -> xr.Dataset:
    """Converts each named axis to its units, and makes it ascend."""
    converters = {
        "time": _times,
        "prediction_timedelta": _leads,
        "level": _levels,
        "latitude": _latitudes,
        "longitude": _longitudes,
    }
    orders, coords = {}, {}
    for axis, convert in converters.items():
        if axis not in dataset.coords:
            continue
        coordinate = dataset.variables[axis]
        values = convert(coordinate, source, notes)
        if np.any(pd.isna(values)):
            raise UserError(f"{source} has blank entries on its {axis} axis.")
        if coordinate.ndim:
            order = np.argsort(values, kind="stable")
            if axis == "longitude":
                # A map drawn all the way round has its first column twice.
                gaps = np.diff(values[order], prepend=-np.inf)
                order = order[gaps > COORDINATE_TOLERANCE]
                if len(order) < len(values):
                    notes.append("longitude: dropped the repeated end point")
            if (np.diff(order) < 0).any():
                notes.append(f"{axis}: put in ascending order")
            values = values[order]
            if axis != "time" and (values[1:] == values[:-1]).any():
                raise UserError(f"{source} has the same {axis} twice.")
            orders[axis] = as_slice(order)
        coords[axis] = coordinate.dims, values, _ATTRIBUTES.get(axis, {})
    # Built in one step, since each index costs more than the rest of opening a file.
    variables = dataset.drop_vars(list(coords)).isel(orders, missing_dims="ignore")
    others = {name: variables.variables[name] for name in variables.coords}
    return xr.Dataset(variables.data_vars.variables, others | coords, dataset.attrs)


def is_global(data: xr.Dataset) -> bool:
    """Whether the rows reach both poles and the columns go all the way round."""
    latitude, longitude = data["latitude"].values, data["longitude"].values
    if min(len(latitude), len(longitude)) < 2:
        return False
    columns = np.diff(longitude, append=longitude[0] + 360)
    rows = np.diff(latitude)
    to_poles = max(latitude[0] + 90, 90 - latitude[-1])
    # The slack admits Gaussian latitudes, and coordinates with few decimals.
    return bool(
        columns.max() < 1.1 * columns.min()
        and rows.max() < 1.6 * np.median(rows)
        and to_poles < 1.1 * rows.max()
    )


def require_global(data: xr.Dataset, source: str) -> None:
    """Models, scores and regridding all take their grid for the whole sphere."""
    if not is_global(data):
        latitude, longitude = data["latitude"].values, data["longitude"].values
        # A region that spans Greenwich begins after the widest gap.
        west = np.diff(longitude, prepend=longitude[-1] - 360).argmax()
        longitude = np.roll(longitude, -west)
        raise UserError(
            f"{source} does not cover the globe evenly (latitudes {latitude[0]:g} to "
            f"{latitude[-1]:g}, {len(longitude)} longitudes from {longitude[0]:g} to "
            f"{longitude[-1]:g}); regional data cannot be regridded, modelled or scored."
        )


def _times(time: xr.Variable, source: str, notes: list[str]) -> np.ndarray:
    values = time.values.ravel()
    if calendar := getattr(values[0], "calendar", None):
        values = _real_dates(values, calendar, source)
        notes.append(f"time: dates of the {calendar} calendar taken as real ones")
    elif values.dtype.kind == "i" and all(
        re.fullmatch(r"[12]\d{3}[01]\d[0-3]\d", str(value)) for value in values
    ):
        # The Climate Data Store's monthly means.
        values = pd.to_datetime(values.astype(str), format="%Y%m%d").values
        notes.append("time: read as YYYYMMDD")
    if values.dtype.kind != "M":
        raise UserError(
            f"{source} has times that are not dates; give them units such as "
            "'hours since 2000-01-01'."
        )
    dates = pd.DatetimeIndex(values)
    if dates.min().year < 1678 or dates.max().year > 2261:
        raise UserError(f"{source} has dates outside the years 1678 to 2261.")
    return _whole_seconds(dates).reshape(time.shape)


def _whole_seconds(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> np.ndarray:
    """Fractions of a day do not decode to them."""
    return index.round("s").as_unit("ns").values


def _real_dates(dates: np.ndarray, calendar: str, source: str) -> np.ndarray:
    """The days of the same name. Those that the calendar lacks become gaps."""
    try:
        if calendar != "julian":
            return np.array([date.isoformat() for date in dates], "datetime64[us]")
    except ValueError:
        pass
    raise UserError(
        f"{source} has dates in the {calendar!r} calendar that are not real ones; "
        "convert it with xarray's convert_calendar."
    )


def _leads(lead: xr.Variable, source: str, notes: list[str]) -> np.ndarray:
    try:
        unit = None if lead.dtype.kind == "m" else lead.attrs["units"]
        leads = pd.to_timedelta(lead.values.ravel(), unit=unit)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{source} has a prediction_timedelta without units such as 'hours'."
        ) from error
    return _whole_seconds(leads).reshape(lead.shape)


def _levels(level: xr.Variable, source: str, notes: list[str]) -> np.ndarray:
    factors, units = None, level.attrs.get("units")
    if level.dtype.kind in "fiu":
        if not units:
            if level.size > 1 and (np.diff(np.sort(level.values)) == 1).all():
                raise UserError(
                    f"{source} has levels that count up in ones and have no units, as "
                    "model levels do; interpolate it to pressure levels."
                )
            units = "Pa" if level.values.max() > _HIGHEST_PRESSURE else "hPa"
            notes.append(f"level: has no units; taken to be in {units}")
        factors = conversion(str(units), "hPa")
    if factors is None:
        raise UserError(
            f"{source} has levels that are not pressures in hPa or Pa; "
            "interpolate it to pressure levels."
        )
    if factors[0] != 1:
        notes.append(f"level: converted from {units} to hPa")
    values = np.round(level.values.astype(np.float64) * factors[0], 4)
    return values.astype(np.int64) if (values % 1 == 0).all() else values


def _latitudes(latitude: xr.Variable, source: str, notes: list[str]) -> np.ndarray:
    values = latitude.values.astype(np.float64)
    if np.abs(values).max() > 90 + COORDINATE_TOLERANCE:
        raise UserError(f"{source} has latitudes outside -90 to 90 degrees.")
    return np.clip(values, -90.0, 90.0)


def _longitudes(longitude: xr.Variable, source: str, notes: list[str]) -> np.ndarray:
    values = longitude.values.astype(np.float64) % 360
    if (values != longitude.values).any():
        notes.append("longitude: wrapped to [0, 360)")
    # Greenwich, rounded down to just below zero, must not become the last column.
    return np.where(values > 360 - COORDINATE_TOLERANCE, 0.0, values)
