"""A graph network that gives each particle's acceleration.

It is the Lagrangian MeshGraphNet (Pfaff et al. 2021; Sanchez-Gonzalez et al. 2020).
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from neuralwx import UserError
from neuralwx.layers.linear import widen
from neuralwx.layers.message_passing import EdgeList, Interaction
from neuralwx.layers.mlp import MLP

from .neighbours import find_neighbours
from .world import HISTORY, PADDING, World

_ACTIVATIONS = {"relu": jax.nn.relu, "silu": jax.nn.silu}


@dataclasses.dataclass(frozen=True)
class NetworkOptions:
    """The defaults are those of PhysicsNeMo's example.

    Attributes:
      coder_width: of the hidden layers of the encoders and the decoder.
      layers: rounds of message passing.
      hidden_layers: in each MLP.
      aggregation: "sum" or "mean", of a particle's incoming edges.
      features: "meshgraphnet", or "gns": no absolute position, and the distances to
        neighbours and walls in radii, which is the same in any unit of length.
      clamp: keep rollouts at least `wall_margin` inside the walls.
    """

    width: int = 128
    coder_width: int = 256
    layers: int = 10
    hidden_layers: int = 2
    activation: str = "relu"
    aggregation: str = "sum"
    features: str = "meshgraphnet"
    clamp: bool = True
    wall_margin: float = 0.001

    def __post_init__(self) -> None:
        for name in ("width", "coder_width", "layers", "hidden_layers"):
            if (value := getattr(self, name)) < 1:
                raise UserError(f"model.{name} is {value}, but must be at least 1.")
        for name, choices in {
            "activation": tuple(_ACTIVATIONS),
            "aggregation": ("sum", "mean"),
            "features": ("meshgraphnet", "gns"),
        }.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(
                    f"model.{name} is {value!r}. Use {' or '.join(choices)}."
                )


class State(NamedTuple):
    """The present positions, and the velocities that led to them, oldest first."""

    positions: Float[Array, "particle axis"]
    velocities: Float[Array, "history particle axis"]


class ParticleNetwork(nnx.Module):
    """Encodes, passes messages on the radius graph, and decodes.

    Attributes:
      rematerialize: compute each round again for the gradient, to save memory.
    """

    Options = NetworkOptions

    def __init__(
        self,
        options: NetworkOptions,
        facts: Mapping[str, Any],
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ):
        self.options, self.dtype = options, dtype
        self.world = world = World.from_facts(facts)
        if not 0 <= 2 * options.wall_margin < world.box.sides.min() and options.clamp:
            raise UserError("model.wall_margin must be from 0 to half the box.")
        self.rematerialize = False
        axes, width = world.box.dimensions, options.width
        mlp: dict[str, Any] = {
            "hidden_layers": options.hidden_layers,
            "activation": _ACTIVATIONS[options.activation],
            "rngs": rngs,
        }

        def coder(inputs: int, outputs: int, **others: Any) -> MLP:
            return MLP(
                [inputs], options.coder_width, output_width=outputs, **mlp, **others
            )

        vectors = HISTORY + 2 + (options.features == "meshgraphnet")
        self.node_encoder = coder(vectors * axes + world.type_count, width)
        self.edge_encoder = coder(axes + 1, width)
        self.layers = nnx.List(
            [Interaction(width, **mlp) for _ in range(options.layers)]
        )
        self.decoder = coder(width, axes, layer_norm=False)

    def __call__(
        self, state: State, types: Int[Array, " particle"], capacity: int
    ) -> tuple[Float[Array, "particle axis"], Int[Array, ""]]:
        """The accelerations, and the number of edges. Above `capacity`, they are void."""
        world = self.world
        senders, receivers, needed = find_neighbours(
            world.box, world.radius, state.positions, types != PADDING, capacity
        )
        # One more node takes the unused edges.
        edges = EdgeList(senders, receivers, len(types) + 1)
        positions, features = (
            jnp.pad(x, [(0, 1), (0, 0)])
            for x in (state.positions, self.node_features(state, types))
        )
        nodes = self.node_encoder(features.astype(self.dtype))
        latents = self.edge_encoder(
            self.edge_features(edges, positions).astype(self.dtype)
        )
        for layer in self.layers:
            step = functools.partial(self._round, layer, edges)
            nodes, latents = (jax.checkpoint(step) if self.rematerialize else step)(
                nodes, latents
            )
        output = widen(self.decoder(nodes[:-1]))
        mean, std = np.array([world.acceleration_mean, world.acceleration_std])
        return (mean + std * output).astype(positions.dtype), needed

    def _round(
        self, layer: Interaction, edges: EdgeList, nodes: Array, latents: Array
    ) -> tuple[Array, Array]:
        """Unlike in GraphCast, a node sums its edges' latents and not their changes."""
        latents += layer.messages(edges, layer.project_edges(latents), nodes, nodes)
        total = edges.sum_to_receivers(latents)
        if self.options.aggregation == "mean":
            total /= jnp.maximum(
                edges.sum_to_receivers(jnp.ones_like(latents[:, :1])), 1
            )
        return layer.update(nodes, total), latents

    def node_features(
        self, state: State, types: Int[Array, " particle"]
    ) -> Float[Array, "particle feature"]:
        """Position, standardised velocities, nearness to each wall, and type."""
        world, box, positions = self.world, self.world.box, state.positions
        mean, std = np.array([world.velocity_mean, world.velocity_std])
        gaps = [positions - np.array(box.lower), np.array(box.upper) - positions]
        radii = jnp.where(
            np.tile(box.periodic, 2), jnp.inf, jnp.hstack(gaps) / world.radius
        )
        velocities = (state.velocities - mean) / std
        kinds = jax.nn.one_hot(types, world.type_count)
        if self.options.features == "gns":
            return jnp.hstack([*velocities, jnp.clip(radii, -1, 1), kinds])
        walls = jnp.where(radii <= 1, jnp.exp(-(radii**2)), 0)
        return jnp.hstack([positions, *velocities, walls, kinds])

    def edge_features(
        self, edges: EdgeList, positions: Float[Array, "node axis"]
    ) -> Float[Array, "edge feature"]:
        offsets = self.world.box.displacement(
            edges.from_receivers(positions), edges.from_senders(positions)
        )
        radii = offsets / self.world.radius
        squares = jnp.sum(radii**2, axis=-1, keepdims=True)
        if self.options.features == "gns":
            return jnp.hstack([-radii, jnp.sqrt(squares)])
        return jnp.hstack([offsets, jnp.exp(-squares)])
