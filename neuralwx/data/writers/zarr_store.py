"""A consolidated Zarr 2 store, with a chunk for each piece."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore
import zarr

from neuralwx.data.saving import frame_chunks, open_to_write
from neuralwx.data.writers.blank import Piece
from neuralwx.data.writers.files import Incomplete, Writer
from neuralwx.storage import with_os_errors

_COMPRESSOR: dict[str, Any] = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}


class ZarrWriter(Writer):
    least_share = 0.4

    def create(self) -> None:
        axes = self.blank.drop_vars(list(self.blank))
        axes.to_zarr(self.path, zarr_format=2, consolidated=False)
        group = zarr.open_group(self.path)
        for name, field in self.blank.items():
            group.create_array(
                str(name),
                shape=field.shape,
                chunks=frame_chunks(field),
                dtype=np.float32,
                fill_value=np.nan,
                compressors=_COMPRESSOR,
                attributes={
                    **field.attrs,
                    "_ARRAY_DIMENSIONS": [*map(str, field.dims)],
                },
            )

    def write(self, pieces: Sequence[Piece]) -> None:
        with with_os_errors():
            writes = [
                self._arrays[name][index].write(
                    values, can_reference_source_data_indefinitely=True
                )
                for name, index, values in pieces
            ]
            for write in writes:
                write.result()

    def secure(self) -> int:
        """TensorStore has put each chunk on the disk, whole, before `write` returns."""
        return 0

    def rewind(self, mark: int) -> None:
        """Chunks are simply written again."""

    def finish(self, attributes: Mapping[str, str]) -> None:
        # An absent chunk would read as NaN, without a word.
        for name, field in self.blank.items():
            chunks = field.size // math.prod(frame_chunks(field))
            files = os.scandir(self.path / str(name))
            if sum(x.name.replace(".", "").isdigit() for x in files) < chunks:
                raise Incomplete
        zarr.open_group(self.path, use_consolidated=False).attrs.update(attributes)
        zarr.consolidate_metadata(self.path)

    @functools.cached_property
    def _arrays(self) -> dict[str, tensorstore.TensorStore]:
        return {name: open_to_write(self.path / name) for name in map(str, self.blank)}
