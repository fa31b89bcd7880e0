"""Lists the fields in a GRIB file and decodes them, with ecCodes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import eccodes
import numpy as np

from neuralwx.cache import cache_directory, storing
from neuralwx.data.paths import fingerprint
from neuralwx.errors import UserError

REGULAR_GRIDS = ("regular_ll", "regular_gg")
# Begins the local section of our own forecasts. Their attributes follow, as JSON.
PROVENANCE = b"neuralwx 1 "

# Files with more fields than this have their list kept in the cache.
_WORTH_KEEPING = 200
_INDEX_VERSION = 2
# Stands for missing values while they are decoded. ecCodes' own 9999 is a valid height.
_MISSING = float(np.finfo(np.float32).max)
_REANALYSES = ("ea", "e5", "ei", "l5")


class Message(NamedTuple):
    """A field's description, and the (offset, length) of each stretch of its bytes."""

    name: str
    units: str
    level_type: str
    level: float
    start: str  # ISO 8601
    lead: int  # seconds, to the end of any accumulation
    span: int  # seconds that it is summed or averaged over
    process: str  # such as "instant" or "accum"
    member: int
    reanalysis: bool
    grid_type: str
    grid: str  # a digest of its definition
    stretches: list[list[int]]
    path: str


def list_messages(path: str, source: str) -> list[Message]:
    """Reads headers only. Nothing is written beside the file."""
    path = os.path.abspath(path)
    key = f"{_INDEX_VERSION} {eccodes.codes_get_api_version()} {fingerprint(path)}"
    index = (
        cache_directory() / "grib" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    )
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [
            Message(*row)._replace(path=path) for row in json.loads(index.read_bytes())
        ]
    try:
        messages = list(_scan(path))
    except eccodes.PrematureEndOfFileError as error:
        raise UserError(
            f"{source} is GRIB that is cut short; download it again."
        ) from error
    if not messages:
        raise UserError(f"{source} holds no whole GRIB message; download it again.")
    if len(messages) > _WORTH_KEEPING:
        with contextlib.suppress(OSError), storing(index) as draft:
            draft.write_text(json.dumps(messages))
    return messages


def read_grid(message: Message) -> dict[str, np.ndarray]:
    """The latitudes and longitudes of the rows and columns that `read_map` gives."""
    with _handle(message.path, message.stretches) as handle:
        rows, columns = (
            _as_map(handle, eccodes.codes_get_array(handle, key), alternating=False)
            for key in ("latitudes", "longitudes")
        )
        longitudes = columns[0].copy()
        # GRIB 1 rounds the ends to thousandths of a degree.
        spacing = 360 / len(longitudes)
        even = longitudes[0] + spacing * np.arange(len(longitudes))
        exact = np.allclose(longitudes, even, rtol=0, atol=2e-3)
        return {
            "latitude": rows[:, 0].copy(),
            "longitude": even if exact else longitudes,
        }


def read_attributes(message: Message) -> dict:
    """Those of a forecast of our own, and none of any other."""
    with open(message.path, "rb") as file:
        file.seek(message.stretches[0][0] + 16)
        file.seek(int.from_bytes(file.read(4)) - 4, os.SEEK_CUR)
        size = int.from_bytes(file.read(4))
        if file.read(1 + len(PROVENANCE)) != b"\2" + PROVENANCE:
            return {}
        return json.loads(file.read(size - 5 - len(PROVENANCE)))


def read_map(message: Message) -> np.ndarray:
    try:
        with _handle(message.path, message.stretches) as handle:
            eccodes.codes_set(handle, "missingValue", _MISSING)
            values = eccodes.codes_get_values(handle)
            values[values == _MISSING] = np.nan
            alternating = bool(_get(handle, "alternativeRowScanning", 0))
            return _as_map(handle, values.astype(np.float32), alternating)
    except eccodes.GribInternalError as error:
        raise OSError(f"{message.path}: {error}") from error


def _as_map(handle: int, values: np.ndarray, alternating: bool) -> np.ndarray:
    rows, columns = (eccodes.codes_get_long(handle, key) for key in ("Nj", "Ni"))
    by_column = _get(handle, "jPointsAreConsecutive", 0)
    lines = values.reshape((columns, rows) if by_column else (rows, columns))
    if alternating:
        lines[1::2] = lines[1::2, ::-1]
    return lines.T if by_column else lines


def _scan(path: str) -> Iterator[Message]:
    with open(path, "rb") as file, open(path, "rb", buffering=0) as raw:
        while (handle := eccodes.codes_grib_new_from_file(file, True)) is not None:
            try:
                offset = int(eccodes.codes_get(handle, "offset"))
                if eccodes.codes_get_long(handle, "edition") == 1:
                    fields = [[[offset, eccodes.codes_get_long(handle, "totalLength")]]]
                else:
                    fields = _fields_of(raw, offset)
                if len(fields) == 1:
                    yield _describe(handle, fields[0], path)
                    continue
            finally:
                eccodes.codes_release(handle)
            for stretches in fields:
                with _handle(path, stretches) as single:
                    yield _describe(single, stretches, path)


def _fields_of(file: BinaryIO, offset: int) -> list[list[list[int]]]:
    """The stretches of each field in a GRIB 2 message: NCEP packs u and v in one.

    ecCodes reads all but the first only in a mode that is global to the process.
    """
    file.seek(offset + 8)
    length = int.from_bytes(file.read(8))
    end, position = offset + length - 4, offset + 16
    sections, bitmap, fields = {0: [offset, 16]}, None, []
    while position < end:
        file.seek(position)
        head = file.read(6)
        size, number = int.from_bytes(head[:4]), head[4]
        if size < 5:
            raise ValueError(f"the message at byte {offset} is damaged")
        sections[number] = [position, size]
        if number == 6 and head[5] == 0:
            bitmap = sections[6]
        elif number == 6 and head[5] == 254 and bitmap:  # "As before".
            sections[6] = bitmap
        elif number == 7:
            fields.append([*(sections[n] for n in sorted(sections)), [end, 4]])
        position += size
    return fields if len(fields) > 1 else [[[offset, length]]]


@contextlib.contextmanager
def _handle(path: str, stretches: list[list[int]]) -> Iterator[int]:
    pieces = []
    with open(path, "rb") as file:
        for offset, length in stretches:
            file.seek(offset)
            pieces.append(file.read(length))
    if not (pieces[0].startswith(b"GRIB") and pieces[-1].endswith(b"7777")):
        raise OSError(f"{path} has no whole message at byte {stretches[0][0]}")
    if len(pieces) > 1:
        pieces[0] = pieces[0][:8] + sum(map(len, pieces)).to_bytes(8)
    handle = eccodes.codes_new_from_message(b"".join(pieces))
    try:
        yield handle
    finally:
        eccodes.codes_release(handle)


def _describe(handle: int, stretches: list[list[int]], path: str) -> Message:
    def text(key: str) -> str:
        return eccodes.codes_get_string(handle, key)

    date, clock = (eccodes.codes_get_long(handle, x) for x in ("dataDate", "dataTime"))
    start = f"{date // 10000:04}-{date // 100 % 100:02}-{date % 100:02}"
    eccodes.codes_set(handle, "stepUnits", "s")
    first, last = (eccodes.codes_get_long(handle, x) for x in ("startStep", "endStep"))
    name = text("cfVarName")
    return Message(
        name=text("shortName") if name == "unknown" else name,
        units=text("units"),
        level_type=text("typeOfLevel"),
        level=_level(handle, text("typeOfLevel")),
        start=f"{start}T{clock // 100:02}:{clock % 100:02}",
        lead=last,
        span=last - first,
        process=text("stepType"),
        member=_get(handle, "number", 0),
        reanalysis=bool(eccodes.codes_is_defined(handle, "marsClass"))
        and text("marsClass") in _REANALYSES,
        grid_type=text("gridType"),
        grid=text("md5GridSection"),
        stretches=stretches,
        path=path,
    )


def _level(handle: int, kind: str) -> float:
    """ecCodes' own `level` drops the fraction of a hectopascal that GRIB 2 can hold."""
    if kind != "isobaricInhPa" or _get(handle, "edition", 1) == 1:
        return eccodes.codes_get_double(handle, "level")
    pascals = _get(handle, "scaledValueOfFirstFixedSurface", 0)
    return pascals / 10 ** (2 + _get(handle, "scaleFactorOfFirstFixedSurface", 0))


def _get(handle: int, key: str, default: int) -> int:
    defined = eccodes.codes_is_defined(handle, key)
    return eccodes.codes_get_long(handle, key) if defined else default
