"""GenCast (Price et al. 2024): each step is a sample of a conditional diffusion model."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.layers.linear import matmul
from neuralwx.layers.spherical_noise import SphericalNoise
from neuralwx.models import diffusion
from neuralwx.models.graph_model import Fields, GraphModel, GraphOptions, Network
from neuralwx.models.normalization import filled_with_minima, neighbour_differences
from neuralwx.models.simulator import Sampler


@dataclasses.dataclass(frozen=True)
class GenCastOptions(diffusion.DiffusionOptions, GraphOptions):
    """Attributes:
    level_frequencies, level_period: ln σ is given as waves of 1 to so many cycles in
      that period.
    level_widths: of the layers that make the condition from those waves.
    """

    level_frequencies: int = 32
    level_period: float = 16.0
    level_widths: tuple[int, ...] = (32, 16)

    def __post_init__(self) -> None:
        GraphOptions.__post_init__(self)
        diffusion.DiffusionOptions.__post_init__(self)
        self.check_positive("level_frequencies", "level_period")
        if min(self.level_widths, default=0) < 1:
            raise UserError(
                "model.level_widths must be positive numbers, such as 32,16."
            )


class LevelEncoder(nnx.Module):
    """From the noise level to the condition of every LayerNorm."""

    def __init__(self, options: GenCastOptions, rngs: nnx.Rngs):
        self.frequencies, self.period = options.level_frequencies, options.level_period
        shapes = list(itertools.pairwise([2 * self.frequencies, *options.level_widths]))
        draw = jax.nn.initializers.he_uniform()
        self.kernels = nnx.List(
            [nnx.Param(draw(rngs.params(), shape)) for shape in shapes]
        )
        self.biases = nnx.List([nnx.Param(jnp.zeros(n)) for n in options.level_widths])

    def __call__(self, level: Float[Array, ""]) -> Float[Array, " condition"]:
        angles = jnp.log(level) * (
            2 * math.pi / self.period * np.arange(1, self.frequencies + 1)
        )
        x = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])
        for index, (kernel, bias) in enumerate(
            zip(self.kernels, self.biases, strict=True)
        ):
            x = matmul(jax.nn.gelu(x) if index else x, kernel[...]) + bias[...]
        return x


class GenCast(GraphModel):
    """What is diffused is the normalised output: a step's change over its spread."""

    Options = GenCastOptions
    stochastic = True

    def __init__(
        self, options: GenCastOptions, task: Task, *, dtype: DTypeLike, rngs: nnx.Rngs
    ):
        self.options, self.channels = options, len(task.channels)
        super().__init__(
            options,
            task,
            dtype=dtype,
            rngs=rngs,
            condition_width=options.level_widths[-1],
            second_width=self.channels * (1 + 4 * options.neighbours),
        )
        self.level_encoder = LevelEncoder(options, rngs)
        self.spherical_noise = SphericalNoise(task.grid)

    @classmethod
    def calibrate(cls, options: GenCastOptions, task: Task, sample: Sampler) -> Task:
        return filled_with_minima(task, sample)

    def split(self, x: int, y: int) -> None:
        super().split(x, y)
        self.spherical_noise.split(self.blocks)

    def noise(self, key: PRNGKeyArray) -> Fields:
        return self.spherical_noise(key, self.channels)

    def denoiser(self, network: Network) -> diffusion.Denoiser:
        def outputs(noisy: Fields, level: Array) -> Fields:
            around = neighbour_differences(noisy[None], self.options.neighbours)
            inputs = jnp.concatenate([noisy, *(x[0] for x in around)])
            return network(self.level_encoder(level), inputs)

        return diffusion.preconditioned(outputs)

    def predict(self, network: Network, key: PRNGKeyArray) -> Fields:
        return diffusion.sample(self.options, self.denoiser(network), self.noise, key)
