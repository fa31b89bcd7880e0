"""Maps cut into blocks: rows over the mesh's `y`, and columns over its `x`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from neuralwx.parallel.mesh import constrain, manually
from neuralwx.parallel.partitions import BY_SHARD, Partition

Maps = Float[Array, "field _ _"]
_BY_BLOCK = PartitionSpec(None, "y", "x")


@dataclasses.dataclass(frozen=True)
class Blocks:
    """All have one shape, so a map that they do not divide is padded at its far ends.

    A *band* is a shard's share of the whole rows that the shards of one `y` have between
    them. Work along a row, such as a Fourier transform, is done on bands.
    """

    shape: tuple[int, int]
    x: int = 1
    y: int = 1

    @property
    def count(self) -> int:
        return self.x * self.y

    @property
    def block_shape(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.y), -(-self.shape[1] // self.x)

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.block_shape[0] * self.y, self.block_shape[1] * self.x

    @property
    def partition(self) -> Partition:
        """Of the points, which are numbered row by row, as are a block's slots."""
        rows, columns = self.block_shape
        (y, x), (row, column) = np.divmod(
            np.indices(self.shape).reshape(2, -1), [[rows], [columns]]
        )
        return Partition(
            x * self.y + y, row * columns + column, self.count, rows * columns
        )

    @property
    def band_rows(self) -> np.ndarray:
        """By shard, the rows of its band. Any row stands in for padding."""
        rows = np.arange(self.x * self._band_height).reshape(self.x, 1, -1)
        rows = rows + self.block_shape[0] * np.arange(self.y)[:, None]
        return rows.reshape(self.count, -1) % self.shape[0]

    def crop(self, padded: Array) -> Array:
        rows, columns = self.shape
        return constrain(padded[..., :rows, :columns], "y", "x")

    def to_nodes(self, maps: Maps, turn: Any = None) -> Float[Array, "node field"]:
        """A row for each slot of `partition`, after rolling the columns by `turn`."""

        def local(block: Maps, turn: Any) -> Array:
            return self._turned(block, turn).reshape(len(block), -1).T

        if self.count == 1:
            return local(maps, turn)
        padded = _padded(constrain(maps, "y", "x"), *self.padded_shape)
        return manually(local, (_BY_BLOCK, PartitionSpec()), BY_SHARD)(padded, turn)

    def to_maps(self, nodes: Float[Array, "node field"], turn: Any = None) -> Maps:
        """The inverse of `to_nodes`."""

        def local(nodes: Array, turn: Any) -> Maps:
            block = nodes.T.reshape(-1, *self.block_shape)
            return self._turned(block, None if turn is None else -turn)

        if self.count == 1:
            return local(nodes, turn)
        return self.crop(
            manually(local, (BY_SHARD, PartitionSpec()), _BY_BLOCK)(nodes, turn)
        )

    def from_bands(self, band: Any, rows: Array, shared: Any) -> Maps:
        """The maps of which each shard computes `band(its rows, shared)`."""
        if self.count == 1:
            return band(rows, shared)
        specs = (BY_SHARD, PartitionSpec()), _BY_BLOCK
        return self.crop(
            manually(lambda *x: self._to_block(band(*x)), *specs)(rows, shared)
        )

    @property
    def _band_height(self) -> int:
        return -(-self.block_shape[0] // self.x)

    def _turned(self, block: Maps, turn: Any) -> Maps:
        if turn is None:
            return block
        return self._to_block(jnp.roll(self._to_band(block), turn, -1))

    def _to_band(self, block: Maps) -> Maps:
        if self.x == 1:
            return block
        block = _padded(block, self.x * self._band_height, block.shape[2])
        return jax.lax.all_to_all(block, "x", 1, 2, tiled=True)[..., : self.shape[1]]

    def _to_block(self, band: Maps) -> Maps:
        if self.x == 1:
            return band
        band = _padded(band, band.shape[1], self.padded_shape[1])
        return jax.lax.all_to_all(band, "x", 2, 1, tiled=True)[:, : self.block_shape[0]]


def _padded(maps: Maps, rows: int, columns: int) -> Maps:
    return jnp.pad(
        maps, [(0, 0), (0, rows - maps.shape[1]), (0, columns - maps.shape[2])]
    )
