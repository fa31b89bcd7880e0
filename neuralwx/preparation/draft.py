"""A store while it is being written: hidden, locked, and marked as unfinished."""

import contextlib
import dataclasses
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import dask.array
import numpy as np
import xarray as xr
import zarr

from neuralwx.data import statistics_files, stores
from neuralwx.data.opening import read
from neuralwx.data.paths import draft_of
from neuralwx.data.saving import frame_chunks, open_to_write, publish
from neuralwx.errors import UserError
from neuralwx.geometry.regridding import regrid
from neuralwx.preparation.plan import StorePlan
from neuralwx.storage import locked, with_os_errors, write_atomically

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file in `written` or `measured` appears only once its block is done."""

    folder: Path

    @property
    def store(self) -> Path:
        return self.folder / "new.zarr"

    @property
    def written(self) -> Path:
        return self.folder / "written"

    @property
    def measured(self) -> Path:
        return self.store / statistics_files.FOLDER

    def open(self) -> xr.Dataset:
        path = str(self.store)
        return stores.open_zarr(path, stores.open_store(path), stores.chunk_cache(), [])

    def write(self, name: str, axis: int, times: slice, values: np.ndarray) -> None:
        """TensorStore puts each chunk in place whole, so a block can be written twice."""
        with with_os_errors():
            part = open_to_write(self.store / name)[(*[slice(None)] * axis, times)]
            part.write(values.astype(np.float32, copy=False)).result()

    def finish(self, out: str | Path, overwrite: bool) -> None:
        for leftover in self.measured.glob("*.partial"):
            leftover.unlink()
        group = zarr.open_group(self.store, mode="r+", use_consolidated=False)
        attributes = {**group.attrs, stores.VERSION_ATTRIBUTE: stores.STORE_VERSION}
        attributes.pop(stores.UNFINISHED_ATTRIBUTE, None)
        group.attrs.put(attributes)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Object at .* is not recognized")
            zarr.consolidate_metadata(self.store)
        publish(self.store, out, overwrite)


@contextlib.contextmanager
def drafting(
    out: str | Path, plan: StorePlan, identity: str | None, overwrite: bool
) -> Iterator[Draft]:
    """The draft of `out`, which is deleted when the block succeeds.

    An earlier one with the same `identity` is taken up. With None, none ever can be.
    """
    draft = Draft(draft_of(out))
    draft.folder.mkdir(parents=True, exist_ok=True)
    record = draft.folder / "identity"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(draft.folder / "lock"))
        except BlockingIOError:
            raise UserError(
                f"Another prepare is writing {out}; wait for it to end."
            ) from None
        begun = record.exists() and draft.store.exists()
        resumed = begun and record.read_text() == identity
        if begun and not resumed and not overwrite:
            raise UserError(
                f"{out} is half written from other files or options. Repeat that command "
                "to finish it, or pass --overwrite to start again."
            )
        try:
            if resumed:
                logger.info(f"Resuming {out}")
            else:
                record.unlink(missing_ok=True)
                for folder in filter(Path.is_dir, draft.folder.iterdir()):
                    shutil.rmtree(folder)
                _lay_out(draft, plan)
                write_atomically(record, (identity or "").encode())
            yield draft
        except BaseException:
            if identity is None or not any(draft.written.glob("*")):
                shutil.rmtree(draft.folder, ignore_errors=True)
            raise
        shutil.rmtree(draft.folder, ignore_errors=True)


def _lay_out(draft: Draft, plan: StorePlan) -> None:
    """Writes the metadata, the coordinates and the static fields."""
    fields: dict = {}
    for name, field in plan.data.data_vars.variables.items():
        shape = (*field.shape[:-2], *plan.grid.shape)
        blank = dask.array.empty(shape, dtype=np.float32, chunks=-1)
        fields[name] = xr.Variable(field.dims, blank, field.attrs)
    coords: dict = {}
    for part in (plan.data, *plan.static):
        coords |= part.coords.variables
    for static in plan.static:
        regridded = regrid(read(static), plan.grid).astype(np.float32)
        fields |= regridded.data_vars.variables
    coords |= {
        x: (x, values, coords[x].attrs) for x, values in plan.grid.coords.items()
    }
    attributes = {stores.UNFINISHED_ATTRIBUTE: 1, "conversions": "\n".join(plan.notes)}
    layout = xr.Dataset(fields, coords, attributes).drop_encoding()
    layout.to_zarr(
        draft.store,
        zarr_format=2,
        consolidated=True,
        compute=False,
        encoding={name: {"chunks": frame_chunks(x)} for name, x in layout.items()},
        write_empty_chunks=True,
    )
    draft.written.mkdir()
    draft.measured.mkdir()
