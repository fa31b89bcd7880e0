"""A trained model, from an xarray dataset to an xarray forecast."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel, by_variable
from neuralwx.data.opening import Paths, open_dataset, open_global
from neuralwx.data.saving import check_not_an_input
from neuralwx.data.static import adopt_grid
from neuralwx.data.times import format_duration
from neuralwx.data.writers.blank import blank_forecast
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.inference.choices import choose_channels, choose_devices, choose_leads
from neuralwx.inference.drafts import FileOutput
from neuralwx.inference.ensembles import Ensemble, run_ensemble
from neuralwx.inference.initial_states import InitialStates
from neuralwx.inference.outputs import MemoryOutput, Output
from neuralwx.inference.stepper import Stepper
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.compilation import cache_compilations
from neuralwx.parallel.hosts import is_leader, together
from neuralwx.training.state import with_weights

logger = logging.getLogger(__name__)


class Forecaster:
    """What `neuralwx.load` returns.

    Attributes:
      blueprint: the model's class, options, task and precision.
      weights: by name.
      provenance: where the weights came from, which each forecast has as attributes.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        weights: Mapping[str, Any],
        model: Simulator | None = None,
    ):
        self.blueprint = blueprint
        self.weights = dict(weights)
        self.provenance: dict[str, str] = {}
        # By (surface_pressure, fix_mean_pressure).
        self._models: dict[tuple[bool, bool], Simulator] = {}
        self._steppers: dict[tuple[Any, ...], Stepper] = {}
        if model is not None:
            self._models[False, False] = with_weights(model, weights)

    def __repr__(self) -> str:
        task = self.blueprint.task
        names = by_variable(task.channels)
        aloft = dict.fromkeys(c.variable for c in task.channels if c.level is not None)
        levels = sorted({c.level for c in task.channels if c.level is not None})
        rows = {
            "Grid": f"{task.grid}, longitudes by latitudes",
            "Step": f"{format_duration(task.step)}, from {task.input_frames} frame(s)",
            "Upper air": ", ".join(aloft),
            "Levels (hPa)": ", ".join(f"{level:g}" for level in levels),
            "Surface": ", ".join(name for name in names if name not in aloft),
            "Prescribed": ", ".join(map(str, task.prescribed)),
            **{name.capitalize(): text for name, text in self.provenance.items()},
        }
        lines = [
            textwrap.fill(f"{name + ':':14}{text}", 88, subsequent_indent=" " * 14)
            for name, text in rows.items()
            if text
        ]
        size = sum(x.size for x in self.weights.values())
        title = f"{self.blueprint.model_class.__name__}, {size:,} parameters"
        return "\n".join([f"<{title}, in {self.blueprint.precision}>", *lines])

    def forecast(
        self,
        data: Paths,
        *,
        lead: object,
        start: object = None,
        members: int | None = None,
        seed: int = 0,
        variables: str | Sequence[str] | None = None,
        levels: str | float | Sequence[float] | None = None,
        channels: Sequence[Channel] | None = None,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        follow_forcings: bool = False,
        surface_pressure: bool = False,
        fix_mean_pressure: bool = False,
        devices: Sequence[Any] | None = None,
        x: int = 1,
        y: int = 1,
        leader_only: bool = False,
    ) -> xr.Dataset:
        """Every model step up to `lead`, on the model's grid.

        Args:
          data: a dataset, or paths to open. It needs only the input frames.
          lead: such as "5d" or "36h", or a timedelta.
          start: a time, a sequence of times or "FIRST/LAST/EVERY"; by default the
            data's last time.
          members: the size of the ensemble, for a stochastic model. The noise of
            member k depends on `seed`, the start and k alone.
          variables, levels: those to keep, by name and in hPa; by default all.
          channels: those of the task's to choose them from.
          out: a .zarr, .nc or .grib2 path to stream to, in place of memory. The same call
            again resumes it. The result then has coordinates and attributes alone.
          overwrite: replace `out`, or another forecast's unfinished work on it.
          follow_forcings: take sea temperature and ice from the data as the forecast
            goes on, as a climate run would. By default they stay as at the start.
          surface_pressure: add it to a NeuralGCM forecast.
          fix_mean_pressure: hold NeuralGCM's global mean surface pressure fixed.
          devices: of JAX's default backend, to share the starts and members among;
            by default all of the job's. Every process makes the call and gets the result.
          x, y: split each member in space over so many devices, as `mesh.x` and `mesh.y`
            do in training.
          leader_only: give the other processes an empty dataset, to save their memory.

        Returns:
          Fields on `time` (the start), `number` for two or more members,
          `prediction_timedelta`, `level`, `latitude` and `longitude`.
        """
        if not 0 <= seed < 2**32:
            raise UserError(f"seed is {seed}. Give one from 0 to {2**32 - 1}.")
        if members is not None and not (
            np.issubdtype(type(members), np.integer) and members > 0
        ):
            raise UserError("members must be at least 1, and a whole number.")
        given, data = data, open_global(data)
        if out is not None:
            opened = given if isinstance(given, xr.Dataset) else data
            check_not_an_input(out, opened.encoding.get("files", ()))
        self._adapt(data)
        variant = surface_pressure, fix_mean_pressure
        blueprint = self._blueprint(variant)
        task = blueprint.task
        offered = [c for c in task.channels if channels is None or c in channels]
        kept = choose_channels(offered, variables, levels)
        initial = InitialStates(data, task, start, follow_forcings)
        leads, members = choose_leads(task, lead, initial.starts), members or 1
        attributes = self._attributes(seed)
        if task.prescribed:
            attributes["forcings"] = initial.describe_prescribed(leads[-1])
            logger.info(attributes["forcings"])
        blank = blank_forecast(task, kept, initial.starts, members, leads, attributes)
        ensemble = Ensemble(task, initial, leads, kept, members, seed, blank)
        used = choose_devices(blueprint, devices, ensemble.trajectories, x, y)
        output, stack = Output(), contextlib.ExitStack()

        def claim() -> None:
            nonlocal output
            if out is not None and is_leader():
                output = FileOutput(
                    out, overwrite, blank, _identity(blueprint, ensemble)
                )
            elif out is None and (is_leader() or not leader_only):
                output = MemoryOutput(blank)
            stack.enter_context(output.claimed())

        with stack:
            together(claim)
            stepper = self._stepper(variant, members, used, x, y)
            gained = run_ensemble(ensemble, stepper, output)
        if isinstance(output, MemoryOutput):
            return open_dataset(output.dataset.assign_attrs(gained))
        if out is None:
            return xr.Dataset()
        return blank.drop_vars(list(blank)).assign_attrs(gained)

    def _blueprint(self, variant: tuple[bool, bool]) -> Blueprint:
        return (
            self.blueprint.with_pressure(*variant) if any(variant) else self.blueprint
        )

    def _stepper(
        self, variant: tuple[bool, bool], members: int, devices: Any, x: int, y: int
    ) -> Stepper:
        with contextlib.suppress(UserError):  # A forecast can do without a cache.
            cache_compilations()
        if variant not in self._models:
            built = self._blueprint(variant).build()
            self._models[variant] = with_weights(built, self.weights)
        if members > 1 and not self._models[variant].stochastic:
            raise UserError(
                f"{self.blueprint.model_class.__name__} is deterministic, so its members "
                "would all be the same. Leave out members."
            )
        if (layout := (variant, devices, x, y)) not in self._steppers:
            model = with_weights(self._models[variant], self.weights)
            if x * y > 1:
                model.split(x, y)
            self._steppers[layout] = Stepper(
                model, devices, x, y, self.blueprint.precision
            )
        return self._steppers[layout]

    def _attributes(self, seed: int) -> dict[str, Any]:
        source = "neuralwx"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            source += f" {importlib.metadata.version(source)}"
        return {
            "source": source,
            "model": self.blueprint.model_class.__name__,
            **self.provenance,
            "weights_sha256": self._digest,
            "precision": self.blueprint.precision,
            "seed": int(seed),
        }

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(self.weights.items()):
            digest.update(name.encode() + np.asarray(array).tobytes())
        return digest.hexdigest()

    def _adapt(self, data: xr.Dataset) -> None:
        """A run has its own grid and static fields, and takes neither from the data."""


class PublishedForecaster(Forecaster):
    """Takes its static fields from the data, and the grid too if the spacing is right."""

    def __init__(
        self, blueprint: Blueprint, weights: Mapping[str, Any], spacing: float
    ):
        super().__init__(blueprint, weights)
        self._published, self._spacing = blueprint.task, spacing

    def _adapt(self, data: xr.Dataset) -> None:
        grid = Grid.of(data)
        spacings = np.concatenate([np.diff(axis) for axis in grid.coords.values()])
        fits = not self._spacing or np.allclose(spacings, self._spacing, rtol=1e-2)
        old, new = (
            self.blueprint.task,
            adopt_grid(self._published, data, grid if fits else self._published.grid),
        )
        if not (
            old.grid.matches(new.grid)
            and all(np.array_equal(old.static[c], x) for c, x in new.static.items())
        ):
            self._models.clear()
            self._steppers.clear()
        self.blueprint = dataclasses.replace(self.blueprint, task=new)


def _identity(blueprint: Blueprint, ensemble: Ensemble) -> dict[str, Any]:
    """What a forecast that is resumed must share with the one that was stopped."""

    def digest(*parts: bytes) -> str:
        return hashlib.sha256(b"".join(parts)).hexdigest()

    task_files = blueprint.task.to_files().values()
    return {
        "starts": digest(ensemble.initial.starts.tobytes()),
        "lead": format_duration(ensemble.leads[-1]),
        "members": int(ensemble.members),
        "variables or levels": list(map(str, ensemble.kept)),
        **ensemble.blank.attrs,
        "model's options or statistics": digest(
            repr(blueprint.options).encode(), *task_files
        ),
        "data": ensemble.initial.checksum(),
    }
