import concurrent.futures
import functools
import http.server
import pickle
import threading

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from data.layouts import (
    MAP,
    PRESSURE,
    assert_same,
    dateline_first,
    in_units,
    levels_in_pascals,
    north_first,
    other_units,
    repeated_end,
    shuffled_times,
    write,
)

from neuralwx.data.channels import Channel, channels_of, level_index
from neuralwx.data.opening import open_dataset, open_global, read
from neuralwx.data.stores import storage_options
from neuralwx.data.units import conversion
from neuralwx.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def weatherbench(data):
    mask = data.land_sea_mask.expand_dims(time=data.time)
    return data.assign(land_sea_mask=mask).transpose(..., "longitude", "latitude")


def climate_data_store(data):
    data = data.assign_coords(number=0, expver=("time", ["0001"] * 6))
    names = {"temperature": "t", "geopotential": "z", PRESSURE: "msl"}
    return data.rename(names).rename(
        time="valid_time", level="pressure_level", land_sea_mask="lsm"
    )


def deepmind(data):
    dates = data.time.values
    data = data.assign(
        {name: data[name].expand_dims("batch") for name in list(data)[:3]}
    )
    data = data.assign_coords(time=dates - dates[0])
    data = data.assign_coords(datetime=(("batch", "time"), dates[np.newaxis]))
    return data.rename(latitude="lat", longitude="lon")


def two_versions(data):
    early = data.time < data.time[4]
    versions = [data[PRESSURE].where(early), data[PRESSURE].where(~early)]
    return data.assign({PRESSURE: xr.concat(versions, pd.Index([1, 5], name="expver"))})


HABITS = [
    north_first,
    dateline_first,
    repeated_end,
    levels_in_pascals,
    other_units,
    shuffled_times,
]


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize(
    "layout", [*HABITS, weatherbench, climate_data_store, deepmind, two_versions]
)
def test_each_layout_gives_the_clean_file(clean, tmp_path, layout, suffix):
    opened = open_dataset(write(layout(clean), tmp_path / f"data{suffix}"))
    assert not any(field.variable._in_memory for field in opened.values())
    assert opened.time.dtype == "datetime64[ns]"
    assert_same(opened, clean)
    xr.testing.assert_identical(read(open_dataset(opened)), read(opened))


@pytest.mark.parametrize("seed", range(8))
def test_any_selection_of_any_split_matches_memory(clean, tmp_path, seed):
    random = np.random.default_rng(seed)
    axis = random.choice(["time", "level"])
    parts = np.array_split(random.permutation(clean.sizes[axis]), 2)
    files = [clean[["temperature", "geopotential"]].isel({axis: p}) for p in parts]
    files.append(clean[[PRESSURE, "land_sea_mask"]])
    for index, part in enumerate(files):
        part = other_units(clean)[list(part)].sel(part.coords) if index == 1 else part
        for habit in (north_first, dateline_first, repeated_end):
            part = habit(part) if random.random() < 0.5 else part
        part = part.transpose(*random.permutation(list(part.dims)))
        write(part, tmp_path / f"{index}{random.choice(['.nc', '.zarr'])}")

    opened = pickle.loads(pickle.dumps(open_dataset(f"{tmp_path}/*")))
    for _ in range(6):
        selection = {
            name: [
                int(random.integers(-size, size)),
                random.integers(size, size=3),
                slice(int(random.integers(size + 1)), None),
                slice(None, None, int(random.choice([-2, -1, 1, 2]))),
            ][random.integers(4)]
            for name, size in clean.sizes.items()
        }
        assert_same(opened.isel(selection), clean.isel(selection))


def test_one_time_and_one_level_become_axes(clean, tmp_path):
    opened = open_dataset(write(clean.isel(time=2, level=1), tmp_path / "state.nc"))
    assert_same(opened, clean.isel(time=[2], level=[1]))


def test_a_file_for_each_time_joins(clean, tmp_path):
    paths = [write(clean.isel(time=i), tmp_path / f"{9 - i}.nc") for i in range(6)]
    assert_same(open_dataset(paths), clean)
    assert_same(open_dataset(", ".join(map(str, [*paths, paths[0]]))), clean)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_a_forecast_keeps_its_leads_and_members(clean, tmp_path, suffix):
    hours = np.array([6, 12])
    forecast = clean[[PRESSURE]].expand_dims(prediction_timedelta=hours, number=[0, 1])
    forecast.prediction_timedelta.attrs["units"] = "hours"
    opened = open_dataset(write(forecast, tmp_path / f"forecast{suffix}"))
    assert opened[PRESSURE].dims == ("time", "number", "prediction_timedelta", *MAP)
    np.testing.assert_array_equal(opened.prediction_timedelta, hours.astype("m8[h]"))


def test_leads_in_fractions_of_a_day_are_whole_seconds(clean):
    hours = np.array([1, 2, 7])
    days = ("step", np.float32(hours / 24), {"units": "days"})
    opened = open_dataset(clean.expand_dims(step=3).assign_coords(step=days))
    np.testing.assert_array_equal(opened.prediction_timedelta, hours.astype("m8[h]"))


def test_names(clean):
    data = xr.Dataset({"z": 0 * clean[PRESSURE].drop_attrs(), "mine": clean[PRESSURE]})
    assert list(open_dataset(data)) == ["geopotential_at_surface", "mine"]
    height = (clean.geopotential / 9.80665).drop_attrs()
    assert_same(open_dataset(xr.Dataset({"gh": height})), clean[["geopotential"]])
    both = open_dataset(xr.Dataset({"gh": height, "z": clean.geopotential}))
    assert list(both) == ["gh", "geopotential"]


@pytest.mark.parametrize(
    ("units", "target", "value", "expected"),
    [
        ("m^2/s^2", "m**2 s**-2", 3, 3),
        ("m.s-1", "m s**-1", 3, 3),
        ("1/s", "s**-1", 3, 3),
        ("Pascal/s", "Pa s**-1", 3, 3),
        ("km/h", "m s**-1", 36, 10),
        ("g/kg", "kg kg**-1", 3, 0.003),
        ("°C", "K", 0, 273.15),
        ("degrees_F", "K", 32, 273.15),
        ("kg m-2", "m", 3, 0.003),
        ("%", "(0 - 1)", 50, 0.5),
        ("degK", "K", 3, 3),
        ("deg_C", "K", 0, 273.15),
        ("Degrees Celsius", "K", 0, 273.15),
        ("mb", "Pa", 3, 300),
        ("Pascals", "Pa", 3, 3),
        ("kt", "m s**-1", 3600, 1852),
        ("dam", "m**2 s**-2", 1, 98.0665),
        ("m2 s-2", "m**2 s**-2", 3, 3),
        ("m of water equivalent", "m", 3, 3),
        ("kg/m^2", "kg m**-2", 3, 3),
        ("mm/day", "kg m**-2 s**-1", 86400, 1),
        ("W m**-2 s", "J m**-2", 3, 3),
        ("1", "kg kg**-1", 3, 3),
    ],
)
def test_units_convert_however_they_are_spelled(units, target, value, expected):
    scale, offset = conversion(units, target)
    assert scale * value + offset == pytest.approx(expected)


@pytest.mark.parametrize(
    ("units", "target"),
    [("mol mol-1", "kg kg**-1"), ("W m-2", "J m**-2"), ("m/s", "Pa s**-1"), ("(", "K")],
)
def test_units_of_another_quantity_do_not_convert(units, target):
    assert conversion(units, target) is None


def test_missing_and_repeated_times_stay(clean, tmp_path):
    write(clean.isel(time=[0, 1, 2]), tmp_path / "a.zarr")
    write(clean.isel(time=[2, 4, 5]), tmp_path / "b.zarr")
    assert_same(open_dataset(f"{tmp_path}/*"), clean.isel(time=[0, 1, 2, 2, 4, 5]))


def test_variables_are_cut_to_common_times_aloud(clean, tmp_path, caplog):
    write(clean[["temperature"]].isel(time=[0, 1, 1, 2, 3]), tmp_path / "a.nc")
    write(clean[[PRESSURE]].isel(time=[1, 3, 4]), tmp_path / "b.nc")
    expected = clean[["temperature", PRESSURE]].isel(time=[1, 1, 3])
    assert_same(open_dataset(f"{tmp_path}/*"), expected)
    assert "leaving out 3" in caplog.text


def test_grids_merge_only_if_they_differ_by_rounding(clean, tmp_path):
    first = write(clean[["temperature"]], tmp_path / "a.nc")
    other = clean[[PRESSURE]]
    rounded = other.assign_coords(longitude=other.longitude.astype("f4") - 1e-6)
    opened = open_dataset([first, write(rounded, tmp_path / "b.nc")])
    assert_same(opened, clean[["temperature", PRESSURE]])
    shifted = other.assign_coords(longitude=other.longitude + 1)
    with pytest.raises(UserError, match=r"a\.nc.*c\.nc.*different grid"):
        open_dataset([first, write(shifted, tmp_path / "c.nc")])


def test_a_variable_with_fewer_levels_is_nan_at_the_others_and_says_so(clean, tmp_path):
    write(clean[["temperature"]], tmp_path / "a.nc")
    write(clean[["geopotential"]].isel(level=[2, 0]), tmp_path / "b.nc")
    expected = clean[["temperature", "geopotential"]].copy(deep=True)
    expected.geopotential[:, 1] = np.nan
    opened = open_dataset(tmp_path)
    assert_same(opened, expected)
    assert [c.level for c in channels_of(opened, opened)] == [250, 850] * 2
    assert len(channels_of(opened, ["temperature"])) == 3
    assert level_index(opened, Channel("geopotential", 850)) == 2
    with pytest.raises(UserError, match="no geopotential at 500"):
        level_index(opened, Channel("geopotential", 500))


def test_one_variable_with_levels_that_partly_overlap_is_refused(clean, tmp_path):
    write(clean[["temperature"]].isel(level=[0, 1]), tmp_path / "a.nc")
    write(clean[["temperature"]].isel(level=[1, 2]), tmp_path / "b.nc")
    with pytest.raises(UserError, match="overlap"):
        open_dataset(f"{tmp_path}/*")


@pytest.mark.parametrize(
    "region",
    [{"longitude": slice(8)}, {"latitude": slice(2, None)}, {"longitude": [0, 1, 13]}],
)
def test_a_region_opens_but_is_never_taken_for_the_globe(clean, tmp_path, region):
    path = write(dateline_first(clean.isel(region)), tmp_path / "part.nc")
    assert_same(open_dataset(path), clean.isel(region))
    with pytest.raises(UserError, match=r"part\.nc does not cover the globe"):
        open_global(path)


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_packed_fields_beside_strings(clean, tmp_path, version, consolidated):
    clean.temperature[0, 0, 0, 0] = clean[PRESSURE][1, 1, 1] = np.nan
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 260.0}
    path = write(
        clean.assign(label=("time", np.array(list("abcdef"), object))),
        tmp_path / "packed.zarr",
        zarr_format=version,
        consolidated=consolidated,
        encoding={
            "temperature": {**packing, "_FillValue": -32767},
            PRESSURE: {"_FillValue": -9999.0},
        },
    )
    assert_same(open_dataset(path), clean, rtol=3e-5)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize(
    ("version", "options"),
    [
        (2, {"fill_value": None}),
        (2, {"fill_value": 0}),
        (2, {"fill_value": 0, "compressors": numcodecs.LZ4()}),  # Not TensorStore's.
        (3, {"fill_value": 0}),
        (3, {"fill_value": 0, "shards": (6, 5, 14)}),
    ],
)
def test_an_unwritten_chunk_is_nan_and_a_written_zero_is_zero(
    clean, tmp_path, version, options, dtype
):
    path = tmp_path / "data.zarr"
    write(clean[[PRESSURE]], path, zarr_format=version, consolidated=False)
    axes = ["time", *MAP]
    if version == 2:
        options = {**options, "attributes": {"_ARRAY_DIMENSIONS": axes}}
    else:
        options = {**options, "dimension_names": axes}
    array = zarr.open_group(path).create_array(
        "rain", shape=(6, 5, 14), chunks=(3, 5, 14), dtype=dtype, **options
    )
    array[:3] = written = np.arange(3 * 70).reshape(3, 5, 14) % 3
    opened = open_dataset(path)
    for copy in (opened, pickle.loads(pickle.dumps(opened))):
        rain = read(copy).rain
        np.testing.assert_array_equal(rain[:3], written)
        assert rain[3:].isnull().all()


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
@pytest.mark.parametrize(
    ("version", "codec"),
    [
        (2, numcodecs.Shuffle(4)),
        (3, {"name": "numcodecs.bitround", "configuration": {"keepbits": 22}}),
    ],
)
def test_a_store_with_filters_is_read_and_its_damage_named(
    clean, tmp_path, version, codec
):
    path, encoding = tmp_path / "data.zarr", {PRESSURE: {"filters": [codec]}}
    north_first(clean).to_zarr(path, zarr_format=version, encoding=encoding)
    assert_same(open_dataset(path), clean)
    next((path / PRESSURE).glob("0.0.0" if version == 2 else "c/0/0/0")).write_text(
        "no"
    )
    with pytest.raises(UserError, match=f"Cannot read {PRESSURE}"):
        read(open_dataset(path))


def test_a_long_mostly_empty_time_axis_opens_with_its_static_fields(clean, tmp_path):
    count, path = 1_300_000, tmp_path / "arco.zarr"
    times = pd.date_range("1900-01-01", periods=count, freq="h", unit="ns")
    write(xr.Dataset(coords={**clean.coords, "time": times}), path, consolidated=False)
    for name in (PRESSURE, "land_sea_mask"):
        array = zarr.open_group(path).create_array(
            name,
            shape=(count, 5, 14),
            chunks=(1, 5, 14),
            dtype="f4",
            attributes={"_ARRAY_DIMENSIONS": ["time", *MAP]},
        )
        array[count // 2] = clean.land_sea_mask.values
    frames = read(open_dataset(path).isel(time=[0, count // 2]))
    np.testing.assert_array_equal(frames.land_sea_mask, clean.land_sea_mask)
    np.testing.assert_array_equal(frames[PRESSURE][1], clean.land_sea_mask)
    assert frames[PRESSURE][0].isnull().all()


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_threads_read_the_right_frames(clean, tmp_path, suffix):
    write(clean.isel(time=slice(3)), tmp_path / f"a{suffix}")
    write(clean.isel(time=slice(3, None)), tmp_path / f"b{suffix}")
    opened = open_dataset(f"{tmp_path}/*")
    windows = np.random.default_rng(0).integers(6, size=(60, 2))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        frames = pool.map(lambda window: read(opened.isel(time=window)), windows)
    for window, frame in zip(windows, frames, strict=True):
        np.testing.assert_array_equal(frame.temperature, clean.temperature[window])
    assert not opened.land_sea_mask.variable._in_memory


def test_a_store_is_read_over_http(clean, tmp_path):
    write(north_first(clean), tmp_path / "data.zarr")
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=tmp_path
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert_same(open_dataset(f"{url}/data.zarr"), clean)
            with pytest.raises(UserError, match=r"absent\.zarr"):
                open_dataset(f"{url}/absent.zarr")
        finally:
            server.shutdown()


def test_only_public_buckets_are_anonymous_and_cloud_storage_names_its_extra(
    monkeypatch,
):
    # Only the options are built here: nothing is opened.
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    assert storage_options("gs://weatherbench2/data.zarr") == {"token": "anon"}
    assert storage_options("gs://bucket/data.zarr") == {}
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install gcsfs"):
        storage_options("gs://bucket/data.zarr")


def curvilinear(data):
    rows, columns = xr.broadcast(data.latitude, data.longitude)
    data = data.drop_vars(MAP).rename(latitude="y", longitude="x")
    return data.assign_coords(
        lat=(("y", "x"), rows.values), lon=(("y", "x"), columns.values)
    )


def hybrid_in_hectopascals(data):
    attributes = {"units": "hPa", "long_name": "hybrid level at midpoints"}
    return data.assign_coords(level=data.level.assign_attrs(attributes))


def thirty_day_months(data):
    attributes = {"units": "days since 2001-02-27", "calendar": "360_day"}
    return data.assign_coords(time=("time", np.arange(6), attributes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.stack(cell=MAP).reset_index("cell"), "reduced or unstructured"),
        (curvilinear, "projected or curvilinear"),
        (lambda d: d.assign_coords(level=[135, 136, 137]), "model levels"),
        (lambda d: d.rename(level="hybrid"), "model levels"),
        (hybrid_in_hectopascals, "model levels"),
        (lambda d: d.rename(latitude="y"), "no latitude axis"),
        (thirty_day_months, "360_day"),
        (lambda d: d.assign_coords(time=range(6)), "not dates"),
        (lambda d: d.isel(time=[]), "empty time"),
        (lambda d: d.isel(level=[0, 0]), "same level"),
        (lambda d: d.assign_coords(level=d.level.assign_attrs(units="m")), "pressure"),
        (lambda d: d.expand_dims(batch=2), "batch of 2"),
        (lambda d: d.assign(sp=in_units(d[PRESSURE], "K")), "sp in 'K'"),
    ],
)
def test_unusable_contents_are_refused_by_name(clean, tmp_path, spoil, message):
    with pytest.raises(UserError, match=rf"bad\.nc.*{message}"):
        open_dataset(write(spoil(clean), tmp_path / "bad.nc"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"GRIB\0\0", "GRIB"),
        (b"PK\3\4", "zip"),
        (b"", "neither"),
        (b"\x89HDF\r\n\x1a\n", "Cannot open"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, contents, message):
    (tmp_path / "bad.nc").write_bytes(contents)
    with pytest.raises(UserError, match=message) as caught:
        open_dataset(tmp_path / "bad.nc")
    assert "bad.nc" in str(caught.value) and "\n" not in str(caught.value)


def test_paths_that_name_no_data_are_refused(tmp_path):
    for path, message in [
        (tmp_path / "absent.nc", "does not exist"),
        (tmp_path / "*.nc", "No file matches"),
        (tmp_path, "not a Zarr store"),
        ("", "No data"),
    ]:
        with pytest.raises(UserError, match=message):
            open_dataset(path)


@pytest.mark.parametrize("format", ["NETCDF3_64BIT", "NETCDF4"])
@pytest.mark.parametrize("end", [2000, 10_000, -4])
def test_a_broken_download_is_refused(clean, tmp_path, format, end):
    path = write(clean, tmp_path / "cut.nc", format=format)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(UserError, match=r"cut\.nc"):
        open_dataset(path)


def test_a_damaged_store_names_the_variable_or_the_path(clean, tmp_path):
    path = write(clean, tmp_path / "data.zarr")
    (path / "temperature/0.0.0.0").write_bytes(b"not a chunk")
    opened = open_dataset(path)
    assert_same(opened[[PRESSURE]], clean[[PRESSURE]])
    with pytest.raises(UserError, match="Cannot read temperature"):
        read(opened)
    (path / ".zmetadata").write_text("{")
    with pytest.raises(UserError, match=r"Cannot open .*data\.zarr"):
        open_dataset(path)


def test_real_climate_data_store_files(shared):
    folder = shared("data/era5_winter")
    frames = read(open_dataset(f"{folder}/*.zarr").isel(time=[89, 90]))
    for name, store, short in [(PRESSURE, "msl", "msl"), ("vorticity", "vo850", "vo")]:
        direct = xr.open_zarr(folder / f"{store}.zarr", chunks=None)[short]
        np.testing.assert_array_equal(frames[name], direct[89:91].values[..., ::-1, :])


def test_real_sample_batch(shared):
    path = shared("reference/graphcast/input.nc")
    opened, direct = open_dataset(path), xr.load_dataset(path, decode_timedelta=True)
    np.testing.assert_array_equal(opened.time, direct.datetime[0])
    np.testing.assert_array_equal(opened.temperature, direct.temperature[0])


def test_real_single_state(shared):
    path = shared("data/era5_19590102_37_levels.nc")
    direct = xr.load_dataset(path).temperature.values.swapaxes(1, 2)
    np.testing.assert_array_equal(open_dataset(path).temperature, direct[np.newaxis])
