"""Telling from a `.npz` file's contents which of DeepMind's graph models it holds."""

from pathlib import Path

from neuralwx.errors import UserError
from neuralwx.pretrained import deepmind, fgn
from neuralwx.pretrained.gencast import read_gencast
from neuralwx.pretrained.graphcast import read_graphcast

# By how one of the file's keys begins.
_READERS = {
    "model_config:": ("GraphCast", read_graphcast),
    "denoiser_architecture_config:": ("GenCast", read_gencast),
    fgn.PREFIX: ("FGN", fgn.read_fgn),
}


def read_graph_model(path: Path, stats: Path | None) -> deepmind.Published:
    arrays = deepmind.read_arrays(path)
    for prefix, (name, read) in _READERS.items():
        if any(key.startswith(prefix) for key in arrays):
            try:
                return read(arrays, path, stats)
            except KeyError as error:
                raise UserError(
                    f"{path} is not a whole {name} checkpoint: it has no {error}."
                ) from error
    raise UserError(f"{path} is not a checkpoint of GraphCast, GenCast or FGN.")
