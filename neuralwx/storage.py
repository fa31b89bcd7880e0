"""Files in a local folder or in a bucket, where nothing can be renamed, appended or locked."""

import contextlib
import itertools
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import filelock
from upath import UPath

from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

Location: TypeAlias = Path | UPath

_LEASE_RENEWAL_SECONDS = 10.0
_SECONDS_BEFORE_RETRIES = (1, 4, 15)


def locate(path: str | os.PathLike[str] | Location) -> Location:
    """A local path, or a `gs://` or `file://` URL. These are what Orbax can write to."""
    if isinstance(path, UPath) and path.protocol:
        return path
    if "://" not in str(path):
        return Path(str(path)).expanduser()
    if not str(path).startswith(("gs://", "file://")):
        raise UserError(f"{path} is neither a local path nor a gs:// URL.")
    try:
        # A listing that was remembered would hide what another process has written.
        location = UPath(str(path), use_listings_cache=False)
        location.fs  # noqa: B018
    except ImportError:
        raise UserError(f"{path} needs gcsfs: pip install gcsfs.") from None
    return location


def address(path: Location) -> str:
    """For libraries that open the path themselves."""
    return str(path.resolve() if isinstance(path, Path) else path).removeprefix(
        "file://"
    )


def patiently(read: Callable[[], Any], what: object) -> Any:
    """Outlasts a passing error, and says so."""
    for seconds in _SECONDS_BEFORE_RETRIES:
        try:
            return read()
        except (OSError, UserError) as error:
            logger.warning(
                f"Reading {what} failed, and is tried again in {seconds} s: {error}"
            )
            time.sleep(seconds)
    try:
        return read()
    except OSError as error:
        raise UserError(f"Cannot read {what}: {error}.") from error


@contextlib.contextmanager
def with_os_errors() -> Iterator[None]:
    """TensorStore reports a full disk as a `ValueError`, many lines long."""
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


def write_atomically(path: Location, content: bytes) -> None:
    """Leaves the old file or the new one, whenever the process is killed."""
    if not isinstance(path, Path):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    _write_through(partial, "wb", content)
    partial.replace(path)


def append(path: Location, content: bytes) -> None:
    if isinstance(path, Path):
        _write_through(path, "ab", content)
    else:
        path.write_bytes((path.read_bytes() if path.exists() else b"") + content)


def remove(path: Location) -> None:
    """A file or a whole folder, if it is there."""
    if isinstance(path, Path):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    elif path.exists():
        path.fs.rm(path.path, recursive=True)


def move(folder: Location, name: str) -> None:
    if isinstance(folder, Path):
        folder.rename(folder.with_name(name))
    else:
        folder.fs.mv(folder.path, folder.with_name(name).path, recursive=True)


@contextlib.contextmanager
def locked(path: Location) -> Iterator[None]:
    """Raises `BlockingIOError` if another process has it. Its death frees it."""
    if not isinstance(path, Path):
        with _leased(path):
            yield
        return
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _leased(path: UPath) -> Iterator[None]:
    """The holder keeps rewriting the file. One that stays the same has been abandoned."""

    def read() -> bytes:
        return path.read_bytes() if path.exists() else b""

    def stays(content: bytes, renewals: float) -> bool:
        time.sleep(renewals * _LEASE_RENEWAL_SECONDS)
        return read() == content

    def renew() -> None:
        for count in itertools.count():
            if released.wait(_LEASE_RENEWAL_SECONDS):
                return
            with contextlib.suppress(Exception):  # Those of gcsfs are no `OSError`.
                path.write_bytes(b"%s %d" % (token, count))

    if found := read():
        logger.info(f"Waiting to see whether another process still holds {path}")
        if not stays(found, 3):
            raise BlockingIOError
    token, released = uuid.uuid4().hex.encode(), threading.Event()
    path.write_bytes(token)
    if not stays(token, 0.3):  # Of two that begin together, the later writer has it.
        raise BlockingIOError
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        if read().startswith(token):
            path.unlink()


def _write_through(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
