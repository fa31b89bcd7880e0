"""What happens on the mesh, between the encoder and the decoder.

A processor has `split` and `embed` as they do. It passes each layer through `wrap`, with which a
caller can have layers rematerialised.
"""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.layers.grid_mesh import Embedding
from neuralwx.layers.hop_attention import HopAttention
from neuralwx.layers.layer_norm import Condition, LayerNorm
from neuralwx.layers.message_passing import Edges, Interaction
from neuralwx.layers.mlp import MLP
from neuralwx.layers.transformer import TransformerLayer
from neuralwx.parallel.partitions import Partition

Mesh = Float[Array, "mesh width"]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class MessagePassing(nnx.Module):
    """Rounds of message passing, each with its own weights (Lam et al. 2023)."""

    def __init__(
        self,
        edges: Edges,
        width: int,
        layers: int,
        *,
        hidden_layers: int,
        rngs: nnx.Rngs,
    ):
        mlp: dict[str, Any] = {"hidden_layers": hidden_layers, "rngs": rngs}
        self.edges = edges
        self.edge_embedder = MLP([edges.features.shape[-1]], width, **mlp)
        self.layers = nnx.List([Interaction(width, **mlp) for _ in range(layers)])

    def split(self, mesh: TriangleMesh, nodes: Partition) -> None:
        self.edges.split(nodes, nodes)

    def embed(self, dtype: DTypeLike) -> Embedding:
        latents = self.edge_embedder(self.edges.features[...].astype(dtype))
        return latents, self.layers[0].project_edges(latents)

    def __call__(
        self, embedding: Embedding, mesh: Mesh, condition: None, wrap: Wrap
    ) -> Mesh:
        latents, first = embedding

        def step(index: int, latents: Array, mesh: Array) -> tuple[Array, Array]:
            layer = self.layers[index]
            projected = layer.project_edges(latents) if index else first
            mesh, messages = layer(self.edges, projected, mesh, mesh)
            return latents + messages, mesh

        for index in range(len(self.layers)):
            latents, mesh = wrap(functools.partial(step, index))(latents, mesh)
        return mesh


class MeshTransformer(nnx.Module):
    """Transformer layers in which a node sees its neighbourhood (Price et al. 2024)."""

    def __init__(
        self,
        attention: HopAttention,
        width: int,
        layers: int,
        *,
        heads: int,
        feed_forward_width: int,
        condition_width: int,
        rngs: nnx.Rngs,
    ):
        shared: dict[str, Any] = {"condition_width": condition_width, "rngs": rngs}
        self.attention = attention
        self.layers = nnx.List(
            [
                TransformerLayer(
                    width, heads, feed_forward_width, depth=layers, **shared
                )
                for _ in range(layers)
            ]
        )
        self.norm = LayerNorm(width, **shared)

    def split(self, mesh: TriangleMesh, nodes: Partition) -> None:
        self.attention = HopAttention(mesh, self.attention.hops, nodes)

    def embed(self, dtype: DTypeLike) -> Embedding:
        return ()

    def __call__(
        self, embedding: Embedding, mesh: Mesh, condition: Condition, wrap: Wrap
    ) -> Mesh:
        for layer in self.layers:
            mesh = wrap(functools.partial(layer, self.attention))(mesh, condition)
        return self.norm(mesh, condition)
