"""What all the scenes of a data set share: the box, the radius, types and statistics."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuralwx import UserError
from neuralwx.configuration import from_config

HISTORY = 5  # velocities that the network is given
GIVEN = HISTORY + 1  # frames that a forecast starts from
WINDOW = GIVEN + 1  # frames of an example
PADDING = -1  # the type of a slot that holds no particle

Vector = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Box:
    """Each axis ends in walls or is periodic. The methods take NumPy or JAX arrays."""

    lower: Vector
    upper: Vector
    periodic: tuple[bool, ...]

    @property
    def dimensions(self) -> int:
        return len(self.lower)

    @property
    def sides(self) -> np.ndarray:
        return np.subtract(self.upper, self.lower)

    def displacement(self, end: Any, start: Any) -> Any:
        """end − start, by the nearest image."""
        difference = end - start
        if not any(self.periodic):
            return difference
        return difference - (difference / self.sides).round() * self._periods

    def wrap(self, positions: Any) -> Any:
        if not any(self.periodic):
            return positions
        turns = (positions - np.array(self.lower)) // self.sides
        return positions - turns * self._periods

    def clamp(self, positions: Any, margin: float) -> Any:
        """To at least `margin` inside the walls."""
        margins = np.where(self.periodic, -np.inf, margin)
        return positions.clip(self.lower + margins, self.upper - margins)

    def velocities(self, positions: Any) -> Any:
        """From each frame to the next, along the first axis."""
        return self.displacement(positions[1:], positions[:-1])

    @property
    def _periods(self) -> np.ndarray:
        return self.sides * self.periodic


@dataclasses.dataclass(frozen=True)
class World:
    """Lengths are in the data's unit, and the unit of time is one frame.

    Attributes:
      radius: particles that are nearer than this share an edge.
      kinematic_types: those of walls and obstacles, whose paths are given.
    """

    box: Box
    radius: float
    type_count: int
    kinematic_types: tuple[int, ...]
    velocity_mean: Vector
    velocity_std: Vector
    acceleration_mean: Vector
    acceleration_std: Vector

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "World":
        """The inverse of `dataclasses.asdict`."""
        return from_config(cls, {**facts, "box": from_config(Box, facts["box"])})

    def check_holds(self, axes: int, types: np.ndarray, name: str) -> None:
        if axes != self.box.dimensions:
            raise UserError(
                f"{name} is {axes}-D, but the model {self.box.dimensions}-D."
            )
        if types.max() >= self.type_count:
            raise UserError(
                f"{name} has particles of type {types.max()}, but the model knows only "
                f"types up to {self.type_count - 1}."
            )

    def is_free(self, types: Any) -> Any:
        return is_free(types, self.kinematic_types)


def is_free(types: Any, kinematic_types: tuple[int, ...]) -> Any:
    """Whether each particle is one to forecast."""
    return (types[..., None] != np.array([PADDING, *kinematic_types])).all(axis=-1)
