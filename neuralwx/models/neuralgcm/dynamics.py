"""dinosaur's primitive equations, driven by tendencies that are held constant."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dinosaur import coordinate_systems, primitive_equations, time_integration
from flax import nnx
from jaxtyping import Array

from neuralwx.layers.cpu_schedules import stored
from neuralwx.layers.harmonics import (
    Sphere,
    by_layer,
    exponential_filter,
    quadratic_sphere,
    resize,
)
from neuralwx.models.neuralgcm import units
from neuralwx.models.neuralgcm.networks import Orography
from neuralwx.models.neuralgcm.options import CLOUDS, HUMIDITY, LOG_PRESSURE
from neuralwx.models.neuralgcm.planet import Fields, Planet

_stored = functools.partial(jax.tree.map, stored)


class Dynamics(nnx.Module):
    def __init__(self, planet: Planet):
        self.planet = planet
        self.sphere = quadratic_sphere(planet.options.dynamics_wavenumbers)
        self.orography = Orography(planet, "dynamics", self.sphere)
        minutes = planet.time_step / np.timedelta64(1, "m")
        self.minutes = float(minutes / planet.options.physics_steps)

    def __call__(self, state: Fields, tendencies: Fields) -> dict[str, Array]:
        """The state one physics step later."""
        planet, options = self.planet, self.planet.options
        smooth = self._stability_filter(planet.sphere)
        forcing = self._pack(
            {name: x * smooth for name, x in tendencies.items()}
            | {LOG_PRESSURE: jnp.zeros_like(state[LOG_PRESSURE])}
        )
        core = self._equations()
        # Values on the grid are quicker to compute again than to keep for the gradient.
        explicit_terms = jax.checkpoint(lambda x: core.explicit_terms(x))
        equations = time_integration.ImplicitExplicitODE.from_functions(
            lambda x: _stored(explicit_terms(x) + forcing),
            core.implicit_terms,
            lambda x, length: _stored(core.implicit_inverse(_stored(x), length)),
        )
        length = 60 * self.minutes / options.dynamics_steps / units.TIME
        integrate = time_integration.imex_rk_sil3(equations, length)
        # As published, the filters have the strength of a whole physics step each time.
        damping = self._stability_filter(self.sphere) * exponential_filter(
            self.sphere,
            self.minutes / options.diffusion_minutes,
            options.diffusion_order,
        )

        def step(x: Any, _: None) -> tuple[Any, None]:
            return jax.tree.map(lambda y: by_layer(y * damping), integrate(x)), None

        last, _ = jax.lax.scan(step, self._pack(state), length=options.dynamics_steps)
        fields = vars(last) | last.tracers
        return {name: by_layer(resize(fields[name], planet.sphere)) for name in state}

    def _equations(self) -> Any:
        tracers = self.planet.tracers
        return primitive_equations.PrimitiveEquationsSigma(
            self.planet.task.constants["reference_temperature"],
            self.orography(),
            coordinate_systems.CoordinateSystem(self.sphere, self.planet.sigma),
            units.SPECS,
            implicit_inverse_method="stacked",
            humidity_key=HUMIDITY if tracers else None,
            cloud_keys=tuple(name for name in tracers if name in CLOUDS) or None,
        )

    def _pack(self, fields: Fields) -> Any:
        resized = {name: resize(x, self.sphere) for name, x in fields.items()}
        tracers = {name: resized.pop(name) for name in self.planet.tracers}
        return primitive_equations.State(**resized, tracers=tracers)  # type: ignore[call-arg]

    def _stability_filter(self, sphere: Sphere) -> np.ndarray:
        options = self.planet.options
        attenuation = self.minutes / options.stability_minutes
        return exponential_filter(
            sphere, attenuation, options.stability_order, options.stability_cutoff
        )
