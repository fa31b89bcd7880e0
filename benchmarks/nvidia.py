"""PhysicsNeMo's parameters, by our names and in our layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

# By our name: their MLP, and our number of each input that it concatenates.
Perceptrons = Mapping[str, tuple[Any, Sequence[int]]]
EDGE_INPUTS, NODE_INPUTS = (0, 1, 2), (1, 0)


def layers_of(blocks: Sequence[Any], prefix: str) -> Perceptrons:
    """Of a processor, whose blocks update edges and nodes by turns."""
    mlps = {}
    for index in range(len(blocks) // 2):
        edges, nodes = blocks[2 * index].edge_mlp, blocks[2 * index + 1].node_mlp
        mlps[f"{prefix}/{index}/edge_mlp"] = edges, EDGE_INPUTS
        mlps[f"{prefix}/{index}/node_mlp"] = nodes, NODE_INPUTS
    return mlps


def set_weights(mlps: Perceptrons, weights: Mapping[str, Any]) -> None:
    with torch.no_grad():
        for name, view in _views(mlps, lambda x: x):
            view.copy_(torch.tensor(np.asarray(weights[name])))


def gradients(mlps: Perceptrons) -> dict[str, np.ndarray]:
    return {name: x.float().numpy() for name, x in _views(mlps, lambda x: x.grad)}


def _views(
    mlps: Perceptrons, part: Callable[[torch.Tensor], Any]
) -> Iterator[tuple[str, torch.Tensor]]:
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
