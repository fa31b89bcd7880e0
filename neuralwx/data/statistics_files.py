"""The statistics kept inside a prepared store: their files, and how they are measured.

A block is a stretch of times. Its file holds, for each variable, the moments of each
pair of frames that starts in it, and the sum of those first frames at each point. So
any period can be pooled from whole blocks and a few frames at its ends.
"""

import dataclasses
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xarray as xr

from neuralwx.data.moments import MapSums, pair_moments
from neuralwx.data.opening import read
from neuralwx.data.paths import digest

FOLDER = ".statistics"
_MANIFEST = "manifest.json"
_BATCH_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What was measured.

    Attributes:
      levels: of each variable that was measured; [None] for a surface field.
      digests: of the files of each array, to show whether it has been changed.
    """

    step_seconds: int
    blocks: int
    levels: dict[str, list]
    digests: dict[str, int]

    @classmethod
    def of(
        cls, store: Path, data: xr.Dataset, step: np.timedelta64, blocks: int
    ) -> "Manifest":
        levels = {
            name: data["level"].values.tolist()
            if "level" in data[name].dims
            else [None]
            for name in measurable(data)
        }
        digests = {
            str(name): digest(store / str(name)) for name in (*levels, *data.coords)
        }
        return cls(int(step / np.timedelta64(1, "s")), blocks, levels, digests)

    @classmethod
    def load(cls, store: Path) -> "Manifest":
        return cls(**json.loads((store / FOLDER / _MANIFEST).read_bytes()))

    def save(self, store: Path) -> None:
        (store / FOLDER / _MANIFEST).write_text(json.dumps(dataclasses.asdict(self)))


def measurable(data: xr.Dataset) -> list[str]:
    """The variables that a model can be trained on."""
    return [
        str(name)
        for name, field in data.data_vars.variables.items()
        if set(field.dims) - {"level"} == {"time", "latitude", "longitude"}
    ]


def block_path(folder: Path, index: int) -> Path:
    return folder / f"{index}.npz"


def measure_block(
    data: xr.Dataset, firsts: np.ndarray, step: np.timedelta64
) -> dict[str, np.ndarray]:
    """The contents of a block's file, for the pairs that start at `firsts`."""
    times = data["time"].values
    pairs = np.searchsorted(times, np.stack([firsts, firsts + step], 1))
    arrays = {"firsts": firsts}
    for name in measurable(data):
        field = data[[name]].drop_vars("time")
        shape = (field.sizes.get("level", 1), *field[name].shape[-2:])
        maps, moments = MapSums(shape), []
        size = max(_BATCH_BYTES // (4 * maps.totals.size), 1)
        for start in range(0, len(pairs), size):
            wanted, where = np.unique(pairs[start : start + size], return_inverse=True)
            frames = read(field.isel(time=wanted))[name].values.reshape(-1, *shape)
            for first, second in where.reshape(-1, 2):
                moments.append(pair_moments(frames[first], frames[second]))
                maps.add(frames[first])
        arrays[f"moments {name}"] = np.stack(moments)
        arrays[f"totals {name}"] = maps.totals.astype(np.float32)
        arrays[f"counts {name}"] = maps.counts.astype(np.uint16)
    return arrays


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f"{uuid.uuid4().hex}.partial")
    with open(draft, "wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    os.replace(draft, path)
