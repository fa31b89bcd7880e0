"""NetCDF 4, whose fields are laid out first and then written in place.

HDF5 can leave a file unreadable when it is killed, and runs on one thread. So it only
allocates each field, as one plain stretch of the file, and the values go there directly.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import xarray as xr

from neuralwx.data.writers.blank import Piece
from neuralwx.data.writers.files import Writer
from neuralwx.errors import UserError


class NetcdfWriter(Writer):
    def __init__(self, path: Path, blank: xr.Dataset):
        super().__init__(path, blank)
        for name in map(str, blank):
            if not re.fullmatch(r"\w[^/\x00-\x1f\x7f]*(?<! )", name):
                raise UserError(
                    f"NetCDF allows no variable named {name!r}. Write a .zarr store, or "
                    "leave it out with --variables."
                )

    def create(self) -> None:
        axes = self.blank.drop_vars(list(self.blank))
        whole = {axis: {"_FillValue": None} for axis in axes.coords}
        axes.to_netcdf(self.path, engine="netcdf4", encoding=whole)
        with netCDF4.Dataset(self.path, "a") as file:
            file.set_fill_off()
            for name, field in self.blank.items():
                dims = tuple(map(str, field.dims))
                variable = file.createVariable(str(name), "f4", dims, contiguous=True)
                variable.setncatts(field.attrs)
                variable[(-1,) * field.ndim] = np.nan  # The first write allocates it.

    def write(self, pieces: Sequence[Piece]) -> None:
        offsets = [self._offset(piece) for piece in pieces]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._write_at, offsets, (x.values for x in pieces)))

    def finish(self, attributes: Mapping[str, str]) -> None:
        if attributes:
            with netCDF4.Dataset(self.path, "a") as file:
                file.setncatts(attributes)

    def _offset(self, piece: Piece) -> int:
        shape = self.blank.variables[piece.name].shape[: len(piece.place)]
        before = int(np.ravel_multi_index(piece.place, shape))
        return self._beginnings[piece.name] + before * piece.values.nbytes

    def _write_at(self, offset: int, values: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(np.ascontiguousarray(values).data)

    @functools.cached_property
    def _beginnings(self) -> dict[str, int]:
        with h5py.File(self.path) as file:
            return {name: file[name].id.get_offset() for name in map(str, self.blank)}
