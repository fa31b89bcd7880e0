"""Where a forecast goes as it is computed, and how far it has come."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from neuralwx.data.writers.blank import Piece
from neuralwx.errors import UserError
from neuralwx.inference.stepper import StoredState


class Progress(NamedTuple):
    """Trajectories, each one member of one start, are numbered start by start.

    Attributes:
      done: how many are whole.
      steps: of each of those that were under way.
      failures: for those that blew up, the number and a sentence.
    """

    done: int = 0
    steps: int = 0
    failures: Sequence[tuple[int, str]] = ()


class Output:
    """One that keeps nothing. Its methods are called one at a time.

    Attributes:
      resumable: whether it has a use for the model's state.
    """

    resumable = False

    def begin(self, layout: Sequence[int]) -> tuple[Progress, StoredState | None]:
        """Where to go on from, with the state if it fits this `Stepper.layout`."""
        return Progress(), None

    def write(self, pieces: Sequence[Piece]) -> None:
        pass

    def record(self, progress: Progress, state: StoredState | None) -> None:
        """Follows the writing of all that `progress` counts."""

    def finish(self, attributes: Mapping[str, str]) -> None:
        pass

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Around all of the above. What can be refused beforehand is refused here."""
        yield


class MemoryOutput(Output):
    def __init__(self, blank: xr.Dataset):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if blank.nbytes > 0.8 * memory:
            raise UserError(
                f"This forecast would take {blank.nbytes / 1e9:.0f} GB, and the machine "
                f"has {memory / 1e9:.0f} GB. Write it to a file with `out`, or ask for less."
            )
        self._arrays = {k: np.empty(x.shape, x.dtype) for k, x in blank.items()}
        self.dataset = blank.copy(data=self._arrays)

    def write(self, pieces: Sequence[Piece]) -> None:
        for name, index, values in pieces:
            self._arrays[name][index] = values
