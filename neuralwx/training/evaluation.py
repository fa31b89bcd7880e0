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
from neuralwx.training.stages import Evaluation, Source
from neuralwx.training.state import Skeleton, Weights, fill_cache


def compile_score(evaluation: Evaluation, mesh: Mesh, seed: int) -> Any:
    """(weights, skeleton, one example for each `batch` shard, their indices) → metrics."""
    objective = without_padding(evaluation.objective, evaluation.final.train, mesh)

    def score(
        weights: Weights, skeleton: Skeleton, batch: PyTree, indices: Array
    ) -> Metrics:
        def one(example: PyTree, index: Array) -> Metrics:
            key = jax.random.fold_in(jax.random.key(seed), index)
            loss, metrics = objective(
                model, *jax.tree.map(lambda x: x[None], (example, key))
            )
            return jax.tree.map(jnp.asarray, {"loss": Mean(loss, 1.0), **metrics})

        with sharded_on(mesh):
            model = skeleton.bind(weights)
            fill_cache(model)
            return map_over("batch", one)(batch, indices)

    return jit(score, out_shardings=replicated(mesh))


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
        seed: int,
        pause: Callable[[], None],
    ):
        self._score = compile_score(evaluation, mesh, seed)
        self._skeleton, self._mesh, self._pause = skeleton, mesh, pause

    def __call__(self, weights: Weights, source: Source) -> dict[str, float]:
        """Whatever stands in for an unusable example, or fills the last batch, is dropped."""
        if not all(x.is_fully_replicated for x in weights.values()):
            weights = gathered(weights, self._mesh)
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
