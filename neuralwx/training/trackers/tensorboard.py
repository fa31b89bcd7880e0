"""Event files for TensorBoard, written like the run's other files, so also to a bucket."""

import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from neuralwx.storage import Location, append
from neuralwx.training.run_folder import TENSORBOARD
from neuralwx.training.trackers.tracking import BINS, Kind

# In a bucket, to append is to write the whole file again.
_FILE_BYTES = 2**20


class TensorBoard:
    def __init__(self, run: Location):
        self._folder = run / TENSORBOARD
        self._file: Location | None = None
        self._size = 0
        self._pending: list[Event] = []

    def go_to(self, step: int) -> bool:
        is_new = not any(self._folder.glob("*tfevents*"))
        # TensorBoard forgets the steps from that of a START on.
        start = SessionLog(status=SessionLog.START)
        self._pending = [Event(step=0 if is_new else step + 1, session_log=start)]
        return is_new

    def write(
        self, step: int, kind: Kind, group: str, values: Mapping[str, Any]
    ) -> None:
        entries = [_entry(kind, f"{group}/{name}", x) for name, x in values.items()]
        events = [*self._pending, Event(step=step, summary=Summary(value=entries))]
        # A write that fails may leave half a record, after which nothing can be read.
        file, self._file = self._file, None
        if file is None or self._size > _FILE_BYTES:
            self._folder.mkdir(exist_ok=True)
            file = self._folder / f"events.out.tfevents.{time.time():.6f}"
            events, self._size = [Event(file_version="brain.Event:2"), *events], 0
        content = b"".join(map(_record, events))
        append(file, content)
        self._file, self._size, self._pending = file, self._size + len(content), []

    def close(self) -> None:
        """Nothing is held back."""


def _entry(kind: Kind, tag: str, value: Any) -> Any:
    if kind == "scalar":
        return Summary.Value(tag=tag, simple_value=value)
    if kind == "image":
        return Summary.Value(tag=tag, image=summary.make_image(value))
    histogram = summary.make_histogram(np.asarray(value, float), BINS)
    return Summary.Value(tag=tag, histo=histogram)


def _record(event: Any) -> bytes:
    """A TFRecord: the length and then the content, each with its checksum."""
    event.wall_time = time.time()
    content = event.SerializeToString()
    parts = struct.pack("<Q", len(content)), content
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
