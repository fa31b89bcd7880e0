"""A model taken apart into named weights and the rest, and the state of training."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from neuralwx.errors import UserError
from neuralwx.parallel.mesh import replicated
from neuralwx.parallel.placement import shapes_of, spread_over_batch
from neuralwx.training.stages import Optimizer, Stage

# By path, such as "decoder/output_mlp/kernels/0". Checkpoints hold these names.
Weights = dict[str, Array]


class TrainState(NamedTuple):
    weights: Weights
    ema: Weights
    optimizer: optax.OptState


def fresh_state(
    weights: Weights, optimizer: Optimizer, trainable: Collection[str]
) -> TrainState:
    own, ema = jax.tree.map(jnp.copy, (weights, weights))  # The state is donated.
    learned = {name: weights[name] for name in trainable}
    return TrainState(own, ema, optimizer(0.0).init(learned))


def state_shardings(state: TrainState, mesh: Mesh, shard_optimizer: bool) -> TrainState:
    whole = jax.tree.map(lambda _: replicated(mesh), state)
    if not shard_optimizer:
        return whole
    spread = jax.tree.map(lambda x: spread_over_batch(x.shape, mesh), state)
    return spread._replace(weights=whole.weights)


def state_shapes(
    model: nnx.Module, stage: Stage, mesh: Mesh, shard_optimizer: bool
) -> TrainState:
    """Of the state during a stage, with its shardings."""
    trainable = weights_of(model, stage.trainable)
    state = jax.eval_shape(
        lambda weights: fresh_state(weights, stage.optimizer, trainable),
        weights_of(model),
    )
    return shapes_of(state, state_shardings(state, mesh, shard_optimizer))


def weights_of(model: nnx.Module, only: nnx.filterlib.Filter = ...) -> Weights:
    """The model's parameters, or those that pass a filter."""
    state = nnx.state(model, nnx.All(nnx.Param, only))
    return {
        "/".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(state)
    }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model less its weights. Its graphs and statistics are the pytree's leaves."""

    constants: Any
    graphdef: Any = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: nnx.Module) -> "Skeleton":
        graphdef, parameters, *constants = nnx.split(model, nnx.Param, ...)
        return cls(
            constants,
            graphdef,
            jax.tree.structure(parameters),
            tuple(weights_of(model)),
        )

    def bind(self, weights: Mapping[str, Any]) -> Any:
        """A model with these weights."""
        parameters = self.structure.unflatten(weights[name] for name in self.names)
        return nnx.merge(self.graphdef, parameters, *self.constants, copy=True)


def fill_cache(model: nnx.Module) -> None:
    """Lets a model do, once, the work that is the same for every example.

    A model opts in with a `fill_cache` method that sets `nnx.Cache` variables from
    its weights. Gradients flow through them.
    """
    if hasattr(model, "fill_cache"):
        model.fill_cache()


def with_weights(model: nnx.Module, weights: Mapping[str, Any]) -> Any:
    """A copy of the model with other weights, which must have its names and shapes."""
    own = weights_of(model)
    if difference := first_difference(weights, own):
        raise UserError(f"The weight {difference}.")
    return Skeleton.of(model).bind(
        {name: jnp.asarray(weights[name], x.dtype) for name, x in own.items()}
    )


def first_difference(given: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """In the names and shapes of two sets of arrays."""
    for name in sorted(given.keys() | own.keys()):
        shapes = [
            tree[name].shape if name in tree else "absent" for tree in (given, own)
        ]
        if shapes[0] != shapes[1]:
            return f"{name} is {shapes[0]}, but {shapes[1]} in the model"
    return None
