"""DeepMind's trajectories: TFRecord files of `SequenceExample`s, read without TensorFlow."""

import functools
import itertools
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from neuralwx import UserError

logger = logging.getLogger("neuralwx.particles")

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that
_FOOTER = struct.Struct("<I")  # the payload's checksum


def is_header(head: bytes) -> bool:
    """Whether a record starts with these bytes."""
    return len(head) >= _HEADER.size and (
        _HEADER.unpack_from(head)[1] == _checksum(head[:8])
    )


def read_trajectories(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The name, positions and types of each. The positions are a view of the file."""
    file, has_context = np.memmap(path, mode="r"), False
    for name, start, payload in _records(file, path):
        try:
            example = _parse(payload)
            context, lists = _named(example.first[0]), _named(example.second[0])
            types = np.frombuffer(_bytes(context[b"particle_type"]), "<i8")
            listed = lists[b"position"]
            frames = [_bytes(feature) for feature in _parse(listed).first]
            # Frames of one size are evenly spaced, and each ends its entry in the list.
            size, spacing = len(frames[0]), len(listed) // len(frames)
            first = start + payload.index(listed) + spacing - size
            rows = np.ndarray((len(frames), size), np.uint8, file, first, (spacing, 1))
            if any(x.tobytes() != y for x, y in zip(rows, frames, strict=True)):
                raise ValueError
            positions = rows.view("<f4").reshape(len(frames), len(types), -1)
        except (message.DecodeError, LookupError, ValueError):
            raise UserError(
                f"{name} is not a trajectory: it needs particle_type as raw int64, and a "
                "list position with each frame as raw float32."
            ) from None
        has_context |= b"step_context" in lists
        yield name, positions, types
    if has_context:
        logger.warning(f"{path} has a step_context, which the network is not given.")


def _records(file: np.ndarray, path: Path) -> Iterator[tuple[str, int, bytes]]:
    """The name of each record, where its payload starts, and the payload."""
    place = 0
    for number in itertools.count(1):
        if place == len(file):
            return
        name, start = f"{path} (record {number})", place + _HEADER.size
        damaged = UserError(f"{name} fails its checksum. Copy the file again.")
        cut_short = UserError(f"{name} is cut short. Copy the file again.")
        if start > len(file):
            raise cut_short
        if not is_header(header := file[place:start].tobytes()):
            raise damaged
        end = start + _HEADER.unpack(header)[0]
        if (place := end + _FOOTER.size) > len(file):
            raise cut_short
        payload = file[start:end].tobytes()
        if _FOOTER.pack(_checksum(payload)) != file[end:place].tobytes():
            raise damaged
        yield name, start, payload


def _checksum(content: bytes) -> int:
    """CRC-32C, rotated and offset as the format has it."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _named(features: bytes) -> dict[bytes, bytes]:
    entries = map(_parse, _parse(features).first)
    return {entry.first[0]: entry.second[0] for entry in entries}


def _bytes(feature: bytes) -> bytes:
    return b"".join(_parse(_parse(feature).first[0]).first)


def _parse(content: bytes) -> Any:
    return _message_class().FromString(content)


@functools.cache
def _message_class() -> Any:
    """All that is needed lies in fields 1 and 2 of nested messages, so one class serves."""
    schema = descriptor_pb2.FileDescriptorProto(name="particles.proto", syntax="proto3")
    fields = schema.message_type.add(name="Fields").field
    for number, name in enumerate(("first", "second"), 1):
        fields.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    return message_factory.GetMessages([schema])["Fields"]
