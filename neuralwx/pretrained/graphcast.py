"""DeepMind's GraphCast checkpoints: a `.npz` file and three tables of statistics."""

from pathlib import Path

from neuralwx.data.task import Task
from neuralwx.data.times import HOUR
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.graphcast import GraphCast, GraphCastOptions
from neuralwx.pretrained import deepmind
from neuralwx.pretrained.graph_weights import Weights, graph_networks


def read_graphcast(
    arrays: deepmind.Arrays, path: Path, stats: Path | None
) -> deepmind.Published:
    options = GraphCastOptions(
        mesh_refinements=int(arrays["model_config:mesh_size"]),
        width=int(arrays["model_config:latent_size"]),
        layers=int(arrays["model_config:gnn_msg_steps"]),
        hidden_layers=int(arrays["model_config:hidden_layers"]),
        radius_fraction=float(arrays["model_config:radius_query_fraction_edge_length"]),
        decoder_edge_scale=float(
            arrays.get("model_config:mesh2grid_edge_normalization_factor", 0)
        ),
    )
    spacing = float(arrays["model_config:resolution"])
    tables = deepmind.read_tables(path, stats, deepmind.TABLES)
    task = deepmind.create_task(deepmind.stored_task(arrays), 6 * HOUR, tables, spacing)
    weights = convert_weights(arrays, options, task)
    return deepmind.Published(Blueprint(GraphCast, options, task), weights, spacing)


def convert_weights(
    arrays: deepmind.Arrays, options: GraphCastOptions, task: Task
) -> Weights:
    """From the keys `params:<module>:<leaf>` to this package's names and input order."""
    processor = [("processor/edge_embedder", "mesh_gnn", "encoder_edges_mesh")]
    for k in range(options.layers):
        processor += [
            (f"processor/layers/{k}/edge_mlp", "mesh_gnn", f"processor_edges_{k}_mesh"),
            (
                f"processor/layers/{k}/node_mlp",
                "mesh_gnn",
                f"processor_nodes_{k}_mesh_nodes",
            ),
        ]
    return graph_networks(arrays, options, task, processor)
