"""Running a simulator on arrays, one compiled step at a time."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from neuralwx.errors import UserError
from neuralwx.models.simulator import Simulator, rollout, step_key
from neuralwx.parallel.compilation import jit
from neuralwx.training.state import Skeleton, Weights, fill_cache, weights_of


class Stepper:
    """A model compiled for one step of one member.

    One program serves every lead and ensemble size, in the memory of a single member.
    """

    def __init__(self, model: Simulator):
        self._model = model
        self._skeleton, self._weights = Skeleton.of(model), weights_of(model)
        self._cached: Skeleton | None = None
        self._with_cache = jit(_with_cache)
        self._encode, self._advance = jit(_encode), jit(_advance, donate_argnums=2)

    def check_members(self, members: int | None) -> None:
        if members is not None and members < 1:
            raise UserError("members must be at least 1.")
        if (members or 1) > 1 and not self._model.stochastic:
            raise UserError(
                f"{type(self._model).__name__} is deterministic, so its members would all "
                "be the same. Leave out members."
            )

    def fill_cache(self) -> None:
        self._cached = self._with_cache(self._skeleton, self._weights)

    def run(
        self, frames: np.ndarray, forcings: Iterator[np.ndarray], key: PRNGKeyArray
    ) -> Iterator[np.ndarray]:
        """Each step's fields. `forcings` gives the inputs', then each step's."""
        first = next(forcings)  # Unusable data says so before anything is compiled.
        if self._cached is None:
            self.fill_cache()
        model = self._cached, self._weights
        state = self._encode(*model, frames, first, key)
        previous = None
        for done, forcing in enumerate(forcings):
            state, fields = self._advance(*model, state, forcing, key, done)
            if previous is not None:  # Fetched while the device works on the next.
                yield np.asarray(previous)
            previous = fields
        yield np.asarray(previous)


def member_keys(seed: int, start: np.datetime64, members: int) -> PRNGKeyArray:
    minutes = int(start.astype("datetime64[m]").astype(np.int64)) % 2**32
    key = jax.random.fold_in(jax.random.key(seed), minutes)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(members))


def _with_cache(skeleton: Skeleton, weights: Weights) -> Skeleton:
    model = skeleton.bind(weights)
    fill_cache(model)
    return Skeleton.of(model)


def _encode(
    skeleton: Skeleton,
    weights: Weights,
    frames: Array,
    forcings: Array,
    key: PRNGKeyArray,
) -> PyTree:
    return skeleton.bind(weights).encode(frames, forcings, step_key(key, 0))


def _advance(
    skeleton: Skeleton,
    weights: Weights,
    state: PyTree,
    forcings: Array,
    key: PRNGKeyArray,
    done: Array,
) -> tuple[PyTree, Array]:
    state, fields = rollout(skeleton.bind(weights), state, forcings, key, done)
    return state, fields[0]
