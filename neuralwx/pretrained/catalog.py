"""Published weights by name: where their owners keep them, and under what licence."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.callbacks import TqdmCallback

from neuralwx.cache import cache_directory, storing
from neuralwx.data.paths import cause_of, check_reachable
from neuralwx.data.stores import storage_options
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Attributes:
    statistics: the addresses of its tables, or of its one JSON file.
    """

    weights: str
    statistics: tuple[str, ...]
    licence: str


_DEEPMIND = (
    "© Google DeepMind, CC BY 4.0 (https://creativecommons.org/licenses/by/4.0/)"
)
_GOOGLE = "© Google, CC BY-SA 4.0 (https://creativecommons.org/licenses/by-sa/4.0/)"
_TABLES = ("mean", "stddev", "diffs_stddev")
# WeatherNext 2's statistics are in no bucket, but with its code.
_CONFIGS = (
    "https://raw.githubusercontent.com/google-deepmind/graphcast/"
    "9c034db1ff412d5db6cbe6bb0c5c9afc5a267719/weathernext/weathernext2/configs"
)


def _with_tables(family: str, name: str, tables: tuple[str, ...] = _TABLES) -> Entry:
    folder = f"gs://dm_graphcast/{family}"
    statistics = tuple(f"{folder}/stats/{table}_by_level.nc" for table in tables)
    return Entry(f"{folder}/params/{name}.npz", statistics, _DEEPMIND)


def _graphcast(name: str, years: str, spacing: str, levels: int, rain: str) -> Entry:
    return _with_tables(
        "graphcast",
        f"{name} - {years} - resolution {spacing} - pressure levels {levels} - "
        f"mesh 2to{5 if spacing == '1.0' else 6} - precipitation {rain}",
    )


def _gencast(name: str) -> Entry:
    return _with_tables("gencast", f"GenCast {name}", (*_TABLES, "min"))


def _fgn(name: str, version: str) -> Entry:
    weights = f"gs://dm_graphcast/weathernext2/params/{name}_{version}.npz"
    return Entry(weights, (f"{_CONFIGS}/{name}.json",), _DEEPMIND)


def _neuralgcm(name: str) -> Entry:
    return Entry(f"gs://neuralgcm/models/v1/{name}_deg.pkl", (), _GOOGLE)


CATALOG = {
    "graphcast-0.25deg": _graphcast(
        "GraphCast", "ERA5 1979-2017", "0.25", 37, "input and output"
    ),
    "graphcast-operational": _graphcast(
        "GraphCast_operational", "ERA5-HRES 1979-2021", "0.25", 13, "output only"
    ),
    "graphcast-small": _graphcast(
        "GraphCast_small", "ERA5 1979-2015", "1.0", 13, "input and output"
    ),
    "gencast-0.25deg": _gencast("0p25deg <2019"),
    "gencast-operational": _gencast("0p25deg Operational <2022"),
    "gencast-1deg": _gencast("1p0deg <2019"),
    "gencast-mini": _gencast("1p0deg Mini <2019"),
    **{f"weathernext2-{n}": _fgn("WeatherNext2", f"<2025_model{n}") for n in "1234"},
    "weathernext-cyclones-mini": _fgn("WeatherNextCyclones_Mini", "<2024"),
    "neuralgcm-0.7deg": _neuralgcm("deterministic_0_7"),
    "neuralgcm-1.4deg": _neuralgcm("deterministic_1_4"),
    "neuralgcm-2.8deg": _neuralgcm("deterministic_2_8"),
    "neuralgcm-stochastic": _neuralgcm("stochastic_1_4"),
}


def fetch(name: str) -> tuple[Path, Path | None]:
    """The weights and their `stats`, in the cache. Each file is there whole or not at all.

    With $NEURALWX_MIRROR, they come from that folder or URL, under which each file lies
    at its address less the scheme.
    """
    entry, folder = CATALOG[name], _folder(name)
    paths = []
    for address in (entry.weights, *entry.statistics):
        paths.append(path := folder / address.rpartition("/")[2])
        if not path.exists():
            _download(name, address, path)
    weights, *statistics = paths
    return weights, folder if len(statistics) > 1 else next(iter(statistics), None)


def forget(name: str) -> None:
    shutil.rmtree(_folder(name), ignore_errors=True)


def _folder(name: str) -> Path:
    return cache_directory() / "published" / name


def _download(name: str, address: str, path: Path) -> None:
    mirror = os.environ.get("NEURALWX_MIRROR")
    source = (
        f"{mirror.rstrip('/')}/{address.partition('://')[2]}" if mirror else address
    )
    logger.info(f"Fetching {source}")
    try:
        filesystem, remote = fsspec.url_to_fs(source, **storage_options(source) or {})
    except (ImportError, UserError):
        raise UserError(
            f"Fetching {name} needs the gcs extra: pip install gcsfs. Or set "
            "NEURALWX_MIRROR to a local copy of the bucket."
        ) from None
    try:
        if "://" in source:
            check_reachable(source.rpartition("/")[0])
        looks = {"desc": name, "unit": "B", "unit_scale": True, "delay": 2}
        with (
            storing(path) as draft,
            TqdmCallback({**looks, "leave": False}) as progress,
        ):
            filesystem.get_file(remote, str(draft), callback=progress)
    except Exception as error:  # Those of gcsfs and aiohttp are no `OSError`.
        cause: Any = error.__cause__ if isinstance(error, UserError) else error
        reason = (
            "no such file" if isinstance(cause, FileNotFoundError) else cause_of(cause)
        )
        raise UserError(
            f"Cannot fetch {source} ({reason}). Check the network, or "
            "set NEURALWX_MIRROR to a local copy of the bucket."
        ) from error
