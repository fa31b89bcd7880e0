"""A workload as DeepMind's code takes it."""

import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import haiku as hk
import jax
import numpy as np
import xarray as xr
from scipy.spatial import KDTree

from benchmarks.race import Side
from benchmarks.workloads import Workload
from neuralwx.data.channels import Channel
from neuralwx.data.forcings import YEAR_PROGRESS
from neuralwx.geometry import graphs
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.icosahedron import mesh_hierarchy

# (scales, means, scales of differences) → a predictor inside its normalisation
Create = Callable[[xr.Dataset, xr.Dataset, xr.Dataset], Any]
Convert = Callable[..., dict[str, np.ndarray]]


class Peer:
    """A Haiku predictor, with random weights and data.

    Args:
      convert: from its parameters to our weights, as in `neuralwx.pretrained`.
    """

    def __init__(self, workload: Workload, create: Create, convert: Convert):
        self._workload, self._convert = workload, convert
        statistics = workload.task().statistics
        means, scales, differences = (
            xr.Dataset({c.variable: np.float32(x[i]) for c, x in statistics.items()})
            for i in range(3)
        )
        # Where two faces are equally near either is right, so both sides get the same one.
        mock.patch(
            "trimesh.proximity.closest_point",
            lambda mesh, points: (None, None, _our_faces(mesh, workload.grid)),
        ).start()
        predictor = functools.partial(create, scales, means, differences)
        self._predict = hk.transform(lambda *data: predictor()(*data))
        self._loss = hk.transform(
            lambda *data: jax.tree.leaves(predictor().loss(*data)[0].mean())[0]
        )
        self._key, self._data = jax.random.key(0), jax.device_put(_datasets(workload))
        # Its own first weights have zeros, behind which a difference could hide.
        rng = np.random.default_rng(0)
        self._parameters = jax.tree.map(
            lambda x: jax.device_put(
                rng.standard_normal(x.shape, np.float32) / max(len(x), 64) ** 0.5
            ),
            jax.eval_shape(self._predict.init, self._key, *self._data),
        )

    def weights(self) -> dict[str, np.ndarray]:
        return self._renamed(self._parameters)

    def train(self, compiler_options: dict[str, Any]) -> Side:
        arguments = self._parameters, self._key, *self._data
        step = jax.jit(
            jax.value_and_grad(self._loss.apply), compiler_options=compiler_options
        )
        compiled = step.lower(*arguments).compile()

        def outputs(result: Any) -> dict[str, np.ndarray]:
            # Converting weights may add a constant, which is no part of a gradient.
            zeros = self._renamed(jax.tree.map(np.zeros_like, result[1]))
            return {"loss": result[0]} | {
                k: x - zeros[k] for k, x in self._renamed(result[1]).items()
            }

        return Side(lambda: compiled(*arguments), outputs, compiled)

    def forecast(self, compiler_options: dict[str, Any]) -> Side:
        channels = self._workload.task().channels

        def outputs(result: xr.Dataset) -> dict[str, np.ndarray]:
            result = result.isel(sample=0, missing_dims="ignore")
            result = result.transpose("batch", "time", ..., "lat", "lon")
            return {
                "fields": np.concatenate([c.of(result).values for c in channels], 1)
            }

        arguments = self._parameters, self._key, *self._data
        step = jax.jit(self._predict.apply, compiler_options=compiler_options)
        compiled = step.lower(*arguments).compile()
        return Side(lambda: compiled(*arguments), outputs, compiled)

    step = forecast

    def _renamed(self, parameters: Any) -> dict[str, np.ndarray]:
        arrays = {
            f"params:{module}:{leaf}": np.asarray(x, np.float64)
            for module, leaves in parameters.items()
            for leaf, x in leaves.items()
        }
        return self._convert(arrays, self._workload.options, self._workload.task())


def labelled(workload: Workload, values: np.ndarray, channels: Any) -> xr.Dataset:
    data = workload.task().to_dataset(values, ("batch", "time"), channels)
    return data.rename(latitude="lat", longitude="lon")


def _datasets(workload: Workload) -> tuple[xr.Dataset, ...]:
    """Inputs, targets and forcings."""
    task, batch = workload.task(), workload.batch()
    forcings = labelled(workload, batch.forcings, [Channel(x) for x in task.forcings])
    forcings.update(forcings[list(YEAR_PROGRESS)].isel(lat=0, lon=0, drop=True))
    inputs, targets = (labelled(workload, x, task.channels) for x in batch[:2])
    static = {c.variable: (("lat", "lon"), x) for c, x in task.static.items()}
    inputs = inputs.drop_vars(task.output_only).assign(forcings.isel(time=slice(2)))
    leads = np.arange(-1, workload.steps + 1) * task.step.astype("m8[ns]")
    return (
        inputs.assign(static).assign_coords(time=leads[:2]),
        targets.assign_coords(time=leads[2:]),
        forcings.isel(time=slice(2, None)).assign_coords(time=leads[2:]),
    )


def _our_faces(mesh: Any, grid: str) -> np.ndarray:
    """By their numbers, which may be in another order."""
    ours = mesh_hierarchy(round(math.log(len(mesh.faces) / 20, 4)))[-1]
    edges = graphs.nearest_face_edges(ours, graphs.Nodes.of_grid(Grid.named(grid)))
    centres = ours.vertices[edges[:, 0]].reshape(-1, 3, 3).mean(axis=1)
    return KDTree(mesh.triangles_center).query(centres)[1]
