"""Optimisers and learning-rate schedules, by the names that configs use."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import optax

from neuralwx.errors import UserError
from neuralwx.training.state import Weights

# Muon suits hidden matrices. One with a side shorter than this embeds or reads out.
_NARROWEST_FOR_MUON = 16


@dataclasses.dataclass(frozen=True)
class OptimizerOptions:
    """Called with a learning rate, gives the optax transformation.

    Attributes:
      name: "adamw", or "muon", which leaves vectors and narrow matrices to AdamW and
        sizes its steps like AdamW's, so that one learning rate serves both.
      learning_rate: the rate that schedules are multiples of.
      weight_decay: on matrices only.
      clip_norm: the greatest global norm of the gradient; 0 is no limit.
    """

    name: str = "adamw"
    learning_rate: float = 1e-3
    b1: float = 0.9
    b2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    clip_norm: float = 32.0

    def __post_init__(self) -> None:
        if self.name not in ("adamw", "muon"):
            raise UserError(f"optimizer.name is {self.name!r}. Use adamw or muon.")
        if not (self.learning_rate >= 0 and self.clip_norm >= 0):
            raise UserError(
                "optimizer.learning_rate and optimizer.clip_norm must be at least 0."
            )

    def __call__(self, rate: Any) -> optax.GradientTransformation:
        direction = optax.scale_by_adam(self.b1, self.b2, self.epsilon)
        if self.name == "muon":
            direction = optax.partition(
                {"muon": _muon(self.b1), "adam": direction}, _labels
            )
        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm or math.inf),
            direction,
            optax.add_decayed_weights(self.weight_decay, _matrices),
            optax.scale_by_learning_rate(rate),
        )


def _muon(momentum: float) -> optax.GradientTransformation:
    """On stacks of the matrices of each shape, which compile and run far faster."""
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    inner = optax.contrib.scale_by_muon(
        beta=momentum, weight_dimension_numbers=lambda stacks: [axes] * len(stacks)
    )

    def stack(tree: Any) -> tuple[list[list[str]], list[Any]]:
        groups: dict[tuple[int, ...], list[str]] = {}
        for name in sorted(tree):
            if not isinstance(tree[name], optax.MaskedNode):
                groups.setdefault(tree[name].shape, []).append(name)
        names = list(groups.values())
        return names, [jnp.stack([tree[name] for name in group]) for group in names]

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        names, stacks = stack(gradients)
        stacks, state = inner.update(stacks, state)
        # An orthogonal matrix's entries have a root mean square of 1/√(longer side),
        # and AdamW's steps one of about 0.2 (Liu et al. 2025).
        return gradients | {
            name: 0.2 * max(matrix.shape) ** 0.5 * matrix
            for group, matrices in zip(names, stacks, strict=True)
            for name, matrix in zip(group, matrices, strict=True)
        }, state

    return optax.GradientTransformation(lambda tree: inner.init(stack(tree)[1]), update)


def _matrices(weights: Weights) -> dict[str, bool]:
    return {name: x.ndim > 1 for name, x in weights.items()}


def _labels(weights: Weights) -> dict[str, str]:
    return {
        name: "muon" if x.ndim == 2 and min(x.shape) >= _NARROWEST_FOR_MUON else "adam"
        for name, x in weights.items()
    }


@dataclasses.dataclass(frozen=True)
class ScheduleOptions:
    """Called with the steps and the peak rate, gives what `create_schedule` does.

    Attributes:
      final: the last rate, as a multiple of the peak.
    """

    name: str = "cosine"
    final: float = 0.0
    warmup: float = 0.0

    def __post_init__(self) -> None:
        if not (self.final >= 0 and 0 <= self.warmup <= 1):
            raise UserError(
                "schedule.final must be at least 0, and schedule.warmup from 0 to 1."
            )

    def __call__(self, steps: int, peak: float) -> optax.Schedule:
        return create_schedule(self.name, steps, peak, peak * self.final, self.warmup)


def create_schedule(
    name: str, steps: int, peak: float, final: float, warmup: float
) -> optax.Schedule:
    """Rises linearly to `peak` over the share `warmup` of `steps`, then goes to `final`.

    "constant" stays at the peak. "one_cycle" rises along a cosine from peak/25.
    """
    rise = min(round(warmup * steps), steps - 1)
    rest = steps - rise
    start = optax.linear_schedule(0.0, peak, max(rise, 1))
    match name:
        case "constant":
            after = optax.constant_schedule(peak)
        case "linear":
            after = optax.linear_schedule(peak, final, rest)
        case "cosine":
            after = _half_cosine(peak, final, rest)
        case "one_cycle":
            start = _half_cosine(peak / 25, peak, max(rise, 1))
            after = _half_cosine(peak, final, rest)
        case "exponential" if min(peak, final) > 0:
            after = optax.exponential_decay(peak, rest, final / peak)
        case _:
            raise UserError(
                f"The schedule is {name!r}. Use constant, linear, cosine, one_cycle, or "
                "exponential with a final rate above 0."
            )
    return optax.join_schedules([start, after], [rise])


def _half_cosine(first: float, last: float, steps: int) -> optax.Schedule:
    fall = optax.cosine_decay_schedule(first - last, steps)
    return lambda step: last + fall(step)
