"""From DeepMind's parameter names to this package's, for the parts that models share."""

from collections.abc import Iterator, Sequence

import numpy as np

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.models.graph_model import GraphOptions
from neuralwx.models.normalization import input_labels
from neuralwx.pretrained.deepmind import Arrays

Weights = dict[str, np.ndarray]

_POSITION_FEATURES = 3
# (our MLP, their network, their block). Their decoder's mesh block is never used.
_ENCODER_AND_DECODER = (
    ("encoder/grid_embedder", "grid2mesh_gnn", "encoder_nodes_grid_nodes"),
    ("encoder/mesh_embedder", "grid2mesh_gnn", "encoder_nodes_mesh_nodes"),
    ("encoder/edge_embedder", "grid2mesh_gnn", "encoder_edges_grid2mesh"),
    ("encoder/interaction/edge_mlp", "grid2mesh_gnn", "processor_edges_0_grid2mesh"),
    ("encoder/interaction/node_mlp", "grid2mesh_gnn", "processor_nodes_0_mesh_nodes"),
    ("encoder/grid_mlp", "grid2mesh_gnn", "processor_nodes_0_grid_nodes"),
    ("decoder/edge_embedder", "mesh2grid_gnn", "encoder_edges_mesh2grid"),
    ("decoder/interaction/edge_mlp", "mesh2grid_gnn", "processor_edges_0_mesh2grid"),
    ("decoder/interaction/node_mlp", "mesh2grid_gnn", "processor_nodes_0_grid_nodes"),
    ("decoder/output_mlp", "mesh2grid_gnn", "decoder_nodes_grid_nodes"),
)
_TRANSFORMER_LAYER = {
    "query_kernel": "mha_proj_q:w", "key_kernel": "mha_proj_k:w", "value_kernel": "mha_proj_v:w",
    "output_kernel": "mha_final:w", "output_bias": "mha_final:b",
    "up_kernel": "ffw_up:w", "up_bias": "ffw_up:b",
    "down_kernel": "ffw_down:w", "down_bias": "ffw_down:b",
}  # fmt: skip


def mlp(
    ours: str,
    inputs: Sequence[np.ndarray],
    kernels: Sequence[np.ndarray],
    biases: Sequence[np.ndarray],
) -> Weights:
    groups = {"input_kernels": inputs, "kernels": kernels, "biases": biases}
    return {
        f"{ours}/{name}/{i}": x
        for name, each in groups.items()
        for i, x in enumerate(each)
    }


def conditional_norm(arrays: Arrays, ours: str, theirs: str) -> Weights:
    """Their bias holds the scale less one, and then the offset."""
    scale, offset = np.split(arrays[f"params:{theirs}/linear:b"], 2)
    return {
        f"{ours}/scale": 1 + scale,
        f"{ours}/offset": offset,
        f"{ours}/condition_kernel": arrays[f"params:{theirs}/linear:w"],
    }


def transformer(arrays: Arrays, theirs: str, layers: int) -> Weights:
    weights = conditional_norm(
        arrays, "processor/norm", f"{theirs}/transformer_final_norm_conditioning"
    )
    for index in range(layers):
        ours, block = f"processor/layers/{index}", f"block_{index:02}"
        norm = f"{theirs}/{block}/{block}_norm_conditioning"
        weights |= conditional_norm(arrays, f"{ours}/attention_norm", norm)
        weights |= conditional_norm(arrays, f"{ours}/feed_forward_norm", f"{norm}_1")
        for name, leaf in _TRANSFORMER_LAYER.items():
            weights[f"{ours}/{name}"] = arrays[f"params:{theirs}/{block}/{leaf}"]
    return weights


def graph_networks(
    arrays: Arrays,
    options: GraphOptions,
    task: Task,
    processor: Sequence[tuple[str, str, str]] = (),
    noisy: Sequence[Channel] = (),
) -> Weights:
    """The MLPs of GraphCast or, where there are `noisy` inputs, of GenCast."""
    weights: Weights = {}
    for ours, network, block in (*_ENCODER_AND_DECODER, *processor):
        theirs = f"{network}/~_networks_builder/{block}"
        layers = [
            f"params:{theirs}_mlp/~/linear_{i}"
            for i in range(options.hidden_layers + 1)
        ]
        first, *kernels = (arrays[f"{name}:w"] for name in layers)
        if ours == "encoder/grid_embedder":
            inputs = [first[rows] for rows in _input_rows(task, noisy) if rows]
        elif ours == "encoder/mesh_embedder":  # The other rows meet only zeros.
            inputs = [first[-_POSITION_FEATURES:]]
        else:
            inputs = (
                [first]
                if ours.endswith("embedder")
                else np.split(first, len(first) // options.width)
            )
        weights |= mlp(ours, inputs, kernels, [arrays[f"{name}:b"] for name in layers])
        if ours == "decoder/output_mlp":
            continue
        if noisy:
            weights |= conditional_norm(
                arrays, f"{ours}/norm", f"{theirs}_norm_conditioning"
            )
        else:
            for leaf in ("scale", "offset"):
                weights[f"{ours}/norm/{leaf}"] = arrays[
                    f"params:{theirs}_layer_norm:{leaf}"
                ]
    return weights


def _input_rows(task: Task, noisy: Sequence[Channel]) -> Iterator[list[int]]:
    """For each of our two groups of grid inputs, their rows in DeepMind's matrix.

    Those go by variable, then time, then level, with the predicted time's fields last.
    """
    fixed, second = input_labels(task), [(c, task.input_frames) for c in noisy]
    theirs = sorted(
        [*fixed, *second],
        key=lambda x: (
            x[1] == task.input_frames,
            x[0].variable,
            x[1] or 0,
            x[0].level or 0,
        ),
    )
    yield [
        *map(theirs.index, fixed),
        *range(len(theirs), len(theirs) + _POSITION_FEATURES),
    ]
    yield [*map(theirs.index, second)]
