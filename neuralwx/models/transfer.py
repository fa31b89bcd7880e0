"""Carrying weights over to a model of other variables, by name."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Labels(NamedTuple):
    """What each position along one axis of a weight reads or predicts."""

    axis: int
    names: Sequence[Hashable]


def relabelled(
    arrays: Mapping[str, Any], old: Mapping[str, Labels], new: Mapping[str, Labels]
) -> dict[str, Any]:
    """Weights, or an optimiser's arrays whose names end in those of weights.

    A new position gets zeros, so a new input changes no output until it has been learned.
    """
    result = dict(arrays)
    for weight, (axis, names) in new.items():
        before = {name: position for position, name in enumerate(old[weight].names)}
        positions = [before.get(name, -1) for name in names]
        for name in (x for x in arrays if f"/{x}".endswith(f"/{weight}")):
            padding = [(0, each == axis) for each in range(arrays[name].ndim)]
            padded = np.pad(arrays[name], np.array(padding, int))
            result[name] = padded.take(positions, axis)
    return result
