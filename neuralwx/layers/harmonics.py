"""Spherical harmonics, from dinosaur, on arrays of (level, longitude, latitude)."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from dinosaur import jax_numpy_utils, spherical_harmonic
from jaxtyping import Array, Float

from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.layers.cpu_schedules import stored
from neuralwx.parallel.mesh import constrain

Sphere: TypeAlias = spherical_harmonic.Grid
Nodal = Float[Array, "_ longitude latitude"]
Modal = Float[Array, "_ order degree"]


@dataclasses.dataclass(frozen=True)
class _Harmonics(spherical_harmonic.FastSphericalHarmonics):
    """dinosaur's transforms, laid out so that no array's last axis is ever transposed.

    Each direction is the other's adjoint, and has tables of its own. Otherwise the
    compiler would store a transposed table for every transform in a program. They are
    sharded by constraints, so that no shape, weight or noise depends on the mesh.
    """

    # An FFT would gather whole circles of latitude.
    fourier_method: Any = "matmul"
    stacked_fourier_transforms: Any = False

    def transform(self, x: Any) -> Any:
        return by_layer(_analyze(self, by_layer(jnp.multiply(self.basis.w, x))))

    def inverse_transform(self, x: Any) -> Any:
        return by_layer(_synthesize(self, by_layer(jnp.asarray(x))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _synthesize(harmonics: _Harmonics, x: Array) -> Array:
    """m is the order, s cosine or sine, l the degree, i the longitude and j the latitude."""
    fourier, legendre = _tables(harmonics, x.dtype, False)
    x = jnp.moveaxis(x, -2, 0)
    x = _product("ms...l,mlj->ms...j", x.reshape(-1, 2, *x.shape[1:]), legendre)
    x = _product("im,m...->i...", fourier, x.reshape(-1, *x.shape[2:]))
    return jnp.moveaxis(x, 0, -2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _analyze(harmonics: _Harmonics, x: Array) -> Array:
    fourier, legendre = _tables(harmonics, x.dtype, True)
    x = _product("mi,i...->m...", fourier, stored(jnp.moveaxis(x, -2, 0)))
    x = _product("ms...j,mjl->ms...l", x.reshape(-1, 2, *x.shape[1:]), legendre)
    return jnp.moveaxis(x.reshape(-1, *x.shape[2:]), 0, -2)


_synthesize.defvjp(
    lambda h, x: (_synthesize(h, x), None), lambda h, _, y: (_analyze(h, y),)
)
_analyze.defvjp(
    lambda h, x: (_analyze(h, x), None), lambda h, _, y: (_synthesize(h, y),)
)


@functools.cache
def _tables(harmonics: _Harmonics, dtype: Any, analysis: bool) -> tuple[Array, Array]:
    """As JAX arrays, which a program holds once however often it uses them."""
    fourier, legendre = np.asarray(harmonics.basis.f), harmonics.basis.p
    tables = (fourier.T, legendre) if analysis else (fourier, legendre.swapaxes(1, 2))
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda x: jnp.asarray(x.astype(dtype)), tables)


def _product(axes: str, first: Array, second: Array) -> Array:
    precision = jax_numpy_utils.resolve_dot_precision(None, first, second)
    return jnp.einsum(axes, first, second, precision=precision)


def by_layer(x: Array) -> Array:
    """The layout of the dynamics, for grid values and coefficients alike."""
    return constrain(x, "z", "x", "y")


def by_column(x: Array) -> Array:
    """The layout of the networks: a device holds whole columns."""
    return constrain(x, ("x", "z"), "y")


def _sphere(wavenumbers: int, longitudes: int, latitudes: int, spacing: str) -> Sphere:
    return _sphere_for(
        jax.dtypes.canonicalize_dtype(float),
        longitude_wavenumbers=wavenumbers,
        total_wavenumbers=wavenumbers + 1,
        longitude_nodes=longitudes,
        latitude_nodes=latitudes,
        latitude_spacing=spacing,
    )


@functools.cache
def _sphere_for(dtype: Any, **sizes: Any) -> Sphere:
    """One for each precision: JAX remembers the type that it first gave a NumPy table."""
    return Sphere(**sizes, spherical_harmonics_impl=_Harmonics)


def sphere_of(grid: Grid) -> Sphere:
    """With as many wavenumbers as the grid's quadrature transforms exactly."""
    latitudes, longitudes = grid.shape
    layouts = {
        "gauss": Grid.gaussian(longitudes, latitudes).latitude,
        "equiangular": np.linspace(-90, 90, 2 * latitudes + 1)[1::2],
        "equiangular_with_poles": np.linspace(-90, 90, latitudes),
    }
    for spacing, latitude in layouts.items():
        if grid.matches(Grid(latitude, grid.longitude)):
            exact = latitudes if spacing == "gauss" else latitudes // 2
            return _sphere(min(exact, longitudes // 2), longitudes, latitudes, spacing)
    raise UserError(
        f"Spherical harmonics need a Gaussian or equiangular grid, and this {grid} one is "
        "neither. Choose one with data.grid."
    )


def quadratic_sphere(wavenumbers: int) -> Sphere:
    """With enough points that a product of two fields is not aliased."""
    longitudes = 3 * wavenumbers + 1
    return _sphere(wavenumbers, longitudes, (longitudes + 1) // 2, "gauss")


def resize(coefficients: Array, sphere: Sphere) -> Array:
    """Truncates, or pads with zeros, to the sphere's wavenumbers."""
    orders, degrees = sphere.modal_shape
    kept = coefficients[..., :orders, :degrees]
    missing = (0, orders - kept.shape[-2]), (0, degrees - kept.shape[-1])
    return jnp.pad(kept, [*[(0, 0)] * (kept.ndim - 2), *missing])


def exponential_filter(
    sphere: Sphere, attenuation: Any, order: Any, cutoff: Any = 0.0
) -> Float[np.ndarray, "*batch degree"]:
    """exp(−α((k − c)/(1 − c))^2p) above the cutoff c, with k the degree over the last."""
    k = np.linspace(0, 1, sphere.total_wavenumbers)
    return np.exp(
        -attenuation * (np.maximum(k - cutoff, 0) / (1 - cutoff)) ** (2 * order)
    )


def vorticity_and_divergence(sphere: Sphere, u: Nodal, v: Nodal) -> dict[str, Array]:
    curl, divergence = spherical_harmonic.uv_nodal_to_vor_div_modal(sphere, u, v)
    return {"vorticity": curl, "divergence": divergence}
