"""Adds up one variable's statistics over all cases, reading while threads compute."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import xarray as xr
from jaxtyping import Float

from neuralwx.verification.bootstrap import batch_of_each_start
from neuralwx.verification.climatology import Sample
from neuralwx.verification.given_climatology import GivenClimatology
from neuralwx.verification.pairing import Pairing
from neuralwx.verification.reading import (
    Reader,
    TruthReader,
    level_blocks,
    time_blocks,
)
from neuralwx.verification.statistics import Case, Statistics, Sums

Climatology = Sample | GivenClimatology

# Each thread holds a block of the forecast, and beyond a few they wait for the reads.
_THREADS = min(os.cpu_count() or 1, 4)

# A start, and its cases at some leads.
_Block = tuple[int, dict[int, Case]]


@dataclasses.dataclass
class Totals:
    """Sums over starts. The statistics are kept apart in batches of consecutive starts."""

    statistics: dict[str, Float[np.ndarray, "batch source region level lead"]]
    ranks: Float[np.ndarray, "forecast region level lead rank"]
    spectra: Float[np.ndarray, "forecast+1 level lead wavenumber"]
    spectra_counts: Float[np.ndarray, "level lead 1"]


def add_up(
    pairing: Pairing,
    name: str,
    statistics: Statistics,
    climatology: Climatology | None,
    advance: Callable[[int], object],
) -> Totals:
    """`advance` is told of each number of fields that is done."""
    batches = batch_of_each_start(pairing.cases)
    forecasts, regions = len(pairing.forecasts), len(statistics.regions.names)
    shape = (pairing.first[name].sizes.get("level", 1), len(pairing.leads))
    totals = Totals(
        {},
        np.zeros((forecasts, regions, *shape, statistics.members + 1)),
        np.zeros((forecasts + 1, *shape, statistics.spectrum.size)),
        np.zeros((*shape, 1)),
    )

    def compute(cases: dict[int, Case], first_level: int) -> dict[tuple, Sums]:
        # A forecast that has blown up is scored as infinite or NaN, without warnings.
        with np.errstate(all="ignore"):
            return {
                (first_level + level, lead): statistics(case, level)
                for lead, case in cases.items()
                for level in range(len(case.truth))
            }

    def add(start: int, job: Future) -> None:
        for (level, lead), sums in job.result().items():
            for key, values in sums.statistics.items():
                if key not in totals.statistics:
                    size = (batches.max() + 1, *values.shape, *shape)
                    totals.statistics[key] = np.zeros(size)
                totals.statistics[key][batches[start], ..., level, lead] += values
            totals.ranks[:, :, level, lead] += sums.ranks
            if np.isfinite(sums.spectra[-1]).all():
                totals.spectra[:, level, lead] += sums.spectra
                totals.spectra_counts[level, lead] += 1
        advance(len(job.result()))

    held = math.prod(pairing.grid.shape) * (
        climatology.fields_held if climatology else 1
    )
    # Results are added in order, so that they do not depend on the threads' timing.
    pending: collections.deque[tuple[int, Future]] = collections.deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for levels in level_blocks(shape[0], _values_per_level(pairing), held):
            for start, cases in _blocks(pairing, name, levels, climatology):
                pending.append((start, threads.submit(compute, cases, levels.start)))
                if len(pending) > _THREADS:
                    add(*pending.popleft())
        while pending:
            add(*pending.popleft())
    return totals


def _values_per_level(pairing: Pairing) -> int:
    """In one case. The truth, the baselines and their sums count as a few members."""
    own = sum(
        members * data.sizes["latitude"] * data.sizes["longitude"]
        for members, data in zip(
            pairing.members.values(), pairing.forecasts.values(), strict=True
        )
    )
    return own + 7 * math.prod(pairing.grid.shape)


def _blocks(
    pairing: Pairing,
    name: str,
    levels: slice,
    climatology: Climatology | None,
) -> Iterator[_Block]:
    def part(data: xr.Dataset) -> xr.DataArray:
        return data[name].isel(level=levels, missing_dims="ignore")

    forecasts = [
        Reader(part(data), pairing.grid) for data in pairing.forecasts.values()
    ]
    truth = TruthReader(part(pairing.truth), pairing.grid)
    mean, rain = climatology.normals(name, truth) if climatology else (None, None)
    values_per_lead = _values_per_level(pairing) * truth.shape[0]
    for start in np.flatnonzero(pairing.cases.any(axis=1)).tolist():
        leads = np.flatnonzero(pairing.cases[start])
        times = pairing.starts[start] + pairing.leads[leads]
        if pairing.has_persistence:
            observed = truth.follow(times.insert(0, pairing.starts[start]))
            initial = next(observed)
        else:
            observed, initial = truth.follow(times), None
        for block in time_blocks(len(leads), values_per_lead):
            read = [x.members(start, leads[block]) for x in forecasts]
            yield (
                start,
                {
                    lead: Case(
                        members,
                        next(observed),
                        initial,
                        mean(time) if mean else None,
                        rain(time) if rain else None,
                    )
                    for lead, time, *members in zip(
                        leads[block], times[block], *read, strict=True
                    )
                },
            )
