"""What the trainer is given: sources, objectives, stages and an evaluation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt8

from neuralwx.metrics import Metrics


class Source(Protocol):
    """Examples by index, each a pytree of NumPy arrays, or None if it is unusable.

    An index always gives the same.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> PyTree: ...


@runtime_checkable
class MapSource(Source, Protocol):
    """A source whose arrays all end in two axes, to be split over the mesh's `y` and `x`."""

    @property
    def map_shape(self) -> tuple[int, int]: ...

    def within(self, rows: slice, columns: slice, /) -> Source:
        """The same examples, of which it reads only that part."""


# (model, batch, a key for each example) → (loss, metrics), over the whole batch.
Objective = Callable[[Any, PyTree, PRNGKeyArray], tuple[Array, Metrics]]

# Learning rate → transformation.
Optimizer = Callable[[Any], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stretch of training that is compiled once.

    The optimiser's state passes to the next stage if that has the same `optimizer`
    and `trainable`, and starts afresh otherwise.

    Attributes:
      steps: the number of updates.
      schedule: the learning rate, given the updates made so far in this stage.
      trainable: an NNX filter for the parameters that are updated.
      attributes: set, for this stage, on each module of the model that has them.
    """

    steps: int
    source: Source
    objective: Objective
    optimizer: Optimizer
    schedule: optax.Schedule
    trainable: nnx.filterlib.Filter = ...
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Fixed examples to evaluate on."""

    train: Source
    held_out: Source


Image = UInt8[np.ndarray, "row column 3"]


class Illustrator(Protocol):
    """Makes the trackers' images, from the EMA weights and the first held-out example."""

    def sample(self, model: Any, batch: PyTree, keys: PRNGKeyArray, /) -> PyTree:
        """The arrays to draw, for a batch of one. It is compiled, like an objective."""

    def draw(self, sample: Any, /) -> Mapping[str, Image]:
        """Images by name. Only the leader calls it, with NumPy arrays."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """An objective, scored on a few examples often and on many at the end."""

    objective: Objective
    periodic: Examples
    final: Examples
    illustrator: Illustrator | None = None
