"""Continuing a prompt, one token at a time, with a key-value cache."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from neuralwx import UserError
from neuralwx.parallel.compilation import jit
from neuralwx.training.state import Skeleton, Weights, weights_of

from .corpus import Tokens, decode, encode
from .model import LanguageModel


def generate(
    model: LanguageModel,
    prompt: str | Sequence[int] | Tokens,
    length: int = 500,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
) -> str | Tokens:
    """The prompt and `length` more tokens: text for text, and ids for ids.

    When the context is full, its later half is read again as the start of a new one, so
    the model meets only windows like those that it was trained on.

    Args:
      temperature: divides the logits; 0 takes the likeliest token.
      top_k: draws among so many of the likeliest; 0 among all.
    """
    if not (length >= 0 and 0 <= temperature < math.inf and top_k >= 0):
        raise UserError("length, temperature and top_k must be at least 0, and finite.")
    tokens, context = _tokens_of(model, prompt), model.options.context
    end, reading = len(tokens) + length, min(len(tokens), context)
    parts = Skeleton.of(model), weights_of(model)
    settings = jax.random.key(seed), temperature, min(top_k, model.vocabulary_size)
    while len(tokens) < end:
        first = len(tokens) - reading
        window = np.zeros(context + 1, np.int32)
        window[:reading] = tokens[first:]
        stop = min(end - first, len(window))
        filled = _compiled_fill()(*parts, window, first, reading, stop, *settings)
        tokens += filled.tolist()[reading:stop]
        reading = max(context // 2, 1)
    return decode(np.array(tokens)) if isinstance(prompt, str) else np.array(tokens)


def _tokens_of(model: LanguageModel, prompt: Any) -> list[int]:
    if isinstance(prompt, str) and not model.is_text:
        raise UserError(
            "This model was trained on token ids, so its prompt is ids too."
        )
    # With no prompt, a text goes on as after the end of a line.
    ids = encode(prompt or "\n") if isinstance(prompt, str) else np.asarray(prompt)
    is_valid = ids.size and ids.ndim == 1 and ids.dtype.kind in "iu"
    if not (is_valid and 0 <= int(ids.min()) <= int(ids.max()) < model.vocabulary_size):
        raise UserError(
            f"The prompt must be one or more ids from 0 to {model.vocabulary_size - 1}."
        )
    return ids.tolist()


@functools.cache
def _compiled_fill() -> Any:
    return jit(_fill, static_argnames="top_k")


def _fill(
    skeleton: Skeleton,
    weights: Weights,
    window: Int[Array, " token"],
    first: Array,
    known: Array,
    stop: Array,
    key: PRNGKeyArray,
    temperature: Array,
    top_k: int,
) -> Int[Array, " token"]:
    """Draws `window[known:stop]`. The window begins at token `first` of the whole text."""
    model = skeleton.bind(weights)
    model.eval()
    # What this caches past the known tokens is replaced before any query sees it.
    _, cache = model.extend(window[None, :-1])

    def draw(position: Array, carry: Any) -> Any:
        window, cache = carry
        last = window[position - 1]
        logits, cache = model.extend(last[None, None], cache, position - 1)
        own_key = jax.random.fold_in(key, first + position)
        token = _choose(logits[0, 0], own_key, temperature, top_k)
        return window.at[position].set(token.astype(window.dtype)), cache

    return jax.lax.fori_loop(known, stop, draw, (window, cache))[0]


def _choose(
    logits: Float[Array, " vocabulary"],
    key: PRNGKeyArray,
    temperature: Array,
    top_k: int,
) -> Array:
    """By the Gumbel-max trick, which needs no division by the temperature."""
    scores = logits + temperature * jax.random.gumbel(key, logits.shape)
    if not top_k:
        return scores.argmax()
    likeliest = jax.lax.top_k(logits, top_k)[1]
    return likeliest[jnp.argmax(scores[likeliest])]
