"""Interaction networks (Battaglia et al. 2016) on a list of edges."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from neuralwx.layers.layer_norm import Condition
from neuralwx.layers.linear import widen
from neuralwx.layers.mlp import MLP


class Constant(nnx.Variable):
    """An array that is neither learned nor checkpointed, such as a graph.

    As a variable it is an argument of compiled functions, not a literal in them.
    """


class Edges(nnx.Module):
    """Directed edges and their features, sorted by receiver."""

    def __init__(
        self,
        pairs: Int[np.ndarray, "edge 2"],
        features: Float[np.ndarray, "edge feature"],
        receiver_count: int,
    ):
        order = np.lexsort(pairs.T)
        self.senders = Constant(jnp.asarray(pairs[order, 0], jnp.int32))
        self.receivers = Constant(jnp.asarray(pairs[order, 1], jnp.int32))
        self.features = Constant(jnp.asarray(features[order]))
        self.receiver_count = receiver_count
        degrees = np.bincount(pairs[:, 1], minlength=receiver_count)
        # Where all receivers have as many edges, reshaping does for indexing.
        self.degree = int(degrees[0]) if np.ptp(degrees) == 0 else None

    def in_blocks(self, count: int) -> "Edges":
        """Of one degree, stacked as `count` sets of edges, each to its own receivers."""
        assert self.degree
        blocks = jax.tree.map(lambda x: split_rows(x, count, self.degree or 1), self)
        blocks.receiver_count = -(-self.receiver_count // count)
        return blocks

    def from_senders(
        self, nodes: Float[Array, "sender width"]
    ) -> Float[Array, "edge width"]:
        return gather(nodes, self.senders[...])

    def from_receivers(
        self, nodes: Float[Array, "receiver width"]
    ) -> Float[Array, "edge width"]:
        if self.degree:
            return jnp.repeat(nodes, self.degree, axis=0)
        return gather(nodes, self.receivers[...], is_sorted=True)

    def sum_to_receivers(
        self, messages: Float[Array, "edge width"]
    ) -> Float[Array, "receiver width"]:
        if self.degree:
            total = widen(messages).reshape(self.receiver_count, self.degree, -1).sum(1)
        else:
            total = jax.ops.segment_sum(
                widen(messages),
                self.receivers[...],
                self.receiver_count,
                indices_are_sorted=True,
                mode="promise_in_bounds",
            )
        return total.astype(messages.dtype)


def split_rows(x: Array, count: int, multiple: int = 1) -> Array:
    """`count` equal blocks of a `multiple` of rows. The last row fills the last block."""
    rows = -(-len(x) // (count * multiple)) * multiple
    padding = [(0, count * rows - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, "edge").reshape(count, rows, *x.shape[1:])


def gather(
    nodes: Float[Array, "node width"],
    indices: Int[Array, " *edge"],
    is_sorted: bool = False,
) -> Float[Array, "*edge width"]:
    # Widened because the gradient of a gather is a sum.
    rows = widen(nodes).at[indices]
    return rows.get(
        mode="promise_in_bounds",
        indices_are_sorted=is_sorted,
        wrap_negative_indices=False,
    ).astype(nodes.dtype)


class Interaction(nnx.Module):
    """μ = MLP([edge, sender, receiver]); receiver ← receiver + MLP([receiver, Σ μ]).

    Args:
      edge_width: of the edges' latents, if it is not `width`.
      reads_receivers: whether μ depends on the receiver.
      divisor: of Σ μ.
      mlp: further arguments of both MLPs.
    """

    def __init__(
        self,
        width: int,
        *,
        edge_width: int = 0,
        reads_receivers: bool = True,
        divisor: float = 1.0,
        **mlp: Any,
    ):
        widths = [edge_width or width, width] + [width] * reads_receivers
        self.edge_mlp = MLP(widths, width, **mlp)
        self.node_mlp = MLP([width] * 2, width, **mlp)
        self.reads_receivers, self.divisor = reads_receivers, divisor

    def project_edges(
        self, latents: Float[Array, "edge latent"]
    ) -> Float[Array, "edge width"]:
        """The edges' share of the first layer. Fixed edges need it only once."""
        return self.edge_mlp.project(0, latents)

    def __call__(
        self,
        edges: Edges,
        projected_edges: Float[Array, "edge width"],
        senders: Float[Array, "sender width"],
        receivers: Float[Array, "receiver width"],
        condition: Condition = None,
    ) -> tuple[Float[Array, "receiver width"], Float[Array, "edge width"]]:
        """The updated receivers, and the messages μ."""
        projected = projected_edges + edges.from_senders(
            self.edge_mlp.project(1, senders)
        )
        if self.reads_receivers:
            projected += edges.from_receivers(self.edge_mlp.project(2, receivers))
        messages = self.edge_mlp.finish(projected, condition)
        total = edges.sum_to_receivers(messages) / self.divisor
        return receivers + self.node_mlp(
            receivers, total, condition=condition
        ), messages
