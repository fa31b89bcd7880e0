"""Forecasts written a piece at a time, and read by us and by others."""

import dataclasses
import itertools

import cfgrib
import eccodes
import netCDF4
import numpy as np
import pytest
import xarray as xr
from synthetic import HOUR, plain_task

from neuralwx import UserError, open_dataset
from neuralwx.data.channels import Channel, ordered
from neuralwx.data.names import QUANTITIES
from neuralwx.data.writers.blank import blank_forecast, pieces_of
from neuralwx.data.writers.files import Incomplete, writer_for
from neuralwx.data.writers.grib import _PARAMETERS
from neuralwx.geometry.grids import Grid
from neuralwx.inference.outputs import MemoryOutput

RAIN, SEA = "total_precipitation_6hr", "sea_surface_temperature"
CHANNELS = [
    ("2m_temperature",), ("geopotential", 500.0), ("geopotential", 850.0),
    ("sea_ice_cover",), (SEA,), ("temperature", 500.0), ("temperature", 850.0), (RAIN,),
]  # fmt: skip
STARTS = np.array(["2020-02-28T18", "2020-12-31T12"], "M8[ns]")
UNITS = {name: quantity.units for name, quantity in QUANTITIES.items()}


def blank_of(
    channels=CHANNELS, members=2, hours=(6, 12, 9600), grid="8x5", starts=STARTS
):
    channels = ordered(Channel(*c) for c in channels)
    task = plain_task(channels, units=UNITS)
    grid = Grid.named(grid) if isinstance(grid, str) else grid
    task = dataclasses.replace(task, grid=grid)
    leads = (np.array(hours) * 3600).astype("m8[s]")
    attributes = {"model": "<script>é", "seed": 3}
    return blank_forecast(task, channels, starts, members, leads, attributes), channels


def written(path, blank, channels):
    """The same random fields, as they are in memory."""
    writer, memory = writer_for(path, blank), MemoryOutput(blank)
    writer.create()
    random, shape = np.random.default_rng(0), Grid.of(blank).shape
    sizes = (blank.sizes.get(x, 1) for x in ("time", "number", "prediction_timedelta"))
    for place in reversed(list(itertools.product(*map(range, sizes)))):
        fields = random.random((len(channels), *shape), np.float32)
        if Channel(SEA) in channels:
            fields[channels.index(Channel(SEA)), 1, 2:4] = np.nan
        pieces = list(pieces_of(blank, place, fields))
        writer.write(pieces)
        memory.write(pieces)
    writer.finish({"failures": "None."})
    return memory.dataset


def assert_reads_back(path, expected):
    actual = open_dataset(path).load()
    xr.testing.assert_allclose(actual, expected, rtol=0, atol=2e-7)
    assert actual.attrs["model"] == "<script>é" and actual.attrs["seed"] == 3


@pytest.mark.parametrize("name", ["out.zarr", "out.nc", "out.grib2"])
@pytest.mark.parametrize("members", [1, 2])
def test_we_read_back_what_we_wrote(tmp_path, name, members):
    # Geopotential lacks one of temperature's levels.
    blank, channels = blank_of(CHANNELS[:1] + CHANNELS[2:], members)
    expected = written(tmp_path / name, blank, channels)
    assert expected["geopotential"].sel(level=500).isnull().all()
    assert_reads_back(tmp_path / name, expected)


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
def test_plain_xarray_finds_weatherbenchs_layout_and_cf_attributes(tmp_path, name):
    expected = written(tmp_path / name, *blank_of())
    plain = xr.load_dataset(
        tmp_path / name, **{"consolidated": True} if "z" in name else {}
    )
    xr.testing.assert_identical(plain, expected.assign_attrs(failures="None."))
    kinds = {axis: x.dtype.kind for axis, x in plain.coords.items()}
    assert kinds == {
        "time": "M", "number": "i", "prediction_timedelta": "m", "level": "i",
        "latitude": "f", "longitude": "f",
    }  # fmt: skip
    assert plain["time"].standard_name == "forecast_reference_time"
    assert plain["sea_ice_cover"].units == "1" and plain[RAIN].units == "m"
    assert plain[RAIN].cell_methods.startswith("prediction_timedelta: sum")
    if name == "out.nc":
        with netCDF4.Dataset(tmp_path / name) as file:
            assert file["prediction_timedelta"].units == "hours"
            assert "_FillValue" not in file["latitude"].ncattrs()


def test_cfgrib_finds_the_values_names_and_times(tmp_path):
    expected = written(tmp_path / "out.grib2", *blank_of())
    parts = cfgrib.open_datasets(
        str(tmp_path / "out.grib2"),
        backend_kwargs={"indexpath": ""},
        decode_timedelta=True,
    )
    found = {name: field for part in parts for name, field in part.items()}
    wanted = {
        "t2m": ("2m_temperature", "K", 1),
        "z": ("geopotential", "m**2 s**-2", 1),
        "t": ("temperature", "K", 1),
        "siconc": ("sea_ice_cover", "(0 - 1)", 1),
        "sst": (SEA, "K", 1),
        "tp": (RAIN, "kg m**-2", 1000),
    }
    assert found.keys() == wanted.keys()
    for short, (name, units, scale) in wanted.items():
        field = found[short]
        assert field.units == units and field["latitude"][0] == 90
        np.testing.assert_array_equal(
            field["valid_time"], STARTS[:, None] + np.array([6, 12, 9600]) * HOUR
        )
        field = field.rename(step="prediction_timedelta")
        if "isobaricInhPa" in field.dims:
            field = field.rename(isobaricInhPa="level").sortby("level")
        field = field.reset_coords(drop=True).sortby("latitude") / scale
        xr.testing.assert_allclose(
            field.transpose(*expected[name].dims), expected[name], rtol=0, atol=2e-7
        )
    assert found["t2m"]["heightAboveGround"] == 2
    assert (found["tp"].GRIB_stepType, found["tp"].GRIB_totalNumber) == ("accum", 2)


@pytest.mark.parametrize(
    "name, periods",
    [(RAIN, [(0, 6), (6, 12)]), ("total_precipitation_24hr", [(-18, 6), (-12, 12)])],
)
def test_a_total_in_grib_has_its_period(tmp_path, name, periods):
    path = tmp_path / "out.grib2"
    expected = written(path, *blank_of([(name,)], 1, (6, 12), starts=STARTS[:1]))
    keys = "startStep", "endStep", "validityDate", "validityTime"
    with eccodes.FileReader(path) as messages:
        found = sorted(tuple(int(message[k]) for k in keys) for message in messages)
    assert found == [(*periods[0], 20200229, 0), (*periods[1], 20200229, 600)]
    assert_reads_back(path, expected)


def test_eccodes_knows_every_code_by_the_name_and_units_that_we_mean(tmp_path):
    channels = [
        (name, 500.0) if QUANTITIES[name].kind == "upper_air" else (name,)
        for name in _PARAMETERS
    ]
    path = tmp_path / "out.grib2"
    assert_reads_back(
        path, written(path, *blank_of(channels, 1, [6], starts=STARTS[:1]))
    )


@pytest.mark.parametrize("grid", ["TL7", "7x6"])
def test_grib_holds_other_grids_and_steps_of_minutes(tmp_path, grid):
    path, starts = tmp_path / "out.grib2", STARTS + np.timedelta64(30, "m")
    expected = written(path, *blank_of([(RAIN,), (SEA,)], 1, (6.5, 7), grid, starts))
    actual = open_dataset(path).load()
    assert Grid.of(actual).matches(Grid.of(expected))
    actual = actual.assign_coords(Grid.of(expected).coords)
    xr.testing.assert_allclose(actual, expected, rtol=0, atol=2e-7)


def test_grib_keeps_fractions_of_a_hectopascal(tmp_path):
    path, levels = tmp_path / "out.grib2", (0.4, 1.0, 1.5, 962.5)
    expected = written(path, *blank_of([("temperature", x) for x in levels], 1, (6,)))
    assert_reads_back(path, expected)


def test_grib_stores_what_is_not_finite_as_missing(tmp_path):
    blank, _ = blank_of(
        [("relative_humidity", 500.0)], 1, (6, 12, 18), starts=STARTS[:1]
    )
    fields = np.ones((3, 1, 5, 8), np.float32)
    fields[0], fields[1, 0, 0, :3], fields[2, 0, 0, 0] = (
        np.nan,
        (np.inf, -3e38, 2),
        -1e25,
    )
    writer = writer_for(tmp_path / "out.grib2", blank)
    writer.write([x for i in range(3) for x in pieces_of(blank, (0, 0, i), fields[i])])
    actual = open_dataset(writer.path)["relative_humidity"].values[0]
    np.testing.assert_array_equal(np.isnan(actual), ~(abs(fields) < 1e30))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"channels": [("=1+1",), (SEA,)]}, r"no GRIB code for =1\+1\. Choose"),
        ({"channels": [("temperature",)]}, "no GRIB code for temperature"),
        ({"members": 255}, "at most 254 members"),
        ({"grid": Grid.gaussian(8, 5)}, "cannot hold this 8x5 grid"),
    ],
)
def test_what_grib_cannot_hold_is_refused(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        writer_for(tmp_path / "out.grib2", blank_of(**arguments)[0])


@pytest.mark.parametrize("name", ["=1+1", "<script>", "a/b"])
def test_a_name_that_netcdf_forbids_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="NetCDF allows no variable named"):
        writer_for(tmp_path / "out.nc", blank_of([(name,)])[0])


def test_lost_parts_are_noticed(tmp_path):
    blank, channels = blank_of([(RAIN,)], 1)
    for name in ("out.zarr", "out.grib2"):
        written(tmp_path / name, blank, channels)
    (tmp_path / "out.zarr" / RAIN / "1.2.0.0").unlink()
    with pytest.raises(Incomplete):
        writer_for(tmp_path / "out.zarr", blank).finish({})
    writer = writer_for(tmp_path / "out.grib2", blank)
    with pytest.raises(Incomplete):
        writer.rewind(writer.secure() + 1)
