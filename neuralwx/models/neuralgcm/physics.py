"""The learned tendencies, which stand for all that the dynamical core leaves out."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from neuralwx.data.channels import Channel
from neuralwx.layers.columns import ResidualNetwork, VerticalConvolution
from neuralwx.layers.harmonics import Modal, Nodal, vorticity_and_divergence
from neuralwx.layers.linear import widen
from neuralwx.layers.message_passing import Constant
from neuralwx.models.neuralgcm import features
from neuralwx.models.neuralgcm.networks import FieldNetwork, Packing
from neuralwx.models.neuralgcm.options import HUMIDITY, PROFILES
from neuralwx.models.neuralgcm.planet import (
    LAND,
    SEA_ICE,
    SEA_TEMPERATURE,
    Fields,
    Planet,
)

_SURFACE_CHANNELS = 8


class Surface(nnx.Module):
    """Embeds one kind of surface: by a network of `inputs`, or with none by a constant."""

    def __init__(self, planet: Planet, inputs: Mapping[str, int], rngs: nnx.Rngs):
        self.packing = Packing(planet, "profile", inputs) if inputs else None
        if inputs:
            size = _SURFACE_CHANNELS
            self.network = ResidualNetwork(
                len(inputs), size, size, blocks=1, output_layers=2, rngs=rngs
            )
        else:
            self.constant = nnx.Param(jnp.zeros(_SURFACE_CHANNELS))

    def __call__(self, fields: Fields) -> Array:
        if self.packing is None:
            return self.constant[...][:, None, None]
        return self.network(self.packing(fields))


class SurfaceEmbedding(nnx.Module):
    """f·land + (1 − f)(1 − c)·sea + (1 − f)·c·ice, for a land fraction f and ice cover c."""

    def __init__(self, planet: Planet, rngs: nnx.Rngs):
        forcings, networks = planet.task.forcings, planet.options.surface_networks
        humidity = [HUMIDITY] if planet.tracers else []
        air = dict.fromkeys([*humidity, "temperature_variation", "u", "v"], 1)
        self.land_fraction = Constant(jnp.asarray(planet.static(LAND)))
        sea = {SEA_TEMPERATURE: 1} if SEA_TEMPERATURE in forcings else {}
        self.sea = Surface(planet, sea, rngs)
        has_land, has_ice = Channel(LAND) in planet.task.static, SEA_ICE in forcings
        self.land = Surface(planet, air if networks else {}, rngs) if has_land else None
        ice = {SEA_ICE: 1, **air} if networks else {}
        self.ice = Surface(planet, ice, rngs) if has_ice else None

    def __call__(self, fields: Fields) -> Nodal:
        land, embedding = self.land_fraction[...], self.sea(fields)
        if self.ice is not None:
            embedding += fields[SEA_ICE] * (self.ice(fields) - embedding)
        return (1 - land) * embedding + (
            0 if self.land is None else land * self.land(fields)
        )


class Physics(nnx.Module):
    def __init__(self, planet: Planet, *, dtype: DTypeLike, rngs: nnx.Rngs):
        options, layers = planet.options, planet.sigma.layers
        self.planet, self.dtype = planet, jnp.dtype(dtype)
        profiles = sorted([*PROFILES, *planet.tracers, "pressure"])
        self.profiles = Packing(planet, "profile", dict.fromkeys(profiles, layers))
        self.convolution = VerticalConvolution(
            len(profiles),
            options.convolution_width,
            options.convolution_outputs,
            rngs=rngs,
        )
        self.surface = SurfaceEmbedding(planet, rngs)
        state = features.state_feature_sizes(planet)
        inputs = features.with_derivatives(state) | {
            "pressure": layers,
            "convolution": options.convolution_outputs * layers,
            "surface_embedding": _SURFACE_CHANNELS,
        }
        if options.memory:
            inputs |= {f"memory_{name}": size for name, size in state.items()}
        if options.noise_hours:
            inputs["noise"] = len(options.noise_hours)
        outputs = dict.fromkeys(
            ["temperature_variation", *planet.tracers, *"uv"], layers
        )
        self.tendencies = FieldNetwork(
            planet, "physics", inputs, outputs, dtype=dtype, rngs=rngs
        )

    def __call__(
        self,
        state: Fields,
        memory: Fields | None,
        noise: Modal | None,
        now: features.Surroundings,
    ) -> dict[str, Array]:
        """The coefficients of the tendencies. Surface pressure has none."""
        planet, sphere = self.planet, self.planet.sphere
        names = features.state_feature_sizes(planet)
        inputs = features.state_features(planet, state, names, derivatives=True)
        inputs |= features.layer_pressure(planet, state)
        inputs["surface_embedding"] = self.surface(inputs | dict(now.sea))
        profiles = self.profiles(inputs).reshape(
            -1, planet.sigma.layers, *sphere.nodal_shape
        )
        convolved = widen(self.convolution(profiles.astype(self.dtype)))
        inputs["convolution"] = convolved.reshape(-1, *sphere.nodal_shape)
        if memory is not None:
            past = features.state_features(planet, memory, names, derivatives=False)
            inputs |= {f"memory_{name}": x for name, x in past.items()}
        if noise is not None:
            inputs["noise"] = sphere.to_nodal(noise)
        tendencies = self.tendencies(inputs, now)
        wind = vorticity_and_divergence(
            sphere, tendencies.pop("u"), tendencies.pop("v")
        )
        return wind | sphere.to_modal(tendencies)
