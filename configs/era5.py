"""The stochastic 1.4° NeuralGCM on public ERA5. `docs/scaling.md` has mesh layouts."""

from ml_collections import ConfigDict

from neuralwx.configuration import load_config


def get_config() -> ConfigDict:
    return load_config("neuralgcm:stochastic")
