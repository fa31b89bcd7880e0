"""Arranges the messages of GRIB files, in any order and mixture, as variables."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.conventions import Contents
from neuralwx.data.formats.grib_messages import (
    REGULAR_GRIDS,
    Message,
    read_attributes,
    read_grid,
    read_map,
)
from neuralwx.data.names import LEAD, ON_LEVELS, identify
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

_HECTOPASCALS = {"isobaricInhPa": 1.0, "isobaricInPa": 0.01}
_MODEL_LEVELS = ("hybrid", "generalVertical", "generalVerticalLayer")
_WHOLE = (
    "surface",
    "meanSea",
    "entireAtmosphere",
    "atmosphere",
    "atmosphereSingleLayer",
)


def open_grib(messages: Sequence[Message], source: str) -> Contents:
    """The messages of all files together, since one alone may not show a forecast."""
    notes: list[str] = []
    messages = _usable(messages, source, notes)
    # ERA5 takes its rain and fluxes from short forecasts, but is one series in time.
    forecast = any(message.lead and not message.reanalysis for message in messages)
    if not forecast and any(message.lead for message in messages):
        notes.append("time: fields from short forecasts placed at their valid time")
    leads = sorted({message.lead for message in messages}) if forecast else None
    examples = {message.grid: message for message in messages}
    grids = {key: read_grid(message) for key, message in examples.items()}

    variables = _distinct(_variables(messages), source, notes)
    shared: dict[str, list] = {LEAD: leads} if leads else {}
    # Monthly means of rain are dated hours after the other fields, and so share no time.
    times = [
        set(_times(own, forecast))
        for name, own in variables
        if not _is_static(name, own)
    ]
    if times and not set.intersection(*times):
        shared["time"] = sorted(set.union(*times))

    groups: dict[tuple, tuple[dict, dict]] = {}
    for name, own in variables:
        # The two editions give some variables in different units.
        for key, alike in _grouped(own, lambda x: (x.grid, x.units)).items():
            field, labels = _arrange(name, alike, shared, grids[key[0]], source, notes)
            axes = tuple((axis, tuple(values)) for axis, values in labels.items())
            groups.setdefault((key, axes), ({}, labels))[0][name] = field
    attributes = read_attributes(messages[0])
    parts = [
        xr.Dataset(fields, {**_coordinates(labels), **grids[key[0]]}, attributes)
        for (key, _), (fields, labels) in groups.items()
    ]
    return Contents(source, parts, notes)


def _times(messages: Sequence[Message], forecast: bool) -> list[int]:
    """In seconds: the start of a forecast, or else the valid time."""
    starts = np.array([x.start for x in messages], "datetime64[s]").astype(np.int64)
    return (starts if forecast else starts + [x.lead for x in messages]).tolist()


def _is_static(name: str, messages: Sequence[Message]) -> bool:
    known = identify(name, ON_LEVELS if messages[0].level_type in _HECTOPASCALS else "")
    return known is not None and known.kind == "static"


def _grouped(messages: Iterable[Message], key: Callable[[Message], Hashable]) -> dict:
    groups = collections.defaultdict(list)
    for message in messages:
        groups[key(message)].append(message)
    return dict(groups)


def _usable(
    messages: Sequence[Message], source: str, notes: list[str]
) -> list[Message]:
    def fault(message: Message) -> str:
        faults = []
        if message.grid_type not in REGULAR_GRIDS:
            kind = {"reduced_gg": "reduced Gaussian", "sh": "spectral"}
            faults.append(
                f"a {kind.get(message.grid_type, repr(message.grid_type))} grid"
            )
        if message.level_type in _MODEL_LEVELS:
            faults.append("model levels")
        if faults:
            return f"on {' and '.join(faults)}"
        return "that ecCodes has no name for" if message.name == "unknown" else ""

    faulty = _grouped(messages, fault)
    usable = faulty.pop("", [])
    if not usable:
        raise UserError(
            f"{source} has only fields {next(iter(faulty))}; request or interpolate it on "
            "a regular latitude-longitude grid and pressure levels."
        )
    for reason, own in faulty.items():
        names = ", ".join(sorted({message.name for message in own}))
        notes.append(f"{names}: left out the fields {reason}")
        logger.warning(f"{source}: left out fields {reason} ({names}).")
    return usable


def _variables(messages: Sequence[Message]) -> list[tuple[str, list[Message]]]:
    """Names each series. GFS has a `t` on levels, at the ground, at the tropopause..."""

    def kind(message: Message) -> tuple:
        if message.level_type in _HECTOPASCALS:
            return ON_LEVELS, 0, message.process
        return message.level_type, message.level, message.process

    variables: list[tuple[str, list[Message]]] = []
    for name, same_name in _grouped(messages, lambda message: message.name).items():
        series = _grouped(same_name, kind)
        aloft = [key for key in series if key[0] == ON_LEVELS]
        flat = [key for key in series if key[0] != ON_LEVELS]
        # The bare name goes to one series on levels, and to one off them if it can.
        bare = sorted(aloft, key=lambda key: key[2] != "instant")[:1]
        if not identify(name, ON_LEVELS) and (identify(name) or not aloft):
            whole = flat if len(flat) == 1 else [x for x in flat if x[0] in _WHOLE]
            bare += sorted(whole, key=lambda key: key[2] != "instant")[:1]
        for key, own in series.items():
            level_type, level, process = key
            full = name
            if key not in bare:
                if level_type == "heightAboveGround":
                    full += f"_{level:g}m"
                elif level_type != ON_LEVELS:
                    full += f"_{level_type}" + (f"_{level:g}" if level else "")
                if (
                    sum(other[:2] == key[:2] for other in series) > 1
                    and process != "instant"
                ):
                    full += f"_{process}"
            summed = process == "accum" or name == "tp"
            variables += _by_span(full, own) if summed else [(full, own)]
    return variables


def _by_span(name: str, messages: list[Message]) -> list[tuple[str, list[Message]]]:
    """Totals over each number of hours, apart from those since the forecast's start."""
    # GRIB 1 forecasts give no span for totals since their start.
    messages = [x if x.span else x._replace(span=x.lead) for x in messages]
    running = [message for message in messages if message.span == message.lead]
    if len({message.span for message in running} - {0}) < 2:
        running = []
    spans = {x.span for x in messages if x.span and not (running and x.span == x.lead)}
    series = [
        (f"{name}_{span / 3600:g}hr", [x for x in messages if x.span == span])
        for span in sorted(spans)
    ]
    if running or not series:
        series.append((f"{name}_since_start", running or messages))
    return series if identify(name) or len(series) > 1 else [(name, messages)]


def _distinct(
    variables: list[tuple[str, list[Message]]], source: str, notes: list[str]
) -> list[tuple[str, list[Message]]]:
    """Leaves out unknown variables with a further axis, such as a wave's frequency."""
    kept = []
    for name, own in variables:
        slots = _grouped(
            own, lambda x: (x.start, x.lead, x.member, x.level_type, x.level)
        )
        copies = next(iter(slots.values()))
        if identify(name) or len(copies) == 1 or _agreed(copies) is not None:
            kept.append((name, own))
        else:
            notes.append(
                f"{name}: left out, having several fields for one time and level"
            )
            logger.warning(f"{source}: {notes[-1]}.")
    if not kept:
        raise UserError(
            f"{source} has several fields of {variables[0][0]} for one time, level and "
            "member; split it by what they differ in, with grib_copy."
        )
    return kept


def _agreed(copies: Sequence[Message]) -> np.ndarray | None:
    """The map that all the messages hold, if they hold the same."""
    first, *others = map(read_map, copies)
    return first if all(np.array_equal(x, first, True) for x in others) else None


def _arrange(
    name: str,
    messages: Sequence[Message],
    shared: dict[str, list],
    grid: dict[str, np.ndarray],
    source: str,
    notes: list[str],
) -> tuple[xr.Variable, dict[str, list]]:
    """A variable and its labels. `shared` are the labels that all variables take."""
    places: dict[str, list] = {
        "time": _times(messages, forecast=LEAD in shared),
        "number": [message.member for message in messages],
    }
    if LEAD in shared:
        places[LEAD] = [message.lead for message in messages]
    if messages[0].level_type in _HECTOPASCALS:
        places["level"] = [x.level * _HECTOPASCALS[x.level_type] for x in messages]
    labels = {axis: sorted(set(values)) for axis, values in places.items()}
    if not _is_static(name, messages):
        labels |= shared

    slots = collections.defaultdict(list)
    positions = [np.searchsorted(labels[x], places[x]).tolist() for x in labels]
    for message, slot in zip(messages, zip(*positions, strict=True), strict=True):
        slots[slot].append(message)
    sizes = {axis: len(values) for axis, values in (labels | grid).items()}
    if absent := int(np.prod([len(x) for x in labels.values()])) - len(slots):
        notes.append(f"{name}: {absent} fields have no message, and are NaN")
    if repeated := sum(len(copies) > 1 for copies in slots.values()):
        notes.append(
            f"{name}: {repeated} fields are repeated, and NaN if copies differ"
        )
        logger.warning(f"{source}: {notes[-1]}.")
    read = functools.partial(_read, dict(slots), tuple(sizes.values()))
    field = lazy.from_reader(sizes, np.float32, read, {"units": messages[0].units})
    return (field.isel(number=0) if sizes["number"] == 1 else field), labels


def _coordinates(labels: dict[str, list]) -> dict:
    coords: dict = {"time": np.array(labels["time"], "datetime64[s]")}
    members = labels["number"]
    coords["number"] = members if len(members) > 1 else members[0]
    if LEAD in labels:
        coords[LEAD] = np.array(labels[LEAD], "timedelta64[s]")
    if "level" in labels:
        coords["level"] = ("level", labels["level"], {"units": "hPa"})
    return coords


def _read(
    slots: dict[tuple, list[Message]], shape: tuple[int, ...], key: lazy.Key
) -> np.ndarray:
    chosen = [np.arange(n)[k].tolist() for n, k in zip(shape, key, strict=True)]
    values = np.full([len(positions) for positions in chosen], np.nan, np.float32)
    maps = values.reshape(-1, *values.shape[-2:])
    for target, slot in zip(maps, itertools.product(*chosen[:-2]), strict=True):
        if slot in slots and (whole := _agreed(slots[slot])) is not None:
            target[:] = lazy.crop(whole, key)
    return values
