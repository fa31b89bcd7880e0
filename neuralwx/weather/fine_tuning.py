"""What a run takes over from `init_from`: options, a task, weights and an optimiser."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from neuralwx.data.channels import Channel, by_variable, ordered
from neuralwx.data.frames import Frames
from neuralwx.data.precipitation import with_precipitation_totals
from neuralwx.data.static import adopt_grid
from neuralwx.data.statistics import compute_statistics
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.errors import UserError
from neuralwx.inference.loading import load
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.transfer import Labels, relabelled
from neuralwx.storage import locate
from neuralwx.training.checkpoints import Arrays, Checkpoints
from neuralwx.training.runs import init_changes
from neuralwx.weather.selection import DataOptions, Split, choose_channels, choose_grid
from neuralwx.weather.stages import NameFilter
from neuralwx.weather.tasks import mean_field_of, measure_task, non_negative

logger = logging.getLogger(__name__)

_SAMPLES_FOR_MASKS = 16


class Inheritance:
    """The model that a config fine-tunes.

    Attributes:
      options: the model's, but for the config's of those in `init_changes`.
    """

    def __init__(self, config: ConfigDict):
        self._name, self._changes = config.init_from, config.init_changes
        self._optimizer: Arrays = {}
        run = locate(config.init_from)
        if config.init_optimizer and run.is_file():
            raise UserError(
                f"init_optimizer needs a run, but {run} holds weights alone. Set it to False."
            )
        source = load(
            config.init_from,
            stats=config.init_stats,
            weights="raw" if config.init_optimizer else "ema",
            model_class=config.model_class,
        )
        self._blueprint, self._weights = source.blueprint, source.weights
        if config.init_optimizer:
            checkpoints = Checkpoints(run)
            self._optimizer = checkpoints.read(checkpoints.steps[-1], "optimizer")
        if not issubclass(config.model_class, self._blueprint.model_class):
            raise UserError(
                f"init_from holds a {self._blueprint.model_class.__name__}, but this config "
                f"trains a {config.model_class.__name__}."
            )
        changes = init_changes(config)
        self.options = dataclasses.replace(self._blueprint.options, **changes)

    def task(self, options: DataOptions, train: Split) -> Task:
        """With the chosen variables, and on the new data's grid if it can be."""
        task = self._blueprint.task
        if not self._blueprint.model_class.tied_to_grid:
            task = adopt_grid(task, train.data, choose_grid(options, train))
        if options.variables or options.levels:
            task = self._with_chosen_channels(task, options, train)
        _log_changes(self._blueprint.task, task)
        return dataclasses.replace(
            task,
            missing=_widened_masks(task, train),
            non_negative=non_negative(task.channels),
        )

    def arrays_for(self, blueprint: Blueprint) -> tuple[Arrays, Arrays]:
        """The weights, and the optimiser's state if it is kept."""
        old, new = self._labels(blueprint)
        weights: Any = self._weights
        return relabelled(weights, old, new), relabelled(self._optimizer, old, new)

    def check_frozen(self, blueprint: Blueprint, frozen: str) -> None:
        old, new = self._labels(blueprint)
        for name, labels in new.items():
            is_frozen = not NameFilter("", frozen)(name.split("/"), None)
            if is_frozen and set(labels.names) - set(old[name].names):
                raise UserError(
                    f"frozen is {frozen!r}, which matches {name}. That weight has to learn "
                    "the variables that were added, so leave it out."
                )

    def _labels(
        self, blueprint: Blueprint
    ) -> tuple[Mapping[str, Labels], Mapping[str, Labels]]:
        old, new = (
            each.model_class.weight_labels(each.options, each.task)
            for each in (self._blueprint, blueprint)
        )
        # If the layers differ, `misfit` will report it.
        return old, new if old.keys() == new.keys() else {}

    def misfit(self, error: UserError) -> UserError:
        changes = ", ".join(f"model.{name}" for name in self._changes)
        how = f"with its {changes} changed" if changes else "this model"
        return UserError(f"{self._name} does not fit {how}. {error}")

    def _with_chosen_channels(
        self, task: Task, options: DataOptions, train: Split
    ) -> Task:
        """What the model had keeps its statistics and its role. Its static fields stay."""
        variables = options.variables or tuple(by_variable(task.channels))
        train = Split(with_precipitation_totals(train.data, variables), train.times)
        own_levels = {c.level for c in task.channels if c.level is not None}
        known = set(by_variable(task.channels))
        asked = dataclasses.replace(
            options,
            variables=variables,
            levels=options.levels or tuple(own_levels),
            step=format_duration(task.step),
            output_only=tuple(
                {*task.output_only} & {*variables} | {*options.output_only} - known
            ),
            patchy=tuple({*task.patchy} & {*variables} | {*options.patchy} - known),
            prescribed=tuple(c.variable for c in task.prescribed),
            forcings=tuple(
                x for x in task.forcings if Channel(x) not in task.prescribed
            ),
            mean_fields=mean_field_of(task.channels[0]) in task.static,
        )
        channels, _, static = choose_channels(asked, train.data)
        changed = {*channels} ^ {*task.channels} | {*static} - {*task.static}
        if not changed:
            return task
        model_class = self._blueprint.model_class
        if not model_class.weight_labels(self.options, task):
            raise UserError(
                f"data.variables and data.levels differ from init_from's in {_names(changed)}, "
                f"and {model_class.__name__} cannot change its variables or levels."
            )
        new, _ = measure_task(asked, train, task.grid)
        dropped = {mean_field_of(c) for c in task.channels if c not in new.channels}
        return dataclasses.replace(
            task,
            channels=new.channels,
            output_only=new.output_only,
            patchy=new.patchy,
            statistics={**new.statistics, **task.statistics},
            units={**new.units, **task.units},
            static={
                c: x
                for c, x in {**new.static, **task.static}.items()
                if c not in dropped
            },
            missing={
                c: x
                for c, x in {**new.missing, **task.missing}.items()
                if c in (*new.channels, *task.prescribed)
            },
        )


def _widened_masks(task: Task, train: Split) -> dict[Channel, np.ndarray]:
    """Another dataset, or a finer grid, has another coast."""
    if not task.missing:
        return {}
    frames = Frames(train.data, tuple(task.missing), task.grid)
    times = train.times[frames.has(train.times)]
    own = compute_statistics(frames, times, task.step, _SAMPLES_FOR_MASKS).missing
    return {c: mask | own.get(c, False) for c, mask in task.missing.items()}


def _log_changes(old: Task, new: Task) -> None:
    means = set(map(mean_field_of, old.channels + new.channels))
    before, after = ({*x.channels, *x.static} - means for x in (old, new))
    logger.info(
        f"Loaded: {_names(before & after)}\nAdded: {_names(after - before)}\n"
        f"Dropped: {_names(before - after)}"
    )


def _names(channels: Iterable[Channel]) -> str:
    """As in `temperature@500,850; vorticity@850`."""
    levels: dict[str, list[str]] = {}
    for variable, level in ordered(channels):
        levels.setdefault(variable, []).extend([] if level is None else [f"{level:g}"])
    names = (f"{name}@{','.join(x)}" if x else name for name, x in levels.items())
    return "; ".join(names) or "nothing"
