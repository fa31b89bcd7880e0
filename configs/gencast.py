"""GenCast. Sizes: tiny, small, and the published mini, 1deg and 0.25deg."""

from ml_collections import ConfigDict

from neuralwx.configuration import choose_size, load_config, to_config
from neuralwx.data.forcings import DAY_PROGRESS, YEAR_PROGRESS
from neuralwx.data.public import LEVELS_13, WEATHERBENCH_13
from neuralwx.models.gencast import GenCast, GenCastOptions
from neuralwx.weather.config import weather_config
from neuralwx.weather.denoising import DENOISING
from neuralwx.weather.stages import Phase

RAIN = "total_precipitation_12hr"
LIGHTLY_WEIGHTED = (
    "10m_u_component_of_wind", "10m_v_component_of_wind",
    "mean_sea_level_pressure", "sea_surface_temperature", RAIN,
)  # fmt: skip
VARIABLES = (
    *LIGHTLY_WEIGHTED, "2m_temperature",
    "temperature", "geopotential", "specific_humidity", "vertical_velocity",
    "u_component_of_wind", "v_component_of_wind",
    "geopotential_at_surface", "land_sea_mask",
)  # fmt: skip


def get_config(size: str = "0.25deg") -> ConfigDict:
    sizes = {
        "tiny": tiny,
        "small": small,
        "mini": mini,
        "1deg": one_degree,
        "0.25deg": quarter_degree,
    }
    config = choose_size(size, sizes)()
    config.loss = DENOISING
    return config


def tiny() -> ConfigDict:
    """Seconds, for tests."""
    options = GenCastOptions(
        mesh_refinements=1, width=16, layers=1, hops=2, heads=2, noise_levels=3
    )
    config = weather_config(GenCast, options)
    config.steps = 20
    config.images_every = 0
    config.batch_size = config.eval_members = 2
    config.phases = (to_config(Phase(warmup=0.1)),)
    return config


def small() -> ConfigDict:
    """Minutes on two cores, with the recipe of `graphcast:small` and a shorter sampler."""
    options = GenCastOptions(
        mesh_refinements=3,
        width=48,
        layers=3,
        hops=3,
        heads=2,
        feed_forward_width=96,
        input_differences=True,
        neighbours=2,
        start_from_persistence=True,
        random_longitude=True,
        noise_levels=8,
        max_noise=20.0,
        training_max_noise=25.0,
    )
    config = weather_config(GenCast, options)
    recipe = load_config("graphcast:small")
    config.data = recipe.data
    config.optimizer = recipe.optimizer
    config.steps = 5000
    config.phases = (to_config(Phase(schedule="linear", warmup=0.02)),)
    config.log_every = 50
    config.eval_every = 2500
    config.checkpoint_every = config.lookback_steps = 1000
    config.eval_leads = ("6h", "24h")
    config.eval_members = 4
    config.eval_starts = 1
    config.final_eval_starts = 4
    return config


def one_degree() -> ConfigDict:
    """The first stage of Price et al. (2024)."""
    config = weather_config(GenCast, GenCastOptions(mesh_refinements=5, hops=16))
    config.data.path = WEATHERBENCH_13
    config.data.variables = VARIABLES
    config.data.output_only = (RAIN,)
    config.data.forcings = (*DAY_PROGRESS, *YEAR_PROGRESS)
    config.data.levels = LEVELS_13
    config.data.grid = "360x181"
    config.data.train_period = "1979-01-02/2018"
    config.data.eval_period = "2019"
    config.data.step = "12h"
    config.data.stride = "6h"
    config.data.statistics_samples = 256
    config.loss_weights = ConfigDict(dict.fromkeys(LIGHTLY_WEIGHTED, 0.1))
    config.batch_size = 32
    config.steps = 2_000_000
    config.phases = (to_config(Phase(warmup=1 / 2000)),)
    config.ema_steps = 1000
    config.log_every = 100
    config.eval_every = 5000
    config.checkpoint_every = config.lookback_steps = 1000
    config.eval_leads = ("12h", "24h", "72h")
    config.eval_members = 2
    return config


def mini() -> ConfigDict:
    config = one_degree()
    config.model.mesh_refinements = 4
    return config


def quarter_degree() -> ConfigDict:
    """The paper's second stage, which starts from the first with `init_from`."""
    config = one_degree()
    config.model.mesh_refinements = 6
    config.model.hops = 32
    config.init_changes = ("mesh_refinements", "hops")
    config.data.grid = ""
    config.data.statistics_samples = 64
    config.optimizer.learning_rate = 1e-4
    config.steps = 64_000
    config.phases = (to_config(Phase(warmup=5 / 64, rematerialize=GenCast.parts)),)
    return config
