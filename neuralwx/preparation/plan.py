"""What a prepared store will hold: the user's choices, applied lazily to their data."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from neuralwx.data import lazy
from neuralwx.data.channels import STORED_LEVELS, levels_of, require
from neuralwx.data.coordinates import require_global
from neuralwx.data.names import identify, listed_levels, long_name
from neuralwx.data.opening import Paths, name_of, open_each
from neuralwx.data.precipitation import hours_of, with_precipitation_totals
from neuralwx.data.times import (
    HOUR,
    commonest_gap,
    count_steps,
    default_step,
    format_time,
    parse_duration,
    parse_period,
    within,
)
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """What to keep of the data, and what to add. By default, all of it as it is.

    Attributes:
      grid: such as "64x32" or "TL63".
      levels: in hPa.
      period: FIRST/LAST, both included.
      step: the spacing of the times to keep, over which precipitation is summed.
      member: the one member of an ensemble to keep.
      static: files, on any global grid, whose fields without times are added.
      rename: as `open_dataset` takes it.
    """

    grid: str | None = None
    variables: Sequence[str] = ()
    levels: Sequence[float] = ()
    period: str | None = None
    step: str | None = None
    member: int | None = None
    static: Paths | None = None
    rename: Mapping[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class StorePlan:
    """Lazy fields, still on their own grids, and the grid that they are to have.

    Attributes:
      data: the fields that have a time axis. No time is repeated.
      static: those that have none, from each source.
      step: of the changes that statistics are taken of; None without two times.
      repeated: times that were left out because the data holds them more than once.
      notes: each conversion, made in opening or to be made in writing.
      files: those that are read; None if some of the data is not from files.
    """

    data: xr.Dataset
    static: list[xr.Dataset]
    grid: Grid
    step: np.timedelta64 | None
    repeated: np.ndarray
    notes: list[str]
    files: list[str] | None

    @property
    def times(self) -> np.ndarray:
        return (
            self.data["time"].values
            if "time" in self.data.dims
            else np.array([], "M8[ns]")
        )


def make_plan(paths: Paths, choices: Choices) -> StorePlan:
    """Checks the choices against the data. No field is read."""
    grid = Grid.named(choices.grid) if choices.grid else None
    step = parse_duration(choices.step, "--step") if choices.step else None
    given = [paths] if choices.static is None else [paths, choices.static]
    data, *others = open_each(given, choices.rename)
    notes = [note for each in (data, *others) for note in each.encoding["conversions"]]
    files = [each.encoding["files"] for each in (data, *others)]
    if grid:
        require_global(data, name_of(paths))
        if not grid.matches(Grid.of(data)):
            notes.append(
                f"all fields: regridded conservatively from {Grid.of(data)} to {grid}"
            )
    grid = grid or Grid.of(data)
    static = [_static_fields(x, data, grid, given, notes) for x in others]
    added = {name for each in static for name in each}

    if choices.member is not None:
        data = _one_member(data, choices.member)
    if "time" not in data.dims and (step or choices.period):
        raise UserError(
            f"{name_of(paths)} has no times for --step or --period to choose."
        )
    if step and (gap := commonest_gap(np.unique(data["time"].values))):
        count_steps(step, gap, "--step")
    data = _choose_variables(data, choices.variables, added, step, notes)
    data = _choose_levels(
        data, listed_levels(choices.levels) if np.size(choices.levels) else ()
    )
    repeated = np.array([], "M8[ns]")
    if "time" in data.dims:
        data, repeated = _choose_times(data, choices.period, step)
        if gap := commonest_gap(data["time"].values):
            step = step or default_step(gap)
    fixed = [name for name, field in data.items() if "time" not in field.dims]
    static += [data[fixed]] if fixed else []
    every = [file for each in files for file in each] if all(files) else None
    notes = list(dict.fromkeys(notes))
    return StorePlan(data.drop_vars(fixed), static, grid, step, repeated, notes, every)


def _static_fields(
    static: xr.Dataset,
    data: xr.Dataset,
    grid: Grid,
    given: list[Paths],
    notes: list[str],
) -> xr.Dataset:
    source = name_of(given[1])
    if static.sizes.get("time") == 1:
        # Invariants are dated by the request. A known field that varies is no such one.
        dated = [x for x in static if "time" in static[x].dims and identify(str(x))]
        static = static.drop_vars(dated).isel(time=0, drop=True)
    names = [str(name) for name, field in static.items() if field.ndim == 2]
    if not names:
        raise UserError(
            f"--static is {source}, which has no field on latitude and longitude alone."
        )
    notes.append(f"{', '.join(names)}: taken from {source}")
    if not Grid.of(static).matches(grid):
        require_global(static, source)
        require_global(data, name_of(given[0]))
        notes[-1] += f", and regridded conservatively from {Grid.of(static)} to {grid}"
    for name in names:
        if name in data and "time" in data[name].dims:
            raise UserError(f"--static has {name}, which varies in time in the data.")
    return static[names]


def _one_member(data: xr.Dataset, member: int) -> xr.Dataset:
    members = data["number"].values.tolist() if "number" in data.dims else []
    if member not in members:
        raise UserError(
            f"--member is {member}, but the data has {members or 'no members'}."
        )
    return data.isel(number=members.index(member), drop=True)


def _choose_variables(
    data: xr.Dataset,
    asked: Sequence[str],
    added: set,
    step: np.timedelta64 | None,
    notes: list[str],
) -> xr.Dataset:
    asked = asked.split(",") if isinstance(asked, str) else asked
    names = []
    for name in filter(None, map(str.strip, asked or map(str, data))):
        name = long_name(name, data)
        if (
            step
            and 0 < hours_of(name) < step / HOUR
            and not step % (hours_of(name) * HOUR)
        ):
            name = f"total_precipitation_{step // HOUR}hr"
        if name not in added and name not in names:
            names.append(name)
    try:
        summed = with_precipitation_totals(data, names)
    except UserError as error:
        raise UserError(f"{error} Or leave it out with --variables.") from None
    for name in names:
        require(summed, name)
        if name not in data:
            notes.append(
                f"{name}: summed over the {hours_of(name)} hours up to each time"
            )
    if not names:
        raise UserError("--variables leaves nothing but what --static has.")
    return summed[names]


def _choose_levels(data: xr.Dataset, asked: Sequence[float]) -> xr.Dataset:
    if "level" not in data.dims:
        if len(asked):
            raise UserError("--levels is given, but none of the variables has levels.")
        return data
    stored = {name: levels_of(x) for name, x in data.items() if "level" in x.dims}
    for level in asked:
        for name, own in stored.items():
            if level not in own:
                raise UserError(
                    f"--levels has {level:g}, but {name} is at {own.tolist()} hPa."
                )
    wanted = asked if len(asked) else np.concatenate(list(stored.values()))
    positions = np.flatnonzero(np.isin(data["level"].values, wanted))
    data = data.isel(level=lazy.as_slice(positions)).copy()
    for name, own in stored.items():
        if np.isin(wanted, own).all():
            data.variables[name].attrs.pop(STORED_LEVELS, None)
    return data


def _choose_times(
    data: xr.Dataset, period: str | None, step: np.timedelta64 | None
) -> tuple[xr.Dataset, np.ndarray]:
    times, positions, counts = np.unique(
        data["time"].values, return_index=True, return_counts=True
    )
    chosen = np.ones(len(times), bool)
    if period and not (chosen := within(times, parse_period(period, "--period"))).any():
        raise UserError(
            f"--period is {period}, but the data runs from {format_time(times[0])} to "
            f"{format_time(times[-1])}."
        )
    if step:
        first = times[chosen][0]
        # From midnight, so that six-hourly times are the synoptic ones if they can be.
        for origin in (first.astype("datetime64[D]"), first):
            on_step = (times - origin) % step == np.timedelta64(0, "s")
            if (chosen & on_step).any():
                chosen &= on_step
                break
    if not (once := chosen & (counts == 1)).any():
        raise UserError(
            "Every time is in the data more than once; give each file only once, and "
            "only one experiment's."
        )
    return data.isel(time=lazy.as_slice(positions[once])), times[chosen & ~once]
