"""Loading a run or a published weight file."""

import dataclasses
import os
import zipfile
from pathlib import Path

import jax

from neuralwx.errors import UserError
from neuralwx.inference.forecaster import Forecaster, PublishedForecaster
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.pretrained.graph_models import read_graph_model
from neuralwx.training import run_folder
from neuralwx.training.state import weights_of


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
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's folder or a weight file.")

    def in_precision(blueprint: Blueprint) -> Blueprint:
        return dataclasses.replace(
            blueprint, precision=precision or blueprint.precision
        )

    if path.is_file() and weights != "ema":
        raise UserError(
            f"{path} holds one set of weights, so there is no {weights!r} to choose."
        )
    if path.is_file() and (path.suffix == ".npz" or zipfile.is_zipfile(path)):
        blueprint, arrays, spacing = read_graph_model(
            path, Path(stats).expanduser() if stats else None
        )
        return PublishedForecaster(in_precision(blueprint), arrays, spacing)
    if stats:
        raise UserError(f"{path} has its own statistics. Leave out --stats.")
    if path.is_file():
        from neuralwx.pretrained.neuralgcm import (
            read_neuralgcm,
        )  # As slow to import as dinosaur.

        blueprint, arrays = read_neuralgcm(path)
        return Forecaster(in_precision(blueprint), arrays)
    from neuralwx.training.checkpoints import Checkpoints  # Orbax is slow to import.

    run_folder.read_config(path)
    if not run_folder.has_started(path):
        raise UserError(f"{path} has no checkpoint yet.")
    blueprint = in_precision(Blueprint.from_files(path / run_folder.MODEL, model_class))
    model = blueprint.build()
    like = jax.device_put(weights_of(model), jax.local_devices()[0])
    return Forecaster(
        blueprint, Checkpoints(path).restore_weights(weights, like), model
    )
