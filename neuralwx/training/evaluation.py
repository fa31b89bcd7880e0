"""Scoring weights on fixed examples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from neuralwx.metrics import Mean, Metrics, summarize
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import map_over, replicated, sharded_on
from neuralwx.parallel.placement import gathered
from neuralwx.training.batches import Feeder, without_padding
from neuralwx.training.options import TrainingOptions
from neuralwx.training.stages import Evaluation, Source
from neuralwx.training.state import Skeleton, Weights, fill_cache


def compile_score(evaluation: Evaluation, mesh: Mesh, options: TrainingOptions) -> Any:
    """(weights, skeleton, one example for each `batch` shard, their indices) → metrics."""

    def score(model: Any, batch: PyTree, keys: Array) -> Metrics:
        loss, metrics = evaluation.objective(model, batch, keys)
        return {"loss": Mean(loss, 1.0), **metrics}

    return _compile_for_each(score, evaluation.final.train, mesh, options)


def _compile_for_each(
    function: Callable[..., PyTree],
    source: Source,
    mesh: Mesh,
    options: TrainingOptions,
) -> Any:
    function = without_padding(function, source, mesh)

    def for_each(
        weights: Weights, skeleton: Skeleton, batch: PyTree, indices: Array
    ) -> PyTree:
        def one(example: PyTree, index: Array) -> PyTree:
            key = jax.random.fold_in(jax.random.key(options.seed), index)
            result = function(model, *jax.tree.map(lambda x: x[None], (example, key)))
            return jax.tree.map(jnp.asarray, result)

        with sharded_on(mesh):
            model = skeleton.bind(weights)
            fill_cache(model)
            return map_over("batch", one)(batch, indices)

    return jit(for_each, options.precision, out_shardings=replicated(mesh))


class Evaluator:
    """Scores each example of a source once, alone, and with the same noise each time.

    Args:
      pause: is called before each batch, and may raise.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        skeleton: Skeleton,
        mesh: Mesh,
        options: TrainingOptions,
        pause: Callable[[], None],
    ):
        self._score = compile_score(evaluation, mesh, options)
        self._shown = evaluation.periodic.held_out
        if illustrator := evaluation.illustrator:
            self._sample = _compile_for_each(
                illustrator.sample, self._shown, mesh, options
            )
        self._skeleton, self._mesh, self._pause = skeleton, mesh, pause

    def __call__(self, weights: Weights, source: Source) -> dict[str, float]:
        """Whatever stands in for an unusable example, or fills the last batch, is dropped."""
        weights = self._whole(weights)
        size, count = self._mesh.shape["batch"], len(source)
        order = np.arange(count + -count % size).reshape(-1, size)
        batches = Feeder(source, self._mesh, size).batches(order % count)
        scores, counts = [], []
        for indices, batch in zip(order, batches, strict=True):
            self._pause()
            each = self._score(weights, self._skeleton, batch.arrays, indices)
            batch.read_on()
            scores.append(jax.device_get(each))
            counts.extend((indices < count) & (batch.attempts == 0))
        joined = jax.tree.map(lambda *x: np.concatenate(x)[np.array(counts)], *scores)
        return summarize(joined) | {"examples": int(sum(counts))}

    def sample(self, weights: Weights) -> PyTree:
        """The illustrator's arrays."""
        first = np.zeros(self._mesh.shape["batch"], int)
        [batch] = Feeder(self._shown, self._mesh, len(first)).batches([first])
        each = self._sample(self._whole(weights), self._skeleton, batch.arrays, first)
        return jax.tree.map(lambda x: x[0], jax.device_get(each))

    def _whole(self, weights: Weights) -> Weights:
        if all(x.is_fully_replicated for x in weights.values()):
            return weights
        return gathered(weights, self._mesh)
