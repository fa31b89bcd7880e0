"""PhysicsNeMo's MeshGraphNet, with its own graph building and our weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from physicsnemo.datapipes.gnn.lagrangian_dataset import LagrangianDataset, graph_update
from physicsnemo.models.meshgraphnet import MeshGraphNet
from torch_geometric.data import Data

from benchmarks.particles import RADIUS, network, pool
from benchmarks.race import Side
from neuralwx.training.state import weights_of


def train(particles: int, concat_trick: bool, compiled: bool) -> Side:
    world, window = pool(particles)
    ours = network(world)
    options, weights = ours.options, weights_of(ours)
    model = MeshGraphNet(
        len(weights["node_encoder/input_kernels/0"]),
        3,
        2,
        processor_size=options.layers,
        hidden_dim_processor=options.width,
        hidden_dim_node_encoder=options.coder_width,
        hidden_dim_edge_encoder=options.coder_width,
        hidden_dim_node_decoder=options.coder_width,
        do_concat_trick=concat_trick,
    )
    with torch.no_grad():
        for name, view in _views(model, lambda x: x):
            view.copy_(torch.tensor(np.asarray(weights[name])))
    forward = torch.compile(model) if compiled else model
    positions, types = torch.tensor(window.positions), torch.tensor(window.types).long()
    bounds = world.box.lower[0], world.box.upper[0]

    def call() -> float:
        velocities = positions.diff(dim=0)
        features = [
            positions[-2],
            *velocities[:-1] / world.velocity_std[0],
            LagrangianDataset.compute_boundary_feature(positions[-2], RADIUS, bounds),
            torch.nn.functional.one_hot(types, world.type_count),
        ]
        graph = graph_update(Data(pos=positions[-2]), RADIUS)
        target = (velocities[-1] - velocities[-2]) / world.acceleration_std[0]
        model.zero_grad()
        output = forward(torch.hstack(features), graph.edge_attr, graph)
        loss = torch.nn.functional.mse_loss(output, target)
        loss.backward()
        return loss.item()

    def outputs(loss: float) -> dict[str, np.ndarray]:
        gradients = {name: x.numpy() for name, x in _views(model, lambda x: x.grad)}
        return {"loss": np.array(loss), **gradients}

    return Side(call, outputs)


def _views(model: MeshGraphNet, part: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A `part` of each of their parameters, by our names and in our layout."""
    mlps = {
        "node_encoder": (model.node_encoder, [0]),
        "edge_encoder": (model.edge_encoder, [0]),
        "decoder": (model.node_decoder, [0]),
    }
    blocks = model.processor.processor_layers
    for index in range(len(blocks) // 2):
        mlps[f"layers/{index}/edge_mlp"] = blocks[2 * index].edge_mlp, [0, 1, 2]
        mlps[f"layers/{index}/node_mlp"] = blocks[2 * index + 1].node_mlp, [1, 0]
    for name, (mlp, inputs) in mlps.items():
        linears = [x for x in mlp.model if isinstance(x, torch.nn.Linear)]
        kernels = [part(x.weight).T for x in linears]
        biases = [part(x.bias) for x in linears]
        if hasattr(mlp, "lin_efeat"):
            first = [part(x).T for x in (mlp.lin_efeat, mlp.lin_src, mlp.lin_dst)]
            biases.insert(0, part(mlp.bias))
        else:
            first = kernels.pop(0).chunk(len(inputs))
        for index, kernel in zip(inputs, first, strict=True):
            yield f"{name}/input_kernels/{index}", kernel
        yield from ((f"{name}/kernels/{i}", x) for i, x in enumerate(kernels))
        yield from ((f"{name}/biases/{i}", x) for i, x in enumerate(biases))
        if isinstance(norm := mlp.model[-1], torch.nn.LayerNorm):
            yield f"{name}/norm/scale", part(norm.weight)
            yield f"{name}/norm/offset", part(norm.bias)
