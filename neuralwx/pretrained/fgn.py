"""DeepMind's WeatherNext 2 checkpoints: a `.npz` of weights, and a JSON file of the rest."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel, by_variable
from neuralwx.data.task import Task
from neuralwx.data.times import HOUR
from neuralwx.errors import UserError
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.fgn import FGN, FGNOptions, global_rows
from neuralwx.models.normalization import input_labels
from neuralwx.pretrained import deepmind
from neuralwx.pretrained.fiddle import read_fiddle
from neuralwx.pretrained.graph_weights import (
    Weights,
    conditional_norm,
    mlp,
    transformer,
)

PREFIX = "params:multimodality_forward/"

_UNUSED = "mesh_to_grid_gnn/deep_gnn/processor_nodes_0_mesh_nodes/"
_POSITIONS = "w_spatial_feature=sin_lat,sin_lon,cos_lon"


def read_fgn(
    arrays: deepmind.Arrays, path: Path, stats: Path | None
) -> deepmind.Published:
    if stats is None or not stats.is_file():
        raise UserError(
            f"{path.name} needs its JSON file, such as WeatherNext2.json from DeepMind's "
            "weathernext2/configs. Give it as --stats (in training, --config.init_stats)."
        )
    try:
        config = read_fiddle(stats)
        options = _options(config["predictor_kwargs"])
        spacing = deepmind.usual_spacing(options)
        task = _task(config, options, spacing, str(stats))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(
            f"{stats} is not the JSON file of a WeatherNext 2 model."
        ) from error
    try:
        weights = convert_weights(arrays, options, task)
    except KeyError as error:
        raise UserError(
            f"{stats} describes another model than {path.name}: only one of them has {error}."
        ) from error
    return deepmind.Published(Blueprint(FGN, options, task), weights, spacing)


def _options(predictor: dict[str, Any]) -> FGNOptions:
    network = predictor["noisy_function_kwargs"]
    encoder = network["points_to_mesh_model_ctor"]
    processor = network["mesh_model_ctor"]["transformer_kwargs"]
    return FGNOptions(
        mesh_refinements=network["mesh_num_splits"],
        width=network["latent_dense_kwargs"]["output_size"],
        hidden_layers=network["latent_dense_kwargs"]["num_hidden_layers"],
        noise_width=network["norm_conditioning_latent_dense_kwargs"]["output_size"],
        probabilities=tuple(network.get("per_var_activation_fns") or ()),
        radius_fraction=encoder["ball_query_radius_fraction"],
        message_divisor=float(
            encoder["deep_gnn_kwargs"].get("aggregate_normalization") or 1
        ),
        edge_width=encoder["edge_encoder_dense_kwargs"]["output_size"],
        layers=processor["num_layers"],
        heads=processor["num_heads"],
        hops=processor["attention_k_hop"],
        feed_forward_width=processor["ffw_hidden"],
    )


def _task(
    config: dict[str, Any], options: FGNOptions, spacing: float, source: str
) -> Task:
    given = {
        k: x for each in config["predictor_wrappers"] for k, x in each["kwargs"].items()
    }

    def table(name: str) -> deepmind.Table:
        # A probability has no statistics, and is left as it is.
        plain = dict.fromkeys(options.probabilities, float(name != "mean_by_level"))
        values = xr.Dataset.from_dict(given[name]["data"])
        return deepmind.Table(
            values.assign({k: x for k, x in plain.items() if k not in values}), source
        )

    task = deepmind.create_task(
        config["task"], 6 * HOUR, [*map(table, deepmind.TABLES)], spacing
    )
    loss = config["predictor_kwargs"]["fgn_loss_function_kwargs"]
    task = dataclasses.replace(
        task, patchy=tuple(loss.get("vars_with_nan_targets", ()))
    )
    return deepmind.filling(task, Channel(given["var_to_clean"]), table("fill_value"))


class _Leaves(dict[str, np.ndarray]):
    """Gives each array up as it is read, so that those which are left can be named."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.pop(name.removeprefix("params:"))


def convert_weights(
    arrays: deepmind.Arrays, options: FGNOptions, task: Task
) -> Weights:
    """Raises a KeyError with the name of a weight that is lacking or left over."""
    leaves = _Leaves(
        {k.removeprefix(PREFIX): x for k, x in arrays.items() if k.startswith(PREFIX)}
    )
    depth = options.hidden_layers

    def dense(ours: str, theirs: str, inputs: Sequence[np.ndarray]) -> Weights:
        layers = [f"{theirs}/mlp/linear_{i}" for i in range(depth + 1)]
        kernels, biases = (
            [leaves[f"{x}:w"] for x in layers[1:]],
            [leaves[f"{x}:b"] for x in layers],
        )
        norm = f"{theirs}/normalization/linear_norm_conditioning"
        return mlp(ours, inputs, kernels, biases) | conditional_norm(
            leaves, f"{ours}/norm", norm
        )

    def nodes(ours: str, theirs: str, inputs: int) -> Weights:
        return dense(ours, theirs, np.split(leaves[f"{theirs}/mlp/linear_0:w"], inputs))

    def bridge(
        ours: str, theirs: str, edges: str, ends: Sequence[str], receivers: str
    ) -> Weights:
        features = leaves[
            f"{theirs}/edge_encoder/split_input_matmul:w_spatial_feature=distance,rel_x,rel_y,rel_z"
        ]
        block = f"{theirs}/deep_gnn/processor"
        parts = [leaves[f"{block}_edges_0_{end}_{edges}:w"] for end in ("edge", *ends)]
        return (
            dense(
                f"{ours}/edge_embedder",
                f"{theirs}/edge_encoder/shared_dense",
                [features],
            )
            | dense(f"{ours}/interaction/edge_mlp", f"{block}_edges_0_{edges}", parts)
            | nodes(f"{ours}/interaction/node_mlp", f"{block}_nodes_0_{receivers}", 2)
        )

    labels = input_labels(task)
    on_grid = _embedder_rows(leaves, "grid_encoder", task, labels)
    on_mesh = _embedder_rows(
        leaves, "mesh_encoder", task, [labels[i] for i in global_rows(task)]
    )
    noise = f"w_input_noise_noise_channels=range({options.noise_width})"
    weights = (
        {
            "noise_kernel": leaves[
                f"global_norm_conditioning_encoder/split_input_matmul:{noise}"
            ]
        }
        | dense(
            "encoder/grid_embedder",
            "grid_encoder/shared_dense",
            [np.concatenate(on_grid)],
        )
        | dense("encoder/mesh_embedder", "mesh_encoder/shared_dense", on_mesh[::-1])
        | bridge(
            "encoder",
            "grid_to_mesh_gnn",
            "points_to_mesh_nodes",
            ["sender"],
            "mesh_nodes",
        )
        | nodes(
            "encoder/grid_mlp",
            "grid_to_mesh_gnn/deep_gnn/processor_nodes_0_point_nodes",
            1,
        )
        | transformer(leaves, "mesh_transformer/transformer", options.layers)
        | bridge(
            "decoder",
            "mesh_to_grid_gnn",
            "mesh_to_points_nodes",
            ["sender", "receiver"],
            "point_nodes",
        )
        | _output_mlp(leaves, task, depth)
    )
    for name in leaves:
        if not name.startswith(_UNUSED):
            raise KeyError(name)
    return weights


def _embedder_rows(
    leaves: _Leaves,
    module: str,
    task: Task,
    labels: Sequence[tuple[Channel, int | None]],
) -> list[np.ndarray]:
    """The rows for these inputs, and those for a node's position."""
    rows = []
    for variable, frame in dict.fromkeys((c.variable, frame) for c, frame in labels):
        kind = "forcing" if frame == task.input_frames else "input"
        rows.append(
            leaves[
                f"{module}/split_input_matmul:w_{kind}_{_leaf(task, variable, frame)}"
            ]
        )
    return [
        np.concatenate(rows),
        leaves[f"{module}/split_input_matmul:{_POSITIONS}"][[0, 2, 1]],
    ]


def _output_mlp(leaves: _Leaves, task: Task, depth: int) -> Weights:
    def layers(leaf: str) -> list[np.ndarray]:
        hidden = [
            leaves[f"grid_decoder/shared_dense/mlp/linear_{i}:{leaf}"]
            for i in range(depth)
        ]
        names = (
            _leaf(task, name, task.input_frames) for name in by_variable(task.channels)
        )
        last = [
            leaves[f"grid_decoder/split_output_linear:{leaf}_{name}"] for name in names
        ]
        return [*hidden, np.concatenate(last, axis=-1)]

    first, *kernels = layers("w")
    return mlp("decoder/output_mlp", [first], kernels, layers("b"))


def _leaf(task: Task, variable: str, frame: int | None) -> str:
    """A matrix is named by its variable, its levels and its seconds from the start."""
    levels = [
        f"{c.level:g}" for c in task.channels if c.variable == variable and c.level
    ]
    name = variable + (f"_level={','.join(levels)}" if levels else "")
    if frame is None:
        return name
    return f"{name}_time={(frame + 1 - task.input_frames) * task.step // np.timedelta64(1, 's')}"
