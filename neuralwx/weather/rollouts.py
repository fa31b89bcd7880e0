"""Objectives that roll a simulator out over a window and compare it with the truth."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from neuralwx.data.task import Task
from neuralwx.data.times import HOUR
from neuralwx.data.windows import Window
from neuralwx.losses.terms import Comparison, Term
from neuralwx.metrics import Mean, Metrics
from neuralwx.models.simulator import Simulator, rollout, step_key
from neuralwx.parallel.mesh import map_over
from neuralwx.weather.scores import Scores

# (task, variable weights, predictions, targets) → (loss, metrics), as `weighted_mse`.
Loss = Callable[[Task, Mapping[str, float], Array, Array], tuple[Array, Metrics]]

_SHARE_WITHOUT_FRAMES = 0.08


def map_members(
    member: Callable[[Window, PRNGKeyArray], PyTree],
    batch: Window,
    keys: PRNGKeyArray,
    members: int,
) -> PyTree:
    """What `member` gives for a window and a key of its own, by example and member."""

    def ensemble(window: Window, key: PRNGKeyArray) -> PyTree:
        each = jax.random.split(key, members)
        return map_over("ensemble", functools.partial(member, window))(each)

    return map_over("batch", ensemble)(batch, keys)


def trajectories(
    model: Simulator,
    batch: Window,
    keys: PRNGKeyArray,
    members: int,
    observe: Callable[[PyTree], PyTree],
    from_start: bool,
) -> PyTree:
    """What `observe` sees, by example, member and lead."""

    def member(window: Window, key: PRNGKeyArray) -> PyTree:
        past, future = jnp.split(window.forcings, [len(window.inputs)])
        state = model.encode(jnp.asarray(window.inputs), past, step_key(key, 0))
        _, later = rollout(model, state, future, key, observe=observe)
        if not from_start:
            return later
        return jax.tree.map(
            lambda a, b: jnp.concatenate([a[None], b]), observe(state), later
        )

    return map_members(member, batch, keys, members)


def encoded_truth(
    model: Simulator, frames: Array, forcings: Array, keys: PRNGKeyArray
) -> Array:
    """The state that the encoder makes of each true frame. Gradients flow through it."""

    def example(frames: Array, forcings: Array, key: PRNGKeyArray) -> Array:
        @jax.checkpoint
        def encode(inputs: tuple[Array, Array, PRNGKeyArray]) -> Array:
            return model.state_fields(model.encode(*inputs))

        each = jax.random.split(step_key(key, 2**31), len(frames))
        return jax.lax.map(encode, (frames[:, None], forcings[:, None], each))

    return map_over("batch", example)(frames, forcings, keys)


def without_some_frames(task: Task, batch: Window, keys: PRNGKeyArray) -> Window:
    """Now and then blanks optional frames, so that the model learns to do without them."""

    def example(frames: Any, key: PRNGKeyArray) -> Array:
        draw = jax.random.uniform(step_key(key, 2**31 + 1))
        absent = jnp.ceil(task.optional_frames * (1 - draw / _SHARE_WITHOUT_FRAMES))
        is_absent = jnp.arange(len(frames)) < absent
        return jnp.where(is_absent[:, None, None, None], jnp.nan, frames)

    if not task.optional_frames:
        return batch
    return batch._replace(inputs=jax.vmap(example)(batch.inputs, keys))


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutObjective:
    """The loss of a window and, in evaluation, its `scores`.

    Where the loss is a sum of terms and the model has a state space of its own, lead 0
    counts too, and so trains the way through the encoder and decoder.
    """

    task: Task
    loss: Loss | tuple[Term, ...]
    variable_weights: Mapping[str, float]
    members: int = 1
    scores: Scores | None = None

    def __call__(
        self, model: Simulator, batch: Window, keys: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        if self.scores is None:
            batch = without_some_frames(self.task, batch, keys)
        terms = () if callable(self.loss) else self.loss
        views = {"data": model.decode}
        if any(term.space == "model" for term in terms):
            views["model"] = model.state_fields
        from_start = bool(terms and model.state_channels)
        predictions = trajectories(
            model, batch, keys, self.members,
            lambda state: {space: view(state) for space, view in views.items()},
            from_start,
        )  # fmt: skip
        frames = jnp.concatenate(
            [batch.inputs[:, -1:], batch.targets], 1, predictions["data"].dtype
        )
        targets = {"data": frames if from_start else frames[:, 1:]}
        if "model" in views:
            targets["model"] = encoded_truth(
                model, frames, jnp.asarray(batch.forcings), keys
            )
        if callable(self.loss):
            loss, metrics = self.loss(
                self.task, self.variable_weights, predictions["data"], targets["data"]
            )
        else:
            loss, metrics = self._sum_terms(
                terms, model, predictions, targets, from_start
            )
        if self.scores:
            metrics = {
                **metrics,
                **self.scores(predictions["data"][:, :, from_start:], frames[:, 1:]),
            }
        return loss, metrics

    def _sum_terms(
        self,
        terms: tuple[Term, ...],
        model: Simulator,
        predictions: Mapping[str, Array],
        targets: Mapping[str, Array],
        from_start: bool,
    ) -> tuple[Array, Metrics]:
        task, (examples, leads) = self.task, targets["data"].shape[:2]
        hours = (np.arange(leads) + (not from_start)) * (task.step / HOUR)
        shares: dict[str, Any] = collections.defaultdict(float)
        for index, term in enumerate(terms):
            channels = task.channels if term.space == "data" else model.state_channels
            weights = [self.variable_weights.get(c.variable, 1.0) for c in channels]
            scales = task.constants.get(f"loss_scales/{term.space}", task.error_scales)
            pair = predictions[term.space], targets[term.space]
            comparison = Comparison(
                *pair, channels, np.sqrt(weights) / scales, hours, task.grid
            )
            for variable, share in term(comparison).items():
                shares[f"loss/{variable}"] += share
                shares[f"term/{index}/{term.kind}"] += share
        loss = sum(x for name, x in shares.items() if name.startswith("term/"))
        return jnp.asarray(loss), {
            name: Mean(examples * x, jnp.asarray(examples))
            for name, x in shares.items()
        }
