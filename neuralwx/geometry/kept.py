"""Graphs that have been built once, kept in the cache as plain arrays."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from neuralwx.cache import cache_directory, storing
from neuralwx.errors import UserError

Arguments = ParamSpec("Arguments")
Arrays = TypeVar("Arrays", np.ndarray, tuple[np.ndarray, np.ndarray])


def kept(function: Callable[Arguments, Arrays]) -> Callable[Arguments, Arrays]:
    """For a pure function of numbers, arrays and dataclasses of them.

    An entry is named by the arguments and by the source of this package's geometry. One
    that is damaged is made again, and a cache that cannot be written is done without.
    """

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **named: Arguments.kwargs) -> Any:
        digest = hashlib.sha256(_source())
        given = inspect.signature(function).bind(*arguments, **named).arguments
        for array in _arrays(*given.values()):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        name = f"graphs/{function.__name__}-{digest.hexdigest()[:32]}.npz"
        # A damaged zip file raises many kinds.
        with (
            contextlib.suppress(Exception),
            np.load(cache_directory() / name, allow_pickle=False) as file,
        ):
            return file["only"] if "only" in file else (file["first"], file["second"])
        result = function(*arguments, **named)
        with (
            contextlib.suppress(OSError, UserError),
            storing(cache_directory() / name) as path,
        ):
            if isinstance(result, tuple):
                np.savez(path, first=result[0], second=result[1])
            else:
                np.savez(path, only=result)
        return result

    return wrapped


def _arrays(*values: Any) -> Iterator[np.ndarray]:
    for value in values:
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            yield from _arrays(*(getattr(value, x.name) for x in fields))
        else:
            yield np.ascontiguousarray(value)


@functools.cache
def _source() -> bytes:
    return b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.glob("*.py")))
