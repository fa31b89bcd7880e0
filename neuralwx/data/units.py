"""Conversion to SI from the units that files state."""

import functools
import re
from typing import Any

# m s⁻², the WMO's value, which defines the geopotential metre.
GRAVITY = 9.80665

# Words that pint does not know in lower case, or takes for something else: to it, `mb`
# is a millibarn and `kt` a kilotonne.
_WORDS = {
    word: meaning
    for meaning, words in {
        "K": "k degk degkelvin",
        "degC": "c degc degcelsius centigrade",
        "degF": "f degf degfahrenheit",
        "Pa": "pa",
        "hPa": "hpa mb mbar millibar millibars",
        "kPa": "kpa",
        "J": "j",
        "W": "w",
        "m": "gpm",
        "dam": "gpdam",
        "knot": "kt kts",
        "kg": "kgs",
    }.items()
    for word in words.split()
}
_RATIOS = ("(0 - 1)", "(0-1)", "0-1", "1", "~", "-", "fraction", "proportion")

# What stands for a quantity of another dimension: height for geopotential, and a depth
# of liquid water for its mass.
_BRIDGES = {
    "m**2 s**-2": f"{GRAVITY} m/s**2",
    "m": "0.001 m**3/kg",
    "kg m**-2": "1000 kg/m**3",
    "kg m**-2 s**-1": "1000 kg/m**3",
}


@functools.cache
def conversion(units: str, target: str) -> tuple[float, float] | None:
    """(scale, offset) such that target = scale · value + offset, if there is one."""
    stored, wanted = _spelling(units), _spelling(target)
    if stored == wanted:
        return 1.0, 0.0
    # A ratio by volume has no dimension either, but is not one by mass.
    if re.search(r"mol|pp[mbt]", stored):
        return None
    registry = _registry()
    try:
        ends = [registry.Quantity(x, registry.parse_units(stored)) for x in (0.0, 1.0)]
        if target in _BRIDGES and not ends[0].is_compatible_with(wanted):
            ends = [end * registry.Quantity(_BRIDGES[target]) for end in ends]
        zero, one = (end.m_as(wanted) for end in ends)
    # pint's parser raises nearly any type on text that is not units.
    except Exception:  # noqa: BLE001
        return None
    return float(f"{one - zero:.12g}"), float(f"{zero:.12g}")


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _spelling(units: str) -> str:
    """UDUNITS' and ecCodes' spellings, such as `m2.s-2`, in pint's."""
    units = units.strip().lower().translate(str.maketrans("¹²³⁻", "123-"))
    if units in _RATIOS:
        return "dimensionless"
    units = re.sub(r"(deg(rees?)?|°)[ _]?", "deg", units)
    units = re.sub(r" of water( equivalent)?|geopotential ", "", units)
    units = re.sub(r"(?<=[a-z])(?:\*\*|\^)?(-?\d)", r"**\1", units)
    units = re.sub(r"[._](?=[a-z])", " ", units)
    return re.sub(r"[a-z]+", lambda word: _WORDS.get(word[0], word[0]), units)
