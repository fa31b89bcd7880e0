"""The statistics of a training period, pooled from those that `prepare` stored."""

import logging
import zipfile
from pathlib import Path

import numpy as np
import xarray as xr

from neuralwx.data.frames import Frames
from neuralwx.data.moments import MapSums, pair_moments, pair_starts, pool
from neuralwx.data.paths import digest
from neuralwx.data.statistics import Statistics, summarize
from neuralwx.data.statistics_files import FOLDER, Manifest, block_path
from neuralwx.data.times import format_duration
from neuralwx.geometry.grids import Grid

logger = logging.getLogger(__name__)


class _Inapplicable(Exception):
    """Says why."""


def stored_statistics(
    data: xr.Dataset, frames: Frames, times: np.ndarray, step: np.timedelta64
) -> Statistics | None:
    """What `compute_statistics` gives from every pair of frames among `times`.

    Args:
        data: as `open_dataset` gave it.
        frames: of that data. A few are read, at the ends of the period.

    Returns:
        None if the data is not one prepared local store, has changed since it was
        prepared, or was measured on another grid, step or channels.
    """
    stores = [Path(x) for x in data.encoding.get("prepared", []) if "://" not in x]
    if len(stores) != 1:
        return None
    try:
        manifest = Manifest.load(stores[0])
        _check(stores[0], manifest, data, frames, step)
        moments, maps = _pooled(
            stores[0], manifest, frames, pair_starts(times, step), step
        )
    except _Inapplicable as reason:
        logger.info(f"Not using the statistics in {stores[0]}: {reason}.")
        return None
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        logger.info(f"Not using the statistics in {stores[0]}: they cannot be read.")
        return None
    return summarize(frames.channels, moments, maps.means)


def _check(
    store: Path,
    manifest: Manifest,
    data: xr.Dataset,
    frames: Frames,
    step: np.timedelta64,
) -> None:
    if step != (stored := np.timedelta64(manifest.step_seconds, "s")):
        raise _Inapplicable(f"they are for a step of {format_duration(stored)}")
    if not Grid.of(data).matches(frames.grid):
        raise _Inapplicable("they are for another grid")
    for channel in frames.channels:
        if channel.level not in manifest.levels.get(channel.variable, []):
            raise _Inapplicable(f"they lack {channel}")
    unused = manifest.levels.keys() - {channel.variable for channel in frames.channels}
    for name, expected in manifest.digests.items():
        if name not in unused and digest(store / name) != expected:
            raise _Inapplicable(f"the files of {name} have changed")


def _pooled(
    store: Path,
    manifest: Manifest,
    frames: Frames,
    firsts: np.ndarray,
    step: np.timedelta64,
) -> tuple[np.ndarray, MapSums]:
    rows = [manifest.levels[c.variable].index(c.level) for c in frames.channels]

    def channels(block: np.lib.npyio.NpzFile, kind: str, axis: int) -> np.ndarray:
        names = [channel.variable for channel in frames.channels]
        arrays = {name: block[f"{kind} {name}"] for name in set(names)}
        picked = zip(names, rows, strict=True)
        return np.stack([arrays[name].take(row, axis) for name, row in picked], axis)

    total = np.zeros((2, 3, len(rows)))
    maps = MapSums((len(rows), *frames.grid.shape))
    found, loose, longest = 0, [], 0
    for index in range(manifest.blocks):
        with np.load(block_path(store / FOLDER, index), allow_pickle=False) as block:
            own = block["firsts"]
            inside = np.isin(own, firsts)
            if not inside.any():
                continue
            moments = channels(block, "moments", -1)[inside]
            if not found:
                _compare(frames, own[inside], step, moments)
            total = pool(np.concatenate([total[np.newaxis], moments]))
            found, longest = found + inside.sum(), max(longest, len(own))
            if inside.all():
                maps.totals += channels(block, "totals", 0)
                maps.counts += channels(block, "counts", 0)
            else:
                loose.extend(own[inside])
    if not found or found != len(firsts):
        raise _Inapplicable("they are for other times")
    if len(loose) > 4 * longest:
        raise _Inapplicable("the times are too scattered")
    for time in loose:
        maps.add(frames[np.array([time])][0])
    return total, maps


def _compare(
    frames: Frames, firsts: np.ndarray, step: np.timedelta64, moments: np.ndarray
) -> None:
    """Finds what the files cannot show: renaming, or arithmetic after opening."""
    measured = pair_moments(*frames[np.array([firsts[-1], firsts[-1] + step])])
    if not np.allclose(measured, moments[-1], rtol=1e-9, atol=0):
        raise _Inapplicable("the data differs from what was measured")
