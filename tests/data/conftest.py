import numpy as np
import pandas as pd
import pytest
import xarray as xr
from data.layouts import MAP, PRESSURE


@pytest.fixture
def clean():
    random = np.random.default_rng(0)
    coords = {
        "time": pd.date_range("2020-01-01", periods=6, freq="6h", unit="ns"),
        "level": [250, 500, 850],
        "latitude": np.linspace(-90, 90, 5),
        "longitude": np.arange(14) * 360 / 14,
    }

    def field(axes, low, high, units):
        values = random.uniform(low, high, [len(coords[axis]) for axis in axes])
        return axes, values.astype(np.float32), {"units": units}

    fields = {
        "temperature": field(tuple(coords), 220, 300, "K"),
        "geopotential": field(tuple(coords), 1e4, 1e5, "m**2 s**-2"),
        PRESSURE: field(("time", *MAP), 9e4, 11e4, "Pa"),
        "land_sea_mask": field(MAP, 0, 1, "(0 - 1)"),
    }
    return xr.Dataset(fields, coords)
