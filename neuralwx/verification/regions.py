"""WeatherBench 2's regions, and area-weighted sums over them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from neuralwx.data.names import listed
from neuralwx.errors import UserError
from neuralwx.geometry.grids import COORDINATE_TOLERANCE, Grid, latitude_weights


class Box(NamedTuple):
    """Bounds in degrees, all included. It runs eastwards from `west` to `east`."""

    south: float
    north: float
    west: float = 0
    east: float = 360

    def mask(self, grid: Grid) -> Bool[np.ndarray, "latitude longitude"]:
        slack = COORDINATE_TOLERANCE
        rows = (grid.latitude >= self.south - slack) & (
            grid.latitude <= self.north + slack
        )
        width = (self.east - self.west) % 360 or self.east - self.west
        columns = (grid.longitude - self.west + slack) % 360 <= width + 2 * slack
        return np.outer(rows, columns)


REGIONS = {
    "global": [Box(-90, 90)],
    "tropics": [Box(-20, 20)],
    "northern-hemisphere": [Box(20, 90)],
    "southern-hemisphere": [Box(-90, -20)],
    "extra-tropics": [Box(20, 90), Box(-90, -20)],
    "arctic": [Box(60, 90)],
    "antarctic": [Box(-90, -60)],
    "europe": [Box(35, 75, -12.5, 42.5)],
    "north-america": [Box(25, 60, 240, 285)],
    "north-atlantic": [Box(25, 65, 290, 350)],
    "north-pacific": [Box(25, 60, 145, 230)],
    "east-asia": [Box(25, 60, 102.5, 150)],
    "ausnz": [Box(-45, -12.5, 120, 175)],
}

# Names from `REGIONS`, or names of one's own with (south, north, west, east).
Choice = str | Sequence[str] | Mapping[str, Sequence[float]] | None


class Regions:
    """The chosen regions on a grid, the globe first.

    A run is a stretch of one latitude that lies in the same regions throughout. Fields
    are summed along runs once, and the few sums are then shared out among regions.

    Attributes:
        names: By default, all of `REGIONS` in which the grid has a point.
        weights: Each point's cell area, with mean 1.
    """

    def __init__(self, grid: Grid, choice: Choice = None) -> None:
        masks = {
            name: np.any([box.mask(grid) for box in boxes], axis=0)
            for name, boxes in _boxes(choice).items()
        }
        empty = [name for name, mask in masks.items() if not mask.any()]
        if empty and choice is not None:
            raise UserError(
                f"The region {empty[0]} holds no point of the {grid} grid. Give a "
                "larger one, as (south, north, west, east)."
            )
        self.names = [name for name in masks if name not in empty]
        self.weights = np.repeat(latitude_weights(grid.latitude), len(grid.longitude))
        inside = np.stack([masks[name] for name in self.names])
        begins = np.diff(inside, axis=-1, prepend=False).any(axis=0)
        self._firsts = np.flatnonzero(begins)
        self._run_of = np.cumsum(begins) - 1
        # Sparse, since a weight of zero would let in another region's NaN.
        self._shares = scipy.sparse.csr_array(
            inside[:, begins] * self.weights[self._firsts]
        )

    def sums(
        self, fields: Sequence[Float[np.ndarray, " point"]]
    ) -> Float[np.ndarray, "field region"]:
        runs = np.array([np.add.reduceat(field, self._firsts) for field in fields])
        return (self._shares @ runs.T).T

    def histogram(
        self, bins: Int[np.ndarray, " point"], count: int
    ) -> Float[np.ndarray, "region bin"]:
        """The area that falls in each of `count` bins."""
        runs = np.bincount(
            self._run_of * count + bins, minlength=len(self._firsts) * count
        )
        return self._shares @ runs.reshape(-1, count)


def _boxes(choice: Choice) -> dict[str, list[Box]]:
    if choice is None:
        return REGIONS
    boxes = {"global": REGIONS["global"]}
    if isinstance(choice, Mapping):
        own = {str(name): [_box(name, bounds)] for name, bounds in choice.items()}
        if "global" in own:
            raise UserError("The region global is the globe. Give another name.")
        return boxes | own
    for name in listed(choice, "regions") if np.size(choice) else ():
        if name not in REGIONS:
            raise UserError(f"There is no region {name!r}. Give {', '.join(REGIONS)}.")
        boxes[name] = REGIONS[name]
    return boxes


def _box(name: str, bounds: Sequence[float]) -> Box:
    try:
        south, north, west, east = map(float, bounds)
        if -90 <= south <= north <= 90 and -360 < east - west <= 360:
            return Box(south, north, west, east)
    except (TypeError, ValueError):
        pass
    raise UserError(
        f"The region {name} is {bounds!r}. Give (south, north, west, east) in degrees."
    )
