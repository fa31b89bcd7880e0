"""The folder of a run: its files, its format version and its stored config."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from neuralwx.errors import UserError

FORMAT_VERSION = 1

CONFIG = "config.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
RESTARTS = "restarts.json"
MODEL = "model"
PROFILE = "profile"
REPORT = "report.html"
# Checkpoints first: a run that is cleared in part must not look like one to resume.
_CONTENTS = (CHECKPOINTS, METRICS, RESTARTS, MODEL, PROFILE, REPORT, CONFIG)

# Config fields that may differ when a run is resumed.
_FREE_FIELDS = {
    "steps", "microbatch_size", "mesh", "log_every", "eval_every", "checkpoint_every",
    "lookback_steps", "max_restarts", "spike_factor", "profile_start", "profile_steps",
    "rematerialize",
}  # fmt: skip


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the old file or the new one, whenever the process is killed."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_config(run: Path) -> dict[str, Any]:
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


def has_started(run: Path) -> bool:
    return any(path.name.isdigit() for path in (run / CHECKPOINTS).glob("*"))


class RunFolder:
    """A folder to train in. It is only checked until `claim` is entered.

    Attributes:
      resuming: whether it holds checkpoints of this config to go on from.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        overwrite: bool = False,
    ):
        if "://" in str(path):
            raise UserError(f"--workdir={path} must be a local folder.")
        self.path = Path(path).expanduser()
        self._config = json.loads(json.dumps(config, default=_name))
        self.resuming = has_started(self.path) and not overwrite
        if self.resuming:
            self._check_config()
        elif not overwrite and any((self.path / name).exists() for name in _CONTENTS):
            self._check_is_empty_run()

    @contextlib.contextmanager
    def claim(self, model_files: Mapping[str, bytes]) -> Iterator[None]:
        """Locks the folder, clears it unless resuming, and stores the config.

        `model_files` are what rebuilding the model takes, beside its weights.
        """
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to --workdir={self.path}: {error.strerror}."
            ) from error
        stored = {"format_version": FORMAT_VERSION, "config": self._config}
        config = json.dumps(stored, indent=1).encode()
        try:
            if not self.resuming:
                self._clear()
                write_atomically(self.path / CONFIG, config)
                (self.path / MODEL).mkdir()
                for name, content in model_files.items():
                    write_atomically(self.path / MODEL / name, content)
            yield
            # Only now, so that a resume which is refused changes nothing.
            write_atomically(self.path / CONFIG, config)
        finally:
            lock.release()

    def _clear(self) -> None:
        for path in (self.path / name for name in _CONTENTS):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    def _check_is_empty_run(self) -> None:
        """Only a run that was stopped before its first checkpoint may be replaced."""
        with contextlib.suppress(UserError):
            read_config(self.path)
            if not (self.path / METRICS).exists():
                return
        raise UserError(
            f"{self.path} holds files that training would replace, and no checkpoint to "
            "resume from. Use another --workdir, or --overwrite."
        )

    def _check_config(self) -> None:
        stored, current = (
            dict(_leaves(read_config(self.path))),
            dict(_leaves(self._config)),
        )
        for name in sorted(stored.keys() | current.keys()):
            before, now = stored.get(name), current.get(name)
            field = re.sub(r"^phases\[\d+\]\.rematerialize$", "rematerialize", name)
            if before != now and field.split(".")[0] not in _FREE_FIELDS:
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
