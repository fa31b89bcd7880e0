"""Global latitude-longitude grids and their cell areas."""

import dataclasses
import re

import numpy as np
import xarray as xr
from jaxtyping import Float

from neuralwx.errors import UserError

# Degrees. Coordinates that have been through float32 differ by up to 2e-5.
COORDINATE_TOLERANCE = 1e-3

# Rows and columns of a grid.
Region = tuple[slice, slice]
WHOLE: Region = (slice(None), slice(None))


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Ascending latitudes, and ascending longitudes in [0, 360), in degrees."""

    latitude: Float[np.ndarray, " latitude"]
    longitude: Float[np.ndarray, " longitude"]

    @classmethod
    def of(cls, data: xr.Dataset | xr.DataArray) -> "Grid":
        return cls(
            data["latitude"].values.astype(np.float64),
            data["longitude"].values.astype(np.float64),
        )

    @classmethod
    def equiangular(cls, longitudes: int, latitudes: int) -> "Grid":
        """Evenly spaced points, with rows on the poles when `latitudes` is odd."""
        last = 90.0 if latitudes % 2 else 90.0 - 90.0 / latitudes
        return cls(
            np.linspace(-last, last, latitudes),
            np.linspace(0.0, 360.0, longitudes, endpoint=False),
        )

    @classmethod
    def gaussian(cls, longitudes: int, latitudes: int) -> "Grid":
        """With rows on the nodes of Gauss-Legendre quadrature."""
        sines, _ = np.polynomial.legendre.leggauss(latitudes)
        return cls(
            np.rad2deg(np.arcsin(sines)),
            np.linspace(0.0, 360.0, longitudes, endpoint=False),
        )

    @classmethod
    def named(cls, name: str) -> "Grid":
        """Equiangular, as in "64x32", or linear Gaussian, as in "TL63"."""
        if match := re.fullmatch(r"(\d{1,4})x(\d{1,4})", name.lower()):
            if min(int(match[1]), int(match[2])) > 1:
                return cls.equiangular(int(match[1]), int(match[2]))
        elif match := re.fullmatch(r"tl([1-9]\d{0,3})", name.lower()):
            return cls.gaussian(2 * int(match[1]) + 2, int(match[1]) + 1)
        raise UserError(
            f"The grid is {name!r}. Give LONxLAT, such as 360x181, or a Gaussian grid "
            "such as TL63."
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitude), len(self.longitude)

    @property
    def coords(self) -> dict[str, np.ndarray]:
        return {"latitude": self.latitude, "longitude": self.longitude}

    def within(self, region: Region) -> "Grid":
        """Its points in the region, which need not cover the globe."""
        return Grid(self.latitude[region[0]], self.longitude[region[1]])

    def matches(self, other: "Grid") -> bool:
        """Whether the two hold the same points, up to rounding."""
        return self.shape == other.shape and all(
            np.allclose(ours, other.coords[name], rtol=0, atol=COORDINATE_TOLERANCE)
            for name, ours in self.coords.items()
        )

    def __str__(self) -> str:
        return f"{len(self.longitude)}x{len(self.latitude)}"


def latitude_edges(
    latitude: Float[np.ndarray, " latitude"],
) -> Float[np.ndarray, " edge"]:
    """Cell borders in degrees: midway between rows, and never beyond a pole."""
    first, last = 2 * latitude[0] - latitude[1], 2 * latitude[-1] - latitude[-2]
    extended = np.concatenate([[first], latitude, [last]])
    return np.clip((extended[:-1] + extended[1:]) / 2, -90.0, 90.0)


def latitude_weights(
    latitude: Float[np.ndarray, " latitude"],
) -> Float[np.ndarray, " latitude"]:
    """Cell areas with mean 1: w ∝ sin(upper edge) − sin(lower edge)."""
    areas = np.diff(np.sin(np.deg2rad(latitude_edges(latitude))))
    return areas / areas.mean()
