"""Loading a run or a published weight file."""

import dataclasses
import os
import zipfile
from pathlib import Path

from neuralwx.errors import UserError
from neuralwx.inference.forecaster import Forecaster, PublishedForecaster
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.pretrained.graph_models import read_graph_model
from neuralwx.storage import locate
from neuralwx.training import run_folder


def load(
    path: str | os.PathLike[str],
    *,
    stats: str | os.PathLike[str] | None = None,
    weights: str = "ema",
    precision: str | None = None,
    model_class: type[Simulator] | None = None,
) -> Forecaster:
    """A model that is ready to forecast. No code is run or imported from the files.

    Args:
      path: a run's folder, or a published file: the `.npz` of GraphCast, GenCast or FGN,
        or NeuralGCM's `.pkl`.
      stats: FGN's JSON file, or the folder of GraphCast's or GenCast's statistics, which
        is by default `stats`, beside the file or beside its folder.
      weights: a run's latest "ema" weights, its latest "raw" ones, or its "best".
      precision: to compute in; by default as trained, and float32 for published models.
      model_class: the class that a run was trained with, if it is your own.
    """
    location = locate(path)
    if not location.exists():
        raise UserError(f"{path} does not exist. Give a run's folder or a weight file.")
    if location.is_file() and not isinstance(location, Path):
        raise UserError(f"{path} is a file in a bucket. Download it first.")
    file = location if isinstance(location, Path) and location.is_file() else None

    def in_precision(blueprint: Blueprint) -> Blueprint:
        return dataclasses.replace(
            blueprint, precision=precision or blueprint.precision
        )

    if file and weights != "ema":
        raise UserError(
            f"{path} holds one set of weights, so there is no {weights!r} to choose."
        )
    if file and (file.suffix == ".npz" or zipfile.is_zipfile(file)):
        blueprint, arrays, spacing = read_graph_model(
            file, Path(stats).expanduser() if stats else None
        )
        return PublishedForecaster(in_precision(blueprint), arrays, spacing)
    if stats:
        raise UserError(f"{path} has its own statistics. Leave out --stats.")
    if file:
        from neuralwx.pretrained.neuralgcm import (
            read_neuralgcm,
        )  # As slow to import as dinosaur.

        blueprint, arrays = read_neuralgcm(file)
        return Forecaster(in_precision(blueprint), arrays)
    from neuralwx.training.checkpoints import Checkpoints  # Orbax is slow to import.

    run_folder.read_config(location)
    if not run_folder.saved_steps(location):
        raise UserError(f"{path} has no checkpoint yet.")
    files = run_folder.read_model_files(location)
    blueprint = in_precision(Blueprint.from_files(files, location, model_class))
    return Forecaster(blueprint, Checkpoints(location).restore_weights(weights))
