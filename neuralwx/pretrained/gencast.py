"""DeepMind's GenCast checkpoints: a `.npz` file and four tables of statistics."""

import math
from pathlib import Path
from typing import Any

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import HOUR
from neuralwx.errors import UserError
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.gencast import GenCast, GenCastOptions
from neuralwx.pretrained import deepmind
from neuralwx.pretrained.graph_weights import Weights, graph_networks, transformer

_SEA_TEMPERATURE = Channel("sea_surface_temperature")
_NETWORK = "denoiser_architecture_config"
_TRANSFORMER = f"{_NETWORK}:sparse_transformer_config"
_OPTIONS = {
    "mesh_refinements": f"{_NETWORK}:mesh_size",
    "width": f"{_NETWORK}:latent_size",
    "hidden_layers": f"{_NETWORK}:hidden_layers",
    "radius_fraction": f"{_NETWORK}:radius_query_fraction_edge_length",
    "hops": f"{_TRANSFORMER}:attention_k_hop",
    "layers": f"{_TRANSFORMER}:num_layers",
    "heads": f"{_TRANSFORMER}:num_heads",
    "feed_forward_width": f"{_TRANSFORMER}:ffw_hidden",
    "level_frequencies": "noise_encoder_config:num_frequencies",
    "level_period": "noise_encoder_config:base_period",
    "noise_levels": "sampler_config:num_noise_levels",
    "min_noise": "sampler_config:min_noise_level",
    "max_noise": "sampler_config:max_noise_level",
    "rho": "sampler_config:rho",
    "churn": "sampler_config:stochastic_churn_rate",
    "churn_min_noise": "sampler_config:churn_min_noise_level",
    "churn_max_noise": "sampler_config:churn_max_noise_level",
    "churn_inflation": "sampler_config:noise_level_inflation_factor",
    "training_min_noise": "noise_config:training_min_noise_level",
    "training_max_noise": "noise_config:training_max_noise_level",
    "training_rho": "noise_config:training_noise_level_rho",
}


def read_gencast(
    arrays: deepmind.Arrays, path: Path, stats: Path | None
) -> deepmind.Published:
    if not arrays["noise_encoder_config:apply_log_first"]:
        raise UserError(
            f"{path} does not take the log of the noise level, as GenCast does."
        )
    options = _options(arrays)
    spacing = deepmind.usual_spacing(options)
    *tables, minima = deepmind.read_tables(
        path, stats, (*deepmind.TABLES, "min_by_level")
    )
    task = deepmind.create_task(
        deepmind.stored_task(arrays), 12 * HOUR, tables, spacing
    )
    if _SEA_TEMPERATURE in task.input_channels:
        task = deepmind.filling(task, _SEA_TEMPERATURE, minima)
    weights = convert_weights(arrays, options, task)
    return deepmind.Published(Blueprint(GenCast, options, task), weights, spacing)


def convert_weights(
    arrays: deepmind.Arrays, options: GenCastOptions, task: Task
) -> Weights:
    weights = graph_networks(arrays, options, task, noisy=task.channels)
    weights |= transformer(arrays, "mesh_transformer/~/transformer", options.layers)
    for index in range(len(options.level_widths)):
        theirs = f"params:fourier_features_mlp/~/mlp/~/linear_{index}"
        weights[f"level_encoder/kernels/{index}"] = arrays[f"{theirs}:w"]
        weights[f"level_encoder/biases/{index}"] = arrays[f"{theirs}:b"]
    return weights


def _options(arrays: deepmind.Arrays) -> GenCastOptions:
    options: dict[str, Any] = {
        name: arrays[key].item() for name, key in _OPTIONS.items()
    }
    if options["churn_max_noise"] == math.inf:
        options["churn_max_noise"] = 0.0
    return GenCastOptions(
        **options,
        message_divisor=float(
            arrays.get(f"{_NETWORK}:grid2mesh_aggregate_normalization") or 1
        ),
        level_widths=tuple(
            deepmind.listed(arrays, "noise_encoder_config:output_sizes")
        ),
    )
