"""FGN (WeatherNext 2). Sizes: tiny, small, and the published mini and 0.25deg."""

from ml_collections import ConfigDict

from neuralwx.configuration import choose_size, load_config, to_config
from neuralwx.losses.ensemble import anchored_crps, weighted_crps
from neuralwx.models.fgn import FGN, FGNOptions
from neuralwx.weather.config import weather_config
from neuralwx.weather.stages import Phase

RAIN = "total_precipitation_6hr"
WINDS_100M = ("100m_u_component_of_wind", "100m_v_component_of_wind")


def get_config(size: str = "0.25deg") -> ConfigDict:
    sizes = {"tiny": tiny, "small": small, "mini": mini, "0.25deg": quarter_degree}
    return choose_size(size, sizes)()


def tiny() -> ConfigDict:
    """Seconds, for tests."""
    options = FGNOptions(
        mesh_refinements=1,
        width=16,
        layers=1,
        hops=2,
        heads=2,
        noise_width=8,
        initial_noise_gain=0.1,
        edge_width=8,
    )
    config = _with_crps(options)
    config.steps = 20
    config.images_every = 0
    config.batch_size = 2
    config.phases = (to_config(Phase(rollout_steps=(1, 2), warmup=0.1)),)
    return config


def small() -> ConfigDict:
    """Minutes on two cores, with the recipe of `graphcast:small`."""
    options = FGNOptions(
        mesh_refinements=3,
        width=48,
        layers=3,
        hops=3,
        heads=2,
        feed_forward_width=96,
        edge_width=16,
        input_differences=True,
        neighbours=2,
        start_from_persistence=True,
        random_longitude=True,
    )
    config = _with_crps(options)
    recipe = load_config("graphcast:small")
    config.data = recipe.data
    config.optimizer = recipe.optimizer
    # Clipping would shrink the gradients of wide ensembles most, and so widen them.
    config.optimizer.clip_norm = 0.0
    config.loss = anchored_crps
    config.members = 4
    config.steps = 3500
    phases = (
        # The mean is learned sooner by one member, without the noise.
        Phase(
            share=0.72,
            members=1,
            trainable="^(?!.*(condition|noise)_kernel)",
            schedule="linear",
            warmup=0.03,
            final=0.2,
        ),
        Phase(share=0.26, schedule="linear", warmup=0.05, peak=0.4, final=0.05),
        Phase(share=0.02, rollout_steps=(4,), schedule="linear", peak=0.1),
    )
    config.phases = tuple(map(to_config, phases))
    config.log_every = 50
    config.eval_every = config.checkpoint_every = config.lookback_steps = 1000
    config.eval_members = 8
    config.eval_starts = 2
    config.final_eval_starts = 8
    return config


def mini() -> ConfigDict:
    """WeatherNextCyclones_Mini at 1°, less the cyclone fields, which ERA5 lacks."""
    options = FGNOptions(
        mesh_refinements=5, width=512, layers=16, heads=4, hops=16, message_divisor=1.0
    )
    config = _on_era5(options)
    config.data.grid = "360x181"
    config.data.statistics_samples = 256
    return config


def quarter_degree() -> ConfigDict:
    """WeatherNext 2, less the cyclone fields and the 100 m winds, which the store lacks."""
    config = _on_era5(FGNOptions())
    config.loss_weights.geopotential = 0.5
    for name in ("10m_u_component_of_wind", "10m_v_component_of_wind", *WINDS_100M):
        config.loss_weights[name] = 0.05
    for phase in config.phases:
        phase.rematerialize = FGN.parts
    return config


def _with_crps(options: FGNOptions) -> ConfigDict:
    config = weather_config(FGN, options)
    config.loss = weighted_crps
    config.members = 2
    return config


def _on_era5(options: FGNOptions) -> ConfigDict:
    """GenCast's data every 6 h. The schedule is that of Alet et al. (2025), on one grid."""
    config, gencast = _with_crps(options), load_config("gencast:0.25deg")
    config.data = gencast.data
    config.data.variables = tuple(
        RAIN if "precipitation" in x else x for x in gencast.data.variables
    )
    config.data.output_only = (RAIN,)
    config.data.step = "6h"
    config.loss_weights = ConfigDict(
        {
            RAIN if "precipitation" in k else k: x
            for k, x in gencast.loss_weights.items()
        }
    )
    config.precision = "bfloat16"
    config.batch_size = 64
    config.optimizer.learning_rate = 8e-4
    config.steps = 550_000
    config.phases = (
        to_config(Phase(share=400.0, warmup=1 / 400)),
        to_config(Phase(share=132.0, warmup=1 / 132, peak=0.1)),
        to_config(Phase(18.0, tuple(range(1, 9)), warmup=0.05, peak=0.1)),
    )
    for name in (
        "ema_steps",
        "log_every",
        "eval_every",
        "checkpoint_every",
        "lookback_steps",
    ):
        config[name] = gencast[name]
    return config
