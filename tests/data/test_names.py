"""The names and axes of each family of files."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from data.layouts import MAP, PRESSURE, assert_same, in_units, write

from neuralwx import UserError, open_dataset
from neuralwx.data.names import QUANTITIES, long_name, parse_rename


@pytest.fixture
def flat(clean):
    return clean.temperature.isel(level=0, drop=True)


def test_a_short_name_means_the_variable_that_is_there():
    aloft, surface = "geopotential", "geopotential_at_surface"
    assert long_name("z", [surface, aloft]) == long_name("z", []) == aloft
    assert long_name("z", [surface]) == surface
    assert long_name("z", [aloft, "z"]) == "z"


def test_no_name_stands_for_two_variables():
    names = [x for q in QUANTITIES.values() for x in (q.name, *q.aliases)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("stored", "attributes", "height", "expected"),
    [
        ("air", {"level_desc": "2 m"}, None, "2m_temperature"),
        ("air", {}, 2, "2m_temperature"),
        ("air", {"level_desc": "Surface"}, None, "air"),
        ("t", {"GRIB_typeOfLevel": "tropopause"}, None, "t"),
        ("t", {}, 80, "t"),
        ("tas", {}, 1.5, "2m_temperature"),
        ("TMP_2maboveground", {}, None, "2m_temperature"),
        ("VAR_2T", {}, None, "2m_temperature"),
    ],
)
def test_a_name_is_read_with_its_height(
    flat, tmp_path, stored, attributes, height, expected
):
    data = flat.assign_attrs(attributes).to_dataset(name=stored)
    if height:
        data = data.expand_dims("level").assign_coords(
            level=("level", [height], {"units": "m"})
        )
    opened = open_dataset(write(data, tmp_path / "data.nc"))
    assert_same(opened, flat.to_dataset(name=expected))
    assert list(open_dataset(opened)) == [expected]


def test_cmips_cloud_fraction_is_not_era5s_lake_cover(clean):
    opened = open_dataset(xr.Dataset({"cl": clean.temperature}))
    assert opened.cl.dims == clean.temperature.dims


def test_wgrib2s_variable_for_each_level(clean, tmp_path):
    fields = {
        f"TMP_{level}mb": clean.temperature.sel(level=level, drop=True)
        for level in clean.level.values
    }
    data = xr.Dataset({**fields, "PRMSL_meansealevel": clean[PRESSURE]})
    opened = open_dataset(write(data, tmp_path / "gfs.nc"))
    assert_same(opened, clean[["temperature", PRESSURE]])


def test_thredds_axes_for_each_variable(clean, tmp_path):
    def on(field, time, level):
        field = field.assign_coords(
            level=("level", clean.level.values * 100, {"units": "Pa"})
        )
        return field.rename(time=time, level=level)

    height = in_units(clean.geopotential, "gpm", 9.80665)
    data = xr.Dataset(
        {
            "Temperature_isobaric": on(clean.temperature, "time", "isobaric"),
            "Geopotential_height_isobaric": on(height, "time1", "isobaric3"),
        }
    )
    opened = open_dataset(write(data, tmp_path / "gfs.nc"))
    assert_same(opened, clean[["temperature", "geopotential"]])


def test_axes_are_found_by_their_attributes(clean):
    data = clean.rename(time="t0", level="p", latitude="y", longitude="x")
    for name, units in {"p": "mb", "y": "degrees_north", "x": "degree_E"}.items():
        data[name].attrs["units"] = units
    assert_same(open_dataset(data), clean)


@pytest.mark.parametrize(
    ("start", "lead"),
    [("time", "step"), ("forecast_reference_time", "forecast_period")],
)
def test_a_forecast_is_dated_by_its_start(clean, tmp_path, start, lead):
    leads = pd.to_timedelta([0, 6], "h").as_unit("ns")
    expected = clean[[PRESSURE]].expand_dims(prediction_timedelta=leads, axis=1)
    data = expected.assign_coords(
        valid_time=expected.time + expected.prediction_timedelta
    )
    data = data.rename({"time": start, "prediction_timedelta": lead})
    assert_same(open_dataset(write(data, tmp_path / "whole.nc")), expected)
    files = [write(data.isel({lead: i}), tmp_path / f"{i}.nc") for i in range(2)]
    assert_same(open_dataset(files), expected)
    assert_same(open_dataset(files[0]), clean[[PRESSURE]])


def test_a_file_for_each_member_gives_an_ensemble(clean, tmp_path):
    members = [clean[[PRESSURE]].assign_coords(number=i) + i for i in range(3)]
    for index, member in enumerate(members):
        write(member, tmp_path / f"{-index}.nc")
    expected = xr.concat(members, "number").transpose("time", "number", *MAP)
    assert_same(open_dataset(tmp_path), expected)


def test_a_year_without_leap_days_has_a_gap(clean, tmp_path):
    attributes = {"units": "days since 2020-02-27", "calendar": "noleap"}
    data = clean.assign_coords(time=("time", np.arange(6), attributes))
    days = open_dataset(write(data, tmp_path / "cmip.nc")).time.dt.day
    assert days.values.tolist() == [27, 28, 1, 2, 3, 4]


def test_rename_names_variables_and_axes_and_units_follow(clean, tmp_path):
    celsius = in_units(clean.temperature, "degC", offset=273.15)
    data = xr.Dataset({"TEMP": celsius, "u": clean[PRESSURE]}).rename(latitude="row")
    path = write(data, tmp_path / "mine.nc")
    rename = parse_rename(" TEMP = temperature, row=latitude,u=msl,")
    assert_same(open_dataset(path, rename), clean[["temperature", PRESSURE]])
    assert_same(open_dataset(clean, rename), clean)
    with pytest.raises(UserError, match="rename has TMEP"):
        open_dataset(path, {"TMEP": "temperature", "row": "latitude", "u": "msl"})
    with pytest.raises(UserError, match="two variables called u"):
        open_dataset(path, {"TEMP": "u"})


@pytest.mark.parametrize(
    "text", ["a", "a=", "=b", "a=b=c", "a=b,a=c", "a:b", "a=b;c=d"]
)
def test_a_mistyped_rename_is_refused(text):
    with pytest.raises(UserError, match="--rename"):
        parse_rename(text)


def test_rain_on_the_grid_of_era5_land_is_not_taken_to_be_hourly():
    coords = {"latitude": [50.2, 50.1, 50.0], "longitude": [0.0, 0.1, 0.2]}
    data = xr.Dataset({"tp": (tuple(coords), np.ones((3, 3)), {"units": "m"})}, coords)
    assert list(open_dataset(data)) == ["tp"]


@pytest.mark.parametrize(
    "name, values, attributes, expected",
    [
        ("z", [0, 0], {}, "geopotential_at_surface"),
        ("z", [0, 900], {}, "z"),
        ("z", [55e3], {}, "z"),
        ("tp", [0], {"long_name": "6-hour accumulated precipitation"}, "tp"),
        ("tp", [0], {"long_name": "Total precipitation"}, "total_precipitation"),
    ],
)
def test_a_short_name_is_not_trusted_against_the_file(
    name, values, attributes, expected
):
    times = np.datetime64("2020", "ns") + np.arange(len(values)) * np.timedelta64(
        1, "h"
    )
    coords = {"time": times, "latitude": [-45, 45], "longitude": [0, 180]}
    field = tuple(coords), np.multiply.outer(values, np.ones((2, 2))), attributes
    assert list(open_dataset(open_dataset(xr.Dataset({name: field}, coords)))) == [
        expected
    ]
