"""Which known variable each of a file's fields is, by its name, place and attributes."""

import re
from collections.abc import Sequence

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.names import ON_LEVELS, identify, long_names

# Marks a variable that only looks like a known one, so that a copy is read alike.
KEPT_NAME = "kept_name"


def choose_names(
    parts: Sequence[xr.Dataset], doubtful: frozenset[str], notes: list[str]
) -> list[dict[str, str]]:
    """For each part, the name that each variable is to have. Only a bare `z` is read.

    Args:
      doubtful: variables whose name is known not to say enough, and which keep it.
    """
    places = [_places(part) for part in parts]
    is_z_unplaced = {each["z"] for each in places if "z" in each} == {""}
    unsure = doubtful | {
        name
        for part in parts
        for name, field in part.data_vars.variables.items()
        if field.attrs.get(KEPT_NAME) == name
        or (name == "tp" and not _is_hourly(part))
        or (name == "z" and is_z_unplaced and not _is_orography(field))
    }
    names = long_names(
        [x for each in places for x in each.items() if x[0] not in unsure]
    )
    if any("tp" in part for part in parts) and "tp" in unsure:
        notes.append(
            "tp: keeps its name, since the file does not say over how many hours it is "
            "summed; rename it, as in tp=total_precipitation_6hr"
        )
    if "z" in unsure - doubtful:
        notes.append(
            "z: keeps its name, since it is no orography and its level is not given"
        )
    return [
        {stored: names.get((stored, place), stored) for stored, place in own.items()}
        for own in places
    ]


def is_forecast(dataset: xr.Dataset) -> bool:
    leads = dataset.variables.get("prediction_timedelta")
    return leads is not None and bool(
        leads.ndim or leads.values != np.timedelta64(0, "s")
    )


def _is_hourly(dataset: xr.Dataset) -> bool:
    """Whether `tp` may be ERA5's total: not one since a start, nor a monthly mean.

    ERA5-Land's is summed from midnight, and only its 0.1° grid tells it apart.
    """
    if np.isclose(np.diff(dataset["latitude"].values[:2]), 0.1, atol=1e-3).any():
        return False
    attributes = dataset["tp"].attrs
    title = f"{attributes.get('long_name', '')} {attributes.get('cell_methods', '')}"
    # ERA5's ensemble has totals over three hours.
    if (
        re.search(r"\b([2-9]|\d\d+)[ -]?h|daily", title.lower())
        or "number" in dataset.dims
    ):
        return False
    process = attributes.get("GRIB_stepType", "")
    return not (is_forecast(dataset) or str(process).startswith("avg"))


def _is_orography(z: xr.Variable) -> bool:
    """Or else of one pressure level, which older files from the CDS do not name."""
    if "expver" in z.dims:
        z = lazy.first_valid([z.isel(expver=i) for i in range(z.sizes["expver"])])
    others = [axis for axis in z.dims if axis not in ("latitude", "longitude")]
    first, last = (z.isel(dict.fromkeys(others, end)).values for end in (0, -1))
    return not ((abs(first - last) > 10).any() or (first > 5000).all())


def _places(dataset: xr.Dataset) -> dict[str, str]:
    """Where each variable lies, as `names.identify` takes it."""
    scalar_level = "level" in dataset.coords and "level" not in dataset.dims
    places = {}
    for name, field in dataset.data_vars.variables.items():
        quantity = identify(str(name), ON_LEVELS)
        # NCEP's attribute, and the one that cfgrib writes.
        stated = str(
            field.attrs.get("level_desc") or field.attrs.get("GRIB_typeOfLevel", "")
        )
        stated = re.sub(r"\s", "", stated.lower())
        if "level" in field.dims:
            # A surface field that was picked out by a level is still one.
            surface = field.sizes["level"] == 1 and identify(str(name)) and not quantity
            place = "" if surface else ON_LEVELS
        elif scalar_level and quantity and stated != "surface":
            place = ON_LEVELS
        elif (
            "height" in dataset.coords
            and not dataset["height"].ndim
            and stated != "surface"
        ):
            place = f"{float(dataset['height']):g}m"
        else:
            place = "" if re.match("pressurelevel|isobaric", stated) else stated
        places[str(name)] = place
    return places
