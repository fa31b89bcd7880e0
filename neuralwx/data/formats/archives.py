"""Zip archives, as the Climate Data Store sends them."""

import hashlib
import logging
import shutil
import zipfile
from pathlib import Path, PureWindowsPath

import filelock

from neuralwx.cache import cache_directory
from neuralwx.data.paths import fingerprint
from neuralwx.errors import UserError

logger = logging.getLogger(__name__)

# Bytes. Unpacking more than this takes long enough to be worth a message.
_LARGE = 2**28


def unpack(path: str) -> Path:
    """A folder in the cache with the archive's files, made on first use.

    Compressed members cannot be read at an offset, and so cannot be read in place.
    """
    name = hashlib.sha256(fingerprint(path).encode()).hexdigest()[:32]
    folder = cache_directory() / "archives" / name
    folder.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                _extract(path, draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _extract(path: str, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        for name in names:
            # Windows' rules take either kind of slash for a separator.
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise UserError(
                    f"{path} has a member, {name!r}, that points outside the archive."
                )
        if len(set(names)) < len(names):
            raise UserError(f"{path} has two members of one name; unpack it yourself.")
        size = sum(member.file_size for member in archive.infolist())
        if size > shutil.disk_usage(folder).free:
            raise UserError(
                f"{path} unpacks to {size / 1e9:.1f} GB, more than is free in "
                f"{folder.parent}; set NEURALWX_CACHE to a larger disk."
            )
        if size > _LARGE:
            logger.info(f"Unpacking {path} ({size / 1e9:.1f} GB) in {folder.parent}")
        archive.extractall(folder)
