"""First-order conservative regridding between global latitude-longitude grids."""

import functools

import numpy as np
import scipy.sparse
import xarray as xr
from jaxtyping import Float, Inexact

from neuralwx.geometry.grids import (
    COORDINATE_TOLERANCE,
    WHOLE,
    Grid,
    Region,
    latitude_edges,
)

# Overlaps narrower than this, in degrees, come from rounding of a shared border.
_SLIVER = COORDINATE_TOLERANCE / 10


def regrid(data: xr.Dataset, grid: Grid) -> xr.Dataset:
    """Averages each field over the cells of `grid`, skipping NaN.

    With A the area that a new cell shares with each old one, its value is
    Σ A x / Σ A over the old cells that are not NaN (Jones 1999). It is NaN only if
    they all are, so a coast does not grow. A field without NaN keeps its global mean.
    """
    source = Grid.of(data)
    coords = {
        axis: (axis, values, data[axis].attrs) for axis, values in grid.coords.items()
    }
    if source.matches(grid):
        return data.assign_coords(coords)

    regridder = Regridder(source, grid)
    fields = {}
    for name, field in data.data_vars.variables.items():
        axes = [axis for axis in grid.coords if axis in field.dims]
        if not axes:
            fields[name] = field
            continue
        # A profile along one axis is the same all along the other.
        lacking = {axis: data.sizes[axis] for axis in grid.coords if axis not in axes}
        maps = field.set_dims({**field.sizes, **lacking}).transpose(..., *grid.coords)
        values = regridder(maps.values)
        regridded = xr.Variable(maps.dims, values, field.attrs)
        fields[name] = regridded.isel(dict.fromkeys(lacking, 0)).transpose(*field.dims)
    others = data.drop_dims(list(grid.coords)).coords
    return xr.Dataset(fields, others, data.attrs).assign_coords(coords)


class Regridder:
    """`regrid` for arrays, and for one region of the target grid.

    Attributes:
      needed: the positions, on each axis of the source, that it takes the values at.
    """

    def __init__(self, source: Grid, target: Grid, region: Region = WHOLE):
        self.needed: dict[str, slice | np.ndarray] = dict(
            zip(source.coords, region, strict=True)
        )
        self._weights = []
        if source.matches(target):
            return
        makers = _latitude_weights, _longitude_weights
        for axis, make, part in zip(source.coords, makers, region, strict=True):
            weights = make(tuple(source.coords[axis]), tuple(target.coords[axis]))[part]
            used = np.unique(weights.indices)
            is_run = used[-1] - used[0] < len(used)
            self.needed[axis] = slice(used[0], used[-1] + 1) if is_run else used
            self._weights.append(weights[:, used])

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        return _regrid_maps(maps, *self._weights) if self._weights else maps


def _regrid_maps(
    maps: np.ndarray, rows: scipy.sparse.csr_array, columns: scipy.sparse.csr_array
) -> Inexact[np.ndarray, "*batch latitude longitude"]:
    def average(values: np.ndarray) -> np.ndarray:
        return (columns @ (rows @ values).T).T

    shape = (*maps.shape[:-2], rows.shape[0], columns.shape[0])
    result = np.empty(shape, np.promote_types(maps.dtype, np.float32))
    # One map at a time stays in the cache, and sums in float64 need little memory.
    for index in np.ndindex(maps.shape[:-2]):
        values = maps[index]
        missing = np.isnan(values)
        if missing.any():
            with np.errstate(invalid="ignore"):
                result[index] = average(np.where(missing, 0, values)) / average(
                    ~missing
                )
        else:
            result[index] = average(values)
    return result


@functools.lru_cache(maxsize=16)
def _latitude_weights(source: tuple, target: tuple) -> scipy.sparse.csr_array:
    """The share of each new row's area that lies in each old row."""
    old, new = (latitude_edges(np.array(latitude)) for latitude in (source, target))
    old[[0, -1]] = new[[0, -1]] = -90.0, 90.0
    lower, upper = _overlaps(old, new)
    return _normalize(np.sin(np.deg2rad(upper)) - np.sin(np.deg2rad(lower)))


@functools.lru_cache(maxsize=16)
def _longitude_weights(source: tuple, target: tuple) -> scipy.sparse.csr_array:
    """The share of each new column's width that lies in each old column."""
    old, new = (_longitude_edges(np.array(longitude)) for longitude in (source, target))
    turns = (_overlaps(old + shift, new) for shift in (-360.0, 0.0, 360.0))
    return _normalize(np.sum([upper - lower for lower, upper in turns], axis=0))


def _longitude_edges(
    longitude: Float[np.ndarray, " longitude"],
) -> Float[np.ndarray, " edge"]:
    extended = np.concatenate([longitude[-1:] - 360, longitude, longitude[:1] + 360])
    return (extended[:-1] + extended[1:]) / 2


def _overlaps(
    old: Float[np.ndarray, " old_edge"], new: Float[np.ndarray, " new_edge"]
) -> tuple[Float[np.ndarray, "new old"], Float[np.ndarray, "new old"]]:
    """The ends of the interval that each pair of cells shares; equal if none."""
    lower = np.maximum.outer(new[:-1], old[:-1])
    upper = np.minimum.outer(new[1:], old[1:])
    return lower, np.where(upper - lower > _SLIVER, upper, lower)


def _normalize(areas: Float[np.ndarray, "new old"]) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(areas / areas.sum(axis=1, keepdims=True))
