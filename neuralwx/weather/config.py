"""The fields that every weather config has."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from neuralwx.configuration import to_config
from neuralwx.losses.mse import weighted_mse
from neuralwx.models.simulator import Simulator
from neuralwx.training.runs import experiment_config
from neuralwx.weather.experiment import train
from neuralwx.weather.selection import DataOptions
from neuralwx.weather.stages import Phase


def weather_config(model_class: type[Simulator], options: Any = None) -> ConfigDict:
    """Defaults for training `model_class`. `docs/training.md` describes each field."""
    config = experiment_config(train, options or model_class.Options())
    config.model_class = model_class
    config.init_stats = ""
    config.init_optimizer = False
    config.frozen = ""
    config.data = to_config(DataOptions())
    config.data.stride = placeholder(object)  # a duration or a count
    config.mesh.update(z=1, x=1, y=1)

    del config.schedule  # Each phase has its own.
    config.phases = (to_config(Phase()),)
    config.loss = placeholder(object)  # a function, a tuple of terms, or "denoising"
    config.loss = weighted_mse
    config.loss_weights = ConfigDict()

    config.eval_leads = ("6h", "24h", "72h")
    config.eval_members = 0
    config.eval_starts = 4
    config.final_eval_starts = 32
    return config
