"""PhysicsNeMo's GraphCast with its concatenation trick, on our graphs and weights.

Its inputs and targets come already normalised, which ours and DeepMind's do not.
"""

from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from physicsnemo.models.graphcast import graph_cast_net
from torch_geometric.data import Data

from benchmarks import nvidia, ours
from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.geometry.grids import latitude_weights
from neuralwx.training.state import weights_of


def side(work: str, workload: Workload, weights: Any, compiled: bool) -> Side:
    model, task = ours.build(workload, weights), workload.task()
    network = _network(model, workload)
    mlps = _perceptrons(network)
    nvidia.set_weights(mlps, weights_of(model))
    for part in _processors(network):
        blocks = part.processor_layers
        part.processor_layers = torch.nn.ModuleList(
            map(_Round, blocks[::2], blocks[1::2])
        )
    dtype = getattr(torch, workload.precision)
    network.to(dtype=dtype)
    forward = torch.compile(network) if compiled else network

    normalization, histories, examples = model.normalization, [], []
    positions = model.positions[...].T.reshape(-1, *task.grid.shape)
    for frames, (frame,), forcings in zip(*workload.batch(), strict=True):
        histories.append(history := normalization.encode(frames, forcings[:2]))
        inputs = np.concatenate([normalization.inputs(history, forcings[2]), positions])
        target = normalization.target(history, frame)
        examples.append((_tensor(inputs)[None].to(dtype), _tensor(target)))
    variables = [workload.config.loss_weights.get(c.variable, 1) for c in task.channels]
    shares = np.outer(
        variables * task.level_weights, latitude_weights(task.grid.latitude)
    )
    shares = _tensor(
        shares[..., None] / np.prod(task.grid.shape) / len(examples)
    ).float()

    def train() -> float:
        """An example at a time, since it takes no more."""
        network.zero_grad()
        total = 0.0
        for inputs, target in examples:
            loss = (shares * (forward(inputs)[0] - target) ** 2).sum()
            loss.backward()
            total += loss.item()
        return total

    @torch.no_grad()
    def forecast() -> list[np.ndarray]:
        return [forward(inputs)[0].float().numpy() for inputs, _ in examples]

    def fields(outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        each = map(jax.numpy.asarray, outputs)
        return {
            "fields": np.stack(list(map(normalization.prediction, histories, each)))
        }

    if work == "train":
        return Side(train, lambda x: {"loss": np.array(x), **nvidia.gradients(mlps)})
    return Side(forecast, fields)


class _Round(torch.nn.Module):
    """Their two blocks, at the same cost, but as in DeepMind's code.

    Their nodes sum the updated edges, where DeepMind's sum only the updates.
    """

    def __init__(self, edges: Any, nodes: Any):
        super().__init__()
        self.edges, self.nodes = edges, nodes

    def forward(self, latents: Any, nodes: Any, graph: Data) -> tuple[Any, Any]:
        messages = self.edges.edge_mlp(latents, nodes, graph)
        return latents + messages, self.nodes(messages, nodes, graph)[1]


def _processors(network: Any) -> tuple[Any, ...]:
    return network.processor_encoder, network.processor, network.processor_decoder


def _tensor(x: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(x))


def _network(model: Any, workload: Workload) -> Any:
    def graph(edges: Any, **nodes: torch.Tensor) -> Data:
        ends = _tensor([edges.senders[...], edges.receivers[...]]).long()
        return Data(edge_index=ends, edge_attr=_tensor(edges.features[...]), **nodes)

    options, task, graphs = workload.options, workload.task(), mock.Mock()
    mesh = graph(model.processor.edges, x=_tensor(model.encoder.mesh_features[...]))
    graphs.create_mesh_graph.return_value = mesh, None
    graphs.create_g2m_graph.return_value = graph(model.encoder.edges)
    graphs.create_m2g_graph.return_value = graph(model.decoder.edges)
    with mock.patch.object(graph_cast_net, "Graph", return_value=graphs):
        return graph_cast_net.GraphCastNet(
            input_res=task.grid.shape,
            input_dim_grid_nodes=model.normalization.input_count + 3,
            output_dim_grid_nodes=len(task.channels),
            processor_layers=options.layers,
            hidden_dim=options.width,
            do_concat_trick=True,
        )


def _perceptrons(network: Any) -> nvidia.Perceptrons:
    embedder, encoder, decoder = (
        network.encoder_embedder,
        network.encoder,
        network.decoder,
    )
    single = {
        "encoder/grid_embedder": embedder.grid_node_mlp,
        "encoder/mesh_embedder": embedder.mesh_node_mlp,
        "encoder/edge_embedder": embedder.grid2mesh_edge_mlp,
        "encoder/grid_mlp": encoder.src_node_mlp,
        "processor/edge_embedder": embedder.mesh_edge_mlp,
        "decoder/edge_embedder": network.decoder_embedder.mesh2grid_edge_mlp,
        "decoder/output_mlp": network.finale,
    }
    blocks = [block for part in _processors(network) for block in part.processor_layers]
    return {
        **{name: (mlp, [0]) for name, mlp in single.items()},
        "encoder/interaction/edge_mlp": (encoder.edge_mlp, nvidia.EDGE_INPUTS),
        "encoder/interaction/node_mlp": (encoder.dst_node_mlp, nvidia.NODE_INPUTS),
        "decoder/interaction/edge_mlp": (decoder.edge_mlp, nvidia.EDGE_INPUTS),
        "decoder/interaction/node_mlp": (decoder.node_mlp, nvidia.NODE_INPUTS),
        **nvidia.layers_of(blocks, "processor/layers"),
    }
