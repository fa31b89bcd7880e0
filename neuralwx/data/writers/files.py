"""What a writer of a file format does, and which one a path calls for."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import xarray as xr

from neuralwx.data.writers.blank import Piece

_GRIB = "neuralwx.data.writers.grib:GribWriter"
# By suffix. Each is imported when it is needed, with its libraries.
WRITERS = {
    ".zarr": "neuralwx.data.writers.zarr_store:ZarrWriter",
    ".nc": "neuralwx.data.writers.netcdf:NetcdfWriter",
    ".grib2": _GRIB,
    ".grib": _GRIB,
    ".grb2": _GRIB,
    ".grb": _GRIB,
}


class Writer:
    """Fills a `blank_forecast` in at `path`. One that it cannot hold is refused at once.

    Whenever the process is killed, a new writer can go on from the last `secure`.

    Attributes:
      least_share: of the values' size in float32, that the file is sure to need.
    """

    least_share = 1.0

    def __init__(self, path: Path, blank: xr.Dataset):
        self.path, self.blank = path, blank

    def create(self) -> None:
        raise NotImplementedError

    def write(self, pieces: Sequence[Piece]) -> None:
        raise NotImplementedError

    def secure(self) -> int:
        """Waits until what was written is on the disk, and gives a mark for `rewind`."""
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
        return self.path.stat().st_size

    def rewind(self, mark: int) -> None:
        """Makes ready to write again all that followed the mark."""
        if self.path.stat().st_size < mark:
            raise Incomplete

    def finish(self, attributes: Mapping[str, str]) -> None:
        """Adds attributes that are known only at the end, if the format has room."""


class Incomplete(Exception):
    """Something else has removed a part of what was written."""


def writer_for(path: Path, blank: xr.Dataset) -> Writer:
    return pkgutil.resolve_name(WRITERS[path.suffix])(path, blank)
