"""A forecast before it has values: its axes, names and attributes, as CF has them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from neuralwx.data.channels import STORED_LEVELS, Channel, by_variable
from neuralwx.data.names import LEAD
from neuralwx.data.precipitation import hours_of
from neuralwx.data.task import Task

_AXES = {
    "time": {"standard_name": "forecast_reference_time"},
    "number": {"standard_name": "realization", "units": "1"},
    LEAD: {"standard_name": "forecast_period"},
    "level": {"standard_name": "air_pressure", "units": "hPa", "positive": "down"},
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
}
# Those at 2 m and 10 m have none, since theirs would need a coordinate for the height.
_STANDARD_NAMES = {
    "geopotential": "geopotential",
    "temperature": "air_temperature",
    "u_component_of_wind": "eastward_wind",
    "v_component_of_wind": "northward_wind",
    "wind_speed": "wind_speed",
    "vertical_velocity": "lagrangian_tendency_of_air_pressure",
    "vorticity": "atmosphere_relative_vorticity",
    "divergence": "divergence_of_wind",
    "specific_humidity": "specific_humidity",
    "relative_humidity": "relative_humidity",
    "specific_cloud_ice_water_content": "mass_fraction_of_cloud_ice_in_air",
    "specific_cloud_liquid_water_content": "mass_fraction_of_cloud_liquid_water_in_air",
    "mean_sea_level_pressure": "air_pressure_at_mean_sea_level",
    "surface_pressure": "surface_air_pressure",
    "skin_temperature": "surface_temperature",
    "sea_surface_temperature": "sea_surface_temperature",
    "sea_ice_cover": "sea_ice_area_fraction",
    "total_cloud_cover": "cloud_area_fraction",
    "total_column_water_vapour": "atmosphere_mass_content_of_water_vapor",
}


class Piece(NamedTuple):
    """A variable at one start, member and lead, which `place` gives by position."""

    name: str
    place: tuple[int, ...]
    values: Float[np.ndarray, "*level latitude longitude"]


def blank_forecast(
    task: Task,
    channels: Sequence[Channel],
    starts: np.ndarray,
    members: int,
    leads: np.ndarray,
    attributes: Mapping[str, Any],
) -> xr.Dataset:
    """Its fields are NaN, and take no memory. One member has no axis."""
    levels = np.unique([c.level for c in channels if c.level is not None])
    axes = {
        "time": starts,
        "number": np.arange(members),
        LEAD: leads.astype("timedelta64[ns]"),
        "level": levels if (levels % 1).any() else levels.astype(int),
        **task.grid.coords,
    }
    if members == 1:
        del axes["number"]
    if not len(levels):
        del axes["level"]
    fields = {}
    for name, positions in by_variable(channels).items():
        own = [channels[i].level for i in positions]
        dims = [axis for axis in axes if axis != "level" or own != [None]]
        described = _describe(name, task.units.get(name))
        if "level" in dims and len(own) < len(levels):
            described[STORED_LEVELS] = own
        nothing = np.broadcast_to(np.float32("nan"), [len(axes[x]) for x in dims])
        fields[name] = dims, nothing, described
    coords = {axis: (axis, values, _AXES[axis]) for axis, values in axes.items()}
    return xr.Dataset(fields, coords, {"Conventions": "CF-1.11", **attributes})


def pieces_of(
    blank: xr.Dataset,
    place: tuple[int, int, int],
    fields: Float[np.ndarray, "channel latitude longitude"],
) -> Iterator[Piece]:
    """Views of the channels that `blank` was made for, at a (start, member, lead)."""
    index = place if "number" in blank.dims else place[::2]
    for name, field in blank.data_vars.variables.items():
        own = field.attrs.get(STORED_LEVELS)
        count = len(own) if own else field.sizes.get("level", 1)
        values, fields = fields[:count], fields[count:]
        if own:
            padded = np.full(field.shape[-3:], np.nan, np.float32)
            padded[np.isin(blank["level"], own)] = values
            values = padded
        yield Piece(str(name), index, values.reshape(field.shape[len(index) :]))


def _describe(name: str, units: str | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {"long_name": name.replace("_", " ")}
    if units:
        attributes["units"] = "1" if units == "(0 - 1)" else units
    if name in _STANDARD_NAMES:
        attributes["standard_name"] = _STANDARD_NAMES[name]
    if hours := hours_of(name):
        attributes |= {
            "standard_name": "lwe_thickness_of_precipitation_amount",
            "cell_methods": f"{LEAD}: sum (over the last {hours} h)",
            "accumulation_hours": hours,
        }
    return attributes
