"""DeepMind's GraphCast on a workload."""

from typing import Any

from graphcast import graphcast

from benchmarks.deepmind import Peer
from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.pretrained.graphcast import convert_weights


def create(workload: Workload) -> Peer:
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
    return Peer(workload, lambda: graphcast.GraphCast(config, task), convert_weights)


def side(work: str, workload: Workload, compiler_options: dict[str, Any]) -> Side:
    return getattr(create(workload), work)(compiler_options)
