"""Loading a run, or published weights from a file or by name."""

import dataclasses
import logging
import os
import zipfile
from pathlib import Path

from neuralwx.configuration import check_precision
from neuralwx.errors import UserError
from neuralwx.inference.forecaster import Forecaster, PublishedForecaster
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator
from neuralwx.pretrained import catalog
from neuralwx.storage import locate

logger = logging.getLogger(__name__)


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
      path: a run's folder; a published file, which is the `.npz` of GraphCast, GenCast or
        FGN, or NeuralGCM's `.pkl`; or a name such as "gencast-mini", whose files are
        fetched from their owners once.
      stats: FGN's JSON file, or the folder of GraphCast's or GenCast's statistics, which
        is by default `stats`, beside the file or beside its folder.
      weights: a run's latest "ema" weights, its latest "raw" ones, or its "best".
      precision: to compute in; by default as trained, and float32 for published models.
      model_class: the class that a run was trained with, if it is your own.
    """
    if precision:
        check_precision(precision)
    location = locate(path)
    is_named = not location.exists()
    if is_named and str(path) not in catalog.CATALOG:
        raise UserError(
            f"{path} does not exist. Give a run's folder, a weight file, or one of the "
            f"names {', '.join(catalog.CATALOG)}."
        )
    if (is_named or location.is_file()) and weights != "ema":
        raise UserError(
            f"{path} holds one set of weights, so there is no {weights!r} to choose."
        )
    if is_named:
        _refuse_statistics(path, stats)
        return _load_named(str(path), precision)
    if not location.is_file():
        _refuse_statistics(path, stats)
        return _load_run(path, weights, precision, model_class)
    if not isinstance(location, Path):
        raise UserError(f"{path} is a file in a bucket. Download it first.")
    return _load_file(location, Path(stats).expanduser() if stats else None, precision)


def _load_named(name: str, precision: str | None) -> Forecaster:
    licence = catalog.CATALOG[name].licence
    # A notebook shows no message below a warning.
    logger.warning(f"The weights of {name} are {licence}.")
    files = catalog.fetch(name)
    try:
        model = _load_file(*files, precision)
    except UserError as error:
        catalog.forget(name)
        raise UserError(
            f"{error} The cached copy of {name} is removed; try again to fetch it anew."
        ) from error
    model.provenance["licence"] = licence
    return model


def _load_file(file: Path, stats: Path | None, precision: str | None) -> Forecaster:
    """Each reader is slow to import, with its models."""
    model: Forecaster
    if file.suffix == ".npz" or zipfile.is_zipfile(file):
        from neuralwx.pretrained.graph_models import read_graph_model

        blueprint, arrays, spacing = read_graph_model(file, stats)
        model = PublishedForecaster(_in(precision, blueprint), arrays, spacing)
    else:
        from neuralwx.pretrained.neuralgcm import read_neuralgcm

        _refuse_statistics(file, stats)
        blueprint, arrays = read_neuralgcm(file)
        model = Forecaster(_in(precision, blueprint), arrays)
    model.provenance["weights"] = file.name
    return model


def _load_run(
    path: str | os.PathLike[str],
    which: str,
    precision: str | None,
    model_class: type[Simulator] | None,
) -> Forecaster:
    from neuralwx.training.saved_run import SavedRun  # Orbax is slow to import.

    run = SavedRun(path)
    blueprint = Blueprint.from_files(run.files, run.path, model_class)
    model = Forecaster(_in(precision, blueprint), run.weights(which))
    model.provenance["weights"] = f"{which}, of step {run.step(which)}"
    return model


def _in(precision: str | None, blueprint: Blueprint) -> Blueprint:
    return dataclasses.replace(blueprint, precision=precision or blueprint.precision)


def _refuse_statistics(path: object, stats: object) -> None:
    if stats:
        raise UserError(f"{path} has its own statistics. Leave out --stats.")
