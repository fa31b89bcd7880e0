"""DeepMind's GraphCast on a workload (google-deepmind/graphcast, commit 08cf736)."""

from typing import Any

import haiku as hk
import numpy as np
import xarray as xr
from graphcast import autoregressive, casting, graphcast, normalization

from benchmarks.deepmind import Peer
from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.geometry.grids import Grid
from neuralwx.pretrained.graphcast import convert_weights


def create(workload: Workload) -> Peer:
    def predictor(*statistics: xr.Dataset) -> Any:
        cast = casting.Bfloat16Cast(
            _network(workload), workload.precision == "bfloat16"
        )
        step = normalization.InputsAndResiduals(cast, *statistics)
        if workload.steps == 1:
            return step
        return autoregressive.Predictor(step, gradient_checkpointing=True)

    return Peer(workload, predictor, convert_weights)


def side(work: str, workload: Workload, compiler_options: dict[str, Any]) -> Side:
    return getattr(create(workload), work)(compiler_options)


def graphs(workload: Workload) -> Side:
    grid = Grid.named(workload.grid)
    like = xr.Dataset(coords={"lat": grid.latitude, "lon": grid.longitude})

    def build() -> dict[str, np.ndarray]:
        network = _network(workload)
        network._maybe_init(like)
        parts = {"encoder": "grid2mesh", "processor": "mesh", "decoder": "mesh2grid"}
        return {
            part: getattr(network, f"_{name}_graph_structure").edge_by_name(name).n_edge
            for part, name in parts.items()
        }

    return Side(lambda: hk.transform(build).apply({}, None), dict)


def _network(workload: Workload) -> Any:
    options = workload.options
    config = graphcast.ModelConfig(
        resolution=0,
        mesh_size=options.mesh_refinements,
        latent_size=options.width,
        gnn_msg_steps=options.layers,
        hidden_layers=options.hidden_layers,
        radius_query_fraction_edge_length=options.radius_fraction,
        mesh2grid_edge_normalization_factor=options.decoder_edge_scale or None,
    )
    task = (
        graphcast.TASK if len(workload.config.data.levels) > 13 else graphcast.TASK_13
    )
    return graphcast.GraphCast(config, task)
