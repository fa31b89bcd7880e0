"""GraphCast. Sizes: tiny, small, and the paper's 1deg, 0.25deg and operational."""

from ml_collections import ConfigDict

from neuralwx.configuration import choose_size, to_config
from neuralwx.data.forcings import DAY_PROGRESS
from neuralwx.data.public import LEVELS_13, LEVELS_37, WEATHERBENCH_13, WEATHERBENCH_37
from neuralwx.models.graphcast import GraphCast, GraphCastOptions
from neuralwx.weather.config import weather_config
from neuralwx.weather.stages import Phase

VARIABLES = (
    "2m_temperature", "mean_sea_level_pressure", "total_precipitation_6hr",
    "10m_u_component_of_wind", "10m_v_component_of_wind",
    "temperature", "geopotential", "specific_humidity", "vertical_velocity",
    "u_component_of_wind", "v_component_of_wind",
    "geopotential_at_surface", "land_sea_mask",
)  # fmt: skip
LOSS_WEIGHTS = {
    "10m_u_component_of_wind": 0.1,
    "10m_v_component_of_wind": 0.1,
    "mean_sea_level_pressure": 0.1,
    "total_precipitation_6hr": 0.1,
}


def get_config(size: str = "0.25deg") -> ConfigDict:
    sizes = {
        "tiny": tiny,
        "small": small,
        "1deg": one_degree,
        "0.25deg": quarter_degree,
        "operational": operational,
    }
    return choose_size(size, sizes)()


def tiny() -> ConfigDict:
    """Seconds, for tests."""
    config = weather_config(
        GraphCast, GraphCastOptions(mesh_refinements=1, width=16, layers=2)
    )
    config.steps = 20
    config.images_every = 0
    config.batch_size = 2
    config.phases = (to_config(Phase(rollout_steps=(1, 2), warmup=0.1)),)
    return config


def small() -> ConfigDict:
    """Minutes on two cores, with a recipe that learns sooner than the paper's."""
    options = GraphCastOptions(
        mesh_refinements=3,
        width=48,
        layers=5,
        input_differences=True,
        neighbours=2,
        log_edge_lengths=True,
        start_from_persistence=True,
        random_longitude=True,
    )
    config = weather_config(GraphCast, options)
    config.data.input_frames = 4
    config.data.optional_frames = 2
    config.data.forcings = DAY_PROGRESS
    config.data.mean_fields = True
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 4e-3
    config.optimizer.weight_decay = 0.15
    config.optimizer.clip_norm = 1.0
    config.steps = 5500
    config.phases = (
        to_config(Phase(share=0.95, schedule="linear", warmup=0.02, final=0.05)),
        to_config(Phase(share=0.05, rollout_steps=(8,), schedule="linear", peak=0.1)),
    )
    config.log_every = 50
    config.eval_every = config.checkpoint_every = config.lookback_steps = 1000
    config.final_eval_starts = 14
    return config


def quarter_degree() -> ConfigDict:
    """The model and training of Lam et al. (2023)."""
    # The published weights have this scale for the decoder's edges.
    options = GraphCastOptions(decoder_edge_scale=0.6180338738074472)
    config = weather_config(GraphCast, options)
    config.data.path = WEATHERBENCH_37
    config.data.variables = VARIABLES
    config.data.levels = LEVELS_37
    config.data.train_period = "1979-01-02/2015"
    config.data.eval_period = "2016/2017"
    config.data.step = config.data.stride = "6h"
    config.data.statistics_samples = 64
    config.loss_weights = ConfigDict(LOSS_WEIGHTS)
    config.precision = "bfloat16"
    config.batch_size = 32
    config.steps = 311_000
    rollouts = tuple(range(2, 13))
    config.phases = (
        to_config(Phase(share=300.0, warmup=1 / 300)),
        # 3e-4 of the optimiser's rate of 1e-3.
        to_config(Phase(11.0, rollouts, schedule="constant", peak=3e-4)),
    )
    for phase in config.phases:
        phase.rematerialize = GraphCast.parts
    config.ema_steps = 1000
    config.log_every = 100
    config.eval_every = 5000
    config.checkpoint_every = config.lookback_steps = 1000
    return config


def one_degree() -> ConfigDict:
    """DeepMind's GraphCast_small."""
    config = quarter_degree()
    config.model.mesh_refinements = 5
    for phase in config.phases:
        phase.rematerialize = ()
    config.data.path = WEATHERBENCH_13
    config.data.levels = LEVELS_13
    config.data.grid = "360x181"
    config.data.statistics_samples = 256
    return config


def operational() -> ConfigDict:
    """On 13 levels and without rain as an input, which HRES analyses lack."""
    config = quarter_degree()
    config.data.path = WEATHERBENCH_13
    config.data.levels = LEVELS_13
    config.data.output_only = ("total_precipitation_6hr",)
    return config
