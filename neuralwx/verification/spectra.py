"""Zonal power spectra, as WeatherBench 2 defines them."""

import numpy as np
import scipy.fft
import xarray as xr
from jaxtyping import Float

from neuralwx.data.coordinates import require_global
from neuralwx.geometry.grids import Grid, latitude_weights
from neuralwx.verification.regions import Box

WAVENUMBER = "zonal_wavenumber"
_EARTH_RADIUS = 6_367_500.0  # m
_MIDLATITUDES = (Box(30, 60), Box(-60, -30))


def zonal_spectrum(field: xr.DataArray) -> xr.DataArray:
    """The power at each zonal wavenumber k, on each circle of latitude.

    With Fₖ the Fourier coefficients and C the circle's length, it is C |F₀|² and then
    2C |Fₖ|², in the field's units squared times metres. The coordinate `wavelength` is
    C / k in metres.
    """
    field = field.sortby("longitude").transpose(..., "latitude", "longitude")
    require_global(field.sortby("latitude").to_dataset(name="field"), "The field")
    latitude = field["latitude"].values
    power = _power(field.values[None], latitude)
    coords = field.isel(longitude=0, drop=True).coords
    spectrum = xr.DataArray(power, coords, (*field.dims[:-1], WAVENUMBER), field.name)
    wavenumber = np.arange(power.shape[-1])
    with np.errstate(divide="ignore"):
        wavelength = _circumference(latitude)[:, None] / wavenumber
    return spectrum.assign_coords(
        {WAVENUMBER: wavenumber, "wavelength": (spectrum.dims[-2:], wavelength)}
    )


class MidlatitudeSpectrum:
    """The area-weighted mean spectrum of 30° to 60° in both hemispheres."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._rows = np.any([box.mask(grid)[:, 0] for box in _MIDLATITUDES], axis=0)
        self._weights = latitude_weights(grid.latitude)[self._rows]
        self.size = len(grid.longitude) // 2 + 1

    def __call__(
        self, members: Float[np.ndarray, "member point"]
    ) -> Float[np.ndarray, " wavenumber"]:
        circles = members.reshape(-1, *self._grid.shape)[:, self._rows]
        power = _power(circles, self._grid.latitude[self._rows])
        return self._weights @ power / self._weights.sum()


def _power(
    members: Float[np.ndarray, "member *batch latitude longitude"],
    latitude: Float[np.ndarray, " latitude"],
) -> Float[np.ndarray, "*batch latitude wavenumber"]:
    """The mean of the members' spectra, which is not the spectrum of their mean."""
    coefficients = np.ascontiguousarray(scipy.fft.rfft(members, norm="forward"))
    parts = coefficients.view(coefficients.real.dtype)
    squares = np.einsum("m...,m...->...", parts, parts) / len(members)
    power = (squares[..., ::2] + squares[..., 1::2]) * _circumference(latitude)[:, None]
    power[..., 1:] *= 2
    return power


def _circumference(latitude: np.ndarray) -> np.ndarray:
    return 2 * np.pi * _EARTH_RADIUS * np.cos(np.deg2rad(latitude))
