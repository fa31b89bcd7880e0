"""Column networks from named features to named fields, with their normalisation.

A task's constants hold the statistics. `TABLE/feature` is a shift and a scale, and
`TABLE_output/field` a scale, each for all levels or for every one.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from neuralwx.layers.columns import ResidualNetwork
from neuralwx.layers.cpu_schedules import by_point
from neuralwx.layers.harmonics import Sphere, by_column, resize
from neuralwx.layers.linear import widen
from neuralwx.layers.message_passing import Constant
from neuralwx.layers.random_fields import RandomFields
from neuralwx.models.neuralgcm import features, units
from neuralwx.models.neuralgcm.planet import OROGRAPHY, Fields, Planet


class Packing(nnx.Module):
    """Normalises features and stacks them, in the order of `sizes`.

    A feature with fewer rows than levels gives its lowest. One that is absent from
    the table, such as noise, is left as it is.
    """

    def __init__(self, planet: Planet, table: str, sizes: Mapping[str, int]):
        def moments(name: str, size: int) -> np.ndarray:
            pair = planet.task.constants.get(
                f"{table}/{name}", np.array([[0.0], [1.0]])
            )
            return np.broadcast_to(pair[:, -size:], (2, size))

        self.sizes = tuple(sizes.items())
        shift, scale = np.hstack([moments(*x) for x in self.sizes])[..., None, None]
        self.shift, self.gain = (
            Constant(jnp.asarray(shift)),
            Constant(jnp.asarray(1 / scale)),
        )

    def __len__(self) -> int:
        return sum(size for _, size in self.sizes)

    def __call__(self, fields: Fields) -> Float[Array, "row longitude latitude"]:
        rows = jnp.concatenate([by_column(fields[name])[-n:] for name, n in self.sizes])
        return (by_column(rows) - self.shift[...]) * self.gain[...]


class FieldNetwork(nnx.Module):
    """The network of the encoder, the physics or the decoder.

    Beside `inputs` it reads the sunlight, the fixed features and learned maps of its own.
    """

    def __init__(
        self,
        planet: Planet,
        role: str,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ):
        options, constants = planet.options, planet.task.constants
        self.planet, self.role, self.dtype = planet, role, jnp.dtype(dtype)
        self.outputs = tuple(outputs.items())
        fixed = features.fixed_features(planet)
        self.fixed = Constant(fixed)
        self.positions = nnx.Param(
            jnp.zeros((options.positional_channels, *planet.sphere.nodal_shape))
        )
        sizes = {"positions": options.positional_channels, "radiation": 1}
        table = "data" if role == "encoder" else "model"
        self.packing = Packing(
            planet, table, sizes | dict.fromkeys(fixed, 1) | dict(inputs)
        )
        self.network = ResidualNetwork(
            len(self.packing),
            options.width,
            sum(outputs.values()),
            blocks=options.blocks,
            rngs=rngs,
        )
        self.network.output.layers[-1].kernel[...] *= options.initial_output_scale
        factor = (
            options.tendency_factor if role == "physics" else options.correction_factor
        )
        scales = [
            np.broadcast_to(constants[f"{role}_output/{x}"], n) for x, n in self.outputs
        ]
        self.scale = Constant(
            jnp.asarray(factor * np.concatenate(scales)[:, None, None])
        )

    def __call__(self, inputs: Fields, now: features.Surroundings) -> dict[str, Array]:
        own = self.fixed.get_value() | {"positions": self.positions[...]}
        x = self.packing(own | features.sunlight(self.planet, now) | dict(inputs))
        if self.role == "physics":
            x = soft_clip(x)
        y = by_point(self.network, x.astype(self.dtype))
        y = by_column(widen(y) * self.scale[...])
        return features.unstack(y, dict(self.outputs))


def soft_clip(x: Array, limit: float = 16.0) -> Array:
    """limit − softplus(2·limit − softplus(x + limit)), with one logarithm for both ends.

    The two differ by about exp(−limit).
    """
    sign = jnp.where(x < 0, -1, 1)
    return -sign * jnp.log(jnp.exp(-sign * x) + math.exp(-limit))


class Orography(nnx.Module):
    """The coefficients of the surface's height, with a correction if `role` learns one."""

    def __init__(self, planet: Planet, role: str, sphere: Sphere):
        self.sphere, self.factor = sphere, planet.options.orography_factor
        height = planet.static(OROGRAPHY)[0] / units.SPECS.g
        self.height = Constant(
            jax.jit(lambda x: resize(planet.sphere.to_modal(x), sphere))(height)
        )
        learned = role in planet.options.learned_orography
        self.correction = nnx.Param(jnp.zeros(sphere.mask.sum())) if learned else None

    def __call__(self) -> Float[Array, "order degree"]:
        if self.correction is None:
            return self.height[...]
        where = np.nonzero(self.sphere.mask)
        return self.height[...].at[where].add(self.factor * self.correction[...])


def random_fields(planet: Planet) -> Any:
    """None for a deterministic model.

    As published, times are counted in time steps, yet the fields move on at every
    physics step.
    """
    options = planet.options
    if not options.noise_hours:
        return None
    hours = float(planet.time_step / np.timedelta64(1, "h"))
    return RandomFields(
        planet.sphere,
        [time / hours for time in options.noise_hours],
        [1e3 * length / units.LENGTH for length in options.noise_kilometres],
    )
