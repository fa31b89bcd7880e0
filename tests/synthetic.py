"""Small datasets and tasks with known contents."""

import numpy as np
import xarray as xr

from neuralwx.data.channels import Channel
from neuralwx.data.names import QUANTITIES
from neuralwx.data.task import Moments, Task
from neuralwx.geometry.grids import Grid
from neuralwx.training.state import weights_of

HOUR = np.timedelta64(1, "h")
START = np.datetime64("2020-01-01T00", "ns")
MAP = ("latitude", "longitude")


def waves(times=80, grid="16x8", hours=6):
    """Eastward waves of a few lengths, rain under their crests, and a land mask."""
    grid = Grid.named(grid)
    days = np.arange(times)[:, None, None] * hours / 24
    latitude, longitude = np.deg2rad(grid.latitude)[:, None], np.deg2rad(grid.longitude)

    def wave(phase):
        return np.cos(latitude) * sum(
            np.sin(k * longitude - speed * days + phase * k + latitude)
            for k, speed in ((1, 0.7), (2, 1.1), (3, 1.9))
        )

    levels = np.stack([250 + 3 * wave(1), 280 + 4 * wave(2)], axis=1)
    fields = {
        "mean_sea_level_pressure": (("time", *MAP), 1e5 + 700 * wave(0)),
        "total_precipitation_6hr": (("time", *MAP), np.maximum(1e-3 * wave(3), 0)),
        "temperature": (("time", "level", *MAP), levels),
        "land_sea_mask": (MAP, (np.cos(latitude) * np.sin(longitude) > 0.3) * 1.0),
    }
    coords = {"time": START + np.arange(times) * hours * HOUR, "level": [500, 850]}
    return xr.Dataset(fields, coords | grid.coords).astype(np.float32)


def plain_task(channels, grid="16x8", **fields):
    """Every mean is 0 and every standard deviation 1, unless `statistics` says not."""
    channels = tuple(Channel(*c) for c in channels)
    statistics = dict.fromkeys(channels, Moments(0.0, 1.0, 1.0))
    defaults = {"step": 6 * HOUR, "input_frames": 2, "forcings": ()}
    fields["statistics"] = statistics | fields.get("statistics", {})
    return Task(grid=Grid.named(grid), channels=channels, **defaults | fields)


def atmosphere(times=60, grid="24x13", levels=(250, 500, 850), moist=True, hours=6):
    """A jet in rough balance with waves on it; if `moist`, also water, a hill and a sea."""
    grid = Grid.named(grid)
    days = np.arange(times)[:, None, None, None] * hours / 24
    pressure = np.array(levels)[:, None, None] / 1000
    latitude, longitude = np.deg2rad(grid.latitude)[:, None], np.deg2rad(grid.longitude)
    phase, cosine = 3 * longitude - days + pressure, np.cos(latitude)
    wave = cosine**3 * np.sin(phase)
    fields = {
        "temperature": 288 * pressure**0.19 + 2 * wave,
        "geopotential": 4.35e5 * (1 - pressure**0.19) + 4700 * cosine**2 + 200 * wave,
        "u_component_of_wind": 10 * cosine + 2 * wave,
        "v_component_of_wind": 2 * cosine**2 * np.cos(phase),
    }
    coords = {"time": START + np.arange(times) * hours * HOUR, "level": list(levels)}
    if moist:
        fields |= {
            "specific_humidity": 5e-3 * pressure**3 * (1 + 0.3 * wave),
            "specific_cloud_ice_water_content": 1e-5 * (1 + wave),
            "specific_cloud_liquid_water_content": 2e-5 * pressure * (1 - wave),
        }
    data = xr.Dataset(
        {k: (("time", "level", *MAP), x) for k, x in fields.items()},
        coords | grid.coords,
    )
    if moist:
        height = np.maximum(cosine**2 * np.sin(longitude) - 0.3, 0)
        sea = np.where(height > 0.2, np.nan, 272 + 28 * cosine**2 + wave[:, 0])
        data["geopotential_at_surface"] = MAP, 5000 * height
        data["land_sea_mask"] = MAP, (height > 0.2) * 1.0
        data["sea_surface_temperature"] = ("time", *MAP), sea
        data["sea_ice_cover"] = ("time", *MAP), np.clip((276 - sea) / 4, 0, 1)
    return data.astype(np.float32)


def public_store(path, config, hourly):
    """Random numbers in WeatherBench 2's layout, for the variables of a preset."""
    rng, times = np.random.default_rng(0), 192 if hourly else 32
    sizes = {
        "time": times,
        "level": len(config.data.levels),
        "latitude": 7,
        "longitude": 12,
    }
    axes = {"upper_air": tuple(sizes), "surface": ("time", *MAP), "static": MAP}
    data = xr.Dataset(
        {
            name: (dims, rng.random([sizes[dim] for dim in dims], np.float32))
            for name in config.data.variables
            for dims in [axes[QUANTITIES[name].kind]]
        },
        {
            "time": START + np.arange(times) * HOUR * (1 if hourly else 6),
            "level": list(config.data.levels),
            "latitude": np.linspace(90, -90, 7, dtype=np.float32),
            "longitude": np.arange(12, dtype=np.float32) * 30,
        },
    )
    if hourly:
        data = data.rename(total_precipitation_6hr="total_precipitation")
    data.to_zarr(path, zarr_format=2)
    return path


def random_weights(model, size=0.1):
    """Its own, moved at random, so that no branch starts at zero."""
    rng = np.random.default_rng(0)
    return {
        name: (np.asarray(x) + size * rng.normal(size=x.shape)).astype(x.dtype)
        for name, x in weights_of(model).items()
    }
