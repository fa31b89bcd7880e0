"""Joins files that split a dataset by variable, time, level, lead or member."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.axes import in_order
from neuralwx.data.channels import STORED_LEVELS
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Piece:
    """Part of a variable, with the labels on all but its horizontal axes.

    `scalars` are its file's one member or zero lead, which other files may add to.
    """

    name: Hashable
    source: str
    field: xr.Variable
    labels: dict[Hashable, np.ndarray]
    scalars: dict[Hashable, np.ndarray]
    times_per_chunk: int

    def take(self, axis: Hashable, positions: np.ndarray) -> "_Piece":
        field = self.field.isel({axis: lazy.as_slice(positions)})
        labels = {**self.labels, axis: self.labels[axis][positions]}
        return dataclasses.replace(self, field=field, labels=labels)

    def __str__(self) -> str:
        return f"{self.name} in {self.source}"


def merge(parts: Sequence[tuple[str, xr.Dataset]]) -> xr.Dataset:
    """One lazy dataset from several in the conventions, each with its file's name.

    Where variables differ in their times, the common ones are kept and a warning says
    so. A variable is NaN at levels that only others have, and lists its own.
    """
    (first_source, first), *others = parts
    if not others:
        return first.reset_coords(drop=True)
    for source, dataset in others:
        if not Grid.of(dataset).matches(Grid.of(first)):
            raise UserError(
                f"{first_source} ({Grid.of(first)}) and {source} ({Grid.of(dataset)}) "
                "have different grid points; regrid one to the other."
            )

    pieces: dict[Hashable, list[_Piece]] = {}
    for source, dataset in parts:
        values = {axis: x.values for axis, x in dataset.coords.variables.items()}
        scalars = {axis: x for axis, x in values.items() if not x.ndim}
        for name, field in dataset.data_vars.variables.items():
            labels = {
                axis: values.get(axis, np.arange(field.sizes[axis]))
                for axis in field.dims[:-2]
            }
            chunk = lazy.times_per_chunk(field)
            piece = _Piece(name, source, field, labels, scalars, chunk)
            pieces.setdefault(name, []).append(piece)
    wholes = [_assemble(_with_scalars_as_axes(each)) for each in pieces.values()]
    for axis in dict.fromkeys(axis for whole in wholes for axis in whole.labels):
        wholes = _pad_levels(wholes) if axis == "level" else _align(wholes, axis)

    attributes = {
        axis: coordinate.attrs
        for _, dataset in parts
        for axis, coordinate in dataset.coords.variables.items()
    }
    coords = {
        axis: (axis, labels, attributes.get(axis))
        for whole in wholes
        for axis, labels in whole.labels.items()
    }
    coords |= {axis: first.variables[axis] for axis in ("latitude", "longitude")}  # type: ignore[misc]
    fields = {
        whole.name: lazy.with_times_per_chunk(
            whole.field, max(piece.times_per_chunk for piece in pieces[whole.name])
        )
        for whole in wholes
    }
    return xr.Dataset(fields, coords, first.attrs)


def _with_scalars_as_axes(pieces: list[_Piece]) -> list[_Piece]:
    """A file's one member or lead becomes an axis if the variable has others."""

    def promote(piece: _Piece, axis: str) -> _Piece:
        if axis not in piece.scalars or "time" not in piece.labels:
            return piece
        field = lazy.add_axis(piece.field, axis)
        field = lazy.transpose(field, in_order(field.dims))
        labels = {**piece.labels, axis: piece.scalars[axis].reshape(1)}
        return dataclasses.replace(piece, field=field, labels=labels)

    for axis in ("number", "prediction_timedelta"):
        values = {p.scalars[axis].item() for p in pieces if axis in p.scalars}
        if len(values) > 1 or any(axis in piece.labels for piece in pieces):
            pieces = [promote(piece, axis) for piece in pieces]
    return pieces


def _pad_levels(pieces: Sequence[_Piece]) -> list[_Piece]:
    every = np.unique(
        np.concatenate([p.labels["level"] for p in pieces if "level" in p.labels])
    )

    def pad(piece: _Piece) -> _Piece:
        own = piece.labels.get("level", every)
        if len(own) == len(every):
            return piece
        positions = np.where(np.isin(every, own), np.searchsorted(own, every), -1)
        field = lazy.spread(piece.field, "level", positions)
        field.attrs = {STORED_LEVELS: own.tolist(), **field.attrs}
        labels = {**piece.labels, "level": every}
        return dataclasses.replace(piece, field=field, labels=labels)

    return list(map(pad, pieces))


def _assemble(pieces: Sequence[_Piece]) -> _Piece:
    """One variable from all of its pieces."""
    first = pieces[0]
    for piece in pieces:
        if piece.field.dims != first.field.dims:
            raise UserError(
                f"{first} has the axes {first.field.dims} but {piece} has "
                f"{piece.field.dims}; open them separately."
            )
        if piece.field.attrs.get("units") != first.field.attrs.get("units"):
            raise UserError(f"{first} and {piece} have different units; convert one.")

    for axis in first.labels:
        if axis == "time":
            continue
        groups: dict[tuple, list[_Piece]] = {}
        for piece in pieces:
            groups.setdefault(tuple(piece.labels[axis]), []).append(piece)
        if len(groups) > 1:
            parts = [_assemble(group) for group in groups.values()]
            if len(set().union(*groups)) < sum(map(len, groups)):
                raise UserError(
                    f"The {axis} axes of {parts[0]} and {parts[-1]} overlap but "
                    "differ; cut the files to the same values."
                )
            for other in first.labels.keys() - {axis}:
                parts = _align(parts, other)
            return _concatenate(parts, axis)
    # Each file of a series may carry its own copy of a static field.
    return _concatenate(pieces, "time") if "time" in first.labels else first


def _concatenate(pieces: Sequence[_Piece], axis: Hashable) -> _Piece:
    if len(pieces) == 1:
        return pieces[0]
    pieces = sorted(pieces, key=lambda piece: piece.labels[axis][0])
    labels = np.concatenate([piece.labels[axis] for piece in pieces])
    field = lazy.concatenate([piece.field for piece in pieces], str(axis))
    if any(STORED_LEVELS in piece.field.attrs for piece in pieces):
        stored = [p.field.attrs.get(STORED_LEVELS, p.labels["level"]) for p in pieces]
        field.attrs[STORED_LEVELS] = np.unique(np.hstack(stored)).tolist()
    whole = dataclasses.replace(
        pieces[0], field=field, labels={**pieces[0].labels, axis: labels}
    )
    return whole.take(axis, np.argsort(labels, kind="stable"))


def _align(pieces: Sequence[_Piece], axis: Hashable) -> list[_Piece]:
    """Cuts the pieces that have `axis` to the labels that they all have."""
    holders = [piece for piece in pieces if axis in piece.labels]
    first = holders[0]
    differing = [
        piece
        for piece in holders
        if not np.array_equal(piece.labels[axis], first.labels[axis])
    ]
    if not differing:
        return list(pieces)

    every = [piece.labels[axis] for piece in (first, *differing)]
    common = functools.reduce(np.intersect1d, every)
    if not len(common):
        raise UserError(
            f"The files have no {axis} that all their variables share (compare "
            f"{first} with {differing[0]}); open files that cover the same {axis}s."
        )
    if lost := len(functools.reduce(np.union1d, every)) - len(common):
        logger.warning(
            f"{first} and {differing[0]} differ in {axis}: keeping the {len(common)} "
            f"values that every variable has, and leaving out {lost}."
        )
    # A time that one variable repeats is in doubt, and so stays repeated for all.
    counts = [
        np.searchsorted(labels, common, "right") - np.searchsorted(labels, common)
        for labels in every
    ]
    kept = np.repeat(common, np.max(counts, axis=0))
    occurrence = np.arange(len(kept)) - np.searchsorted(kept, kept)

    def cut(piece: _Piece) -> _Piece:
        order = np.argsort(piece.labels[axis], kind="stable")
        labels = piece.labels[axis][order]
        last = np.searchsorted(labels, kept, "right") - 1
        positions = np.minimum(np.searchsorted(labels, kept) + occurrence, last)
        return piece.take(axis, order[positions])

    return [cut(piece) if axis in piece.labels else piece for piece in pieces]
