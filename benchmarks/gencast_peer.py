"""DeepMind's GenCast on a workload."""

from typing import Any
from unittest import mock

import jax
import xarray as xr
from graphcast import denoiser, gencast, normalization, samplers_utils

from benchmarks.deepmind import Peer, labelled
from benchmarks.race import Side
from benchmarks.workloads import TRAINING_LEVEL, Workload
from neuralwx.pretrained.gencast import convert_weights

_draw_noise, _level_at = (
    samplers_utils.spherical_white_noise_like,
    samplers_utils.rho_inverse_cdf,
)


def create(workload: Workload, attention: str = "triblockdiag_mha") -> Peer:
    options = workload.options
    network = denoiser.DenoiserArchitectureConfig(
        sparse_transformer_config=denoiser.SparseTransformerConfig(
            attention_k_hop=options.hops,
            d_model=options.width,
            num_layers=options.layers,
            num_heads=options.heads,
            ffw_hidden=4 * options.width,
            attention_type=attention,
            mask_type="full",
        ),
        mesh_size=options.mesh_refinements,
        latent_size=options.width,
    )
    sampler = gencast.SamplerConfig(num_noise_levels=options.noise_levels)
    configs = network, sampler, gencast.NoiseConfig(), denoiser.NoiseEncoderConfig()

    def predictor(*statistics: xr.Dataset) -> Any:
        model = gencast.GenCast(gencast.TASK, *configs)
        return normalization.InputsAndResiduals(model, *statistics)

    return Peer(workload, predictor, convert_weights)


def side(
    work: str, workload: Workload, attention: str, compiler_options: dict[str, Any]
) -> Side:
    """Noise is still drawn, and so timed, but a fixed field takes its place."""
    fixed = labelled(workload, workload.noise()[None, None], workload.task().channels)

    def noise(template: xr.Dataset) -> xr.Dataset:
        return 0 * _draw_noise(template) + fixed

    def level(**arguments: Any) -> Any:
        return 0 * _level_at(**arguments) + TRAINING_LEVEL

    mock.patch.object(samplers_utils, "spherical_white_noise_like", noise).start()
    # Its sampler asks whether a tracer is `ArrayLike`, which Python 3.11 denies.
    mock.patch("jax.typing.ArrayLike", jax.typing.ArrayLike | jax.core.Tracer).start()
    if work == "train":
        mock.patch.object(samplers_utils, "rho_inverse_cdf", level).start()
    return getattr(create(workload, attention), work)(compiler_options)
