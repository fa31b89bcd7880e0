"""The folder of a run: its files, its format version and its stored config."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from neuralwx.errors import UserError
from neuralwx.parallel.hosts import check_same, on_leader
from neuralwx.storage import Location, address, locate, locked, remove, write_atomically

Result = TypeVar("Result")

FORMAT_VERSION = 1

CONFIG = "config.json"
CHECKPOINTS = "checkpoints"
RECORD = "record.json"  # in the folder of each checkpoint
METRICS = "metrics.jsonl"
RESTARTS = "restarts.json"
MODEL = "model"
DATA = "data.txt"  # in the model's folder
PROFILE = "profile"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
WANDB_STATE = "wandb.json"
_LOCK = ".lock"
# Checkpoints first: a run that is cleared in part must not look like one to resume.
_CONTENTS = (
    CHECKPOINTS, METRICS, RESTARTS, MODEL, PROFILE, REPORT, TENSORBOARD, WANDB,
    WANDB_STATE, CONFIG,
)  # fmt: skip

# Config fields that may differ when a run is resumed.
_FREE_FIELDS = {
    "steps", "microbatch_size", "mesh", "log_every", "eval_every", "checkpoint_every",
    "lookback_steps", "max_restarts", "spike_factor", "profile_start", "profile_steps",
    "rematerialize", "shard_optimizer", "data.memory_gb", "tensorboard", "wandb_project",
    "images_every", "histograms_every",
}  # fmt: skip


def read_config(run: Location) -> dict[str, Any]:
    """A run's config as plain data. Classes and functions appear by name only."""
    try:
        stored = json.loads((run / CONFIG).read_bytes())
        version, config = stored["format_version"], stored["config"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{run} is not a run: it has no readable {CONFIG} of neuralwx's."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{run} has format {version}. Upgrade neuralwx to open it.")
    return config


def read_model_files(run: Location) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (run / MODEL).glob("*.*")}


def saved_steps(run: Location) -> list[int]:
    folders = (path.parent.name for path in (run / CHECKPOINTS).glob(f"*/{RECORD}"))
    return sorted(int(name) for name in folders if name.isdigit())


class RunFolder:
    """A folder to train in, which only the leader touches. `claim` first changes it.

    Attributes:
      config: as plain data.
      resuming: whether it holds checkpoints of this config to go on from.
      dry_run: whether `fit` only compiles, and nothing is written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        overwrite: bool = False,
        dry_run: bool = False,
    ):
        self.path, self.dry_run, self._overwrite = locate(path), dry_run, overwrite
        self.config = json.loads(json.dumps(config, default=_name))
        check_same(dict(_leaves(self.config)))
        self.resuming = self.act(self._inspect)
        if isinstance(self.path, Path) and not dry_run:
            self.act(self._check_is_free)

    def act(self, function: Callable[[], Result]) -> Result:
        """Has the leader read or write here. Every process gets the result, as JSON."""

        def explained() -> Result:
            try:
                return function()
            except BlockingIOError:
                raise UserError(
                    f"Another process is training in {self.path}, and is left as it is. "
                    "Stop it, or use another --workdir."
                ) from None
            except OSError as error:
                raise UserError(
                    f"Cannot write to --workdir={self.path}: {error.strerror or error}. "
                    "Earlier checkpoints are whole. Free some space, or mend what else is "
                    "wrong, and run the command again, without --overwrite."
                ) from error

        return on_leader(explained)

    @contextlib.contextmanager
    def claim(
        self, model_files: Mapping[str, bytes], outputs: Sequence[str] = ()
    ) -> Iterator[None]:
        """Locks the folder, clears it unless resuming, and stores the config.

        `model_files` are what rebuilding the model takes, beside its weights. `outputs`
        name the files and folders that the experiment itself will write here.
        """
        if self.dry_run:
            yield
            return
        with contextlib.ExitStack() as stack:

            def enter() -> None:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path / _LOCK))
                if (
                    self._inspect(outputs) != self.resuming
                ):  # Another run came in between.
                    raise BlockingIOError
                if not self.resuming:
                    for path in self._taken(outputs):
                        remove(path)
                    self._write_config()
                    (self.path / MODEL).mkdir(exist_ok=True)
                    for name, content in model_files.items():
                        write_atomically(self.path / MODEL / name, content)

            self.act(enter)
            yield
            # Only now, so that a resume which is refused changes nothing.
            self.act(self._write_config)

    def stored_files(self, data: str) -> dict[str, bytes]:
        """The model's, for the leader to resume with, unless `data` is not as it was.

        Other data would change the batches, and could hold out what was trained on.
        """
        files = read_model_files(self.path)
        if (before := files.get(DATA, data.encode()).decode()) != data:
            raise UserError(
                f"The data now gives {data}, but the run in {self.path} began with "
                f"{before}. Restore the files, or start a new run with init_from."
            )
        return files

    def _write_config(self) -> None:
        stored = {"format_version": FORMAT_VERSION, "config": self.config}
        write_atomically(self.path / CONFIG, json.dumps(stored, indent=1).encode())

    def _inspect(self, outputs: Sequence[str] = ()) -> bool:
        """Whether there is a run to resume."""
        if saved_steps(self.path) and not self._overwrite:
            self._check_config()
            return True
        if taken := self._taken(outputs):
            self._check_can_replace(taken)
        return False

    def _taken(self, outputs: Sequence[str]) -> list[Location]:
        """What a new run would delete. An empty folder can stay, and a link to one."""
        paths = (self.path / name for name in (*outputs, *_CONTENTS))
        return [x for x in paths if (any(x.iterdir()) if x.is_dir() else x.exists())]

    def _check_is_free(self) -> None:
        """So that a second run hears of the first before it reads any data."""
        if (self.path / _LOCK).exists():
            with locked(self.path / _LOCK):
                pass

    def _check_can_replace(self, taken: Sequence[Location]) -> None:
        """Without `overwrite`, only a run that was stopped before its first checkpoint."""
        is_run = bool(saved_steps(self.path))
        with contextlib.suppress(UserError):
            read_config(self.path)
            is_run = True
        for path in taken:
            if path.is_dir() and (path.is_symlink() or not is_run):
                why = "is a link" if is_run else "is not part of a run"
                raise UserError(
                    f"{path} {why}, so training does not replace it. Use another "
                    "--workdir, or empty it yourself."
                )
        source = self.config.get("init_from")
        if source and address(locate(source)) == address(self.path):
            raise UserError(
                f"init_from is {source}, which this run would replace. Use another --workdir."
            )
        if not self._overwrite and (not is_run or (self.path / METRICS).exists()):
            raise UserError(
                f"{self.path} has {', '.join(x.name for x in taken)}, which training would "
                "replace, and no checkpoint to resume from. Use another --workdir, or --overwrite."
            )

    def _check_config(self) -> None:
        stored, current = (
            dict(_leaves(read_config(self.path))),
            dict(_leaves(self.config)),
        )
        for name in sorted(stored.keys() | current.keys()):
            before, now = stored.get(name), current.get(name)
            field = re.sub(r"^phases\[\d+\]\.rematerialize$", "rematerialize", name)
            if before != now and not {field, field.split(".")[0]} & _FREE_FIELDS:
                raise UserError(
                    f"{name} is {now!r}, but the run in {self.path} was started with "
                    f"{before!r}. Set it back to resume, or use another --workdir."
                )


def _name(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    raise UserError(
        f"The config holds {value!r}, which cannot be stored. Use numbers, text, tuples, "
        "ConfigDicts, classes and functions."
    )


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from _leaves(branch, f"{path}.{name}" if path else name)
    elif isinstance(tree, list) and any(isinstance(branch, dict) for branch in tree):
        for index, branch in enumerate(tree):
            yield from _leaves(branch, f"{path}[{index}]")
    else:
        yield path, tree
