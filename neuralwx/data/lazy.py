"""Arithmetic and joins on variables that stay on disk until they are read.

xarray loads a variable for any of these unless it is a dask array, whose graphs cost
more than the read itself. The results here can be indexed, transposed and pickled.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike
from xarray.core import indexing

# One slice or list of positions for each axis.
Key = tuple[slice | np.ndarray, ...]


def from_reader(
    sizes: dict, dtype: DTypeLike, read: Callable[[Key], np.ndarray], attrs: dict
) -> xr.Variable:
    """A variable whose values `read` gives, keeping every axis, when they are needed."""
    array = _Array(tuple(sizes.values()), np.dtype(dtype), read)
    return xr.Variable(tuple(sizes), indexing.LazilyIndexedArray(array), attrs)


def pointwise(
    function: Callable[..., np.ndarray], *variables: xr.Variable, dtype: DTypeLike
) -> xr.Variable:
    """`function` of the values of variables that have the same axes."""
    first = variables[0]
    read = functools.partial(_read_pointwise, function, variables)
    return from_reader(dict(first.sizes), dtype, read, first.attrs)


def first_valid(variables: Sequence[xr.Variable]) -> xr.Variable:
    """At each point, the first of the variables that is not NaN."""
    return pointwise(_first_valid, *variables, dtype=variables[0].dtype)


def add_axis(variable: xr.Variable, axis: str) -> xr.Variable:
    """The variable with a leading axis of length 1."""
    read = functools.partial(_read_with_axis, variable)
    return from_reader(
        {axis: 1, **variable.sizes}, variable.dtype, read, variable.attrs
    )


def transpose(variable: xr.Variable, axes: Sequence[Hashable]) -> xr.Variable:
    """The variable with its axes in the given order."""
    # xarray transposes its own lazy arrays by indexing each point, which is slow.
    slow = (
        indexing.LazilyIndexedArray,
        indexing.CopyOnWriteArray,
        indexing.MemoryCachedArray,
    )
    if tuple(axes) == variable.dims or not isinstance(variable._data, slow):
        return variable.transpose(*axes)
    read = functools.partial(_read_transposed, variable, axes)
    sizes = {axis: variable.sizes[axis] for axis in axes}
    return from_reader(sizes, variable.dtype, read, variable.attrs)


def concatenate(variables: Sequence[xr.Variable], axis: str) -> xr.Variable:
    """The variables end to end. A read touches only those that it needs."""
    first = variables[0]
    starts = np.cumsum([0, *(variable.sizes[axis] for variable in variables)])
    read = functools.partial(_read_pieces, variables, starts, first.get_axis_num(axis))
    dtype = np.result_type(*{variable.dtype for variable in variables})
    return from_reader({**first.sizes, axis: int(starts[-1])}, dtype, read, first.attrs)


def sums(
    variable: xr.Variable, axis: str, terms: Callable[[int], np.ndarray | None]
) -> xr.Variable:
    """At each position on `axis`, the sum over the positions in `terms`; NaN for None."""
    read = functools.partial(_read_sums, variable, variable.get_axis_num(axis), terms)
    return from_reader(dict(variable.sizes), variable.dtype, read, variable.attrs)


def spread(variable: xr.Variable, axis: str, positions: np.ndarray) -> xr.Variable:
    """The variable's entries at `positions` on `axis`, and NaN where those are -1."""
    read = functools.partial(
        _read_spread, variable, variable.get_axis_num(axis), positions
    )
    sizes = {**variable.sizes, axis: len(positions)}
    dtype = np.promote_types(variable.dtype, np.float32)
    return from_reader(sizes, dtype, read, variable.attrs)


def times_per_chunk(field: xr.Variable | xr.DataArray) -> int:
    """How many times are decoded together when one of them is read."""
    return int(field.encoding.get("preferred_chunks", {}).get("time", 1))


def with_times_per_chunk(field: xr.Variable, count: int) -> xr.Variable:
    """The field with this as all that its encoding says."""
    field, count = field.copy(deep=False), min(count, field.sizes.get("time", 1))
    field.encoding = {"preferred_chunks": {"time": count}} if count > 1 else {}
    return field


def crop(maps: np.ndarray, key: Key) -> np.ndarray:
    """Whole maps, cut to the last two entries of `key`."""
    return maps[..., key[-2], :][..., key[-1]]


def as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """Neighbouring positions as a slice, which reads faster; others as they are."""
    if len(positions):
        first, last, steps = int(positions[0]), int(positions[-1]), np.diff(positions)
        if (steps == 1).all():
            return slice(first, last + 1)
        if (steps == -1).all():
            return slice(first, last - 1 if last else None, -1)
    return positions


@dataclasses.dataclass(eq=False)
class _Array(xr.backends.BackendArray):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Key], np.ndarray]

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer
        )

    def __deepcopy__(self, memo: dict) -> "_Array":
        return self

    def _read_outer(self, key: tuple) -> np.ndarray:
        positions = [np.arange(n)[k] for n, k in zip(self.shape, key, strict=True)]
        shape = [len(chosen) for chosen in positions if chosen.ndim]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        values = self.read(tuple(as_slice(np.atleast_1d(p)) for p in positions))
        return values.astype(self.dtype, copy=False).reshape(shape)


def _read_pointwise(
    function: Callable[..., np.ndarray], variables: Sequence[xr.Variable], key: Key
) -> np.ndarray:
    return function(*(variable[key].values for variable in variables))


def _first_valid(*arrays: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda a, b: np.where(np.isnan(a), b, a), arrays)


def _read_with_axis(variable: xr.Variable, key: Key) -> np.ndarray:
    return variable[key[1:]].values[np.newaxis][key[0]]


def _read_transposed(
    variable: xr.Variable, axes: Sequence[Hashable], key: Key
) -> np.ndarray:
    values = variable.isel(dict(zip(axes, key, strict=True))).values
    return values.transpose(variable.get_axis_num(axes))


def _read_sums(
    variable: xr.Variable,
    axis: int,
    terms: Callable[[int], np.ndarray | None],
    key: Key,
) -> np.ndarray:
    def total(position: int) -> np.ndarray:
        chosen = terms(position)
        local = as_slice(np.array([position]) if chosen is None else chosen)
        values = variable[(*key[:axis], local, *key[axis + 1 :])].values.sum(axis)
        return values * np.nan if chosen is None else values

    positions = np.arange(variable.shape[axis])[key[axis]]
    return np.stack([total(position) for position in positions], axis)


def _read_spread(
    variable: xr.Variable, axis: int, positions: np.ndarray, key: Key
) -> np.ndarray:
    chosen = positions[key[axis]]
    local = as_slice(np.maximum(chosen, 0))
    values = variable[(*key[:axis], local, *key[axis + 1 :])].values
    if (chosen >= 0).all():
        return values
    absent = (chosen < 0).reshape(-1, *[1] * (values.ndim - axis - 1))
    return np.where(absent, np.nan, values)


def _read_pieces(
    variables: Sequence[xr.Variable], starts: np.ndarray, axis: int, key: Key
) -> np.ndarray:
    positions = np.arange(starts[-1])[key[axis]]
    owners = np.searchsorted(starts, positions, side="right") - 1
    runs = np.flatnonzero(np.diff(owners, prepend=-1))
    pieces = []
    for owner, run in zip(owners[runs], np.split(positions, runs[1:]), strict=True):
        local = (*key[:axis], as_slice(run - starts[owner]), *key[axis + 1 :])
        pieces.append(variables[owner][local].values)
    return np.concatenate(pieces, axis) if len(pieces) > 1 else pieces[0]
