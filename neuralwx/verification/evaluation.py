"""Scoring a forecast into a folder: NetCDF, CSV and the report."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from neuralwx.data.opening import Paths
from neuralwx.errors import UserError
from neuralwx.verification.pairing import Forecasts
from neuralwx.verification.report import write_report
from neuralwx.verification.scores import verify
from neuralwx.verification.tables import write_csv, write_netcdf

_FILES = ("scores.nc", "scores.csv", "report.html")
_GROUPS = ("scorecard", "rank_histograms", "spectra")


def evaluate(
    forecast: Forecasts,
    truth: Paths,
    out: str | os.PathLike,
    *,
    overwrite: bool = False,
    **options: Any,
) -> xr.Dataset:
    """Writes scores.nc, scores.csv and report.html in `out`, and returns the scores.

    Other files there are left alone, and so are these three if scoring fails. The
    options are those of `verify`.
    """
    if "://" in os.fspath(out):
        raise UserError(f"Cannot write to the URL {out}. Give a local folder as --out.")
    out = Path(out).expanduser()
    try:
        _check_free(out, overwrite)
        nearest = next(x for x in (out, *out.absolute().parents) if x.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(out, error) from error

    verification = verify(forecast, truth, **options)
    groups = {name: getattr(verification, name) for name in _GROUPS}
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".unfinished-") as folder:
            netcdf, csv, report = (Path(folder, name) for name in _FILES)
            write_netcdf(netcdf, verification.scores, groups)
            write_csv(csv, verification.scores)
            write_report(report, verification, title=_title(forecast))
            for path in (netcdf, csv, report):
                path.replace(out / path.name)
    except OSError as error:
        raise _unwritable(out, error) from error
    return verification.scores


def name_forecasts(paths: Sequence[str], names: Sequence[str]) -> Forecasts:
    """Several are called after their files, or by whole paths if two would be alike."""
    if len(paths) == 1 and not names:
        return paths[0]
    stems = [Path(path).stem for path in paths]
    names = names or (stems if len(set(stems)) == len(stems) else paths)
    if len(names) != len(paths) or len(set(names)) < len(paths):
        raise UserError(
            f"There are {len(paths)} forecasts, with the names {', '.join(names)}. Give "
            "each a name of its own, as in --names=new,old."
        )
    return dict(zip(names, paths, strict=True))


def _title(forecast: Forecasts) -> str:
    if isinstance(forecast, str | os.PathLike):
        return f"Verification of {Path(forecast).name}"
    if isinstance(forecast, Mapping) and not isinstance(forecast, xr.Dataset):
        return f"Verification of {', '.join(map(str, forecast))}"
    return "Verification of a forecast"


def _unwritable(out: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write in {out}: {error.strerror}. Give another folder as --out."
    )


def _check_free(out: Path, overwrite: bool) -> None:
    for path in (out / name for name in _FILES):
        if os.path.isdir(path):
            raise UserError(f"{path} is a folder. Move it, or give another --out.")
        if os.path.lexists(path) and not overwrite:
            raise UserError(f"{path} exists. Give another --out, or add --overwrite.")
