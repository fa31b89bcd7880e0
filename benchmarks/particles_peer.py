"""PhysicsNeMo's MeshGraphNet, with its own graph building and our weights."""

import numpy as np
import torch
from physicsnemo.datapipes.gnn.lagrangian_dataset import LagrangianDataset, graph_update
from physicsnemo.models.meshgraphnet import MeshGraphNet
from torch_geometric.data import Data

from benchmarks import nvidia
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
    mlps = {
        "node_encoder": (model.node_encoder, [0]),
        "edge_encoder": (model.edge_encoder, [0]),
        "decoder": (model.node_decoder, [0]),
        **nvidia.layers_of(model.processor.processor_layers, "layers"),
    }
    nvidia.set_weights(mlps, weights)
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

    return Side(call, lambda loss: {"loss": np.array(loss), **nvidia.gradients(mlps)})
