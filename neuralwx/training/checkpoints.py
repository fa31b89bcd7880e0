"""The checkpoints of a run: the two latest, the best and a lookback buffer.

One process reads and writes them, as whole arrays, so they depend on no mesh. A step's
folder holds an Orbax checkpoint of each part of the state, and a record. The record is
written last and deleted first, so a folder that has one is whole.
"""

import asyncio
import functools
import json
import logging
import math
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from neuralwx import storage
from neuralwx.errors import UserError
from neuralwx.training.run_folder import CHECKPOINTS, RECORD, saved_steps
from neuralwx.training.state import TrainState, Weights, first_difference

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


class Damaged(UserError):
    """A checkpoint that cannot be read, or is not as it was written."""


class Checkpoints:
    """Args:
    buffer_size: how many lookback checkpoints a save leaves.
    """

    def __init__(self, run: storage.Location, buffer_size: int = 1):
        self._run, self._buffer_size = run, buffer_size
        self._records = {step: self._read_record(step) for step in saved_steps(run)}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def steps(self) -> list[int]:
        return sorted(self._records)

    @property
    def lookback_steps(self) -> list[int]:
        return [step for step in self.steps if self._records[step].get("lookback")]

    def best_step(self, until: float = math.inf) -> int | None:
        """The earliest with the lowest score."""
        scored = [
            (record["score"], step)
            for step, record in self._records.items()
            if record.get("score") is not None and step <= until
        ]
        return min(scored)[1] if scored else None

    def save(
        self, step: int, state: TrainState, progress: dict[str, Any], *, lookback: bool
    ) -> None:
        """Returns once the state is on this host; the writing goes on behind."""
        self.wait()
        self._records[step] = {"lookback": lookback, **progress}
        # The best is kept as it would be after a return to each of the others.
        kept = {*self.lookback_steps[-self._buffer_size :], *self.steps[-2:]}
        dropped = set(self.steps) - kept - set(map(self.best_step, kept))
        dropped = {each for each in dropped if self._records[each]}  # Not those unread.
        for each in dropped:
            del self._records[each]
        # On CPU these are views. JAX copies a buffer that has one, rather than donate it.
        items = jax.device_get({k: named_leaves(x) for k, x in state._asdict().items()})
        self._writing = self._writer.submit(self._write, step, items, dropped)

    def set_score(self, step: int, score: float) -> None:
        """Of a step that has been saved, once its evaluation is over."""
        self.wait()
        self._records[step]["score"] = score if math.isfinite(score) else None
        self._write_record(step)

    def wait(self, block: bool = True) -> None:
        """Raises what the last save met."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def progress(self, step: int) -> dict[str, Any]:
        return self._records[step]

    def latest_whole(self, until: float = math.inf) -> tuple[int, dict[str, Arrays]]:
        """The latest step up to `until` that is whole, or else the next, and its parts.

        The damaged ones that were met are set aside.
        """
        order = [x for x in reversed(self.steps) if x <= until]
        order += [x for x in self.steps if x > until]
        for step in order:
            try:
                items = {item: self.read(step, item) for item in TrainState._fields}
                break
            except Damaged:
                continue
        else:
            raise UserError(
                f"Every checkpoint in {self._run} is damaged. Restore them from a copy, "
                "or start afresh with --overwrite."
            )
        for later in order[: order.index(step)]:
            name = f"{later}.damaged-{time.strftime('%Y%m%dT%H%M%S')}"
            storage.move(self._folder(later), name)
            del self._records[later]
            logger.warning(
                f"The checkpoint of step {later} is damaged. It is kept as "
                f"{self._run / CHECKPOINTS / name}, and training goes on from step {step}."
            )
        return step, items

    def restore_weights(self, which: str) -> Weights:
        """The latest "ema" weights, the latest "raw" ones, or the "best" EMA weights."""
        if which not in ("ema", "raw", "best"):
            raise UserError(f"weights is {which!r}. Use ema, raw or best.")
        step = self.best_step() if which == "best" else max(self.steps, default=0)
        if not step:
            raise UserError(
                f"{self._run} has no checkpoint with trained {which} weights yet."
            )
        logger.info(f"Loading the {which} weights of step {step}")
        return self.read(step, "weights" if which == "raw" else "ema")  # type: ignore[return-value]

    def read(self, step: int, item: str) -> Arrays:
        """One part of the state, by name."""
        folder, cause = self._folder(step), None
        for is_last in (False, True):
            try:
                expected = self._records[step]["checksums"][item]
                arrays = _restore(folder / item) if expected else {}
                if _checksums(arrays) == expected:
                    return arrays
            except MemoryError:
                raise
            except Exception as error:  # noqa: BLE001 (Orbax raises this bare kind too)
                cause = error
            if not is_last:  # It is damage only if the files themselves can be read.
                storage.patiently(functools.partial(_read_files, folder / item), folder)
        earlier = max((each for each in self.steps if each < step), default=0)
        advice = f"go back to step {earlier}" if earlier else "train from the start"
        raise Damaged(f"{folder} is damaged. Move it away to {advice}.") from cause

    def delete_after(self, step: int) -> None:
        self.wait()
        for later in reversed(self.steps):
            if later > step:
                self._delete(later)
                del self._records[later]

    def delete_unfinished(self) -> None:
        """What a process left that was killed while it saved or deleted."""
        names = [each.name for each in (self._run / CHECKPOINTS).glob("*")]  # type: ignore[attr-defined]
        for step in set(map(int, filter(str.isdigit, names))) - set(self.steps):
            logger.info(
                f"Removing {self._folder(step)}, which is not a whole checkpoint"
            )
            self._delete(step)

    def _folder(self, step: int) -> storage.Location:
        return self._run / CHECKPOINTS / str(step)

    def _read_record(self, step: int) -> dict[str, Any]:
        """Empty if it is damaged, which `read` reports."""
        path = self._folder(step) / RECORD
        content = storage.patiently(path.read_bytes, path)
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError):
            return {}

    def _write(self, step: int, items: Mapping[str, Arrays], dropped: set[int]) -> None:
        folder, record = self._folder(step), self._records[step]
        record["checksums"] = {item: _checksums(x) for item, x in items.items()}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for item, arrays in items.items():
                if arrays:
                    with storage.with_os_errors():
                        _checkpointer().save(storage.address(folder / item), arrays)
            self._write_record(step)
        except Exception as error:
            storage.remove(folder)
            cause = getattr(error, "strerror", None) or str(error)[:300]
            raise OSError(f"saving step {step} failed ({cause})") from error
        for each in dropped:
            self._delete(each)

    def _write_record(self, step: int) -> None:
        content = json.dumps(self._records[step]).encode()
        storage.write_atomically(self._folder(step) / RECORD, content)

    def _delete(self, step: int) -> None:
        storage.remove(self._folder(step) / RECORD)
        storage.remove(self._folder(step))


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def filled(like: PyTree, arrays: Arrays) -> PyTree:
    """A tree of the structure of `like`, with the arrays that have its leaves' names."""
    wanted = named_leaves(like)
    if difference := first_difference(arrays, wanted):
        raise UserError(f"The checkpoint belongs to another model: {difference}.")
    leaves = (arrays[name].astype(x.dtype, copy=False) for name, x in wanted.items())
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def partly_filled(state: PyTree, arrays: Arrays) -> PyTree:
    """An optimiser's fresh state, with those of another's arrays that fit it."""
    fresh = named_leaves(state)
    kept = {k: x for k, x in arrays.items() if k in fresh and x.shape == fresh[k].shape}
    if not kept:
        raise UserError(
            "The optimiser that is to be kept is of another kind. Set optimizer.name as it "
            "was, or do not keep it."
        )
    logger.info(f"Keeping {len(kept)} of the optimiser's {len(fresh)} arrays")
    return filled(state, fresh | kept)


def _read_files(folder: Any) -> None:
    for path in folder.iterdir() if folder.exists() else ():
        if path.is_dir():
            _read_files(path)
        else:
            path.read_bytes()


def _checksums(arrays: Arrays) -> dict[str, int]:
    """Orbax stores none for the values, and reads many a changed byte without a word."""
    return {
        name: zlib.crc32(np.ravel(x).view(np.uint8).data) for name, x in arrays.items()
    }


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Lets every read end before one fails.

    Orbax closes its event loop at the first error, and each read that is still under
    way would then print a traceback.
    """

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        read = super().deserialize
        results = await asyncio.gather(
            *(read([info]) for info in infos), return_exceptions=True
        )
        arrays: list[np.ndarray] = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


@functools.cache
def _checkpointer() -> ocp.Checkpointer:
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_worth_logging)
    own = ocp.multihost.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _ArrayHandler()),
        # None is saved, but Orbax warns if it has no handler for them.
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=types
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _restore(folder: storage.Location) -> Arrays:
    return _checkpointer().restore(storage.address(folder))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Orbax's threads and tasks each log a traceback of the error that is then raised."""
    return not (record.exc_info and "orbax" in logging.Formatter().format(record))
