"""The variables known by name: ERA5's long names, as WeatherBench 2 has them."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from neuralwx.errors import UserError


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A variable's long name, SI units, kind, and the other names files give it.

    `units` is None for ERA5's codes and ratios, which are taken as they are. Aliases
    match in any case; where a file has two, the earlier one is taken.
    """

    name: str
    units: str | None
    kind: Literal["upper_air", "surface", "static"]
    aliases: tuple[str, ...] = ()


# Name, units, and the names that ERA5, GFS, NCEP, CMIP and PhysicsNeMo use.
_TABLE: dict[Literal["upper_air", "surface", "static"], list[tuple]] = {
    "upper_air": [
        ("geopotential", "m**2 s**-2", "z gh geopotential_height hgt zg hgtprs"),
        ("temperature", "K", "t air ta tmp tmpprs air_temperature"),
        ("u_component_of_wind", "m s**-1", "u uwnd ua ugrd ugrdprs eastward_wind"),
        ("v_component_of_wind", "m s**-1", "v vwnd va vgrd vgrdprs northward_wind"),
        ("wind_speed", "m s**-1", "ws wspd"),
        ("vertical_velocity", "Pa s**-1", "w omega wap vvel vvelprs"),
        ("vorticity", "s**-1", "vo"),
        ("divergence", "s**-1", "d"),
        ("potential_vorticity", "K m**2 kg**-1 s**-1", "pv"),
        ("specific_humidity", "kg kg**-1", "q shum hus spfh spfhprs"),
        ("relative_humidity", "(0 - 1)", "r rhum hur rh rhprs"),
        ("specific_cloud_ice_water_content", "kg kg**-1", "ciwc cli"),
        ("specific_cloud_liquid_water_content", "kg kg**-1", "clwc clw"),
        ("fraction_of_cloud_cover", "(0 - 1)", "cc"),
        ("ozone_mass_mixing_ratio", "kg kg**-1", "o3 o3mr"),
    ],
    "surface": [
        (
            "mean_sea_level_pressure",
            "Pa",
            (
                "msl prmsl slp mslp psl prmslmsl prmsl_meansealevel "
                "pressure_reduced_to_msl_msl"
            ),
        ),
        ("surface_pressure", "Pa", "sp ps pressfc pres_surface pressure_surface"),
        ("2m_temperature", "K", "t2m 2t var_2t tas tmp2m t_2m air_2m tmp_2m"),
        ("2m_dewpoint_temperature", "K", "d2m 2d var_2d tdps dpt2m dpt_2m"),
        ("skin_temperature", "K", "skt ts tmpsfc tmp_surface"),
        ("sea_surface_temperature", "K", "sst sstk tos"),
        ("sea_ice_cover", "(0 - 1)", "siconc ci sic siconca icec icec_surface"),
        (
            "10m_u_component_of_wind",
            "m s**-1",
            "u10 10u u10m var_10u uas ugrd10m u_10m uwnd_10m ugrd_10m",
        ),
        (
            "10m_v_component_of_wind",
            "m s**-1",
            "v10 10v v10m var_10v vas vgrd10m v_10m vwnd_10m vgrd_10m",
        ),
        ("10m_wind_speed", "m s**-1", "si10 10si sfcwind"),
        ("100m_u_component_of_wind", "m s**-1", "u100 100u u100m u_100m ugrd_100m"),
        ("100m_v_component_of_wind", "m s**-1", "v100 100v v100m v_100m vgrd_100m"),
        ("total_cloud_cover", "(0 - 1)", "tcc clt tcdc"),
        ("total_column_water", "kg m**-2", "tcw"),
        ("total_column_water_vapour", "kg m**-2", "tcwv pwat pr_wtr prw pwatclm"),
        ("total_precipitation", "m", "tp tp_1hr tp01"),
        *(
            (f"total_precipitation_{n}hr", "m", f"tp_{n}hr tp{n:02} tp{n}h")
            for n in (2, 3, 4, 6, 12, 24)
        ),
        ("total_precipitation_since_start", "m", "tp_since_start"),
        ("mean_total_precipitation_rate", "kg m**-2 s**-1", "mtpr avg_tprate pr prate"),
        ("toa_incident_solar_radiation", "J m**-2", "tisr tisr_1hr"),
    ],
    "static": [
        (
            "geopotential_at_surface",
            "m**2 s**-2",
            (
                "z_surface orography orog hgtsfc hgt_surface gh_surface "
                "geopotential_height_surface"
            ),
        ),
        ("land_sea_mask", "(0 - 1)", "lsm land sftlf landsfc land_surface"),
        ("soil_type", None, "slt"),
        ("lake_cover", None, "cl"),
        ("lake_depth", None, "dl"),
        ("high_vegetation_cover", None, "cvh"),
        ("low_vegetation_cover", None, "cvl"),
        ("type_of_high_vegetation", None, "tvh"),
        ("type_of_low_vegetation", None, "tvl"),
        ("angle_of_sub_gridscale_orography", None, "anor"),
        ("anisotropy_of_sub_gridscale_orography", None, "isor"),
        ("slope_of_sub_gridscale_orography", None, "slor"),
        ("standard_deviation_of_orography", None, "sdor"),
        ("standard_deviation_of_filtered_subgrid_orography", None, "sdfor"),
    ],
}
QUANTITIES = {
    name: Quantity(name, units, kind, tuple(aliases.split()))
    for kind, rows in _TABLE.items()
    for name, units, aliases in rows
}
_BY_ALIAS = {
    alias: quantity
    for quantity in QUANTITIES.values()
    for alias in (quantity.name, *quantity.aliases)
}

NON_NEGATIVE = frozenset(
    name
    for name in QUANTITIES
    for word in ("precipitation", "humidity", "water", "cover", "speed", "ozone")
    if word in name
)

# What these names hold where a file gives no units. Any other is taken to be in SI.
_IMPLIED_UNITS = {
    "m": r"gh(_.*)?|hgt.*|zg|geopotential_height.*|orog(raphy)?",
    "%": r"r|rhum|hur|rh|rhprs|clt|tcdc|sftlf",
}

LEAD = "prediction_timedelta"
# The axes in their order, and the other names that files give them, in lower case.
AXES = {
    "time": ("valid_time", "datetime", "date"),
    "number": ("realization", "member", "ensemble", "ensemble_member", "ens"),
    LEAD: ("step", "lead_time", "forecast_period", "leadtime"),
    "level": ("pressure_level", "isobaricinhpa", "plev", "lev", "levels", "isobaric"),
    "latitude": ("lat",),
    "longitude": ("lon",),
}

# Where a variable lies: on pressure levels, at a place such as "2m" or "surface", or
# "" if its file does not say.
ON_LEVELS = "levels"


def listed(value: Any, option: str) -> list[str]:
    """From one item, a sequence, or text with commas."""
    items = value.split(",") if isinstance(value, str) else np.ravel(value)
    if texts := [text for item in items if (text := str(item).strip())]:
        return texts
    raise UserError(f"{option} is empty. Leave it out to keep them all.")


def listed_levels(value: Any) -> list[float]:
    items = listed(value, "levels")
    try:
        return [float(item) for item in items]
    except ValueError:
        raise UserError(
            f"levels is {','.join(items)}. Give hPa, such as 500,850."
        ) from None


def long_name(name: str, known: Collection[Any]) -> str:
    """What a user means by `name`, such as `msl`, where the variables are `known`."""
    readings = (identify(name, ON_LEVELS), identify(name))
    meanings = [quantity.name for quantity in readings if quantity] or [name]
    return next((x for x in (name, *meanings) if x in known), meanings[0])


def identify(name: str, place: str = "") -> Quantity | None:
    """What a stored name stands for. NCEP's `air` is one thing at 2 m, another aloft."""
    if name in QUANTITIES:
        return QUANTITIES[name]
    # As wgrib2 and THREDDS spell GFS's names.
    name = re.sub(r"aboveground$|_isobaric$", "", name.lower()).replace("-", "_")
    quantity = _BY_ALIAS.get(name)
    if place == ON_LEVELS:
        return quantity if quantity and quantity.kind == "upper_air" else None
    # The Climate Data Store calls the orography `z` in its single-level files.
    if name == "z" and not place:
        place = "surface"
    if place and (quantity is None or quantity.kind == "upper_air"):
        return _BY_ALIAS.get(f"{name}_{place}")
    return quantity


def long_names(variables: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """The long name of each (name, place) of a file.

    An unknown variable keeps its name, and so does a second form of a variable
    that the file already has, such as `gh` beside `z`.
    """
    forms: dict[Quantity, list[tuple[str, str]]] = {}
    for variable in variables:
        if quantity := identify(*variable):
            forms.setdefault(quantity, []).append(variable)
    renamed = {variable: variable[0] for variable in variables}
    for quantity, found in forms.items():
        rank = {name: i for i, name in enumerate((quantity.name, *quantity.aliases))}
        best = min(found, key=lambda form: rank.get(form[0].lower(), len(rank)))
        renamed[best] = quantity.name
    return renamed


def implied_units(name: str) -> str | None:
    """The units of a variable that states none, if its name shows that they are not SI."""
    for units, pattern in _IMPLIED_UNITS.items():
        if re.fullmatch(pattern, name.lower()):
            return units
    return None


def parse_rename(text: str | None, name: str = "--rename") -> Mapping[str, str]:
    """`old=new,old2=new2` as a mapping. `name` is for messages."""
    rename: dict[str, str] = {}
    for pair in filter(None, map(str.strip, (text or "").split(","))):
        old, _, new = map(str.strip, pair.partition("="))
        if not old or not new or "=" in new:
            raise UserError(
                f"{name} has {pair!r}. Give pairs such as TEMP=temperature,y=latitude."
            )
        if rename.setdefault(old, new) != new:
            raise UserError(f"{name} gives {old} two names, {rename[old]} and {new}.")
    return rename
