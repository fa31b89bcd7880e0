"""A dry, flat planet with mid-latitude storms, simulated with dinosaur.

The primitive equations are forced as in Held and Suarez (1994): temperature relaxes
to a zonally symmetric profile, and friction slows the winds near the ground.
"""

import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import tqdm
import xarray as xr

from neuralwx.cache import cache_directory
from neuralwx.data.opening import open_dataset
from neuralwx.data.saving import check_output, save_dataset
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_DAYS = 180
SPIN_UP_DAYS = 60
LEVELS = (250, 500, 700, 850)
# Triangular truncations, on Gaussian grids from 64x32 to 512x256.
RESOLUTIONS = ("T21", "T31", "T42", "T85", "T106", "T170")

_START = np.datetime64("2000-01-01T00", "ns")
_FRAME_HOURS = 6
_FRAMES_A_DAY = 24 // _FRAME_HOURS
_LAYERS = 8
# K. The semi-implicit scheme is stable about an isothermal state this warm.
_REFERENCE_TEMPERATURE = 288.0
# Part of the cache's key: raise it with any change to the simulated values.
_VERSION = 1

_Frame = dict[str, jax.Array]


# In float32 whatever the caller trains in, so that the cache holds the same weather.
@jax.enable_x64(False)
def simulate(
    days: int = DEFAULT_DAYS,
    *,
    resolution: str = "T21",
    spin_up_days: int = SPIN_UP_DAYS,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Six-hourly fields under ERA5's names, for `days` days from 2000-01-01.

    Args:
        days: Days to keep. A shorter run is the start of a longer one.
        resolution: One of `RESOLUTIONS`.
        spin_up_days: Days to discard first, while the jets and eddies develop.
        seed: Chooses the noise from which the eddies grow.
        progress: Whether to show a progress bar.
    """
    if days < 1 or spin_up_days < 0:
        raise UserError(f"Cannot simulate {days} days after {spin_up_days} of spin-up.")
    if resolution not in RESOLUTIONS:
        raise UserError(
            f"Unknown resolution {resolution!r}; choose from {', '.join(RESOLUTIONS)}."
        )
    if seed < 0:
        raise UserError(f"The seed must not be negative, but is {seed}.")

    planet = _planet(resolution)
    state = planet.initial_state(seed)
    count = days * _FRAMES_A_DAY
    fields = {
        name: np.empty((count, *field.shape), np.float32)
        for name, field in planet.observe(state).items()
    }
    for day in tqdm.trange(
        -spin_up_days, days, desc="Simulating", unit="day", disable=not progress
    ):
        for frame in range(day * _FRAMES_A_DAY, (day + 1) * _FRAMES_A_DAY):
            state = planet.advance(state)
            if frame >= 0:
                for name, field in planet.observe(state).items():
                    fields[name][frame] = field
        if not np.isfinite(state.vorticity).all():
            raise FloatingPointError(f"The {resolution} run blew up on day {day}.")

    axes = {
        3: ("time", "latitude", "longitude"),
        4: ("time", "level", "latitude", "longitude"),
    }
    dataset = xr.Dataset(
        {name: (axes[values.ndim], values) for name, values in fields.items()},
        {
            "time": _START + np.arange(count) * np.timedelta64(_FRAME_HOURS, "h"),
            "level": list(LEVELS),
            "latitude": np.rad2deg(planet.grid.latitudes),
            "longitude": np.linspace(0, 360, planet.grid.longitude_nodes, False),
        },
        {"title": f"Held-Suarez atmosphere at {resolution}, seed {seed}"},
    )
    return open_dataset(dataset)


def cached_simulation(
    days: int = DEFAULT_DAYS,
    *,
    resolution: str = "T21",
    spin_up_days: int = SPIN_UP_DAYS,
    seed: int = 0,
) -> Path:
    """A Zarr store of `simulate`'s result in the cache, made on first use."""
    key = f"v{_VERSION}-{resolution}-{spin_up_days}+{days}days-seed{seed}"
    path = cache_directory() / f"held-suarez-{key}.zarr"
    if path.exists():
        return path
    check_output(path, overwrite=True)
    # Processes that start together wait for one of them to simulate.
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            logger.info("Simulating an atmosphere, once, into %s", path)
            dataset = simulate(
                days,
                resolution=resolution,
                spin_up_days=spin_up_days,
                seed=seed,
                progress=True,
            )
            save_dataset(dataset, path)
    return path


class _Planet:
    """The forced equations at one resolution. States are spectral and dimensionless."""

    def __init__(self, resolution: str) -> None:
        # dinosaur takes seconds to import, and a cached simulation does not need it.
        from dinosaur import (
            coordinate_systems,
            held_suarez,
            primitive_equations,
            scales,
            sigma_coordinates,
            spherical_harmonic,
            time_integration,
            units,
        )

        self.grid = getattr(spherical_harmonic.Grid, resolution)(
            spherical_harmonics_impl=spherical_harmonic.FastSphericalHarmonics
        )
        self.sigma = sigma_coordinates.SigmaCoordinates.equidistant(_LAYERS)
        self.specs = units.SimUnits.from_si()
        self.scale: Callable[[str], float] = lambda unit: float(
            self.specs.nondimensionalize(scales.units.Quantity(1.0, unit))
        )
        coords = coordinate_systems.CoordinateSystem(self.grid, self.sigma)
        reference = np.full(_LAYERS, _REFERENCE_TEMPERATURE * self.scale("K"))
        flat = np.zeros(self.grid.modal_shape)
        dynamics = primitive_equations.PrimitiveEquationsSigma(
            reference, flat, coords, self.specs
        )
        self.forcing = held_suarez.HeldSuarezForcingSigma(coords, self.specs, reference)

        # One hour at T21, where a wind of 100 m/s has a Courant number of 1.2.
        self.steps = math.ceil(_FRAME_HOURS * int(resolution[1:]) / 21)
        step = _FRAME_HOURS / self.steps * self.scale("hour")
        equations = time_integration.compose_equations([dynamics, self.forcing])
        diffusion = time_integration.horizontal_diffusion_step_filter(
            self.grid, step, tau=6 * self.scale("hour"), order=4
        )
        self.step = time_integration.step_with_filters(
            time_integration.imex_rk_sil3(equations, step), [diffusion]
        )

    def initial_state(self, seed: int) -> Any:
        """At rest, with noise of 1 K on most of the equilibrium's contrast.

        From an isothermal start, the contrast alone would take months to build.
        """
        from dinosaur import primitive_equations

        pressure = np.full((1, *self.grid.nodal_shape), 1e5 * self.scale("Pa"))
        noise = np.random.default_rng(seed).normal(size=pressure.shape)

        def build(noise: jax.Array) -> Any:
            equilibrium = self.forcing.equilibrium_temperature(pressure)
            mean = equilibrium.mean(axis=(1, 2), keepdims=True)
            temperature = mean + 0.8 * (equilibrium - mean)
            temperature += (noise - _REFERENCE_TEMPERATURE) * self.scale("K")
            variation = self.grid.clip_wavenumbers(self.grid.to_modal(temperature))
            return primitive_equations.State(
                vorticity=jnp.zeros_like(variation),
                divergence=jnp.zeros_like(variation),
                temperature_variation=variation,
                log_surface_pressure=self.grid.clip_wavenumbers(
                    self.grid.to_modal(jnp.log(pressure))
                ),
            )

        return jax.jit(build)(noise)

    @functools.partial(jax.jit, static_argnums=0)
    def advance(self, state: Any) -> Any:
        """The state one frame later."""
        return jax.lax.fori_loop(0, self.steps, lambda _, now: self.step(now), state)

    @functools.partial(jax.jit, static_argnums=0)
    def observe(self, state: Any) -> _Frame:
        """Fields in SI units, interpolated linearly in log pressure to `LEVELS`."""
        from dinosaur import primitive_equations, spherical_harmonic

        temperature = self.grid.to_nodal(state.temperature_variation)
        temperature += _REFERENCE_TEMPERATURE * self.scale("K")
        geopotential = primitive_equations.get_geopotential_diff_sigma(
            temperature, self.sigma, self.specs.R
        )
        u, v = spherical_harmonic.vor_div_to_uv_nodal(
            self.grid, state.vorticity, state.divergence, clip=False
        )
        pressure = jnp.exp(self.grid.to_nodal(state.log_surface_pressure)[0])
        pressure /= self.scale("Pa")

        heights = jnp.log(100 * np.array(LEVELS) / pressure[..., np.newaxis])
        interpolate = jnp.vectorize(jnp.interp, signature="(level),(k),(k)->(level)")

        def on_levels(field: jax.Array, unit: str) -> jax.Array:
            columns = jnp.moveaxis(field, 0, -1) / self.scale(unit)
            return interpolate(heights, np.log(self.sigma.centers), columns).T

        return {
            "geopotential": on_levels(geopotential, "m**2/s**2"),
            "temperature": on_levels(temperature, "K"),
            "u_component_of_wind": on_levels(u, "m/s"),
            "v_component_of_wind": on_levels(v, "m/s"),
            # The whole surface is at sea level.
            "mean_sea_level_pressure": pressure.T,
        }


# One planet for each resolution, so that its steps compile once.
_planet = functools.cache(_Planet)
