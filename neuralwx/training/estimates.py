"""Whether a stage will fit: its update compiled, and measured without being run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from neuralwx.parallel.costs import Collective, collectives, matrix_operations
from neuralwx.parallel.placement import shapes_of, shardings_of
from neuralwx.training.batches import Feeder, batches_ahead, bytes_on_a_device
from neuralwx.training.evaluation import compile_score
from neuralwx.training.options import TrainingOptions
from neuralwx.training.stages import Evaluation, Stage
from neuralwx.training.state import Skeleton, state_shapes, weights_of
from neuralwx.training.update import Clock, compile_update


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For one device and one update.

    Attributes:
      operations: of matrix products and convolutions.
      held_bytes: weights, their average, the optimiser's state, constants and a batch.
      waiting_bytes: the batches of later updates.
    """

    operations: float
    held_bytes: int
    temporary_bytes: int
    waiting_bytes: int
    collectives: Sequence[Collective]

    @property
    def sent_bytes(self) -> float:
        return sum(each.sent_bytes for each in self.collectives)


def trace_update(
    model: nnx.Module, stage: Stage, mesh: Mesh, options: TrainingOptions
) -> Any:
    """The stage's update as JAX's `Traced`. Nothing is put on a device."""
    trainable, skeleton = (
        frozenset(weights_of(model, stage.trainable)),
        Skeleton.of(model),
    )
    return compile_update(stage, trainable, mesh, options).trace(
        state_shapes(model, stage, mesh, options.shard_optimizer),
        shapes_of(skeleton, shardings_of(skeleton, mesh)),
        Feeder(stage.source, mesh, options.batch_size).shapes(),
        Clock(0, 0, 0),
    )


def estimate(
    model: nnx.Module, stage: Stage, mesh: Mesh, options: TrainingOptions
) -> Estimate:
    batch = Feeder(stage.source, mesh, options.batch_size).shapes()
    return _measured(trace_update(model, stage, mesh, options), batch, mesh)


def _estimate_evaluation(
    model: nnx.Module, evaluation: Evaluation, mesh: Mesh, options: TrainingOptions
) -> Estimate:
    parts, size = (weights_of(model), Skeleton.of(model)), mesh.shape["batch"]
    batch = Feeder(evaluation.final.held_out, mesh, size).shapes()
    arguments = *shapes_of(parts, shardings_of(parts, mesh)), batch, np.arange(size)
    return _measured(
        compile_score(evaluation, mesh, options).trace(*arguments), batch, mesh
    )


def _measured(traced: Any, batch: Any, mesh: Mesh) -> Estimate:
    compiled = traced.lower().compile()
    memory = compiled.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Estimate(
        matrix_operations(traced.jaxpr) / mesh.size,
        memory.argument_size_in_bytes + new_outputs,
        memory.temp_size_in_bytes,
        (1 + batches_ahead(batch)) * bytes_on_a_device(batch),
        collectives(compiled.as_text(), mesh.size),
    )


def estimates_table(
    model: nnx.Module,
    stages: Sequence[Stage],
    evaluation: Evaluation | None,
    mesh: Mesh,
    options: TrainingOptions,
) -> Iterator[str]:
    """Lines of text, each as soon as its stage has been compiled."""
    device = mesh.local_devices[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    yield (
        f"Compiled for {device.device_kind}"
        + (f", which has {limit / 2**20:,.0f} MiB" if limit else "")
        + f". For each of {mesh.size} device(s), in one update:"
    )
    memory = "held", "temporary", "waiting", "total", "sent"
    names = ["stage", "updates", "parameters", "learned", "GFLOP"]
    names += [f"{name} MiB" for name in memory]

    def row(cells: Sequence[str]) -> str:
        return "  ".join(map(str.rjust, cells, (max(len(x), 11) for x in names)))

    def costs(first: Sequence[str], cost: Estimate) -> str:
        parts = cost.held_bytes, cost.temporary_bytes, cost.waiting_bytes
        sizes = (f"{x / 2**20:,.1f}" for x in (*parts, sum(parts), cost.sent_bytes))
        line = row([*first, f"{cost.operations / 1e9:,.3f}", *sizes])
        return line + ("  does not fit" if limit and sum(parts) > limit else "")

    yield row(names)
    for index, stage in enumerate(stages):
        counts = (
            sum(x.size for x in weights_of(model, only).values())
            for only in (..., stage.trainable)
        )
        first = [f"{count:,}" for count in (index, stage.steps, *counts)]
        yield costs(first, estimate(model, stage, mesh, options))
    if evaluation:
        cost = _estimate_evaluation(model, evaluation, mesh, options)
        state = state_shapes(model, stages[-1], mesh, options.shard_optimizer)
        held = cost.held_bytes + bytes_on_a_device((state.ema, state.optimizer))
        yield costs(
            ["evaluation", "", "", ""], dataclasses.replace(cost, held_bytes=held)
        )
