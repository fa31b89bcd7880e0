"""Where results that can be made again are kept between runs."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from neuralwx.errors import UserError


def cache_directory() -> Path:
    """The folder in $NEURALWX_CACHE, or else the user's cache; made if absent."""
    chosen = os.environ.get("NEURALWX_CACHE") or platformdirs.user_cache_dir("neuralwx")
    folder = Path(chosen).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the cache {folder} ({error.strerror}); "
            "set NEURALWX_CACHE to a folder that you can write."
        ) from error
    return folder


@contextlib.contextmanager
def storing(path: Path) -> Iterator[Path]:
    """A file to write, which then becomes `path`. Of several writers, the last wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
