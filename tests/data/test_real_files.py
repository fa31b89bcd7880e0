"""Real files, each against a direct read with the library of its format."""

import zipfile

import eccodes
import netCDF4
import numpy as np
import pytest
import zarr

from neuralwx import UserError, open_dataset
from neuralwx.data.opening import read

G = 9.80665
NAMES = {
    "t": "temperature",
    "air": "temperature",
    "z": "geopotential",
    "gh": "geopotential",
    "hgt": "geopotential",
    "u": "u_component_of_wind",
    "uwnd": "u_component_of_wind",
    "v": "v_component_of_wind",
    "vwnd": "v_component_of_wind",
    "q": "specific_humidity",
    "shum": "specific_humidity",
    "r": "relative_humidity",
    "omega": "vertical_velocity",
    "msl": "mean_sea_level_pressure",
    "sp": "surface_pressure",
    "u10": "10m_u_component_of_wind",
    "v10": "10m_v_component_of_wind",
    "t2m": "2m_temperature",
    "tas": "2m_temperature",
    "d2m": "2m_dewpoint_temperature",
    "sst": "sea_surface_temperature",
    "tp": "total_precipitation",
}


def assert_holds(opened, name, values, latitude, longitude, **labels):
    values = np.ma.filled(values.astype(float), np.nan)
    values = (
        values * {"gh": G, "hgt": G, "r": 0.01}.get(name, 1) + (name == "sst") * 273.15
    )
    field = opened[NAMES.get(name, name)]
    field = field.sel({axis: x for axis, x in labels.items() if axis in field.dims})
    points = {
        "latitude": np.array(latitude),
        "longitude": np.array(longitude, float) % 360,
    }
    field = field.sel(points, method="nearest", tolerance=2e-3)
    np.testing.assert_allclose(field.values, values.reshape(field.shape), rtol=1e-6)


def assert_holds_netcdf(opened, file):
    axes = [
        next(file[x][:] for x in names if x in file.variables)
        for names in (("lat", "latitude"), ("lon", "longitude"))
    ]
    labels = {"level": np.array(file["level"][:])} if "level" in file.variables else {}
    if "since" in (time := file["time"]).units:
        dates = netCDF4.num2date(np.ravel(time[:]), time.units, time.calendar)
        labels["time"] = np.array([date.isoformat() for date in dates], "M8[ns]")
    fields = [x for x, v in file.variables.items() if v.ndim > 1 and "bnds" not in x]
    assert fields
    for name in fields:
        values, (latitude, longitude) = file[name][:], axes
        if name == "sst":
            values, longitude = values[..., :-1], longitude[:-1]
        assert_holds(opened, name, values, latitude, longitude, **labels)


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("files/test4.nc", None),
        ("files/test_zarr", "files/test4.nc"),
        ("files/era5_1995-07-14T12.nc", None),
        ("files/sst30e_netcdf.nc", None),
        ("files/tas_Amon_CanESM2_rcp85_r1i1p1_200701-200712.nc", None),
        ("icon_forecast.nc", None),
        ("ncep", None),
    ],
)
def test_netcdf(shared, name, original):
    opened = read(open_dataset(shared(f"data/{name}")))
    path = shared(f"data/{original or name}")
    for each in path.iterdir() if path.is_dir() else [path]:
        with netCDF4.Dataset(each) as file:
            assert_holds_netcdf(opened, file)


def test_zip(shared):
    path = shared("data/files/ERA5_UK_mixed_multi_netcdf.zip")
    opened = read(open_dataset(path))
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with netCDF4.Dataset("member", memory=archive.read(name)) as file:
                assert_holds_netcdf(opened, file)


@pytest.mark.parametrize(
    "name",
    [
        "era5-levels-members",
        "fields_with_missing_values",
        "pl_regular_ll",
        "regular_gg_sfc",
    ],
)
def test_grib(shared, name):
    path = shared(f"data/files/{name}.grib")
    opened, count = read(open_dataset(path)), 0
    with open(path, "rb") as file:
        while handle := eccodes.codes_grib_new_from_file(file):
            keys = ("cfVarName", "dataDate", "hour", "step", "number", "level", "Ni")
            short, date, hour, step, number, level, columns = (
                eccodes.codes_get(handle, x) for x in keys
            )
            latitudes, longitudes, values = (
                eccodes.codes_get_array(handle, x)
                for x in ("latitudes", "longitudes", "values")
            )
            if eccodes.codes_get(handle, "bitmapPresent"):
                values[eccodes.codes_get_array(handle, "bitmap") == 0] = np.nan
            eccodes.codes_release(handle)
            labels = {
                "time": f"{date}T{hour:02}:00:00",
                "prediction_timedelta": np.timedelta64(step, "h"),
                "number": number,
                "level": level,
            }
            assert_holds(
                opened,
                short,
                values,
                latitudes[::columns],
                longitudes[:columns],
                **labels,
            )
            count += len(values)
    assert count == sum(field.size for field in opened.values())


def test_anemoi(shared):
    path = shared("data/files/anemoi_era5.zarr")
    opened, group = read(open_dataset(path)), zarr.open_group(path, mode="r")
    grid = group["latitudes"][::120], group["longitudes"][:120]
    for index, name in enumerate(group.attrs["variables"]):
        values, labels = group["data"][:, index], {"time": group["dates"][:]}
        if name[-1].isdigit():
            name, labels["level"] = name[0], int(name[2:])
        assert_holds(
            opened,
            name,
            values[0] if name == "cos_latitude" else values,
            *grid,
            **labels,
        )


def test_a_reduced_grid_on_a_model_level_is_refused(shared):
    with pytest.raises(UserError, match="reduced Gaussian grid and model levels"):
        open_dataset(shared("data/files/O32_global.grib2"))
