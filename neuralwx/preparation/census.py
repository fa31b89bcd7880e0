"""Counts what is wrong with the data, and says in words what was understood."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr

from neuralwx.data.channels import levels_of
from neuralwx.data.coordinates import is_global
from neuralwx.data.times import HOUR, commonest_gap, format_duration, format_time
from neuralwx.geometry.grids import Grid
from neuralwx.preparation.plan import StorePlan


@dataclasses.dataclass(frozen=True)
class Census:
    """Faults in the chosen data, before any regridding.

    Attributes:
      missing: the number of times that the gaps would hold.
      repeated: times that the data holds more than once, and which are left out.
      blank: for each variable, times at which a whole map has no value, as where a chunk
        was never written.
      holed: its other times with more NaN or infinities than it has at best.
      masked: the share of its points that have no value even at best, such as land.
    """

    times: int
    gaps: int
    missing: int
    repeated: np.ndarray
    blank: dict[str, np.ndarray]
    holed: dict[str, np.ndarray]
    masked: dict[str, float]

    def __str__(self) -> str:
        def count(times: np.ndarray) -> str:
            first = f" (first {format_time(times[0])})" if len(times) else ""
            return f"{len(times)}{first}"

        def union(faults: dict[str, np.ndarray]) -> np.ndarray:
            return np.unique(np.concatenate([self.repeated[:0], *faults.values()]))

        lines = [
            f"Gaps: {self.gaps}"
            + (f" ({self.missing} times missing)" if self.gaps else ""),
            f"Repeated times, left out: {count(self.repeated)}",
        ]
        for title, faults in (
            ("Frames with a blank map or unwritten chunk", self.blank),
            ("Frames with some NaN", self.holed),
        ):
            lines.append(f"{title}: {len(union(faults))} of {self.times}")
            lines += [f"  {name}: {count(x)}" for name, x in faults.items() if len(x)]
        lines += [
            f"{name} is NaN at {share:.1%} of its points even in its fullest frame"
            for name, share in self.masked.items()
            if share
        ]
        return "\n".join(lines)


def count_values(field: xr.DataArray) -> np.ndarray:
    """For each time: the finite values in its emptiest map, in all, and its size."""
    counts = np.isfinite(field.values).sum((-2, -1))
    if "level" in field.dims:
        counts = counts[..., np.isin(field["level"].values, levels_of(field))]
    counts = np.moveaxis(counts, field.get_axis_num("time"), 0)
    counts = counts.reshape(len(counts), -1)
    size = np.full(len(counts), counts.shape[1] * field.shape[-2] * field.shape[-1])
    return np.stack([counts.min(1), counts.sum(1), size], 1)


def take_census(plan: StorePlan, blocks: Iterable[Mapping[str, np.ndarray]]) -> Census:
    """`blocks` hold `count_values` of each variable, in the order of time."""
    blocks = list(blocks)
    blank, holed, masked = {}, {}, {}
    for name in map(str, plan.data):
        least, total, size = np.concatenate([block[name] for block in blocks]).T
        blank[name] = plan.times[least == 0]
        holed[name] = plan.times[(least > 0) & (total < total.max())]
        masked[name] = float(1 - total.max() / size[0])
    times = np.union1d(plan.times, plan.repeated)
    lost = np.zeros(0, int)
    if gap := commonest_gap(times):
        # Rounded, since months differ in length.
        lost = np.maximum(np.rint(np.diff(times) / gap).astype(int) - 1, 0)
    return Census(
        len(plan.times),
        int((lost > 0).sum()),
        int(lost.sum()),
        plan.repeated,
        blank,
        holed,
        masked,
    )


def describe_plan(plan: StorePlan) -> str:
    data, times = plan.data, plan.times
    extent = "global" if is_global(data) else "regional"
    lines = [f"Grid: {Grid.of(data)}, {extent}"]
    if len(times):
        gap = commonest_gap(times)
        every = f", mostly {format_duration(gap)} apart" if gap else ""
        first, last = format_time(times[0]), format_time(times[-1])
        lines.append(f"Times: {len(times)}, from {first} to {last}{every}")
    if "level" in data.dims:
        lines.append(f"Levels: {_listed(data['level'].values)} hPa")
    if "prediction_timedelta" in data.dims:
        lines.append(f"Leads: {_listed(data['prediction_timedelta'].values / HOUR)} h")
    if "number" in data.dims:
        lines.append(f"Members: {data.sizes['number']}")
    lines.append("Variables:")
    for name, field in (item for each in (data, *plan.static) for item in each.items()):
        axes = ", ".join(map(str, field.dims[:-2])) or "static"
        if "level" in field.dims and len(levels_of(field)) < field.sizes["level"]:
            axes += f"; only at {_listed(levels_of(field))} hPa"
        lines.append(f"  {name} [{field.attrs.get('units', 'no units')}]: {axes}")
    lines.append("Conversions:" if plan.notes else "Conversions: none")
    return "\n".join(lines + [f"  {note}" for note in plan.notes])


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in values)
