"""One update's loss and raw gradients, on any mesh of this process's devices."""

import functools

import jax
import numpy as np

from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import create_mesh
from neuralwx.parallel.placement import place, shardings_of
from neuralwx.training.batches import Feeder, without_padding
from neuralwx.training.state import Skeleton, with_weights
from neuralwx.training.update import loss_and_gradients


def gradients_on(model, weights, stage, devices=1, microbatch=1, **shards):
    """The loss and gradients by name, and the compiled program."""
    mesh = create_mesh(devices=jax.devices()[:devices], **shards)
    model = with_weights(model, weights)
    model.set_attributes(**stage.attributes, raise_if_not_found=False)
    if mesh.shape["x"] * mesh.shape["y"] > 1:
        model.split(mesh.shape["x"], mesh.shape["y"])
    (batch,) = Feeder(stage.source, mesh, 2).batches([np.array([0, 5])])
    own = weights, {}, Skeleton.of(model)
    keys = jax.random.split(jax.random.key(0), 2)
    arguments = *place(own, shardings_of(own, mesh)), batch.arrays, keys
    objective = without_padding(stage.objective, stage.source, mesh)
    step = jit(functools.partial(loss_and_gradients, objective, mesh, microbatch))
    compiled = step.lower(*arguments).compile()
    (loss, _), gradients = compiled(*arguments)
    return jax.device_get({"loss": loss, **gradients}), compiled


def worst_error(actual, expected):
    """Over the size of each array."""
    return np.max(
        [abs(actual[k] - x).max() / (abs(x).max() or 1) for k, x in expected.items()]
    )
