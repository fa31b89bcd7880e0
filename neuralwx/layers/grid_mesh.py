"""The encoder and decoder between a grid and a mesh (Lam et al. 2023).

Each has `embed`, which does the work that depends on the weights and the graph but
not on the weather or the noise. Its result serves a whole batch and a whole rollout.
"""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from neuralwx.layers.layer_norm import Condition
from neuralwx.layers.linear import matmul
from neuralwx.layers.message_passing import (
    Constant,
    Edges,
    Interaction,
    extended,
    split_rows,
)
from neuralwx.layers.mlp import MLP
from neuralwx.parallel.partitions import Halo, Partition, PerShard

Embedding = tuple[Array, ...]

_BLOCKS = 8
_LARGEST_WHOLE_GRID = 2**27  # points × width


class _Bridge(nnx.Module):
    """One round of message passing on edges whose features never change."""

    def __init__(
        self,
        edges: Edges,
        width: int,
        edge_width: int,
        mlp: dict[str, Any],
        **interaction: Any,
    ):
        self.edges = edges
        self.edge_embedder = MLP([edges.features.shape[-1]], edge_width, **mlp)
        self.interaction = Interaction(
            width, edge_width=edge_width, **interaction, **mlp
        )
        self.is_conditional = bool(mlp["condition_width"])

    def _embed_edges(self, edges: Edges, dtype: DTypeLike) -> Float[Array, "edge _"]:
        latents = self.edge_embedder.standardized(edges.features[...].astype(dtype))
        return latents if self.is_conditional else self._project(latents, None)

    def _send(
        self,
        edges: Edges,
        embedded: Array,
        senders: Array,
        receivers: Array,
        condition: Condition,
    ) -> Array:
        projected = (
            self._project(embedded, condition) if self.is_conditional else embedded
        )
        return self.interaction(edges, projected, senders, receivers, condition)[0]

    def _project(self, standardized: Array, condition: Condition) -> Array:
        """The embedder's scale and offset are folded into the matrix that follows them."""
        assert self.edge_embedder.norm is not None
        scale, offset = self.edge_embedder.norm.affine(condition)
        kernel = self.interaction.edge_mlp.input_kernels[0][...]
        bias = matmul(offset, kernel).astype(standardized.dtype)
        return matmul(standardized, scale[:, None] * kernel) + bias


class Encoder(_Bridge):
    """Embeds the grid and sends it to the mesh.

    Args:
      input_widths: of the groups of inputs at each grid point.
      global_width: of the inputs that every mesh node reads, if any.
      mlp: further arguments of every MLP.
      interaction: further arguments of the `Interaction`.
    """

    def __init__(
        self,
        edges: Edges,
        mesh_features: Float[Array, "mesh feature"],
        input_widths: Sequence[int],
        global_width: int,
        width: int,
        edge_width: int,
        mlp: dict[str, Any],
        **interaction: Any,
    ):
        self.mesh_features: nnx.Variable = Constant(mesh_features)
        self.grid_embedder = MLP(input_widths, width, **mlp)
        mesh_widths = [mesh_features.shape[-1], *filter(None, [global_width])]
        self.mesh_embedder = MLP(mesh_widths, width, **mlp)
        super().__init__(edges, width, edge_width, mlp, **interaction)
        self.grid_mlp = MLP([width], width, **mlp)
        self.global_width = global_width

    def split(self, grid: Partition, mesh: Partition) -> None:
        """Edges stay with the grid, so that only the mesh's fewer rows travel."""
        self.edges.split(grid, mesh, with_senders=True)
        self.mesh_features = PerShard(mesh.arrange(self.mesh_features[...]))

    def embed(self, dtype: DTypeLike) -> Embedding:
        mesh = self.mesh_features[...].astype(dtype)
        if not self.global_width:
            mesh = self.mesh_embedder.standardized(mesh)
        return self._embed_edges(self.edges, dtype), mesh

    def __call__(
        self,
        embedding: Embedding,
        projected_inputs: Float[Array, "grid width"],
        global_inputs: Float[Array, " input"] | None,
        condition: Condition,
    ) -> tuple[Float[Array, "grid width"], Float[Array, "mesh width"]]:
        """Takes the sum of the inputs' projections by `grid_embedder`."""
        edges, mesh = embedding
        if global_inputs is None:
            assert self.mesh_embedder.norm is not None
            scale, offset = self.mesh_embedder.norm.affine(condition)
            mesh = (mesh * scale + offset).astype(mesh.dtype)
        else:
            mesh = self.mesh_embedder(mesh, global_inputs[None], condition=condition)
        grid = self.grid_embedder.finish(projected_inputs, condition)
        mesh = self._send(self.edges, edges, grid, mesh, condition)
        return grid + self.grid_mlp(grid, condition=condition), mesh


class Decoder(_Bridge):
    """Sends the mesh back to the grid and reads off the output."""

    def __init__(
        self,
        edges: Edges,
        width: int,
        edge_width: int,
        output_width: int,
        mlp: dict[str, Any],
    ):
        super().__init__(edges, width, edge_width, mlp)
        self.output_mlp = MLP(
            [width], width, output_width=output_width, layer_norm=False, **mlp
        )
        self.halo: Halo | None = nnx.data(None)

    def split(self, grid: Partition, mesh: Partition) -> None:
        """The halo is fetched here, once, and not by each block of edges."""
        self.edges.split(mesh, grid)
        self.halo, self.edges.sender_halo = self.edges.sender_halo, None

    def embed(self, dtype: DTypeLike) -> Embedding:
        return (self._embed_edges(self.edges, dtype),)

    def __call__(
        self,
        embedding: Embedding | None,
        grid: Float[Array, "grid width"],
        mesh: Float[Array, "mesh width"],
        condition: Condition,
    ) -> Float[Array, "grid output"]:
        """With no `embedding` it is rematerialised.

        That, or a large grid, goes a block at a time. The backward pass begins here, so
        recomputing all of it at once would save nothing.
        """
        mesh = extended(mesh, self.halo)

        def decode(inputs: tuple[Edges, Embedding | None, Array]) -> Array:
            edges, embedding, grid = inputs
            (embedded,) = embedding or (self._embed_edges(edges, grid.dtype),)
            return self.output_mlp(self._send(edges, embedded, mesh, grid, condition))

        if embedding and grid.size <= _LARGEST_WHOLE_GRID:
            return decode((self.edges, embedding, grid))
        blocks = (
            self.edges.in_blocks(_BLOCKS),
            jax.tree.map(
                lambda x: split_rows(x, _BLOCKS, self.edges.degree or 1), embedding
            ),
            split_rows(grid, _BLOCKS),
        )
        outputs = jax.lax.map(decode if embedding else jax.checkpoint(decode), blocks)
        return outputs.reshape(-1, outputs.shape[-1])[: len(grid)]
