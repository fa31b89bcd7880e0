"""FGN, or WeatherNext 2 (Alet et al. 2025): one noise vector steers the whole network."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from neuralwx.data.forcings import YEAR_PROGRESS
from neuralwx.data.task import Moments, Task
from neuralwx.errors import UserError
from neuralwx.layers.layer_norm import FIRST_SPREAD, LayerNorm
from neuralwx.layers.linear import initial_kernel, matmul, widen
from neuralwx.models.graph_model import Fields, GraphModel, GraphOptions, Network
from neuralwx.models.normalization import filled_with_minima, input_labels
from neuralwx.models.simulator import Sampler

_PROBABILITY_SHIFT = -2.0


@dataclasses.dataclass(frozen=True)
class FGNOptions(GraphOptions):
    """Attributes:
    noise_width: of the noise vector.
    initial_noise_gain: the spread of the first weights from the noise to each LayerNorm.
      At the published value, members begin closer than float32 can tell, and rounding
      decides the first gradients of their spread.
    edge_width: of the edge embedders.
    probabilities: output-only variables that are predicted as sigmoid(x − 2).
    """

    width: int = 768
    layers: int = 24
    heads: int = 6
    message_divisor: float = 4.0
    noise_width: int = 32
    initial_noise_gain: float = FIRST_SPREAD
    edge_width: int = 32
    probabilities: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("noise_width", "edge_width", "initial_noise_gain")


def global_rows(task: Task) -> list[int]:
    """The inputs that are the same at every point."""
    labels = input_labels(task)
    return [
        row
        for row, (channel, _) in enumerate(labels)
        if channel.variable in YEAR_PROGRESS
    ]


class FGN(GraphModel):
    """Each step of each member draws its own noise, and calls the network once."""

    Options = FGNOptions
    stochastic = True

    def __init__(
        self, options: FGNOptions, task: Task, *, dtype: DTypeLike, rngs: nnx.Rngs
    ):
        width = options.noise_width
        super().__init__(
            options,
            task,
            dtype=dtype,
            rngs=rngs,
            condition_width=width,
            global_rows=global_rows(task),
            edge_width=options.edge_width,
            encoder_reads_receivers=False,
        )
        self.noise_kernel = initial_kernel(width, width, width, rngs)
        for _, module in nnx.iter_modules(self):
            if isinstance(module, LayerNorm) and module.condition_kernel is not None:
                module.condition_kernel[...] *= (
                    options.initial_noise_gain / FIRST_SPREAD
                )
        self.is_probability = tuple(
            c.variable in options.probabilities for c in task.channels
        )

    @classmethod
    def calibrate(cls, options: FGNOptions, task: Task, sample: Sampler) -> Task:
        for name in set(options.probabilities) - set(task.output_only):
            raise UserError(
                f"model.probabilities has {name}, which is not in data.output_only."
            )
        unscaled = [c for c in task.channels if c.variable in options.probabilities]
        statistics = {
            **task.statistics,
            **dict.fromkeys(unscaled, Moments(0.0, 1.0, 0.0)),
        }
        return filled_with_minima(
            dataclasses.replace(task, statistics=statistics), sample
        )

    def noise(self, key: PRNGKeyArray) -> Float[Array, " noise"]:
        return jax.random.normal(key, self.noise_kernel.shape[:1])

    def predict(self, network: Network, key: PRNGKeyArray) -> Fields:
        outputs = widen(network(matmul(self.noise(key), self.noise_kernel[...])))
        if not any(self.is_probability):
            return outputs
        is_probability = np.array(self.is_probability)[:, None, None]
        return jnp.where(
            is_probability, jax.nn.sigmoid(outputs + _PROBABILITY_SHIFT), outputs
        )
