"""Reading text or token ids, holding some out, and cutting them into windows."""

import codecs
import dataclasses
import math
import zlib
from pathlib import Path

import fsspec
import numpy as np
from jaxtyping import Int, Integer

from neuralwx import UserError
from neuralwx.data.paths import cause_of, expand

BYTES = 256
LARGEST_VOCABULARY = 2**20
PADDING = -1

# Windows are scored about so many tokens at a time.
_PAGE_TOKENS = 2048

Tokens = Integer[np.ndarray, " token"]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Attributes:
    held_out: its first token is read, and every other one is scored.
    is_text: whether the tokens are the bytes of UTF-8.
    vocabulary_size: the least that holds every token.
    """

    train: Tokens
    held_out: Tokens
    is_text: bool
    vocabulary_size: int

    def __str__(self) -> str:
        checksum = zlib.crc32(self.held_out.data, zlib.crc32(self.train.data))
        return (
            f"{len(self.train):,} {'bytes' if self.is_text else 'tokens'} to train on and "
            f"{len(self.held_out) - 1:,} held out (checksum {checksum:08x})"
        )


def read_corpus(paths: str, eval_paths: str = "") -> Corpus:
    """Files are joined in order. With no others to evaluate on, the last tenth is held out."""
    if not paths:
        raise UserError(
            "Set --config.data.path to a UTF-8 text file, or a .npy of token ids."
        )
    names, eval_names = expand(paths), expand(eval_paths or paths)
    files = {name: _read(name) for name in dict.fromkeys(names + eval_names)}
    kinds = {is_text: name for name, (_, is_text) in files.items()}
    if len(kinds) > 1:
        raise UserError(
            f"{kinds[True]} is text, but {kinds[False]} holds token ids. Give one kind."
        )

    def joined(names: list[str]) -> Tokens:
        parts = [files[name][0] for name in names]
        return np.concatenate(parts, dtype=np.int32) if parts[1:] else parts[0]

    # A file that is named for evaluation is not trained on, however it is spelt.
    reserved = {Path(name).resolve() for name in eval_names}
    if others := [name for name in names if Path(name).resolve() not in reserved]:
        train, held_out = joined(others), joined(eval_names)
    elif reserved != {Path(name).resolve() for name in names}:
        raise UserError(f"data.eval_path leaves nothing of {paths} to train on.")
    else:
        tokens = joined(names)
        border = max(len(tokens) * 9 // 10, 1)
        train, held_out = tokens[:border], tokens[border - 1 :]
    if len(held_out) < 2:
        raise UserError(
            f"{eval_paths or paths} has just one token. Give a longer text."
        )
    is_text = True in kinds
    size = BYTES if is_text else int(max(train.max(), held_out.max())) + 1
    return Corpus(train, held_out, is_text, size)


def encode(text: str) -> Tokens:
    """Windows' line ends count as plain ones."""
    content = text.replace("\r\n", "\n").encode(errors="surrogateescape")
    return np.frombuffer(content, np.uint8)


def decode(tokens: Tokens) -> str:
    """Bytes that are not UTF-8 become �."""
    return tokens.astype(np.uint8).tobytes().decode(errors="replace")


def _read(name: str) -> tuple[Tokens, bool]:
    """The tokens, and whether they are those of a text."""
    if Path(name).is_dir():
        raise UserError(
            f"{name} is a folder. Name its files, as in '{Path(name, '*.txt')}'."
        )
    try:
        path = fsspec.open_local(f"simplecache::{name}") if "://" in name else name
        with open(path, "rb") as file:
            head = file.read(len(np.lib.format.MAGIC_PREFIX))
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot read {name} ({cause_of(error)}).") from error
    is_text = head != np.lib.format.MAGIC_PREFIX
    if head and is_text and name.endswith(".npy"):
        raise UserError(
            f"{name} is no NumPy array, and a pickle is never loaded. Write the token ids "
            "with np.save."
        )
    tokens = _read_text(path, name) if is_text else _read_ids(path, name)
    if not len(tokens):
        raise UserError(f"{name} is empty.")
    return tokens, is_text


def _read_text(path: str, name: str) -> Tokens:
    content = Path(path).read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    advice = "Save it as UTF-8, or give token ids in a .npy."
    try:
        text = content.decode("utf-16" if is_wide else "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name} is not UTF-8 text: see byte {error.start}. {advice}"
        ) from None
    if "\0" in text:
        raise UserError(f"{name} is not UTF-8 text: it has zero bytes. {advice}")
    return encode(text)


def _read_ids(path: str, name: str) -> Tokens:
    try:
        ids = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # A damaged header raises many kinds.
        is_pickled = "Python objects" in str(error)
        cause = "pickled objects, which are never loaded"
        raise UserError(
            f"{name} {f'holds {cause}' if is_pickled else 'is cut short or damaged'}. "
            "Write it again with np.save, as one array of integers."
        ) from error
    if ids.size and (ids.dtype.kind not in "iu" or ids.size not in ids.shape):
        raise UserError(
            f"{name} holds {ids.dtype} of shape {ids.shape}. Token ids are integers on one "
            "axis."
        )
    if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < LARGEST_VOCABULARY:
        raise UserError(
            f"{name} has ids from {ids.min()} to {ids.max()}. They must be from 0 to "
            f"{LARGEST_VOCABULARY - 1}."
        )
    return np.asarray(ids).reshape(-1)


@dataclasses.dataclass(frozen=True)
class Windows:
    """For training: `context` tokens and the one after, from every `stride`-th token."""

    tokens: Tokens
    context: int
    stride: int = 1

    def __len__(self) -> int:
        return len(range(0, len(self.tokens) - self.context, self.stride))

    def __getitem__(self, index: int) -> Int[np.ndarray, " token"]:
        return self.tokens[index * self.stride :][: self.context + 1].astype(np.int32)


class Pages:
    """For evaluation: stacks of windows that score no token twice, padded at the end.

    Args:
      most: about how many tokens to score, in evenly spread windows; all if None.
    """

    def __init__(self, tokens: Tokens, context: int, most: int | None = None):
        self._windows = Windows(tokens, context, stride=context)
        count = math.ceil((len(tokens) - 1) / context)
        kept = min(count, math.ceil(most / context)) if most else count
        self._chosen = np.arange(kept) * count // kept
        self._shape = max(_PAGE_TOKENS // context, 1), context + 1

    def __len__(self) -> int:
        return math.ceil(len(self._chosen) / self._shape[0])

    def __getitem__(self, index: int) -> Int[np.ndarray, "window token"]:
        page = np.full(self._shape, PADDING, np.int32)
        for row, each in zip(page, self._chosen[index * len(page) :], strict=False):
            window = self._windows[each]
            row[: len(window)] = window
        return page
