"""A trained model, from an xarray dataset to an xarray forecast."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel
from neuralwx.data.frames import adopt_grid
from neuralwx.data.opening import Paths, open_dataset, open_global
from neuralwx.data.times import count_steps, format_duration, parse_duration
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.inference.ensembles import run_ensemble
from neuralwx.inference.initial_states import InitialStates
from neuralwx.inference.stepper import Stepper
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.hosts import is_leader
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.state import with_weights

logger = logging.getLogger(__name__)


class Forecaster:
    """What `neuralwx.load` returns.

    Attributes:
      blueprint: the model's class, options, task and precision.
      weights: by name.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        weights: Mapping[str, Any],
        model: Simulator | None = None,
    ):
        self.blueprint = blueprint
        self.weights = dict(weights)
        # By (surface_pressure, fix_mean_pressure).
        self._models: dict[tuple[bool, bool], Simulator] = {}
        self._steppers: dict[tuple[Any, ...], Stepper] = {}
        if model is not None:
            self._models[False, False] = with_weights(model, weights)

    def __repr__(self) -> str:
        task = self.blueprint.task
        return (
            f"<{self.blueprint.model_class.__name__}: "
            f"{sum(x.size for x in self.weights.values()):,} parameters, {task.grid} grid, "
            f"{format_duration(task.step)} steps, {len(task.channels)} channels>"
        )

    def forecast(
        self,
        data: Paths,
        *,
        lead: object,
        start: object = None,
        members: int | None = None,
        seed: int = 0,
        channels: Sequence[Channel] | None = None,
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
          channels: those of the task's to keep; by default all.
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
        data = open_global(data)
        self._adapt(data)
        variant = surface_pressure, fix_mean_pressure
        blueprint = (
            self.blueprint.with_pressure(*variant) if any(variant) else self.blueprint
        )
        task = blueprint.task
        steps = count_steps(parse_duration(lead, "lead"), task.step, "lead")
        leads = np.arange(1, steps + 1) * task.step
        initial = InitialStates(data, task, start, follow_forcings)
        kept = [c for c in task.channels if channels is None or c in channels]
        attributes = {"model": blueprint.model_class.__name__}
        if task.prescribed:
            attributes["forcings"] = initial.describe_prescribed(leads[-1])
            logger.info(attributes["forcings"])
        if variant not in self._models:
            self._models[variant] = with_weights(blueprint.build(), self.weights)
        members = _check_members(self._models[variant], members)
        used = _choose_devices(blueprint, devices, len(initial.starts) * members, x, y)
        if (layout := (variant, used, x, y)) not in self._steppers:
            model = with_weights(self._models[variant], self.weights)
            if x * y > 1:
                model.split(x, y)
            self._steppers[layout] = Stepper(model, used, x, y)

        stepper, stores = self._steppers[layout], is_leader() or not leader_only
        values, failures = run_ensemble(
            stepper, task, initial, leads, kept, members, seed, stores
        )
        if not stores:
            return xr.Dataset()
        if failures:
            attributes["failures"] = " ".join(failures)
        forecast = task.to_dataset(
            values, ("time", "number", "prediction_timedelta"), kept
        )
        forecast = forecast.assign_coords(
            time=initial.starts,
            number=np.arange(members),
            prediction_timedelta=leads.astype("timedelta64[ns]"),
        ).assign_attrs(attributes)
        return open_dataset(
            forecast if members > 1 else forecast.squeeze("number", drop=True)
        )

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


def _choose_devices(
    blueprint: Blueprint, devices: Sequence[Any] | None, members: int, x: int, y: int
) -> tuple[Any, ...]:
    """No more than there is work for, unless that would leave a process with none."""
    mesh = create_mesh(x=x, y=y, devices=devices)
    blueprint.model_class.check_mesh(blueprint.options, blueprint.task.grid, mesh.shape)
    every = tuple(mesh.devices.flat)
    return every if mesh.is_multi_process else every[: members * x * y]


def _check_members(model: Simulator, members: int | None) -> int:
    if members is not None and members < 1:
        raise UserError("members must be at least 1.")
    if (members or 1) > 1 and not model.stochastic:
        raise UserError(
            f"{type(model).__name__} is deterministic, so its members would all "
            "be the same. Leave out members."
        )
    return members or 1
