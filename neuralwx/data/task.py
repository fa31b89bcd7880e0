"""The one record of what a weather model reads and predicts."""

import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from neuralwx.data.channels import Channel, by_variable
from neuralwx.data.forcings import COMPUTED, compute_forcings
from neuralwx.geometry.grids import WHOLE, Grid, Region
from neuralwx.geometry.regridding import regrid

_DESCRIPTION, _ARRAYS = "task.json", "task.npz"


class Moments(NamedTuple):
    """Of a channel over the training period, in its own units."""

    mean: float
    std: float
    difference_std: float  # of its change in one model step


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A model's grid, step, channels and statistics. Everything is matched by name.

    Attributes:
      channels: what is predicted, in the order of every array's channel axis.
      optional_frames: of the oldest input frames, those that may be absent, as NaN.
      output_only: variables among them that the model does not read.
      forcings: fields that the model is given at every time, in the order of their
        axis: first those that are computed, then those that the data prescribes.
      static: fields that never change.
      statistics: of every channel, forcing and static field.
      missing: where a channel never has a value, such as sea temperature over land.
      patchy: variables that may lack values at any point and time.
      non_negative: variables whose forecasts are cut off at zero.
      units: of the variables, where they are known.
      constants: what a model has measured on the training data for its own use.
    """

    grid: Grid
    step: np.timedelta64
    input_frames: int
    channels: tuple[Channel, ...]
    forcings: tuple[str, ...]
    statistics: Mapping[Channel, Moments]
    static: Mapping[Channel, Float[np.ndarray, "latitude longitude"]] = (
        dataclasses.field(default_factory=dict)
    )
    missing: Mapping[Channel, Bool[np.ndarray, "latitude longitude"]] = (
        dataclasses.field(default_factory=dict)
    )
    optional_frames: int = 0
    output_only: tuple[str, ...] = ()
    patchy: tuple[str, ...] = ()
    non_negative: tuple[str, ...] = ()
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def prescribed(self) -> tuple[Channel, ...]:
        return tuple(Channel(name) for name in self.forcings if name not in COMPUTED)

    def forcing_fields(
        self,
        times: np.ndarray,
        prescribed: Float[np.ndarray, "time prescribed latitude longitude"],
        region: Region = WHOLE,
    ) -> Float[np.ndarray, "time forcing latitude longitude"]:
        names = [name for name in self.forcings if name in COMPUTED]
        return np.concatenate(
            [compute_forcings(names, times, self.grid.within(region)), prescribed], 1
        )

    @property
    def input_channels(self) -> tuple[Channel, ...]:
        return tuple(c for c in self.channels if c.variable not in self.output_only)

    @property
    def input_offsets(self) -> np.ndarray:
        """The times of the input frames, from the start of a forecast."""
        return np.arange(1 - self.input_frames, 1) * self.step

    def means(self, channels: Sequence[Channel]) -> Float[np.ndarray, " channel"]:
        return np.array([self.statistics[c].mean for c in channels])

    def scales(self, channels: Sequence[Channel]) -> Float[np.ndarray, " channel"]:
        """Standard deviations to divide by: 1 for a constant field."""
        return np.array([self.statistics[c].std or 1.0 for c in channels])

    @property
    def output_scales(self) -> Float[np.ndarray, " channel"]:
        """The size of what is predicted: a step's change, or an output-only field.

        It is 0 for a field that never changed, which a model then holds fixed.
        """
        return np.array(
            [
                moments.std
                if c.variable in self.output_only
                else moments.difference_std
                for c in self.channels
                for moments in [self.statistics[c]]
            ]
        )

    @property
    def error_scales(self) -> Float[np.ndarray, " channel"]:
        """`output_scales`, fit to divide by."""
        return np.where(
            self.output_scales > 0, self.output_scales, self.scales(self.channels)
        )

    @property
    def level_weights(self) -> Float[np.ndarray, " channel"]:
        """In proportion to pressure, and summing to 1 over each variable's levels."""
        weights = np.array([c.level or 1.0 for c in self.channels])
        for positions in by_variable(self.channels).values():
            weights[positions] /= weights[positions].sum()
        return weights

    def to_dataset(
        self,
        values: Float[np.ndarray, "... channel latitude longitude"],
        dims: Sequence[str],
        channels: Sequence[Channel],
    ) -> xr.Dataset:
        """Labels an array of `channels`, whose leading axes are `dims`."""
        fields = {}
        for name, positions in by_variable(channels).items():
            field = xr.DataArray(
                values[..., positions[0] : positions[-1] + 1, :, :],
                dims=(*dims, "level", "latitude", "longitude"),
                attrs={"units": self.units[name]} if name in self.units else {},
            )
            levels = np.array([channels[i].level for i in positions])
            if levels[0] is None:
                fields[name] = field.squeeze("level")
            else:
                whole = levels.astype(int)
                fields[name] = field.assign_coords(
                    level=whole if (whole == levels).all() else levels
                )
        return xr.Dataset(fields, self.grid.coords)

    def on_grid(self, grid: Grid) -> "Task":
        """The same task, with its static fields and masks regridded."""

        def move(field: np.ndarray) -> np.ndarray:
            data = xr.Dataset(
                {"field": (("latitude", "longitude"), field)}, self.grid.coords
            )
            return regrid(data, grid)["field"].values

        return dataclasses.replace(
            self,
            grid=grid,
            static={c: move(field) for c, field in self.static.items()},
            missing={
                c: np.isnan(move(np.where(x, np.nan, 0)))
                for c, x in self.missing.items()
            },
        )

    def to_files(self) -> dict[str, bytes]:
        """JSON and plain arrays, by file name."""
        description = {
            "step_seconds": int(self.step / np.timedelta64(1, "s")),
            "input_frames": self.input_frames,
            "optional_frames": self.optional_frames,
            "channels": self.channels,
            "forcings": self.forcings,
            "statistics": [(c, x._asdict()) for c, x in self.statistics.items()],
            "static": list(self.static),
            "missing": list(self.missing),
            "output_only": self.output_only,
            "patchy": self.patchy,
            "non_negative": self.non_negative,
            "units": dict(self.units),
            "constants": {name: x.tolist() for name, x in self.constants.items()},
        }
        arrays = io.BytesIO()
        np.savez_compressed(
            arrays,
            latitude=self.grid.latitude,
            longitude=self.grid.longitude,
            static=list(self.static.values()),
            missing=list(self.missing.values()),
        )
        return {
            _DESCRIPTION: json.dumps(description).encode(),
            _ARRAYS: arrays.getvalue(),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Task":
        stored = json.loads(files[_DESCRIPTION])
        with np.load(io.BytesIO(files[_ARRAYS]), allow_pickle=False) as arrays:
            static, missing = (
                dict(
                    zip((Channel(*c) for c in stored[name]), arrays[name], strict=True)
                )
                for name in ("static", "missing")
            )
            grid = Grid(arrays["latitude"], arrays["longitude"])
        return cls(
            grid=grid,
            step=np.timedelta64(stored["step_seconds"], "s"),
            input_frames=stored["input_frames"],
            optional_frames=stored["optional_frames"],
            channels=tuple(Channel(*c) for c in stored["channels"]),
            forcings=tuple(stored["forcings"]),
            statistics={Channel(*c): Moments(**x) for c, x in stored["statistics"]},
            static=static,
            missing=missing,
            output_only=tuple(stored["output_only"]),
            patchy=tuple(stored["patchy"]),
            non_negative=tuple(stored["non_negative"]),
            units=stored["units"],
            constants={name: np.array(x) for name, x in stored["constants"].items()},
        )
