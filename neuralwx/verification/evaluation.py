"""Scoring a forecast into a folder: NetCDF, CSV and the report."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import xarray as xr

from neuralwx.data.opening import Paths
from neuralwx.errors import UserError
from neuralwx.verification.pairing import pair
from neuralwx.verification.report import write_report
from neuralwx.verification.scores import score_pairing
from neuralwx.verification.tables import write_csv, write_netcdf

_FILES = ("scores.nc", "scores.csv", "report.html")


def evaluate(
    forecast: Paths,
    truth: Paths,
    out: str | os.PathLike,
    *,
    overwrite: bool = False,
    rename: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Writes scores.nc, scores.csv and report.html in `out`, and returns the scores.

    Other files there are left alone, and so are these three if scoring fails.
    """
    out = Path(out).expanduser()
    _check_free(out, overwrite)
    pairing = pair(forecast, truth, rename)
    named = isinstance(forecast, str | os.PathLike)
    title = f"Verification of {Path(str(forecast)).name if named else 'a forecast'}"
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=out, prefix=".unfinished-")
    except OSError as error:
        raise UserError(
            f"Cannot write in {out}: {error.strerror}. Give another folder as --out."
        ) from error
    with staging as folder:
        netcdf, csv, report = (Path(folder, name) for name in _FILES)
        scores = score_pairing(pairing)
        write_netcdf(netcdf, scores)
        write_csv(csv, scores)
        write_report(report, scores, pairing.forecast, pairing.truth, title=title)
        for path in (netcdf, csv, report):
            path.replace(out / path.name)
    return scores


def _check_free(out: Path, overwrite: bool) -> None:
    for path in (out / name for name in _FILES):
        if os.path.isdir(path):
            raise UserError(f"{path} is a folder. Move it, or give another --out.")
        if os.path.lexists(path) and not overwrite:
            raise UserError(f"{path} exists. Give another --out, or add --overwrite.")
