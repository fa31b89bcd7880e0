"""Opens users' files as one lazy dataset, and reads selections of it."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr
import xarray_tensorstore

from neuralwx.data import stores
from neuralwx.data.conventions import Contents, standardize
from neuralwx.data.coordinates import require_global
from neuralwx.data.formats import anemoi, archives
from neuralwx.data.formats.netcdf import open_netcdf
from neuralwx.data.merging import merge
from neuralwx.data.names import QUANTITIES, identify
from neuralwx.data.paths import (
    FILE_SUFFIXES,
    HDF5_SUFFIXES,
    cause_of,
    check_reachable,
    data_files,
    expand,
    kind_of,
)
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

logger = logging.getLogger(__name__)

Paths = str | os.PathLike | Sequence[str | os.PathLike] | xr.Dataset


def open_dataset(paths: Paths, rename: Mapping[str, str] | None = None) -> xr.Dataset:
    """Opens Zarr, NetCDF, GRIB, zips, anemoi stores and yearly HDF5 as one lazy dataset.

    Args:
        paths: Files, folders, globs or URLs, in a sequence or with commas between them;
            or a dataset that is already open.
        rename: The library's name for each stored variable or axis that it does not know.

    Returns:
        Fields under ERA5's long names, in SI units. Axes ascend, in the order `time`,
        `number`, `prediction_timedelta`, `level` (hPa), `latitude`, `longitude` (in
        [0, 360)). Static fields have no time axis. Missing times stay missing, and
        repeated times repeated. The grid may be regional. `encoding["conversions"]`
        lists what was changed.
    """
    return open_each([paths], rename)[0]


def open_global(paths: Paths, rename: Mapping[str, str] | None = None) -> xr.Dataset:
    """`open_dataset` for models and scores, which refuses a regional grid."""
    data = open_dataset(paths, rename)
    require_global(data, name_of(paths))
    return data


def open_each(
    groups: Sequence[Paths], rename: Mapping[str, str] | None
) -> list[xr.Dataset]:
    """A dataset for each group of paths. A name in `rename` need be in only one."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping):
        raise UserError("rename must be a mapping, such as {'TEMP': 'temperature'}.")
    datasets = [_Opening(rename).open(paths) for paths in groups]
    notes = {note for data in datasets for note in data.encoding["conversions"]}
    present = {str(name) for data in datasets for name in data.variables}
    for old, new in rename.items():
        # Data that has the new name already, such as a prepared copy, needs nothing.
        target = known.name if (known := identify(new)) else new
        if f"{old}: renamed to {new}, as asked" not in notes and target not in present:
            raise UserError(
                f"rename has {old}, but nothing in {name_of(groups[0])} is stored under "
                f"that name. It has {', '.join(sorted(present))}."
            )
    return datasets


def name_of(paths: Paths) -> str:
    """What messages call the data."""
    if isinstance(paths, xr.Dataset):
        return "The dataset"
    if isinstance(paths, str | os.PathLike):
        return os.fspath(paths)
    first, *others = map(str, paths)
    return first + (f" and {len(others)} more" if others else "")


def read(dataset: xr.Dataset) -> xr.Dataset:
    """A copy of a lazy selection in memory. Zarr chunks are read concurrently."""
    values = {}
    for name, field in xarray_tensorstore.read(dataset).data_vars.variables.items():
        with _reading(name):
            values[name] = field.values
    return dataset.copy(data=values)


def read_into(
    fields: Mapping[str, xr.Variable],
    times: slice | np.ndarray,
    arrays: Mapping[str, np.ndarray],
) -> None:
    """Those times of each field. A plain Zarr field is decoded straight into its array."""
    copies = {
        name: stores.start_copy(x, times, arrays[name]) for name, x in fields.items()
    }
    for name, copy in copies.items():
        with _reading(name):
            if copy is None:
                arrays[name][...] = fields[name][times].values
            else:
                copy.result()


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot read {name}; its file may be damaged ({cause_of(error)})."
        ) from error


class _Opening:
    """Gathers the parts of one dataset, file by file."""

    def __init__(self, rename: Mapping[str, str]):
        self._rename, self._context = rename, stores.chunk_cache()
        # Each part with its source, and whether that holds what a user cannot take apart.
        self._parts: list[tuple[str, xr.Dataset, bool]] = []
        self._notes: dict[str, None] = {}
        self._messages: dict[str, list] = {}
        self._files: list[str] = []
        self._seen: set[str] = set()
        self._prepared: list[str] = []

    def open(self, paths: Paths) -> xr.Dataset:
        if isinstance(paths, xr.Dataset):
            self._add(Contents(name_of(paths), [paths]), bundled=False)
        else:
            for path in expand(paths):
                self._open(path, path, archived=False)
        if self._messages:
            from neuralwx.data.formats.grib import open_grib

            source = name_of(list(self._messages))
            with _refusing(source):
                messages = [x for own in self._messages.values() for x in own]
                self._add(open_grib(messages, source), bundled=True)
        data = merge(self._on_one_grid())
        data.encoding = {
            "conversions": list(self._notes),
            "files": self._files,
            "prepared": self._prepared,
        }
        return data

    def _add(self, contents: Contents, bundled: bool) -> None:
        for part in standardize(contents, self._rename):
            self._parts.append((contents.source, part, bundled))
        self._notes |= dict.fromkeys(contents.notes)

    def _open(self, path: str, source: str, archived: bool) -> None:
        with _refusing(source):
            if "://" in path:
                if path.lower().endswith(FILE_SUFFIXES):
                    raise UserError(
                        f"{path} is remote, but not Zarr; download it first."
                    )
                check_reachable(path)
                self._files.append(path)
                return self._add(self._open_store(path, source), archived)
            if os.path.realpath(path) in self._seen:
                return None
            self._seen.add(os.path.realpath(path))
            kind = kind_of(path)
            if kind != "folder" and not archived:
                self._files.append(os.path.realpath(path))
            if kind == "zarr":
                self._add(self._open_store(os.path.abspath(path), source), archived)
            elif kind == "folder":
                self._open_folder(path, source, archived)
            elif kind == "zip" and archived:
                raise UserError(
                    f"{source} is a zip within a zip; unpack the outer one."
                )
            elif kind == "zip":
                self._open(str(archives.unpack(path)), source, archived=True)
            elif kind == "grib":
                from neuralwx.data.formats.grib_messages import list_messages

                self._messages[source] = list_messages(path, source)
            elif kind:
                self._add(self._open_file(path, source, kind), archived)
            else:
                raise UserError(
                    f"{source} is neither NetCDF, GRIB, HDF5, a zip nor a Zarr store; if it "
                    "is compressed, unpack it first."
                )

    def _open_folder(self, path: str, source: str, archived: bool) -> None:
        files = [] if Path(path).suffix == ".zarr" else list(data_files(path))
        if not files:
            raise UserError(
                f"{source} is not a Zarr store, and holds no NetCDF, GRIB or HDF5 file."
            )
        for file in files:
            self._open(str(file), str(Path(source, file.relative_to(path))), archived)

    def _open_store(self, path: str, source: str) -> Contents:
        store = stores.open_store(path)
        stores.check_store(store, source)
        if anemoi.is_anemoi(store.zarr_group):
            return anemoi.open_anemoi(
                path, source, store.zarr_group, self._context, self._rename
            )
        notes: list[str] = []
        dataset = stores.open_zarr(path, store, self._context, notes)
        if dataset.attrs.pop(stores.VERSION_ATTRIBUTE, None):
            self._prepared.append(path)
        return Contents(source, [dataset], notes)

    def _open_file(self, path: str, source: str, kind: str) -> Contents:
        if kind == "hdf5" and path.lower().endswith(HDF5_SUFFIXES):
            from neuralwx.data.formats.yearly_hdf5 import (
                description_path,
                open_yearly_hdf5,
            )

            if contents := open_yearly_hdf5(path, source, self._rename):
                if described := description_path(path):
                    self._files.append(str(described))
                return contents
        return open_netcdf(path, source, classic=kind == "classic")

    def _on_one_grid(self) -> list[tuple[str, xr.Dataset]]:
        """ERA5's wave fields come in the same zip or GRIB file, on a coarser grid."""
        known = [part for _, part, _ in self._parts if QUANTITIES.keys() & set(part)]
        kept = []
        for source, part, bundled in self._parts:
            if (
                bundled
                and known
                and QUANTITIES.keys().isdisjoint(map(str, part))
                and not Grid.of(part).matches(Grid.of(known[0]))
            ):
                note = f"{', '.join(map(str, part))}: left out, being on another grid"
                logger.warning(f"{source}: {note}.")
                self._notes[note] = None
            else:
                kept.append((source, part))
        return kept


@contextlib.contextmanager
def _refusing(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    # Damaged metadata raises nearly any type from the libraries that parse it.
    except Exception as error:
        raise UserError(f"Cannot open {source} ({cause_of(error)}).") from error
