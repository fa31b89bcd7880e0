"""One update: gradients, accumulation, the optimiser and the moving average."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree

from neuralwx.metrics import Metrics
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import replicated, sharded_on
from neuralwx.training.batches import without_padding
from neuralwx.training.options import TrainingOptions
from neuralwx.training.stages import Objective, Stage
from neuralwx.training.state import (
    Skeleton,
    TrainState,
    Weights,
    fill_cache,
    state_shardings,
)

Gradients = tuple[tuple[Array, Metrics], Weights]


class Clock(NamedTuple):
    """Where a run stands. With the seed, it fixes an update's random numbers."""

    step: int  # updates made so far
    step_in_stage: int
    draw: int  # restarts made so far


def compile_update(
    stage: Stage, trainable: frozenset[str], mesh: Mesh, options: TrainingOptions
) -> Any:
    """(state, skeleton, batch, clock) → (state, (numbers, metrics)). Donates the state."""

    def update(
        state: TrainState, skeleton: Skeleton, batch: PyTree, clock: Clock
    ) -> tuple[TrainState, Any]:
        learned = {name: state.weights[name] for name in trainable}
        (loss, metrics), gradients = _gradients(
            stage, mesh, options, learned, state.weights, skeleton, batch, clock
        )
        rate = stage.schedule(clock.step_in_stage)
        changes, optimizer = stage.optimizer(rate).update(
            gradients, state.optimizer, learned
        )
        weights = state.weights | optax.apply_updates(learned, changes)  # type: ignore[operator]
        # Never longer than the run so far, so that the initial weights leave no trace.
        share = 2 / (jnp.minimum(clock.step + 1, options.ema_steps) + 1)
        ema = jax.tree.map(
            lambda old, new: old + share.astype(old.dtype) * (new - old),
            state.ema,
            weights,
        )
        numbers = {
            "loss": loss,
            "grad_norm": optax.tree.norm(gradients),
            "weight_norm": optax.tree.norm(weights),
            "learning_rate": rate,
        }
        state = TrainState(weights, ema, optimizer)
        shardings = state_shardings(state, mesh, options.shard_optimizer)
        return jax.lax.with_sharding_constraint(state, shardings), (numbers, metrics)

    return jit(
        update,
        options.precision,
        donate_argnums=0,
        out_shardings=(None, replicated(mesh)),
    )


def compile_gradients(
    stage: Stage, trainable: frozenset[str], mesh: Mesh, options: TrainingOptions
) -> Any:
    """Those of the update with the same arguments, before they are clipped.

    It is a program of its own, so that looking at them cannot change an update's rounding.
    """

    def gradients(state: TrainState, *arguments: Any) -> Weights:
        learned = {name: state.weights[name] for name in trainable}
        return _gradients(stage, mesh, options, learned, state.weights, *arguments)[1]

    return jit(gradients, options.precision, out_shardings=replicated(mesh))


def _gradients(
    stage: Stage,
    mesh: Mesh,
    options: TrainingOptions,
    learned: Weights,
    weights: Weights,
    skeleton: Skeleton,
    batch: PyTree,
    clock: Clock,
) -> Gradients:
    key = jax.random.fold_in(jax.random.key(options.seed), clock.draw)
    keys = jax.random.split(jax.random.fold_in(key, clock.step), options.batch_size)
    model = skeleton.bind(weights)
    model.set_attributes(**stage.attributes, raise_if_not_found=False)
    return loss_and_gradients(
        without_padding(stage.objective, stage.source, mesh),
        mesh,
        options.microbatch_size,
        learned,
        weights,
        Skeleton.of(model),
        batch,
        keys,
    )


def loss_and_gradients(
    objective: Objective,
    mesh: Mesh,
    microbatch_size: int,
    learned: Weights,
    weights: Weights,
    skeleton: Skeleton,
    batch: PyTree,
    keys: PRNGKeyArray,
) -> Gradients:
    """The batch's loss and metrics, and the gradient for `learned`, a part of `weights`."""
    accumulate = functools.partial(_accumulate, objective, microbatch_size)
    if not microbatch_size or mesh.shape["batch"] == 1:
        with sharded_on(mesh):
            return accumulate(learned, weights, skeleton, batch, keys)

    # Each device works through its own examples, and they exchange gradients once.
    def on_device(*arguments: Any) -> Gradients:
        (loss, metrics), gradients = accumulate(*arguments)
        loss, gradients = jax.lax.pmean((loss, gradients), "batch")
        return (loss, jax.lax.psum(metrics, "batch")), gradients

    whole, split = PartitionSpec(), PartitionSpec("batch")
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(whole, whole, whole, split, split),
        out_specs=whole,
        axis_names={"batch"},
        check_vma=False,
    )(learned, weights, skeleton, batch, keys)


def _accumulate(
    objective: Objective,
    microbatch_size: int,
    learned: Weights,
    weights: Weights,
    skeleton: Skeleton,
    batch: PyTree,
    keys: PRNGKeyArray,
) -> Gradients:
    """Averages over microbatches, which share one filling of the model's cache."""

    def prepare(learned: Weights) -> tuple[Any, Any]:
        model = skeleton.bind(weights | learned)
        model.train()
        fill_cache(model)
        graphdef, varying, *constants = nnx.split(model, (nnx.Param, nnx.Cache), ...)
        return varying, (graphdef, constants)

    varying, pull_back, (graphdef, constants) = jax.vjp(prepare, learned, has_aux=True)
    passes = len(keys) // (microbatch_size or len(keys))

    @functools.partial(jax.value_and_grad, has_aux=True)
    def share_of_loss(varying: Any, batch: PyTree, keys: PRNGKeyArray) -> Any:
        loss, metrics = objective(nnx.merge(graphdef, varying, *constants), batch, keys)
        return loss / passes, metrics

    def add_pass(total: Any, microbatch: Any) -> tuple[Any, Any]:
        scores, gradients = share_of_loss(varying, *microbatch)
        return jax.tree.map(operator.add, total, gradients), scores

    if passes == 1:
        scores, gradients = share_of_loss(varying, batch, keys)
    else:
        microbatches = jax.tree.map(
            lambda x: x.reshape(passes, -1, *x.shape[1:]), (batch, keys)
        )
        gradients, each = jax.lax.scan(
            add_pass, optax.tree.zeros_like(varying), microbatches
        )
        scores = jax.tree.map(lambda x: x.sum(axis=0), each)
    return scores, pull_back(gradients)[0]
