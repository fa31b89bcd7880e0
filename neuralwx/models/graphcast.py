"""GraphCast (Lam et al. 2023): message passing on an icosahedral multimesh."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from neuralwx.errors import UserError
from neuralwx.geometry.graphs import Nodes
from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.layers.message_passing import Edges
from neuralwx.layers.processors import MessagePassing
from neuralwx.models.graph_model import (
    Fields,
    GraphModel,
    GraphOptions,
    Network,
    scaled_features,
)


@dataclasses.dataclass(frozen=True)
class GraphCastOptions(GraphOptions):
    """Attributes:
    processor: "message_passing", or GenCast's "transformer" on the finest mesh.
    multimesh: pass messages on the edges of every refinement, not the finest alone.
    log_edge_lengths: give those edges as log length and unit direction. Over the
      longest edge, as in the paper, the features of fine ones are all near zero.
    """

    processor: str = "message_passing"
    multimesh: bool = True
    log_edge_lengths: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.processor not in ("message_passing", "transformer"):
            raise UserError(
                f"model.processor is {self.processor!r}. Use message_passing or transformer."
            )
        for name in ("hops", "heads", "feed_forward_width"):
            if not self.has_transformer and getattr(self, name) != getattr(
                GraphOptions, name
            ):
                raise UserError(f"model.{name} needs model.processor=transformer.")

    @property
    def has_transformer(self) -> bool:
        return self.processor == "transformer"


class GraphCast(GraphModel):
    Options = GraphCastOptions

    def create_processor(
        self,
        options: Any,
        meshes: list[TriangleMesh],
        condition_width: int,
        rngs: nnx.Rngs,
    ) -> Any:
        if options.has_transformer:
            return super().create_processor(options, meshes, condition_width, rngs)
        nodes = Nodes.of_mesh(meshes[-1])
        pairs = np.concatenate(
            [x.edges for x in (meshes if options.multimesh else meshes[-1:])]
        )
        features = scaled_features(pairs, nodes, nodes)
        if options.log_edge_lengths:
            features[:, 1:] /= features[:, :1]
            features[:, 0] = (
                np.log2(features[:, 0]) + options.multimesh * options.mesh_refinements
            )
        return MessagePassing(
            Edges(pairs, features, len(nodes.latitude)),
            options.width,
            options.layers,
            hidden_layers=options.hidden_layers,
            rngs=rngs,
        )

    def predict(self, network: Network, key: PRNGKeyArray) -> Fields:
        return network()
