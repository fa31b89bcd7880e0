"""Training a language model, from its config."""

import logging

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray
from ml_collections import ConfigDict

from neuralwx import UserError
from neuralwx.metrics import Mean, Metrics
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.runs import experiment_config, start_run
from neuralwx.training.stages import Evaluation, Examples

from .corpus import PADDING, Corpus, Pages, Windows, read_corpus
from .model import LanguageModel

# Commands show what is logged under this name, wherever this folder is copied to.
logger = logging.getLogger("neuralwx.text")


def text_config(options: LanguageModel.Options) -> ConfigDict:
    config = experiment_config(train, options)
    config.eval_tokens = 2**15  # in each evaluation but the last
    return config


def next_token_loss(
    model: LanguageModel, windows: Int[Array, "*batch token"], keys: PRNGKeyArray
) -> tuple[Array, Metrics]:
    """The mean cross-entropy, in nats, of every token but each window's first."""
    windows = windows.reshape(-1, windows.shape[-1])
    tokens, counts = jnp.maximum(windows, 0), windows[:, 1:] != PADDING
    losses = optax.softmax_cross_entropy_with_integer_labels(
        model(tokens[:, :-1], keys), tokens[:, 1:]
    )
    total, count = jnp.sum(losses, where=counts), counts.sum()
    metrics = {"loss": Mean(total, count), "perplexity": Mean(total, count, np.exp)}
    return total / count, metrics


def train(config: ConfigDict, folder: RunFolder) -> None:
    with start_run(config, folder, uses=["data.stride"]) as run:
        if min(config.data.stride, config.eval_tokens) < 1:
            raise UserError("data.stride and eval_tokens must be at least 1.")
        corpus = read_corpus(config.data.path, config.data.eval_path)
        logger.info(f"Read {(summary := str(corpus))}")
        facts = {"is_text": corpus.is_text, "vocabulary_size": corpus.vocabulary_size}
        model = run.build(LanguageModel, lambda: facts, summary)
        _check_suits(corpus, model, config.data.path)
        context = model.options.context

        def pages(most: int) -> Examples:
            parts = corpus.train, corpus.held_out
            return Examples(*(Pages(part, context, most) for part in parts))

        windows = Windows(corpus.train, context, config.data.stride)
        periodic, final = pages(config.eval_tokens), pages(len(corpus.held_out))
        stages = [run.stage(windows, next_token_loss)]
        run.fit(model, stages, Evaluation(next_token_loss, periodic, final))
        folder.act(lambda: _log_result(folder, corpus))


def _check_suits(corpus: Corpus, model: LanguageModel, path: str) -> None:
    if len(corpus.train) <= model.options.context:
        raise UserError(
            f"{path} leaves {len(corpus.train)} tokens to train on, but a window needs one "
            f"more than model.context, {model.options.context}. Give a longer text, or "
            "shorten the context."
        )
    if corpus.is_text != model.is_text:
        kind = "text" if model.is_text else "token ids"
        raise UserError(f"init_from was trained on {kind}, which {path} is not.")
    if corpus.vocabulary_size > model.vocabulary_size:
        raise UserError(
            f"The data has ids up to {corpus.vocabulary_size - 1}, but init_from knows only "
            f"those up to {model.vocabulary_size - 1}."
        )


def _log_result(folder: RunFolder, corpus: Corpus) -> None:
    last = read_history(folder.path)[-1]
    loss, perplexity = (np.float64(last[name]) for name in ("loss", "perplexity"))
    logger.info(
        f"Held-out loss {loss:.4f} nats a {'byte' if corpus.is_text else 'token'}, "
        f"perplexity {perplexity:.3f}, with the EMA weights of step {last['step']}"
    )
