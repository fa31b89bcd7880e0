"""DeepMind's FGN on a workload (google-deepmind/graphcast, commit 9c034db)."""

from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import xarray as xr
from weathernext.utils import ensemble, fiddle_config_io, normalization

from benchmarks.deepmind import Peer
from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.models.simulator import step_key
from neuralwx.pretrained.fgn import convert_weights

_PUBLISHED = "weathernext2/configs/WeatherNextCyclones_Mini"


def weights(workload: Workload) -> dict[str, np.ndarray]:
    return _create(workload.coarse(), "mha", 2).weights()


def side(
    work: str, workload: Workload, attention: str, compiler_options: dict[str, Any]
) -> Side:
    """Its members are given the noise that ours draw."""
    members = workload.config.members if work == "train" else 1
    keys = jax.random.split(jax.random.key(0), 1)
    if work == "train":
        keys = jax.random.split(keys[0], members)
    shape = (workload.options.noise_width,)
    noise = [
        jax.random.normal(jax.random.split(step_key(x, 1))[1], shape) for x in keys
    ]
    peer = _create(workload, attention, members)
    with mock.patch("jax.random.normal", lambda *_, **__: jax.numpy.stack(noise)):
        return getattr(peer, work)(compiler_options)


def _create(workload: Workload, attention: str, members: int) -> Peer:
    """The published configuration, at the workload's size and without cyclones."""
    path = fiddle_config_io.get_fiddle_config_path_by_name(_PUBLISHED)
    config = fiddle_config_io.get_fiddle_config(Path(path).read_text())
    options, arguments = workload.options, config.predictor_kwargs
    arguments["fgn_loss_function_kwargs"] = {
        "per_variable_weights": dict(workload.config.loss_weights)
    }
    network = arguments["noisy_function_kwargs"]
    network.update(mesh_num_splits=options.mesh_refinements, per_var_activation_fns={})
    network["output_dense_kwargs"]["hidden_size"] = options.width
    for dense in (
        network["latent_dense_kwargs"],
        network["points_to_mesh_model_ctor"].keywords["dense_kwargs"],
        network["mesh_to_grid_model_ctor"].keywords["dense_kwargs"],
    ):
        dense.update(hidden_size=options.width, output_size=options.width)
    network["mesh_model_ctor"].keywords["transformer_kwargs"].update(
        attention_type=attention,
        attention_k_hop=options.hops,
        d_model=options.width,
        ffw_hidden=4 * options.width,
        num_heads=options.heads,
        num_layers=options.layers,
    )

    def predictor(*statistics: xr.Dataset) -> Any:
        model = config.predictor_constructor(**arguments)
        step = normalization.InputsAndResiduals(model, *statistics)
        return ensemble.WithSampleDim(step, num_samples=members)

    return Peer(workload, predictor, convert_weights)
