"""GRIB 2 through ecCodes, with the WMO's own codes and no centre's."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import eccodes
import numpy as np
import pandas as pd
import xarray as xr

from neuralwx.data.channels import Channel, levels_of
from neuralwx.data.formats.grib_messages import PROVENANCE
from neuralwx.data.names import LEAD
from neuralwx.data.precipitation import hours_of
from neuralwx.data.writers.blank import Piece
from neuralwx.data.writers.files import Writer
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

# Code table 4.5.
_GROUND, _TOP, _ISOBARIC, _SEA_LEVEL, _HEIGHT = 1, 8, 100, 101, 103
_NONE = 255
_MOST_MEMBERS = 254
# A value as large as this is stored as missing, as NaN is.
_MISSING = 1e30


class Parameter(NamedTuple):
    """Attributes:
    code: the discipline, category and number in code table 4.2.
    height: in metres.
    scale: from the library's units to GRIB's.
    """

    code: tuple[int, int, int]
    surface: int = _ISOBARIC
    height: int = 0
    scale: float = 1.0
    second_surface: int = _NONE


_PARAMETERS = {
    "geopotential": Parameter((0, 3, 4)),
    "temperature": Parameter((0, 0, 0)),
    "u_component_of_wind": Parameter((0, 2, 2)),
    "v_component_of_wind": Parameter((0, 2, 3)),
    "wind_speed": Parameter((0, 2, 1)),
    "vertical_velocity": Parameter((0, 2, 8)),
    "vorticity": Parameter((0, 2, 12)),
    "divergence": Parameter((0, 2, 13)),
    "potential_vorticity": Parameter((0, 2, 14)),
    "specific_humidity": Parameter((0, 1, 0)),
    "relative_humidity": Parameter((0, 1, 1), scale=100),
    "specific_cloud_ice_water_content": Parameter((0, 1, 84)),
    "specific_cloud_liquid_water_content": Parameter((0, 1, 83)),
    "fraction_of_cloud_cover": Parameter((0, 6, 32)),
    "ozone_mass_mixing_ratio": Parameter((0, 14, 1)),
    "mean_sea_level_pressure": Parameter((0, 3, 0), _SEA_LEVEL),
    "surface_pressure": Parameter((0, 3, 0), _GROUND),
    "2m_temperature": Parameter((0, 0, 0), _HEIGHT, 2),
    "2m_dewpoint_temperature": Parameter((0, 0, 6), _HEIGHT, 2),
    "skin_temperature": Parameter((0, 0, 17), _GROUND),
    "sea_surface_temperature": Parameter((10, 3, 0), _GROUND),
    "sea_ice_cover": Parameter((10, 2, 0), _GROUND),
    "10m_u_component_of_wind": Parameter((0, 2, 2), _HEIGHT, 10),
    "10m_v_component_of_wind": Parameter((0, 2, 3), _HEIGHT, 10),
    "10m_wind_speed": Parameter((0, 2, 1), _HEIGHT, 10),
    "100m_u_component_of_wind": Parameter((0, 2, 2), _HEIGHT, 100),
    "100m_v_component_of_wind": Parameter((0, 2, 3), _HEIGHT, 100),
    "total_cloud_cover": Parameter((0, 6, 1), _GROUND, scale=100, second_surface=_TOP),
    "total_column_water": Parameter((0, 1, 51), _GROUND, second_surface=_TOP),
    "total_column_water_vapour": Parameter((0, 1, 64), _GROUND, second_surface=_TOP),
    "total_precipitation": Parameter((0, 1, 52), _GROUND, scale=1000),
}
_CLOCK = ("year", "month", "day", "hour", "minute", "second")

Keys = dict[str, int | float]


class GribWriter(Writer):
    """Appends a message for each map, north first, packed in 24 bits."""

    least_share = 0.7

    def __init__(self, path: Path, blank: xr.Dataset):
        super().__init__(path, blank)
        if blank.sizes.get("number", 1) > _MOST_MEMBERS:
            raise UserError(
                f"GRIB holds at most {_MOST_MEMBERS} members. Write .zarr or .nc."
            )
        if unknown := [str(name) for name, x in blank.items() if not _has_code(x)]:
            raise UserError(
                f"There is no GRIB code for {', '.join(unknown)}. Choose others with "
                "--variables, or write .zarr or .nc."
            )
        self._starts = list(pd.DatetimeIndex(blank["time"].values))
        self._leads = pd.TimedeltaIndex(blank[LEAD].values)
        self._unit = "h" if (self._leads.seconds % 3600 == 0).all() else "min"
        self._levels = {name: levels_of(field) for name, field in blank.items()}
        grid = _grid_message(Grid.of(blank))
        self._templates = {
            channel: _changed(grid, self._product_keys(channel))
            for name, levels in self._levels.items()
            for level in levels.tolist() or [None]
            for channel in [Channel(str(name), level)]
        }
        text = PROVENANCE + json.dumps(blank.attrs).encode()
        self._local_section = (5 + len(text)).to_bytes(4) + b"\2" + text

    def create(self) -> None:
        self.path.write_bytes(b"")

    def write(self, pieces: Sequence[Piece]) -> None:
        maps = [each for piece in pieces for each in self._maps(piece)]
        with ThreadPoolExecutor() as pool, self.path.open("ab") as file:
            for parts in pool.map(lambda x: self._encode(*x), maps):
                file.writelines(parts)

    def rewind(self, mark: int) -> None:
        super().rewind(mark)
        os.truncate(self.path, mark)

    def _maps(self, piece: Piece) -> list[tuple[Channel, tuple[int, ...], np.ndarray]]:
        name, index, values = piece
        if values.ndim == 2:
            return [(Channel(name), index, values)]
        return [
            (Channel(name, level), index, one)
            for level, one in zip(self.blank["level"].values, values, strict=True)
            if level in self._levels[name]
        ]

    def _encode(
        self, channel: Channel, index: tuple[int, ...], values: np.ndarray
    ) -> list[bytes | memoryview]:
        keys = self._time_keys(channel, self._starts[index[0]], self._leads[index[-1]])
        if "number" in self.blank.dims:
            keys["perturbationNumber"] = index[1]
        values = np.multiply(
            values[::-1], _parameter(channel.variable).scale, dtype=float
        )
        if (absent := ~(abs(values) < _MISSING)).any():
            keys |= {"bitmapPresent": 1, "missingValue": _MISSING}
            values[absent] = _MISSING
        keys["bitsPerValue"] = 24
        message = memoryview(_changed(self._templates[channel], keys, values))
        # ecCodes can fill a local section only with what some centre has defined.
        cut = 16 + int.from_bytes(message[16:20])
        length = (len(message) + len(self._local_section)).to_bytes(8)
        return [
            message[:8],
            length,
            message[16:cut],
            self._local_section,
            message[cut:],
        ]

    def _product_keys(self, channel: Channel) -> Keys:
        parameter, members = (
            _parameter(channel.variable),
            self.blank.sizes.get("number"),
        )
        is_total = bool(hours_of(channel.variable))
        template = ((0, 8), (1, 11))[bool(members)][is_total]
        keys: Keys = {"productDefinitionTemplateNumber": template}
        names = "discipline", "parameterCategory", "parameterNumber"
        keys |= dict(zip(names, parameter.code, strict=True))
        keys |= {
            "typeOfProcessedData": 4
            if members
            else 1,  # Perturbed, or plain, forecast.
            "typeOfGeneratingProcess": 4 if members else 2,
            "generatingProcessIdentifier": _NONE,
            "indicatorOfUnitOfTimeRange": int(self._unit == "h"),
            "typeOfFirstFixedSurface": parameter.surface,
            "typeOfSecondFixedSurface": parameter.second_surface,
        }
        if value := parameter.height or round(100 * (channel.level or 0)):
            keys["scaleFactorOfFirstFixedSurface"] = 0
            keys["scaledValueOfFirstFixedSurface"] = value
        if members:
            keys["typeOfEnsembleForecast"] = _NONE
            keys["numberOfForecastsInEnsemble"] = members
        if is_total:
            keys |= {
                "typeOfStatisticalProcessing": 1,  # A sum,
                "typeOfTimeIncrement": 2,  # along the lead.
                "indicatorOfUnitForTimeRange": int(self._unit == "h"),
            }
        return keys

    def _time_keys(
        self, channel: Channel, start: pd.Timestamp, lead: pd.Timedelta
    ) -> Keys:
        """The time of a total is that at which it begins."""
        span = pd.Timedelta(hours=hours_of(channel.variable))
        unit = pd.Timedelta(1, self._unit)
        keys: Keys = {part: getattr(start, part) for part in _CLOCK}
        keys["forecastTime"] = (lead - span) // unit
        if span:
            keys["lengthOfTimeRange"] = span // unit
            for part in _CLOCK:
                keys[f"{part}OfEndOfOverallTimeInterval"] = getattr(start + lead, part)
        return keys


def _parameter(name: str) -> Parameter:
    return _PARAMETERS["total_precipitation" if hours_of(name) else name]


def _has_code(field: xr.DataArray) -> bool:
    try:
        is_aloft = _parameter(str(field.name)).surface == _ISOBARIC
    except KeyError:
        return False
    return is_aloft == ("level" in field.dims)


def _grid_message(grid: Grid) -> bytes:
    """A message of zeros on the grid."""
    rows, columns = grid.shape
    around = grid.longitude[0] + np.arange(columns) * 360 / columns
    even = np.linspace(grid.latitude[0], grid.latitude[-1], rows)
    keys: Keys
    if grid.matches(Grid(even, around)):
        sample, keys = "regular_ll", {"jDirectionIncrementInDegrees": even[1] - even[0]}
    elif rows % 2 == 0 and grid.matches(
        Grid(Grid.gaussian(columns, rows).latitude, around)
    ):
        sample, keys = "regular_gg", {"N": rows // 2}
    else:
        raise UserError(
            f"GRIB cannot hold this {grid} grid, which is neither evenly spaced nor "
            "Gaussian with an even number of rows. Write .zarr or .nc."
        )
    keys |= {
        "deleteLocalDefinition": 1,
        "centre": _NONE,
        "tablesVersion": 32,
        "significanceOfReferenceTime": 1,  # The start of a forecast.
        "productionStatusOfProcessedData": _NONE,
        "Ni": columns,
        "Nj": rows,
        "latitudeOfFirstGridPointInDegrees": grid.latitude[-1],
        "latitudeOfLastGridPointInDegrees": grid.latitude[0],
        "longitudeOfFirstGridPointInDegrees": around[0],
        "longitudeOfLastGridPointInDegrees": around[-1],
        "iDirectionIncrementInDegrees": 360 / columns,
    }
    with _released(
        eccodes.codes_grib_new_from_samples(f"{sample}_sfc_grib2")
    ) as handle:
        return _changed(eccodes.codes_get_message(handle), keys, np.zeros(grid.shape))


def _changed(
    message: bytes, keys: Mapping[str, float], values: np.ndarray | None = None
) -> bytes:
    with _released(eccodes.codes_new_from_message(message)) as handle:
        for key, value in keys.items():
            eccodes.codes_set(handle, key, value)
        if values is not None:
            eccodes.codes_set_values(handle, values.ravel())
        return eccodes.codes_get_message(handle)


@contextlib.contextmanager
def _released(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        eccodes.codes_release(handle)
