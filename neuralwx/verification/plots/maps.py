"""Maps with coastlines."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from neuralwx.data.coordinates import is_global
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid, latitude_edges
from neuralwx.verification.display import display_units
from neuralwx.verification.plots.coastlines import coastlines
from neuralwx.verification.plots.style import WIDTH, Plot, label

# Bands of colour read like contours; an odd number leaves a neutral one about zero.
_BANDS = 17
# Inches: above a map for its title, below it for the colour bar, and for a heading.
_ABOVE, _BELOW, _HEADING = 0.3, 0.85, 0.35


@dataclasses.dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    palette: str
    units: str

    @classmethod
    def of(cls, field: xr.DataArray, palette: str = "") -> "_Scale":
        """A range that a few outliers do not stretch, and that is never empty."""
        finite = field.values[np.isfinite(field.values)]
        low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0.0, 0.0)
        margin = 0.0 if high > low else 0.01 * abs(high) or 1.0
        low, high = low - margin, high + margin
        is_signed = low < 0 < high and max(-low, high) < 4 * min(-low, high)
        palette = palette or ("RdBu_r" if is_signed else "viridis")
        if palette == "RdBu_r":
            low, high = -max(-low, high), max(-low, high)
        return cls(low, high, palette, str(field.attrs.get("units", "")))

    def suits(self, other: "_Scale") -> bool:
        """Whether the two are of one kind, and share most of their range."""
        shared = min(self.high, other.high) - max(self.low, other.low)
        whole = max(self.high, other.high) - min(self.low, other.low)
        alike = (self.palette, self.units) == (other.palette, other.units)
        return alike and shared > 0.5 * whole


def field_maps(panels: Mapping[str, xr.DataArray], title: str = "") -> Figure:
    """Latitude-longitude fields side by side, with coastlines, each under its name.

    Fields with the same units and much the same range share a colour scale. One that
    takes both signs is centred on zero. Missing values are grey.
    """
    if not panels:
        raise UserError("field_maps was given no fields.")
    fields = {name: _as_map(field, name) for name, field in panels.items()}
    scales: list[_Scale] = []
    for own in map(_Scale.of, fields.values()):
        scales.append(next((scale for scale in scales if scale.suits(own)), own))
    return _draw(fields, scales, title)


def error_maps(forecast: xr.DataArray, truth: xr.DataArray, title: str = "") -> Figure:
    """A forecast and its truth on one grid and colour scale, and their difference.

    With a `number` axis, these are of the ensemble mean, and the spread is drawn too.
    The truth sets the scale, so that a forecast that has blown up does not hide it.
    """
    is_ensemble = forecast.sizes.get("number", 1) > 1
    name = "Ensemble mean" if is_ensemble else "Forecast"
    observed = _as_map(truth, "truth")
    with np.errstate(invalid="ignore", over="ignore"):
        mean = forecast.mean("number", skipna=False) if is_ensemble else forecast
        predicted = _as_map(mean, "forecast")
        if not Grid.of(predicted).matches(Grid.of(observed)):
            raise UserError(
                "The forecast and the truth are at different points. Select the same "
                "area of each, or regrid one."
            )
        error = observed.copy(data=predicted.values - observed.values)
        fields = {name: predicted, "Truth": observed, f"{name} − truth": error}
        scales = [_Scale.of(observed)] * 2 + [_Scale.of(error, "RdBu_r")]
        if is_ensemble:
            spread = _as_map(forecast.std("number", ddof=1, skipna=False), "spread")
            fields["Spread"] = spread.assign_attrs(observed.attrs)
            scales.append(_Scale.of(fields["Spread"], "YlOrBr"))
    return _draw(fields, scales, title)


def _as_map(field: xr.DataArray, name: str) -> xr.DataArray:
    """With ascending axes; a global field is centred on Greenwich."""
    field = field.squeeze()
    if set(field.dims) != {"latitude", "longitude"}:
        raise UserError(
            f"{name} has the axes {', '.join(map(str, field.dims))}. A map needs "
            "latitude and longitude alone: select one entry of each other axis."
        )
    axes = ["latitude", "longitude"]
    field = field.compute().transpose(*axes).sortby(axes).astype(np.float64)
    longitude = field["longitude"].values
    if is_global(field.to_dataset(name="map")) or np.ptp(longitude) > 350:
        field = field.assign_coords(longitude=(longitude + 180) % 360 - 180)
    return field.drop_duplicates("longitude").sortby("longitude")


def _draw(
    fields: Mapping[str, xr.DataArray], scales: Sequence[_Scale], title: str
) -> Figure:
    columns = 2 if len(fields) == 4 else min(len(fields), 3)
    width = WIDTH / max(columns, 2)
    map_width = width - 0.55
    height = _ABOVE + map_width / 2 + _BELOW
    rows = math.ceil(len(fields) / columns)
    size = np.array([columns * width, rows * height + _HEADING * bool(title)])
    figure = Plot(figsize=tuple(size))
    if title:
        figure.suptitle(title, y=1 - 0.08 / size[1], fontsize=12, parse_math=False)

    def add_axes(*inches: float) -> Axes:
        return figure.add_axes(tuple(np.array(inches) / np.tile(size, 2)))

    for index, (name, scale) in enumerate(zip(fields, scales, strict=True)):
        row, column = divmod(index, columns)
        left, bottom = column * width + 0.45, (rows - 1 - row) * height
        axes = add_axes(left, bottom + _BELOW, map_width, map_width / 2)
        label(axes, str(name))
        bar = add_axes(left + 0.1 * map_width, bottom + 0.42, 0.8 * map_width, 0.1)
        _draw_map(axes, bar, fields[name], scale)
    return figure


def _draw_map(axes: Axes, bar: Axes, field: xr.DataArray, scale: _Scale) -> None:
    factor, units = display_units(np.array([scale.low, scale.high]), scale.units)
    longitude = field["longitude"].values
    half_cell = np.median(np.diff(longitude)) / 2
    x = np.append(longitude - half_cell, longitude[-1] + half_cell)
    y = latitude_edges(field["latitude"].values)
    image = axes.pcolorfast(
        x,
        y,
        np.ma.masked_invalid(field.values * factor),
        cmap=colormaps[scale.palette].resampled(_BANDS).with_extremes(bad="#bbbbbb"),
        norm=Normalize(scale.low * factor, scale.high * factor),
    )
    coast = np.concatenate([coastlines(), coastlines() + np.array([360, 0])])
    axes.plot(*coast.T, color="black", linewidth=0.45)
    axes.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    for axis, signs in ((axes.xaxis, "WE"), (axes.yaxis, "SN")):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 4.5, 9, 10]))
        axis.set_major_formatter(
            ticker.FuncFormatter(functools.partial(_degrees, signs))
        )
    axes.tick_params(labelsize=7, length=2)
    axes.figure.colorbar(
        image,
        cax=bar,
        orientation="horizontal",
        extend="both",
        ticks=ticker.MaxNLocator(5),
        format="{x:.6g}",
    )
    bar.tick_params(labelsize=8, length=2)
    bar.set_xlabel(units, fontsize=8, labelpad=1, parse_math=False)


def _degrees(signs: str, angle: float, position: int) -> str:
    angle = (angle + 180) % 360 - 180
    return f"{abs(angle):g}°" + ("" if angle % 180 == 0 else signs[int(angle > 0)])
