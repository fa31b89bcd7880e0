"""The papers' tasks on random numbers, for both sides of a benchmark."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from neuralwx.configuration import from_config, load_config
from neuralwx.data.channels import Channel, ordered
from neuralwx.data.forcings import YEAR_PROGRESS
from neuralwx.data.names import QUANTITIES
from neuralwx.data.task import Moments, Task
from neuralwx.data.times import parse_duration
from neuralwx.data.windows import Window
from neuralwx.geometry.grids import Grid
from neuralwx.models.blueprint import Blueprint


@dataclasses.dataclass(frozen=True)
class Workload:
    """A preset on a grid, with `sizes` in place of some of its model's options."""

    preset: str
    grid: str
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 1
    precision: str = "float32"
    steps: int = 1
    rematerialize: tuple[str, ...] = ()

    @property
    def config(self) -> ConfigDict:
        return load_config(self.preset)

    @property
    def options(self) -> Any:
        config = self.config
        return from_config(config.model_class.Options, {**config.model, **self.sizes})

    def resized(self, **sizes: Any) -> "Workload":
        return dataclasses.replace(self, sizes=self.sizes | sizes)

    def coarse(self) -> "Workload":
        """With the same weights, and graphs that take no time to build."""
        return dataclasses.replace(self.resized(mesh_refinements=1), grid="12x7")

    def task(self) -> Task:
        data, grid = self.config.data, Grid.named(self.grid)
        levels = {"upper_air": data.levels, "surface": [None], "static": [None]}
        every = ordered(
            Channel(name, level)
            for name in data.variables
            for level in levels[QUANTITIES[name].kind]
        )
        static = [c for c in every if QUANTITIES[c.variable].kind == "static"]
        rng = np.random.default_rng(0)
        return Task(
            grid=grid,
            step=parse_duration(data.step, "step"),
            input_frames=2,
            channels=tuple(c for c in every if c not in static),
            forcings=data.forcings,
            statistics=dict.fromkeys(
                [*every, *map(Channel, data.forcings)], Moments(0.1, 1.1, 0.9)
            ),
            static={c: rng.standard_normal(grid.shape, np.float32) for c in static},
            output_only=data.output_only,
        )

    def blueprint(self) -> Blueprint:
        return Blueprint(
            self.config.model_class, self.options, self.task(), self.precision
        )

    def batch(self) -> Window:
        task, rng = self.task(), np.random.default_rng(1)
        channels, forcings = len(task.channels), len(task.forcings)
        batch = Window(
            *(
                rng.standard_normal(
                    (self.batch_size, *sizes, *task.grid.shape), np.float32
                )
                for sizes in (
                    (2, channels),
                    (self.steps, channels),
                    (2 + self.steps, forcings),
                )
            )
        )
        yearly = np.isin(task.forcings, YEAR_PROGRESS)  # The same everywhere.
        batch.forcings[:, :, yearly] = batch.forcings[:, :, yearly, :1, :1]
        return batch

    def noise(self) -> np.ndarray:
        """One fixed draw, which both sides of a comparison use for every draw."""
        task = self.task()
        shape = (len(task.channels), *task.grid.shape)
        return np.random.default_rng(2).standard_normal(shape, np.float32)


S = Workload(
    "graphcast:1deg",
    "64x32",
    {"mesh_refinements": 3, "width": 128, "layers": 8, "decoder_edge_scale": 0.0},
    batch_size=4,
)
M = dataclasses.replace(
    S.resized(mesh_refinements=4, width=256, layers=16), grid="240x121", batch_size=1
)
G = Workload(
    "gencast:1deg", "64x32", {"mesh_refinements": 5, "width": 128, "layers": 4}
)
F = Workload("fgn:mini", G.grid, G.sizes)
# The noise level at which GenCast's training is compared.
TRAINING_LEVEL = 1.5
