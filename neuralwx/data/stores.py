"""Opens a Zarr store through TensorStore, so that an unwritten chunk reads as NaN."""

import functools
import importlib.util
import json
import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import tensorstore
import xarray as xr
import zarr
from xarray_tensorstore import _TensorStoreAdapter
from zarr.core.buffer import default_buffer_prototype

from neuralwx.data import lazy
from neuralwx.data.public import PUBLIC_BUCKETS
from neuralwx.errors import UserError

# Files, one of which marks a folder as a Zarr store of version 3 or 2.
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")

# A store from `prepare` has the first attribute while it is written, then the second.
UNFINISHED_ATTRIBUTE = "neuralwx_unfinished"
VERSION_ATTRIBUTE = "neuralwx_store_version"
STORE_VERSION = 1

_CODEC_KEYS = ("compressor", "filters", "codecs")

# Decoded chunks kept for stores with many times to a chunk, which would otherwise be
# decompressed again for each time.
_CACHE_BYTES = 256 * 2**20


def storage_options(path: str) -> dict[str, str] | None:
    """fsspec's options for a URL. Looking for credentials is slow where there are none."""
    if not path.startswith("gs://"):
        return None
    if importlib.util.find_spec("gcsfs") is None:
        raise UserError(
            f"Reading {path} needs gcsfs: pip install gcsfs. Or give a local path."
        )
    return {"token": "anon"} if path.startswith(PUBLIC_BUCKETS) else {}


def chunk_cache() -> tensorstore.Context:
    """A bounded cache for the stores of one dataset to share."""
    return tensorstore.Context(
        {"cache_pool#frames": {"total_bytes_limit": _CACHE_BYTES}}
    )


def open_store(path: str) -> xr.backends.ZarrStore:
    """The store's metadata. No array is read."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated")
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        return xr.backends.ZarrStore.open_group(
            path, mode="r", consolidated=None, storage_options=storage_options(path)
        )


def check_store(store: xr.backends.ZarrStore, source: str) -> None:
    """Refuses a store that is unfinished, of a later format, or unsafe to read."""
    attributes = store.zarr_group.attrs
    if attributes.get(UNFINISHED_ATTRIBUTE):
        raise UserError(
            f"{source} is half written; run the same prepare again to finish it."
        )
    if attributes.get(VERSION_ATTRIBUTE, STORE_VERSION) != STORE_VERSION:
        raise UserError(
            f"{source} is a prepared store of format {attributes[VERSION_ATTRIBUTE]}, but "
            f"this neuralwx reads format {STORE_VERSION}; upgrade it, or prepare again."
        )
    for name, array in store.members.items():
        if isinstance(array, zarr.Array):
            codecs = {k: v for k, v in _metadata(array).items() if k in _CODEC_KEYS}
            if "pickle" in json.dumps(codecs).lower():
                raise UserError(
                    f"{source} stores {name} as a pickle, which could run code if it "
                    "were read; write it as plain numbers or text."
                )


def open_zarr(
    path: str,
    store: xr.backends.ZarrStore,
    context: tensorstore.Context,
    notes: list[str],
) -> xr.Dataset:
    """The store with lazy, unpacked fields that `xarray_tensorstore.read` can start.

    `xarray_tensorstore.open_zarr` itself refuses packed fields and strings, takes no
    storage options, and reads an unwritten chunk as the fill value, often zero.
    """
    stored = xr.open_dataset(store, engine="store", decode_cf=False, cache=False)
    dataset = xr.decode_cf(stored, decode_timedelta=False)
    arrays: dict = store.members
    fields = {}
    for name, decoded in dataset.data_vars.variables.items():
        if decoded.ndim < 2 or decoded.dtype.kind not in "fiu":
            continue
        variable = stored.variables[name]
        views = _views(path, arrays[name], variable.dims, context)
        fields[name] = _decode(views, variable.attrs)
        fields[name].attrs = decoded.attrs
        chunks = decoded.encoding["preferred_chunks"]
        fields[name].encoding = {"preferred_chunks": chunks}
        if "scale_factor" in variable.attrs:
            notes.append(f"{name}: unpacked from {variable.dtype}")
    return dataset.assign(fields)


def open_shared_array(
    path: str, array: zarr.Array, axes: Sequence[str], context: tensorstore.Context
) -> xr.Variable:
    """An array whose chunks several variables share, and which are therefore cached."""
    return _decode(_views(path, array, axes, context, cached=True), {})


def _metadata(array: zarr.Array) -> dict:
    documents = array.metadata.to_buffer_dict(default_buffer_prototype())
    name = {2: ".zarray", 3: "zarr.json"}[array.metadata.zarr_format]
    metadata = json.loads(documents[name].to_bytes())
    metadata.pop("attributes", None)
    return metadata


def start_copy(
    field: xr.Variable, times: slice | np.ndarray, out: np.ndarray
) -> tensorstore.WriteFutures | None:
    """None unless the field is stored just as it is read, and in the type of `out`."""
    if not isinstance(field._data, _TensorStoreAdapter) or field.dtype != out.dtype:
        return None
    view = field._data.array[times][
        tensorstore.d[:].translate_to[0].label[[""] * out.ndim]
    ]
    return tensorstore.array(out, copy=False, write=True).write(view)


def _views(
    path: str,
    array: zarr.Array,
    axes: Sequence[Hashable],
    context: tensorstore.Context,
    cached: bool = False,
) -> list[xr.Variable]:
    """Views of an array that differ in what an unwritten chunk reads as.

    Floats need one, filled with NaN. Integers have no such value, so they get two,
    which disagree exactly where nothing was written.
    """
    version, metadata = array.metadata.zarr_format, _metadata(array)
    fills: list[str | int]
    if array.dtype.kind == "f":
        fills = ["NaN"]
    elif array.ndim == 2 and "scale_factor" not in array.attrs:
        # A map of categories, whose chunks of zeros Zarr does not write.
        fills = [int(array.fill_value or 0)]
    else:
        fills = [0, 1]

    location = f"{path.rstrip('/')}/{array.basename}/"
    spec = {
        "driver": {2: "zarr", 3: "zarr3"}[version],
        "kvstore": location if "://" in path else {"driver": "file", "path": location},
    }
    if cached or (array.ndim > 2 and array.chunks[0] > 1):
        spec["cache_pool"] = "cache_pool#frames"

    def view(described: dict) -> xr.Variable:
        try:
            opening = tensorstore.open(
                {**spec, "metadata": described},
                read=True,
                open=True,
                assume_metadata=True,
                context=context,
            )
            return xr.Variable(axes, _TensorStoreAdapter(opening.result()))
        except ValueError as error:
            if 'member "metadata"' not in str(error):
                raise
        # TensorStore knows no filter, and only some compressors. Zarr itself is slower.
        twin = zarr.Array.from_dict(array.store_path, described)
        sizes = dict(zip(axes, array.shape, strict=True))
        return lazy.from_reader(sizes, array.dtype, functools.partial(_read, twin), {})

    return [view({**metadata, "fill_value": fill}) for fill in fills]


def _read(array: zarr.Array, key: lazy.Key) -> np.ndarray:
    forwards = tuple(
        np.arange(size)[part] if isinstance(part, slice) and part.step else part
        for size, part in zip(array.shape, key, strict=True)
    )
    try:
        return np.asarray(array.get_orthogonal_selection(forwards))
    except Exception as error:  # Each codec has its own kind for a damaged chunk.
        raise OSError(str(error)) from error


def _decode(views: list[xr.Variable], attributes: dict) -> xr.Variable:
    """Applies CF's packing and missing values, if the field has any."""
    scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    packed = (scale, offset) != (1, 0)
    # Zarr 2's default fill value of zero comes as `_FillValue`, but zeros are data.
    missing = [
        value
        for key in ("_FillValue", "missing_value")
        for value in np.ravel(attributes.get(key, []))
        if not np.isnan(value) and (packed or value != 0)
    ]
    if len(views) == 1 and not packed and not missing:
        return views[0]
    unsigned = attributes.get("_Unsigned") == "true"
    unpack = functools.partial(_unpack, scale, offset, missing, unsigned)
    dtype = np.promote_types(views[0].dtype, np.float32)
    return lazy.pointwise(unpack, *views, dtype=dtype)


def _unpack(
    scale: float, offset: float, missing: list, unsigned: bool, *views: np.ndarray
) -> np.ndarray:
    values = views[0]
    absent = np.isin(values, np.array(missing).astype(values.dtype))
    absent |= values != views[-1]
    if unsigned:
        values = values.view(f"u{values.itemsize}")
    return np.where(absent, np.nan, values.astype(np.float64) * scale + offset)
