"""The thresholds of the events that Brier scores are given for."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from neuralwx.data.names import long_name
from neuralwx.data.precipitation import hours_of
from neuralwx.errors import UserError

Thresholds = Mapping[str, float | Sequence[float]]

# In SI units: frost, a fresh breeze and a near gale; 1 and 10 mm of precipitation.
_USUAL = {"2m_temperature": (273.15,), "10m_wind_speed": (10.0, 15.0)}
_USUAL_RAIN = (0.001, 0.01)


def choose_thresholds(
    variables: Collection[str], given: Thresholds | None, is_ensemble: bool
) -> dict[str, Sequence[float]]:
    """Those given, and for an ensemble's other variables the usual ones."""
    chosen: dict[str, Sequence[float]] = dict.fromkeys(variables, ())
    if is_ensemble:
        chosen = {x: _USUAL_RAIN if hours_of(x) else _USUAL.get(x, ()) for x in chosen}
    for name, values in (given or {}).items():
        variable = long_name(name, variables)
        if variable not in variables:
            raise UserError(
                f"thresholds has {name}, which is not scored. The variables are "
                f"{', '.join(variables)}."
            )
        try:
            numbers = np.unique(np.asarray_chkfinite(values, float))
        except (TypeError, ValueError):
            raise UserError(
                f"thresholds has {values!r} for {name}. Give numbers, in SI units."
            ) from None
        chosen[variable] = numbers.tolist()
    return chosen


def parse_thresholds(pairs: Sequence[str]) -> dict[str, list[float]]:
    """`VARIABLE=VALUE` pairs, in which a variable may recur."""
    thresholds: dict[str, list[float]] = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")
        try:
            thresholds.setdefault(name.strip(), []).append(float(value))
        except ValueError:
            name = ""
        if not name:
            raise UserError(
                f"--thresholds has {pair!r}. Give pairs such as 2m_temperature=273.15."
            )
    return thresholds
