"""NeuralGCM. Sizes: tiny, small, and the paper's 2.8deg, 1.4deg, 0.7deg and stochastic.

The paper's models are as published. Their losses and schedules were never published
as code; `docs/models.md` says which values are unconfirmed.
"""

import dataclasses
import functools
import itertools

import numpy as np
from ml_collections import ConfigDict

from neuralwx.configuration import choose_size, to_config
from neuralwx.data.public import ARCO, LEVELS_37
from neuralwx.losses.terms import Term
from neuralwx.models.neuralgcm import planet
from neuralwx.models.neuralgcm.model import NeuralGCM
from neuralwx.models.neuralgcm.options import (
    CLOUDS,
    FIELDS,
    HUMIDITY,
    LOG_PRESSURE,
    TRACERS,
    NeuralGCMOptions,
)
from neuralwx.weather.config import weather_config
from neuralwx.weather.stages import Phase

SEA = (planet.SEA_TEMPERATURE, planet.SEA_ICE)
# The squares of the factors that variables are multiplied by.
LOSS_WEIGHTS = {
    "geopotential": 2.0**2,
    HUMIDITY: 0.66**2,
    LOG_PRESSURE: 5.0**2,
    **dict.fromkeys(CLOUDS, 0.05**2),
}
# The update at which each rollout length begins, in hours.
COARSE_ROLLOUTS = {0: 12, 2000: 24, 5656: 36, 10_392: 48, 16_000: 60, 22_360: 72}
FINE_ROLLOUTS = {0: 6, 500: 12, 2000: 18, 4500: 24, 8000: 36, 12_500: 48, 18_000: 60}
LONG_ROLLOUTS = FINE_ROLLOUTS | {24_500: 72, 32_000: 96, 40_500: 120}
WARM_UP, DECAY_START, HALF_LIFE, DECODER_STEPS = 2000, 15_000, 10_000, 4000


def get_config(size: str = "stochastic") -> ConfigDict:
    sizes = {
        "tiny": tiny,
        "small": small,
        "2.8deg": coarse,
        "1.4deg": medium,
        "0.7deg": fine,
        "stochastic": stochastic,
    }
    return choose_size(size, sizes)()


def tiny() -> ConfigDict:
    """For tests."""
    config = small()
    config.data.grid = "TL15"
    config.model.update(
        layers=4, dynamics_wavenumbers=10, width=8, blocks=1,
        convolution_width=4, convolution_outputs=2,
    )  # fmt: skip
    config.steps = 20
    config.images_every = 0
    config.phases = (to_config(Phase(warmup=0.1)),)
    config.log_every = 5
    config.eval_members = 0
    config.final_eval_starts = 4
    return config


def small() -> ConfigDict:
    """A stochastic model at about 8°, in minutes on two cores."""
    options = NeuralGCMOptions(
        layers=8,
        dynamics_wavenumbers=21,
        time_step="3h",
        physics_steps=1,
        dynamics_steps=2,
        diffusion_minutes=1440.0,
        diffusion_order=4,
        stability_minutes=240.0,
        correction_factor=0.1,
        width=64,
        blocks=1,
        convolution_width=8,
        convolution_outputs=4,
        positional_channels=2,
        noise_hours=(6, 12, 24, 48),
        noise_kilometres=(200, 500, 1000, 2500),
        decoder_inputs=FIELDS,
        rematerialize=False,
        normalize_by_level=True,
        decoder_noise=True,
        initial_output_scale=0.1,
    )
    config = _common(options, "TL21")
    config.members, config.eval_members = 2, 8
    config.loss = (to_config(Term("crps")),)
    config.optimizer.update(name="muon", learning_rate=4e-3, clip_norm=1.0)
    config.steps = 800
    config.phases = (
        to_config(Phase(share=0.5, schedule="constant", warmup=0.05)),
        to_config(Phase(share=0.5, rollout_steps=(4,), schedule="linear")),
    )
    config.ema_steps = 50
    config.eval_every = config.checkpoint_every = config.lookback_steps = 400
    config.eval_leads = ("6h", "24h")
    config.eval_starts = 2
    config.final_eval_starts = 12
    return config


def stochastic() -> ConfigDict:
    config = _paper(NeuralGCMOptions(), "TL127", 1e-3, _phases(43_000, LONG_ROLLOUTS))
    config.members, config.eval_members = 2, 8
    crps = Term("crps", lead_hours=24.0)
    config.loss = (to_config(crps), to_config(dataclasses.replace(crps, degrees=81)))
    return config


def coarse() -> ConfigDict:
    options = NeuralGCMOptions(
        dynamics_wavenumbers=63,
        physics_steps=1,
        learned_orography=("dynamics", "encoder"),
        encoder_filters=tuple((name, 5, 15, 0) for name in FIELDS if name not in "uv"),
    )
    return _deterministic(options, "TL63", 2e-3, _phases(38_000, COARSE_ROLLOUTS), 42)


def medium() -> ConfigDict:
    options = dataclasses.replace(_finer(14), stability_minutes=8.0, stability_order=6)
    return _deterministic(options, "TL127", 2e-3, _phases(26_000, COARSE_ROLLOUTS), 80)


def fine() -> ConfigDict:
    options = dataclasses.replace(
        _finer(17),
        dynamics_wavenumbers=254,
        dynamics_steps=8,
        stability_order=6,
        tendency_factor=0.01,
    )
    return _deterministic(options, "TL255", 1e-3, _phases(25_000, FINE_ROLLOUTS), 120)


def _finer(tracer_attenuation: float) -> NeuralGCMOptions:
    """What the deterministic 1.4° and 0.7° models share."""
    return NeuralGCMOptions(
        orography_factor=2e-6,
        positional_channels=32,
        surface_networks=False,
        learned_orography=("dynamics", "encoder", "decoder"),
        decoder_inputs=FIELDS,
        decoder_derivatives=False,
        encoder_filters=(
            ("vorticity", 14, 2, 0.62),
            ("divergence", 14, 2, 0.62),
            ("temperature_variation", 13, 3, 0.45),
            (LOG_PRESSURE, 8, 1, 0.82),
            *((name, tracer_attenuation, 2, 0.62) for name in TRACERS),
        ),
    )


def _deterministic(
    options: NeuralGCMOptions, grid: str, rate: float, phases: list[Phase], degrees: int
) -> ConfigDict:
    options = dataclasses.replace(
        options, memory=True, noise_hours=(), noise_kilometres=()
    )
    decoder_alone = Phase(
        share=float(DECODER_STEPS),
        rollout_steps=(4,),
        peak=phases[-1].final,
        trainable="^decoder/",
        loss=(to_config(Term("mse")),),
    )
    config = _paper(options, grid, rate, [*phases, decoder_alone])
    mse = functools.partial(Term, "mse", lead_hours=24.0, filter_hours=24.0)
    spectrum = functools.partial(
        Term, "spectrum", 0.1, degrees=degrees, lead_hours=40.0, lead_power=4.0
    )
    terms = (
        mse(20.0),
        mse(1.0, "model"),
        spectrum("data"),
        spectrum("model"),
        Term("bias", 2.0),
    )
    config.loss = tuple(map(to_config, terms))
    config.microbatch_size = 0  # The bias term couples the examples of a batch.
    return config


def _paper(
    options: NeuralGCMOptions, grid: str, rate: float, phases: list[Phase]
) -> ConfigDict:
    config = _common(options, grid)
    config.data.path = ARCO
    config.data.variables = (
        *planet.REQUIRED,
        *TRACERS,
        *SEA,
        planet.OROGRAPHY,
        planet.LAND,
    )
    config.data.levels = LEVELS_37
    config.data.train_period = "1979/2017"
    config.data.eval_period = "2018/2018"
    config.data.step = config.data.stride = "6h"
    config.data.statistics_samples = 32
    config.optimizer.learning_rate = rate
    config.batch_size = 8
    config.steps = round(sum(phase.share for phase in phases))
    config.phases = tuple(map(to_config, phases))
    config.eval_leads = ("6h", "24h", "72h", "120h")
    config.ema_steps = config.eval_every = 1000
    return config


def _common(options: NeuralGCMOptions, grid: str) -> ConfigDict:
    config = weather_config(NeuralGCM, options)
    config.data.update(grid=grid, input_frames=1, forcings=planet.CLOCK, prescribed=SEA)
    config.loss_weights = ConfigDict(LOSS_WEIGHTS)
    config.optimizer.update(epsilon=1e-6, weight_decay=0.0, clip_norm=0.0)
    return config


def _phases(steps: int, rollouts: dict[int, int]) -> list[Phase]:
    """One for each stretch in which the rollout and the law of the rate stay the same."""

    def rate(step: int) -> float:
        return min(step / WARM_UP, 1.0, 0.5 ** ((step - DECAY_START) / HALF_LIFE))

    borders = np.unique([*rollouts, WARM_UP, DECAY_START, steps]).tolist()
    return [
        Phase(
            share=float(last - first),
            rollout_steps=(
                max(h for start, h in rollouts.items() if start <= first) // 6,
            ),
            schedule="linear" if first < DECAY_START else "exponential",
            peak=rate(first),
            final=rate(last),
        )
        for first, last in itertools.pairwise(borders)
    ]
