"""This package's side of a benchmark of a graph model."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.inference.stepper import Stepper
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.state import Skeleton, fill_cache, weights_of, with_weights
from neuralwx.training.update import loss_and_gradients
from neuralwx.weather.objectives import create_objective


def build(workload: Workload, weights: Any = None) -> Simulator:
    model = workload.blueprint().build()
    model.set_attributes(rematerialize=workload.rematerialize, raise_if_not_found=False)
    return with_weights(model, weights) if weights else model


def train(workload: Workload, weights: Any = None) -> Side:
    """What an update does before its optimiser."""
    model, config = build(workload, weights), workload.config
    objective = create_objective(
        workload.task(), config.loss, dict(config.loss_weights), config.members
    )
    mesh = create_mesh(devices=jax.devices()[:1])
    step = functools.partial(
        loss_and_gradients, objective, mesh, config.microbatch_size
    )
    keys = jax.random.split(jax.random.key(0), workload.batch_size)
    batch = jax.device_put(workload.batch())
    arguments = weights_of(model), {}, Skeleton.of(model), batch, keys
    compiled = jit(step, workload.precision).lower(*arguments).compile()
    return Side(
        lambda: compiled(*arguments),
        lambda result: {"loss": result[0][0], **result[1]},
        compiled,
    )


def step(workload: Workload, weights: Any = None) -> Side:
    """A step in the middle of a forecast, from arrays on the device to arrays there."""
    model, batch = build(workload, weights), jax.device_put(workload.batch())

    def cached(model: Simulator) -> Simulator:
        fill_cache(model)
        return model

    def advance(model: Simulator, frames: Any, forcings: Any, key: Any) -> Any:
        state = model.encode(frames[0], forcings[0, :2], key)
        return model.decode(model.advance(state, forcings[0, 2], key))[None]

    arguments = jit(cached)(model), batch.inputs, batch.forcings, jax.random.key(0)
    compiled = jit(advance, workload.precision).lower(*arguments).compile()
    return Side(lambda: compiled(*arguments), lambda x: {"fields": x}, compiled)


def forecast(workload: Workload, weights: Any = None) -> Side:
    """What `forecast` does between reading and writing, host transfers included."""
    model, batch = build(workload, weights), workload.batch()
    stepper = Stepper(model, jax.devices()[:1], precision=workload.precision)
    keys = jax.random.split(jax.random.key(0), 1)

    def call() -> list[np.ndarray]:
        stepper.fill_cache()  # A forecast does this once, however many steps it has.
        return [
            step.fields
            for frames, forcings in zip(batch.inputs, batch.forcings, strict=True)
            for step in stepper.run(
                frames[None], iter(np.split(forcings[None], [2], 1)), keys
            )
        ]

    return Side(call, lambda result: {"fields": np.concatenate(result)})
