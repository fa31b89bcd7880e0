"""Interaction networks (Battaglia et al. 2016) on a list of edges."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from neuralwx.layers.layer_norm import Condition
from neuralwx.layers.linear import widen
from neuralwx.layers.mlp import MLP
from neuralwx.parallel.partitions import Halo, Partition, PerShard


class Constant(nnx.Variable):
    """An array that is neither learned nor checkpointed, such as a graph.

    As a variable it is an argument of compiled functions, not a literal in them.
    """


class EdgeList(NamedTuple):
    """Directed edges sorted by receiver, which a compiled function may have found."""

    senders: Int[Array, " edge"]
    receivers: Int[Array, " edge"]
    receiver_count: int

    def from_senders(
        self, nodes: Float[Array, "sender width"]
    ) -> Float[Array, "edge width"]:
        return gather(nodes, self.senders)

    def from_receivers(
        self, nodes: Float[Array, "receiver width"]
    ) -> Float[Array, "edge width"]:
        return gather(nodes, self.receivers, is_sorted=True)

    def sum_to_receivers(
        self, messages: Float[Array, "edge width"]
    ) -> Float[Array, "receiver width"]:
        return jax.ops.segment_sum(
            widen(messages),
            self.receivers,
            self.receiver_count,
            indices_are_sorted=True,
            mode="promise_in_bounds",
        ).astype(messages.dtype)


class Edges(nnx.Module):
    """The edges of a fixed graph and their features, sorted by receiver."""

    def __init__(
        self,
        pairs: Int[np.ndarray, "edge 2"],
        features: Float[np.ndarray, "edge feature"],
        receiver_count: int,
    ):
        # By receiver and then sender. One key sorts several times faster than two.
        order = np.argsort(
            pairs[:, 1].astype(np.int64) << 32 | pairs[:, 0], kind="stable"
        )
        self.senders: nnx.Variable = Constant(jnp.asarray(pairs[order, 0], jnp.int32))
        self.receivers: nnx.Variable = Constant(jnp.asarray(pairs[order, 1], jnp.int32))
        self.features: nnx.Variable = Constant(
            jnp.asarray(features.take(order, axis=0))
        )
        self.receiver_count = receiver_count
        self.sender_halo: Halo | None = nnx.data(None)
        self.receiver_halo: Halo | None = nnx.data(None)
        degrees = np.bincount(pairs[:, 1], minlength=receiver_count)
        # Where all receivers have as many edges, reshaping does for indexing.
        self.degree = int(degrees[0]) if np.ptp(degrees) == 0 else None

    def split(
        self, senders: Partition, receivers: Partition, with_senders: bool = False
    ) -> None:
        """Gives each edge to its receiver's shard, or else to its sender's.

        Shards are evened out with edges to empty slots, whose sums nothing reads. Unless
        the edges have one degree, each shard of receivers must have such a slot.
        """
        ends = np.stack([self.senders[...], self.receivers[...]])
        sides, near = (senders, receivers), 0 if with_senders else 1
        owners = sides[near].owners[ends[near]]
        groups = [np.flatnonzero(owners == shard) for shard in range(senders.count)]
        needed = [ends[1 - near, group] for group in groups]
        halo = Halo(sides[1 - near], needed)
        if with_senders:
            self.receiver_halo, self.degree = halo, None
        else:
            self.sender_halo = halo
        self.receiver_count = receivers.size + with_senders * halo.size
        length = receivers.size * (self.degree or 0) or max(map(len, groups))
        features, tables = np.asarray(self.features[...]), []
        for group, far in zip(
            groups, halo.locate(sides[1 - near], needed), strict=True
        ):
            own = sides[near].slots[ends[near, group]]
            sender, receiver = (own, far) if with_senders else (far, own)
            empty = np.setdiff1d(np.arange(receivers.size), receiver)
            padding = np.resize(
                empty if self.degree else empty[-1], length - len(group)
            )
            receiver = np.concatenate([receiver, padding])
            order = np.argsort(receiver, kind="stable")
            sender, group = (np.pad(x, (0, len(padding))) for x in (sender, group))
            tables.append(np.stack([sender, receiver, group])[:, order])
        sender, receiver, edge = np.concatenate(tables, axis=1, dtype=np.int32)
        self.senders, self.receivers = PerShard(sender), PerShard(receiver)
        self.features = PerShard(features[edge])

    def in_blocks(self, count: int) -> "Edges":
        """Of one degree, stacked as `count` sets of edges, each to its own receivers."""
        assert self.degree
        blocks = jax.tree.map(lambda x: split_rows(x, count, self.degree or 1), self)
        blocks.receiver_count = -(-self.receiver_count // count)
        return blocks

    def from_senders(
        self, nodes: Float[Array, "sender width"]
    ) -> Float[Array, "edge width"]:
        return self._listed().from_senders(extended(nodes, self.sender_halo))

    def from_receivers(
        self, nodes: Float[Array, "receiver width"]
    ) -> Float[Array, "edge width"]:
        if self.degree:
            return jnp.repeat(nodes, self.degree, axis=0)
        return self._listed().from_receivers(extended(nodes, self.receiver_halo))

    def sum_to_receivers(
        self, messages: Float[Array, "edge width"]
    ) -> Float[Array, "receiver width"]:
        if self.degree:
            total = widen(messages).reshape(self.receiver_count, self.degree, -1).sum(1)
        else:
            total = self._listed().sum_to_receivers(widen(messages))
        if self.receiver_halo is not None:
            total = self.receiver_halo.fold(total)
        return total.astype(messages.dtype)

    def _listed(self) -> EdgeList:
        return EdgeList(self.senders[...], self.receivers[...], self.receiver_count)


def extended(nodes: Array, halo: Halo | None) -> Array:
    return nodes if halo is None else halo.extend(nodes)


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
        edges: Edges | EdgeList,
        projected_edges: Float[Array, "edge width"],
        senders: Float[Array, "sender width"],
        receivers: Float[Array, "receiver width"],
        condition: Condition = None,
    ) -> tuple[Float[Array, "receiver width"], Float[Array, "edge width"]]:
        """The updated receivers, and the messages μ."""
        messages = self.messages(edges, projected_edges, senders, receivers, condition)
        total = edges.sum_to_receivers(messages)
        return self.update(receivers, total, condition), messages

    def messages(
        self,
        edges: Edges | EdgeList,
        projected_edges: Float[Array, "edge width"],
        senders: Float[Array, "sender width"],
        receivers: Float[Array, "receiver width"],
        condition: Condition = None,
    ) -> Float[Array, "edge width"]:
        projected = projected_edges + edges.from_senders(
            self.edge_mlp.project(1, senders)
        )
        if self.reads_receivers:
            projected += edges.from_receivers(self.edge_mlp.project(2, receivers))
        return self.edge_mlp.finish(projected, condition)

    def update(
        self,
        receivers: Float[Array, "receiver width"],
        total: Float[Array, "receiver width"],
        condition: Condition = None,
    ) -> Float[Array, "receiver width"]:
        """The receivers, given the sum of what their edges bring."""
        return receivers + self.node_mlp(
            receivers, total / self.divisor, condition=condition
        )
