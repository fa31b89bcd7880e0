"""Scoring 50 members at 1.5° from Zarr files, beside WeatherBench-X.

Both sides open the same three stores and use every core. The peer computes ten scores of
the forecast; ours are those, and also the baselines' scores, the energy and Brier scores,
spectra and the scorecard.
"""

import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.race import Side, new_process, race
from neuralwx import open_dataset
from neuralwx.command import keep_freed_memory
from neuralwx.geometry.grids import Grid
from neuralwx.verification.scores import Verification, verify

LEAD = "prediction_timedelta"
_MEMBERS, _STARTS, _LEADS = 50, 4, 4
# The memory is measured with the starts repeated so many times.
_REPEATS = (2, 20)
_FIELDS = {
    "geopotential": (5e4, 500.0, "m**2 s**-2"),
    "2m_temperature": (280.0, 3.0, "K"),
}


def run(rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write(folder)
        peers = {}
        if importlib.util.find_spec("weatherbenchX"):
            peers["weatherbenchX"] = functools.partial(_theirs, folder)
        result = race(functools.partial(_ours, folder), peers, rounds, 1e-5)
        peaks = {}
        for repeats in _REPEATS:
            with new_process() as worker:
                peak = worker.submit(_peak_mib, folder, repeats).result()
            peaks[f"{repeats * _STARTS}_starts"] = peak
    return result | {"peak_mib": peaks}


def _write(folder: Path) -> None:
    """Random fields, with all members of a start and lead in one chunk."""
    random, grid = np.random.default_rng(0), Grid.named("240x121")
    times = pd.date_range(
        "2020-01-01", periods=_STARTS * _REPEATS[1] + _LEADS, freq="12h"
    )
    stores: dict[str, dict[str, Any]] = {
        "truth": {"time": times},
        "climatology": {"hour": [0, 12], "dayofyear": np.unique(times.day_of_year)},
        "forecast": {
            "time": times[:_STARTS],
            LEAD: times[1 : _LEADS + 1] - times[0],
            "number": np.arange(_MEMBERS),
        },
    }
    for offset, (store, axes) in enumerate(stores.items()):
        data = xr.Dataset()
        for name, (mean, scale, units) in _FIELDS.items():
            levels = {"level": [500, 850]} if name == "geopotential" else {}
            coords = axes | levels | grid.coords
            noise = random.standard_normal(list(map(len, coords.values())), np.float32)
            values = mean + scale * (noise + offset / 4)
            data[name] = xr.DataArray(values, coords, attrs={"units": units})
            data[name].encoding["chunks"] = [
                1 if axis in axes and axis != "number" else len(x)
                for axis, x in coords.items()
            ]
        data.to_zarr(folder / f"{store}.zarr", zarr_format=2)


def _verify(folder: Path, forecast: xr.Dataset | None = None) -> Verification:
    return verify(
        folder / "forecast.zarr" if forecast is None else forecast,
        folder / "truth.zarr",
        climatology=folder / "climatology.zarr",
    )


def _arrays(values: Mapping[str, xr.DataArray]) -> dict[str, np.ndarray]:
    """On the axes that both sides have, in one order."""
    return {
        name: x.drop_sel(region="extra-tropics", errors="ignore")
        .transpose(*sorted(map(str, x.dims)))
        .values
        for name, x in values.items()
    }


def _ours(folder: Path) -> Side:
    def outputs(result: Verification) -> dict[str, np.ndarray]:
        scores = result.scores.sel(source="forecast")
        values = {
            f"{metric}.{name}": scores[name].sel(metric=metric)
            for name in scores
            for metric in scores["metric"].values
        }
        ranks = result.rank_histograms.sel(source="forecast")
        return _arrays(values | {f"rank_histogram.{k}": x for k, x in ranks.items()})

    return Side(functools.partial(_verify, folder), outputs)


def _theirs(folder: Path) -> Side:
    from benchmarks import evaluate_peer as peer

    def call() -> dict[str, xr.DataArray]:
        # Without dask, which is no faster here.
        forecast, truth, climatology = (
            xr.open_zarr(folder / f"{name}.zarr", chunks=None)
            for name in ("forecast", "truth", "climatology")
        )
        return peer.evaluate(
            forecast,
            truth,
            peer.deterministic_metrics(climatology) | peer.ensemble_metrics(),
            threads=os.cpu_count() or 1,
        )

    return Side(lambda: _arrays(call()), dict)


def _peak_mib(folder: Path, repeats: int) -> int:
    """This process's peak resident memory, as the command would use it. Linux only."""
    keep_freed_memory()
    forecast = open_dataset(folder / "forecast.zarr")
    times = open_dataset(folder / "truth.zarr")["time"].values[: repeats * _STARTS]
    longer = forecast.isel(time=np.tile(np.arange(_STARTS), repeats))
    _verify(folder, longer.assign_coords(time=times))
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) // 1024
