"""What every physical model is, and the one rollout that runs it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.windows import Window
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

# (lead, count) → up to so many training windows, each with one target at about that lead.
Sampler = Callable[[np.timedelta64, int], Iterable[Window]]


class Simulator(nnx.Module):
    """A model of one example and one member, on an explicit state.

    It is built as `cls(options, task, dtype=..., rngs=...)`. Fields are in physical
    units, in the task's channel order. `dtype` is the precision to compute in.

    Attributes:
      Options: a frozen dataclass of plain values, whose fields are `config.model`'s.
      stochastic: whether keys matter, so that members differ.
      tied_to_grid: whether its weights fit only the grid that they were trained on.
      state_channels: those of `state_fields`, if the state is not just the data.
      parts: those that a stage may list in the model's attribute `rematerialize`.
    """

    Options: ClassVar[type[Any]]
    stochastic: bool = False
    tied_to_grid: ClassVar[bool] = False
    state_channels: tuple[Channel, ...] = ()
    parts: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def calibrate(cls, options: Any, task: Task, sample: Sampler) -> Task:
        """The task, with any `constants` that the model measures before it is built."""
        return task

    @classmethod
    def check_mesh(cls, options: Any, grid: Grid, shards: Mapping[str, int]) -> None:
        for axis in "zxy":
            if shards[axis] > 1:
                raise UserError(
                    f"{cls.__name__} is not sharded in space, so mesh.{axis} must be 1."
                )

    def split(self, x: int, y: int) -> None:
        """Readies the model, once, for a mesh with several shards on `x` or `y`."""

    def encode(
        self,
        frames: Float[Array, "frame channel latitude longitude"],
        forcings: Float[Array, "frame forcing latitude longitude"],
        key: PRNGKeyArray,
    ) -> PyTree:
        """The state at the time of the last frame."""
        raise NotImplementedError

    def advance(
        self,
        state: PyTree,
        forcings: Float[Array, "forcing latitude longitude"],
        key: PRNGKeyArray,
    ) -> PyTree:
        """The state one step later, given the forcings of that later time."""
        raise NotImplementedError

    def decode(self, state: PyTree) -> Float[Array, "channel latitude longitude"]:
        raise NotImplementedError

    def state_fields(
        self, state: PyTree
    ) -> Float[Array, "state_channel latitude longitude"]:
        """The state on the grid, for losses in model space."""
        raise NotImplementedError


def step_key(key: PRNGKeyArray, step: Any) -> PRNGKeyArray:
    """A member's key for encoding (step 0) or for the step of that number."""
    return jax.random.fold_in(key, step)


def rollout(
    model: Simulator,
    state: PyTree,
    forcings: Float[Array, "lead forcing latitude longitude"],
    key: PRNGKeyArray,
    steps_done: Any = 0,
    observe: Callable[[PyTree], PyTree] | None = None,
) -> tuple[PyTree, PyTree]:
    """The last state, and `observe` (by default, `decode`) of each one after the first.

    Steps are rematerialised, so a gradient's memory grows only by a state for each.
    """

    def step(state: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        forcing, number = inputs
        state = model.advance(state, forcing, step_key(key, number))
        return state, (observe or model.decode)(state)

    numbers = steps_done + 1 + jnp.arange(len(forcings))
    if len(forcings) == 1:  # There is nothing to save, and recomputing costs a third.
        state, observed = step(state, (forcings[0], numbers[0]))
        return state, jax.tree.map(lambda x: x[None], observed)
    return jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False), state, (forcings, numbers)
    )
