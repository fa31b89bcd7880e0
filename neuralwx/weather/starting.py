"""The model that a run begins with: a new one, another run's, or its own on resuming."""

import functools
from typing import NamedTuple

from ml_collections import ConfigDict

from neuralwx.configuration import from_config
from neuralwx.data.frames import Frames
from neuralwx.data.plausibility import check_period
from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.hosts import files_from_leader
from neuralwx.training.checkpoints import Arrays
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.state import with_weights
from neuralwx.weather.fine_tuning import Inheritance
from neuralwx.weather.selection import DataOptions, Split, choose_grid
from neuralwx.weather.tasks import frames_of, measure_task, sample_windows


class Start(NamedTuple):
    """Attributes:
    frames: of the training period.
    optimizer_state: what is kept of `init_from`'s, by name.
    """

    blueprint: Blueprint
    model: Simulator
    frames: Frames
    optimizer_state: Arrays


def starting_point(
    config: ConfigDict,
    folder: RunFolder,
    options: DataOptions,
    split: Split,
    times: str,
) -> Start:
    """The leader alone measures the data and reads `init_from`.

    The others' first weights do not matter, since the trainer starts from the leader's.
    """
    frames: Frames | None = None
    source: Inheritance | None = None

    def frames_for(task: Task) -> Frames:
        return frames_of(options, split, task.channels + task.prescribed, task.grid)

    def describe() -> dict[str, bytes]:
        nonlocal frames, source
        if folder.resuming:
            return folder.stored_files(times)
        if config.init_from:
            source = Inheritance(config)
            model_options, task = source.options, source.task(options, split)
            frames = frames_for(task)
        else:
            model_options = from_config(config.model_class.Options, config.model)
            grid = choose_grid(options, split)
            config.model_class.check_mesh(model_options, grid, dict(config.mesh))
            task, frames = measure_task(options, split, grid)
        check_period(frames, task, split.times, "training")
        sample = functools.partial(
            sample_windows, frames, task, split.times, options.statistics_samples
        )
        task = config.model_class.calibrate(model_options, task, sample)
        blueprint = Blueprint(config.model_class, model_options, task, config.precision)
        if source:
            source.check_frozen(blueprint, config.frozen)
        return blueprint.to_files()

    files = files_from_leader(describe)
    blueprint = Blueprint.from_files(files, folder.path, config.model_class)
    task = blueprint.task
    blueprint.model_class.check_mesh(blueprint.options, task.grid, dict(config.mesh))
    model = blueprint.build(config.seed)
    optimizer_state: Arrays = {}
    if source is not None:
        weights, optimizer_state = source.arrays_for(blueprint)
        try:
            model = with_weights(model, weights)
        except UserError as error:
            raise source.misfit(error) from None
    return Start(blueprint, model, frames or frames_for(task), optimizer_state)
