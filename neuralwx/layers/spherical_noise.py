"""GenCast's noise (Price et al. 2024): isotropic on the sphere, whatever the grid."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from neuralwx.geometry.grids import Grid
from neuralwx.layers.message_passing import Constant
from neuralwx.parallel.blocks import Blocks
from neuralwx.parallel.partitions import PerShard

_ROWS_AT_ONCE = 8


class SphericalNoise(nnx.Module):
    """ε = Σ_{l<L} Σ_m √(4π/(L(2l + 1)))·ξ_lm·Y_lm, with L half the longitudes.

    Each degree carries the variance 1/L, so every point has variance 1.
    """

    def __init__(self, grid: Grid):
        from dinosaur import associated_legendre  # It takes seconds to import.

        self.blocks = Blocks(grid.shape)
        degrees = len(grid.longitude) // 2
        # Over [−1, 1] these have unit norm. The inverse FFT counts an order m > 0 twice.
        gains = np.tile(
            np.sqrt(1 / (degrees * (2 * np.arange(degrees) + 1))), (degrees, 1)
        )
        gains[0] *= np.sqrt(2)
        sines = np.sin(np.deg2rad(grid.latitude))
        dtype = jax.dtypes.canonicalize_dtype(float)
        table = np.empty((degrees, len(sines), degrees), dtype)
        for first in range(0, len(sines), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            table[:, rows] = (
                associated_legendre.evaluate(degrees, degrees, sines[rows])
                * gains[:, None]
            )
        # As a literal in a program it would take gigabytes at 0.25°.
        self.legendre: nnx.Variable = Constant(jnp.asarray(table))

    def split(self, blocks: Blocks) -> None:
        """Each shard draws all the coefficients, and sums them on its own band."""
        table, self.blocks = np.asarray(self.legendre[...]), blocks
        self.legendre = PerShard(
            np.concatenate([table[:, x] for x in blocks.band_rows])
        )

    def __call__(
        self, key: PRNGKeyArray, fields: int
    ) -> Float[Array, "field latitude longitude"]:
        def band(legendre: Array, key: PRNGKeyArray) -> Array:
            orders, _, degrees = legendre.shape
            draws = jax.random.normal(key, (orders, degrees, 2, fields), legendre.dtype)
            draws = draws.at[0, :, 1].set(0)  # Order 0 has no sine.
            real, imaginary = jnp.einsum(
                "myl,mlpf->pfym", legendre, draws, precision="highest"
            )
            return jnp.fft.irfft(
                jax.lax.complex(real, imaginary), self.blocks.shape[1], norm="forward"
            )

        return self.blocks.from_bands(band, self.legendre[...], key)
