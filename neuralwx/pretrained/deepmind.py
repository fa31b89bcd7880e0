"""What the checkpoints of GraphCast, GenCast and FGN share: the file, task and statistics."""

import dataclasses
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel, ordered
from neuralwx.data.names import QUANTITIES
from neuralwx.data.task import Moments, Task
from neuralwx.data.times import parse_duration
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.graph_model import GraphOptions
from neuralwx.models.normalization import fill_name

TABLES = ("mean_by_level", "stddev_by_level", "diffs_stddev_by_level")

# Only GraphCast's files give their spacing. These are the others', by mesh and width.
_SPACINGS = {(4, 512): 1.0, (5, 512): 1.0, (6, 512): 0.25, (6, 768): 0.25}
_STAND_IN_SPACING = 10.0

Arrays = Mapping[str, np.ndarray]


class Published(NamedTuple):
    """A file has no grid and no static fields. The task's are stand-ins until data is given.

    Attributes:
      spacing: of the grid that it was trained on, in degrees; 0 takes any.
    """

    blueprint: Blueprint
    weights: dict[str, np.ndarray]
    spacing: float


class Table(NamedTuple):
    """A statistic of each variable, and where it was read from."""

    values: xr.Dataset
    source: str

    def __call__(self, channel: Channel) -> float:
        try:
            values = self.values[channel.variable]
            return float(
                values if channel.level is None else values.sel(level=channel.level)
            )
        except KeyError:
            raise UserError(
                f"{self.source} has no {channel}. Use this model's own statistics."
            ) from None


def read_arrays(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole .npz file of plain arrays.") from error


def listed(arrays: Arrays, name: str) -> list[Any]:
    """A stored sequence, whose items have the keys `name:0`, `name:1` and so on."""
    count = sum(key.startswith(f"{name}:") for key in arrays)
    return [arrays[f"{name}:{index}"].item() for index in range(count)]


def stored_task(arrays: Arrays) -> dict[str, Any]:
    lists = (
        "input_variables",
        "target_variables",
        "forcing_variables",
        "pressure_levels",
    )
    return {name: listed(arrays, f"task_config:{name}") for name in lists} | {
        "input_duration": str(arrays["task_config:input_duration"])
    }


def usual_spacing(options: GraphOptions) -> float:
    return _SPACINGS.get((options.mesh_refinements, options.width), 0.0)


def read_tables(
    weights: Path, stats: Path | None, names: Collection[str]
) -> list[Table]:
    # DeepMind's bucket has the folders params and stats side by side.
    nearby = [weights.parent / "stats", weights.absolute().parent.parent / "stats"]
    for folder in [stats] if stats else nearby:
        paths = [folder / f"{name}.nc" for name in names]
        if all(path.is_file() for path in paths):
            try:
                return [
                    Table(xr.load_dataset(x, engine="netcdf4"), str(x)) for x in paths
                ]
            except (OSError, ValueError) as error:
                raise UserError(
                    f"Cannot read the statistics in {folder}: {error}."
                ) from error
    absent = [path.name for path in paths if not path.is_file()]
    problem = (
        f"{stats} has no {absent[0]}"
        if stats
        else f"{weights.name} needs its statistics"
    )
    raise UserError(
        f"{problem}. Give the folder that holds "
        f"{', '.join(f'{name}.nc' for name in names)} as --stats (in training, --config.init_stats)."
    )


def create_task(
    stored: Mapping[str, Any], step: np.timedelta64, tables: list[Table], spacing: float
) -> Task:
    """From the fields of DeepMind's `TaskConfig`, and the three `TABLES`."""

    def channels(names: set[str]) -> tuple[Channel, ...]:
        means = tables[0].values
        return ordered(
            Channel(name, level)
            for name in names
            for level in (
                levels if name in means and "level" in means[name].dims else [None]
            )
        )

    def moments(channel: Channel) -> Moments:
        # Only fields that are both read and predicted have differences.
        is_stepped = channel.variable in inputs & targets
        return Moments(
            mean(channel), std(channel), differences(channel) if is_stepped else 0.0
        )

    inputs, targets, forcings = (
        set(stored[f"{kind}_variables"]) for kind in ("input", "target", "forcing")
    )
    mean, std, differences = tables
    levels = [float(level) for level in stored["pressure_levels"]]
    spacing = spacing or _STAND_IN_SPACING
    grid = Grid.equiangular(round(360 / spacing), round(180 / spacing) + 1)
    return Task(
        grid=grid,
        step=step,
        input_frames=int(
            parse_duration(stored["input_duration"], "input_duration") // step
        ),
        channels=channels(targets),
        forcings=tuple(sorted(forcings)),
        statistics={c: moments(c) for c in channels(inputs | targets | forcings)},
        static={
            c: np.full(grid.shape, np.nan)
            for c in channels(inputs - targets - forcings)
        },
        output_only=tuple(sorted(targets - inputs)),
        units={
            name: units
            for name in targets & QUANTITIES.keys()
            if (units := QUANTITIES[name].units)
        },
    )


def filling(task: Task, channel: Channel, table: Table) -> Task:
    """The task in which that input may have NaN, which is read as the table's value."""
    return dataclasses.replace(
        task,
        patchy=(*task.patchy, channel.variable),
        constants={**task.constants, fill_name(channel): np.array(table(channel))},
    )
