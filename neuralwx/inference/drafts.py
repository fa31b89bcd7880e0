"""A forecast on its way to a file. It has its name only once it is whole.

Until then it is in a hidden folder, with two records. One counts the trajectories that
are whole. The other has the model's state for those under way, as plain bytes.
"""

import contextlib
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from neuralwx import storage
from neuralwx.cache import storing
from neuralwx.data.paths import draft_of
from neuralwx.data.saving import check_output, publish
from neuralwx.data.writers.blank import Piece
from neuralwx.data.writers.files import WRITERS, Incomplete, writer_for
from neuralwx.errors import UserError
from neuralwx.inference.outputs import Output, Progress
from neuralwx.inference.stepper import StoredState

_FORMAT_VERSION = 1


def check_forecast_output(out: str | os.PathLike[str], overwrite: bool) -> None:
    check_output(out, overwrite, tuple(WRITERS))


class FileOutput(Output):
    """Args:
    identity: all that the values depend on, as JSON, by the names that messages use.
    """

    resumable = True

    def __init__(
        self,
        out: str | os.PathLike[str],
        overwrite: bool,
        blank: xr.Dataset,
        identity: Mapping[str, Any],
    ):
        check_forecast_output(out, overwrite)
        self._out, self._overwrite = out, overwrite
        self._identity = {"format": _FORMAT_VERSION, **identity}
        self._folder = draft_of(out, "forecast")
        self._whole = self._folder / "progress.json"
        self._midway = self._folder / "state.npz"
        self._writer = writer_for(self._folder / f"unfinished{Path(out).suffix}", blank)
        self._layout: list[int] = []
        self._earlier: dict[str, Any] | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._explained():
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(storage.locked(self._folder / "lock"))
                stack.callback(self._tidy)
                self._earlier = self._inspect()
            yield

    def begin(self, layout: Sequence[int]) -> tuple[Progress, StoredState | None]:
        self._layout = list(layout)
        with self._explained():
            if self._earlier is None:
                self._start_afresh()
                return Progress(), None
            record, state = self._read_midway() or (self._earlier, None)
            if state is None:  # Its mark will no longer hold.
                storage.remove(self._midway)
            self._writer.rewind(record["mark"])
        return Progress(**record["progress"]), state

    def write(self, pieces: Sequence[Piece]) -> None:
        with self._explained():
            self._writer.write(pieces)

    def record(self, progress: Progress, state: StoredState | None) -> None:
        with self._explained():
            record = {
                "identity": self._identity,
                "progress": progress._asdict(),
                "mark": self._writer.secure(),
                "layout": self._layout,
            }
            text = json.dumps(record).encode()
            if state is None:
                storage.write_atomically(self._whole, text)
                storage.remove(self._midway)
                return
            arrays = (leaf for member in state for leaf in member)
            with storing(self._midway) as path:
                np.savez(path, *arrays, record=np.frombuffer(text, np.uint8))

    def finish(self, attributes: Mapping[str, str]) -> None:
        with self._explained():
            self._writer.finish(attributes)
            publish(self._writer.path, self._out, self._overwrite)

    def _has_work(self) -> bool:
        """Whether the folder has anything that took time to compute, or might have."""
        if not (self._whole.exists() and self._writer.path.exists()):
            return False
        record = self._read_whole()
        return not record or record["progress"]["done"] or self._midway.exists()

    def _tidy(self) -> None:
        if not self._has_work():
            shutil.rmtree(self._folder, ignore_errors=True)

    def _inspect(self) -> dict[str, Any] | None:
        """The record of what can be taken up. Nothing is changed."""
        if not self._has_work():
            return None
        record = self._read_whole()
        stored = record.get("identity", {})
        differing = [k for k, x in self._identity.items() if stored.get(k) != x]
        if not differing:
            return record
        if self._overwrite:
            return None
        if not record:
            raise Incomplete
        raise UserError(
            f"{self._out} is half written by a forecast that differs in its "
            f"{differing[0]}. Repeat that command to finish it, or pass --overwrite."
        )

    def _start_afresh(self) -> None:
        storage.remove(self._whole)
        for path in self._folder.iterdir():
            if path.name != "lock":
                storage.remove(path)
        size, free = self._writer.blank.nbytes, shutil.disk_usage(self._folder).free
        if self._writer.least_share * size > free:
            raise UserError(
                f"{self._out} would hold {size / 1e9:.1f} GB, and its disk has "
                f"{free / 1e9:.1f} GB free. Choose fewer --variables or --levels, or "
                "another disk."
            )
        self._writer.create()
        self.record(Progress(), None)

    def _read_whole(self) -> dict[str, Any]:
        """Empty if it is damaged."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._whole.read_bytes())
            Progress(**record["progress"])
            return record
        return {}

    def _read_midway(self) -> tuple[dict[str, Any], StoredState] | None:
        """None if it is absent, damaged, outdated or from other devices."""
        assert self._earlier is not None
        with (
            contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.error),
            np.load(self._midway, allow_pickle=False) as file,
        ):
            record = json.loads(file["record"].tobytes())
            is_next = record["progress"]["done"] == self._earlier["progress"]["done"]
            if is_next and record["layout"] == self._layout:
                leaves = [file[f"arr_{i}"] for i in range(len(file) - 1)]
                each = len(leaves) // self._layout[0]
                return record, [leaves[i:][:each] for i in range(0, len(leaves), each)]
        return None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise UserError(
                f"Another forecast is writing {self._out}. Wait for it to end."
            ) from None
        except Incomplete:
            raise UserError(
                f"The half-written {self._out} has lost some of its files. Delete "
                f"{self._folder} to start again."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write {self._out}: {error.strerror or error}. Mend that, and "
                "run the same command again to go on."
            ) from error
