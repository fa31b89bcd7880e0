"""A causal transformer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from neuralwx import UserError
from neuralwx.layers.layer_norm import LayerNorm
from neuralwx.layers.linear import initial_kernel, matmul, widen
from neuralwx.layers.transformer import TransformerLayer

from .attention import GREATEST_SHARPNESS, causal_attention, rotated
from .corpus import LARGEST_VOCABULARY
from .dropout import dropout

Logits = Float[Array, "batch token vocabulary"]
# For each layer, the keys and values at every position of the context.
Cache = list[tuple[Array, Array]]


def squared_relu(x: Array) -> Array:
    """Cheaper than GELU, and learns language sooner (So et al. 2021)."""
    return jnp.square(jax.nn.relu(x))


class LanguageModel(nnx.Module):
    """Gives the logits of the token that follows each one.

    Args:
      facts: the corpus's `is_text` and `vocabulary_size`.
    """

    @dataclasses.dataclass(frozen=True)
    class Options:
        """Attributes:
        context: the most tokens that a prediction reads.
        expansion: the feed-forward layers' width, as a multiple of `width`.
        dropout: the rate, on the embeddings and on the output of every branch.
        sharpness: attention's logit for a query and a key that are parallel.
        vocabulary_size: room for more token ids than the data has, if it is larger.
        """

        context: int = 256
        width: int = 384
        layers: int = 6
        heads: int = 6
        expansion: int = 4
        dropout: float = 0.2
        sharpness: float = 12.0
        vocabulary_size: int = 0

        def __post_init__(self) -> None:
            for name in ("context", "width", "layers", "heads", "expansion"):
                if getattr(self, name) < 1:
                    raise UserError(f"model.{name} must be at least 1.")
            if self.width % (2 * self.heads):
                raise UserError(
                    f"model.width is {self.width}, but must be a multiple of twice "
                    f"model.heads, {2 * self.heads}."
                )
            if not 0 <= self.dropout < 1:
                raise UserError("model.dropout must be at least 0, and below 1.")
            for name, most in (
                ("sharpness", GREATEST_SHARPNESS),
                ("vocabulary_size", LARGEST_VOCABULARY),
            ):
                if not 0 <= getattr(self, name) <= most:
                    raise UserError(f"model.{name} must be from 0 to {most}.")

    def __init__(
        self,
        options: Options,
        facts: Mapping[str, Any],
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ):
        self.options, self.dtype, self.is_text = options, dtype, facts["is_text"]
        self.vocabulary_size = size = max(
            facts["vocabulary_size"], options.vocabulary_size
        )
        if self.is_text and size > facts["vocabulary_size"]:
            raise UserError("model.vocabulary_size is for token ids, and this is text.")
        self.deterministic = True  # Until NNX's `train()`.
        width, depth = options.width, options.layers
        self.embedding = initial_kernel(size, width, width, rngs)
        sizes = width, options.heads, options.expansion * width
        self.layers = nnx.List(
            [
                TransformerLayer(
                    *sizes, depth=depth, activation=squared_relu, rngs=rngs
                )
                for _ in range(depth)
            ]
        )
        self.norm = LayerNorm(width, rngs=rngs)
        self.readout_kernel = initial_kernel(width, size, 16 * width, rngs)

    def __call__(
        self, tokens: Int[Array, "batch token"], keys: PRNGKeyArray | None = None
    ) -> Logits:
        """In training, each example needs a key for its dropout."""
        return self.extend(tokens, keys=keys)[0]

    def extend(
        self,
        tokens: Int[Array, "batch token"],
        cache: Cache | None = None,
        start: Int[Array, ""] | int = 0,
        keys: PRNGKeyArray | None = None,
    ) -> tuple[Logits, Cache]:
        """For tokens from position `start` on, after those that `cache` holds.

        With no cache, it gives one that is as long as `tokens`.
        """
        positions = start + jnp.arange(tokens.shape[1])
        extended: Cache = []

        def attend(*nodes: Array) -> Array:
            query, key, value = (
                x.reshape(*tokens.shape, *x.shape[1:]).swapaxes(1, 2) for x in nodes
            )
            query, key = rotated(query, positions), rotated(key, positions)
            if cache:
                key, value = (
                    jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=2)
                    for old, new in zip(cache[len(extended)], (key, value), strict=True)
                )
            extended.append((key, value))
            sharpness = self.options.sharpness
            heads = causal_attention(query, key, value, positions, sharpness)
            return heads.swapaxes(1, 2).reshape(nodes[0].shape)

        drop = self._dropout(keys)
        x = drop(-1, 0, self.embedding[...][tokens.ravel()].astype(self.dtype))
        for index, layer in enumerate(self.layers):
            x = layer(attend, x, drop=functools.partial(drop, index))
        logits = widen(matmul(self.norm(x), self.readout_kernel[...]))
        return logits.reshape(*tokens.shape, -1), extended

    def _dropout(self, keys: PRNGKeyArray | None) -> Any:
        """(layer, branch, x) → x after dropout. The embedding is layer −1."""
        rate, places = self.options.dropout, (len(self.layers) + 1, 2)
        if self.deterministic or not rate:
            return lambda layer, branch, x: x
        seeds = jax.vmap(lambda key: jax.random.bits(key, places, jnp.uint32))(keys)
        return lambda layer, branch, x: dropout(x, rate, seeds[:, layer, branch])
