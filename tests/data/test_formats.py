"""GRIB, zips, anemoi stores and yearly HDF5, and all formats mixed."""

import json
import pickle
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from data import layouts
from data.layouts import (
    PRESSURE,
    assert_same,
    grib_message,
    grib_messages,
    in_units,
    write,
    write_anemoi,
    write_yearly_hdf5,
    zipped,
)

from neuralwx import UserError, open_dataset
from neuralwx.data.opening import read
from neuralwx.data.precipitation import with_precipitation_totals

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

HOUR = np.timedelta64(1, "h")
SHORT = {
    "temperature": "t",
    "geopotential": "z",
    PRESSURE: "msl",
    "land_sea_mask": "lsm",
}
FAMILIES = [
    {},
    SHORT,
    {
        "temperature": "air",
        "geopotential": "hgt",
        PRESSURE: "slp",
        "land_sea_mask": "land",
    },
    {
        "temperature": "ta",
        "geopotential": "zg",
        PRESSURE: "psl",
        "land_sea_mask": "sftlf",
    },
    {"temperature": "tmpprs", "geopotential": "hgtprs", PRESSURE: "prmslmsl"},
]
AXIS_NAMES = {
    "time": ["time", "valid_time"],
    "level": ["level", "pressure_level", "plev", "isobaricInhPa", "lev"],
    "latitude": ["latitude", "lat"],
    "longitude": ["longitude", "lon"],
}
UNITS = {
    "temperature": [("K",), ("degK",), ("degC", 1, 273.15)],
    "geopotential": [("m2 s-2",), ("gpm", 9.80665), ("dam", 98.0665)],
    PRESSURE: [("Pascals",), ("hPa", 100), ("millibar", 100)],
    "land_sea_mask": [("1",), ("%", 0.01)],
}


def write_grib(path, messages):
    path.write_bytes(b"".join(messages))
    return path


def rewrite(part, stem, random):
    """In a random format and random conventions."""

    def pick(options):
        return options[random.integers(len(options))]

    def sometimes(*habits):
        nonlocal part
        for habit in habits:
            part = habit(part) if random.random() < 0.5 else part

    form = pick(["nc", "classic", "zarr2", "zarr3", "grib", "anemoi", "hdf5"])
    sometimes(layouts.north_first, layouts.dateline_first)
    part = part.isel(
        {
            x: random.permutation(part.sizes[x])
            for x in ("time", "level")
            if x in part.dims
        }
    )
    short = part.rename({name: SHORT[name] for name in part})
    if form == "anemoi":
        return write_anemoi(short, stem)
    if form == "hdf5":
        return write_yearly_hdf5(short, stem, annotated=True)
    if form == "grib":
        messages = list(
            grib_messages(short.transpose(*random.permutation(list(short.dims))))
        )
        path = write_grib(
            stem, [messages[i] for i in random.permutation(len(messages))]
        )
    else:
        sometimes(layouts.repeated_end)
        if "level" in part.dims:
            sometimes(lambda data: data.assign_coords(level=data.level * 100.0))
        part = part.assign({x: in_units(part[x], *pick(UNITS[x])) for x in part})
        part = part.transpose(*random.permutation(list(part.dims)))
        names = pick(FAMILIES) | {axis: pick(x) for axis, x in AXIS_NAMES.items()}
        part = part.rename(
            {old: new for old, new in names.items() if old in part.variables}
        )
        if form.startswith("zarr"):
            return write(part, stem, zarr_format=int(form[-1]))
        kind = "NETCDF3_64BIT" if form == "classic" else "NETCDF4"
        path = write(part, stem.with_suffix(".nc"), format=kind)
    return zipped(stem.with_suffix(".zip"), path) if random.random() < 0.3 else path


@pytest.mark.parametrize("seed", range(24))
def test_any_mixture_of_conventions_and_formats_gives_the_same_arrays(
    clean, tmp_path, seed
):
    random = np.random.default_rng(seed)
    names = random.permutation(["temperature", "geopotential", PRESSURE]).tolist()
    cut = random.integers(1, 4)
    for group in filter(None, [[*names[:cut], "land_sea_mask"], names[cut:]]):
        for times in np.array_split(random.permutation(6), random.integers(1, 3)):
            stem = tmp_path / f"{group[0]}_{times[0]}"
            rewrite(clean[group].isel(time=times), stem, random)
    before = sorted(tmp_path.rglob("*"))
    opened = pickle.loads(pickle.dumps(open_dataset(f"{tmp_path}/*")))
    assert not any(field.variable._in_memory for field in opened.values())
    xr.testing.assert_allclose(read(opened), clean, rtol=1e-6, atol=2e-6)
    selection = {
        axis: random.integers(size, size=3) for axis, size in clean.sizes.items()
    }
    xr.testing.assert_allclose(
        read(opened.isel(selection)), clean.isel(selection), rtol=1e-6, atol=2e-6
    )
    assert sorted(tmp_path.rglob("*")) == before


def test_grib_that_mixes_levels_as_gfs_does(clean, tmp_path):
    state = clean.isel(time=[0])
    t, height = state.temperature[0], state.geopotential / 9.80665
    flat = t.drop_vars("level")
    height[0, 0, 0, 0], flat[1, 0, 0] = 9999, np.nan
    messages = [
        *grib_messages(
            xr.Dataset({"gh": height, "t": state.temperature[:, 1:]}).isel(level=[1, 2])
        ),
        grib_message(height[0, 0], shortName="gh"),
        grib_message(flat[0], shortName="t", typeOfLevel="surface"),
        grib_message(flat[1], shortName="2t"),
        grib_message(flat[2], shortName="t", typeOfLevel="tropopause"),
        grib_message(flat[2], shortName="t", typeOfLevel="hybrid", level=1),
        grib_message(height[0, 1].drop_vars("level"), shortName="orog"),
        grib_message(flat[0, :, ::2], shortName="swh"),
    ]
    opened = read(open_dataset(write_grib(tmp_path / "gfs.t00z.pgrb2.f000", messages)))
    expected = {
        "geopotential": height * 9.80665,
        "temperature": state.temperature.where(state.level > 250),
        "t_surface": flat[:1],
        "2m_temperature": flat[1:2],
        "t_tropopause": flat[2:],
        "geopotential_at_surface": state.geopotential[0, 1],
    }
    assert set(opened) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(opened[name], values, rtol=1e-6)


def rain(field, first, last, **keys):
    return grib_message(
        field,
        **keys,
        productDefinitionTemplateNumber=8,
        shortName="tp",
        stepRange=f"{first}-{last}",
    )


def test_era5s_rain_from_short_forecasts_lies_at_its_valid_time(clean, tmp_path):
    era5 = {"setLocalDefinition": 1, "marsClass": "ea"}
    depth = clean[PRESSURE][:2] * 1e-5
    start = clean.time.values[0] - 6 * HOUR
    messages = [
        *grib_messages(
            clean[[PRESSURE]].isel(time=[0, 1]).rename({PRESSURE: "msl"}), **era5
        ),
        rain(depth[0].assign_coords(time=start), 5, 6, **era5),
        rain(depth[1].assign_coords(time=start), 11, 12, **era5),
    ]
    opened = open_dataset(write_grib(tmp_path / "era5.grib", messages))
    xr.testing.assert_allclose(read(opened).total_precipitation, depth / 1000)


def test_a_file_for_each_lead_and_totals_named_for_their_span(clean, tmp_path):
    maps = [x.assign_coords(time=clean.time.values[0]) for x in clean[PRESSURE]]
    totals = [[], [(0, 6, 1), (0, 6, 1)], [(6, 12, 2), (0, 12, 3)]]
    for index, spans in enumerate(totals):
        messages = [grib_message(maps[index], shortName="prmsl", step=6 * index)]
        messages += [
            rain(maps[i], first, last, centre="kwbc") for first, last, i in spans
        ]
        write_grib(tmp_path / f"f{6 * index:03}", messages)
        (tmp_path / f"f{6 * index:03}.idx").write_text("1:0:d=2020010100:PRMSL")
    opened = read(open_dataset(f"{tmp_path}/f*")).isel(time=0)
    np.testing.assert_array_equal(
        opened.prediction_timedelta, np.arange(0, 13, 6) * HOUR
    )
    np.testing.assert_allclose(opened[PRESSURE], maps[:3], rtol=1e-6)
    for name, last in [("6hr", 2), ("since_start", 3)]:
        millimetres = [maps[0] * np.nan, maps[1], maps[last]]
        np.testing.assert_allclose(
            opened[f"total_precipitation_{name}"] * 1000, millimetres, rtol=1e-6
        )


def test_two_fields_in_one_grib_message_are_both_read(clean, tmp_path):
    winds = clean.temperature[:2, 0].assign_coords(
        time=("time", clean.time.values[[0, 0]])
    )
    u, v = (
        grib_message(x, shortName=name) for x, name in zip(winds, "uv", strict=True)
    )
    position = 16
    while v[position + 4] != 4:
        position += int.from_bytes(v[position : position + 4])
    body = u[16:-4] + v[position:]
    message = u[:8] + (16 + len(body)).to_bytes(8) + body
    opened = open_dataset(write_grib(tmp_path / "cfsr.grb2", [b"HEADING\r\n", message]))
    for name, values in zip("uv", winds, strict=True):
        np.testing.assert_allclose(
            opened[f"{name}_component_of_wind"][0, 0], values, rtol=1e-6
        )


def test_grib_copies_that_differ_are_nan_and_a_cut_file_is_refused(
    clean, tmp_path, caplog
):
    messages = list(grib_messages(clean[[PRESSURE]].rename({PRESSURE: "msl"})))
    other = grib_message(clean[PRESSURE][1] + 1, shortName="msl")
    path = write_grib(tmp_path / "a.grib", [*messages, messages[0], other])
    assert_same(
        open_dataset(path), clean[[PRESSURE]].where(clean.time != clean.time[1])
    )
    assert "2 fields are repeated" in caplog.text
    path.write_bytes(b"".join(messages)[:-50])
    with pytest.raises(UserError, match=r"a\.grib is GRIB that is cut short"):
        open_dataset(path)


def test_an_unknown_grib_variable_with_a_further_axis_is_refused(clean, tmp_path):
    maps = [grib_message(clean[PRESSURE][0] + i, shortName="swh") for i in range(2)]
    with pytest.raises(UserError, match="several fields of swh"):
        open_dataset(write_grib(tmp_path / "a.grib", maps))


def test_the_kept_list_of_a_large_grib_file_follows_changes(
    clean, tmp_path, monkeypatch
):
    monkeypatch.setattr("neuralwx.data.formats.grib_messages._WORTH_KEEPING", 0)
    messages = list(grib_messages(clean[[PRESSURE]].rename({PRESSURE: "msl"})))
    path = write_grib(tmp_path / "a.grib", messages[3:])
    open_dataset(path)
    open_dataset(write_grib(path, messages))
    monkeypatch.delattr("neuralwx.data.formats.grib_messages._scan")
    assert_same(open_dataset(path), clean[[PRESSURE]])


def test_a_new_climate_data_store_zip_under_any_name(clean, tmp_path, caplog):
    data = clean[[PRESSURE]].assign(
        total_precipitation=clean[PRESSURE].assign_attrs(units="m")
    )
    stored = data.rename(
        {PRESSURE: "msl", "total_precipitation": "tp", "time": "valid_time"}
    )
    stored = stored.assign_coords(number=0, expver=("valid_time", ["0001"] * 6))
    waves = stored[["tp"]].rename(tp="swh").isel(longitude=slice(None, None, 2))
    files = {
        "oper_stepType-instant": stored[["msl"]],
        "oper_stepType-accum": stored[["tp"]],
        "wave_stepType-instant": waves,
    }
    paths = [write(x, tmp_path / f"data_stream-{name}.nc") for name, x in files.items()]
    assert_same(open_dataset(zipped(tmp_path / "download.nc", *paths)), data)
    assert "swh: left out, being on another grid" in caplog.text


@pytest.mark.parametrize("name", ["../x.nc", "a/../../x.nc", "..\\x.nc", "/x.nc"])
def test_a_zip_member_that_points_outside_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"CDF")
    with pytest.raises(UserError, match="points outside"):
        open_dataset(tmp_path / "a.zip")


def test_a_pickled_array_is_refused_before_it_is_decoded(clean, tmp_path):
    clean = clean.assign_coords(label=np.array(["a"], object))
    path = write(clean, tmp_path / "data.zarr", consolidated=False)
    metadata = json.loads((path / "label/.zarray").read_text())
    metadata["compressor"] = {"id": "pickle"}
    (path / "label/.zarray").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="label as a pickle"):
        open_dataset(path)


def test_a_failed_download_in_a_folder_is_not_passed_over(clean, tmp_path):
    write(clean, tmp_path / "a.nc")
    (tmp_path / "README").write_text("ERA5")
    assert_same(open_dataset(tmp_path), clean)
    (tmp_path / "b.nc").write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r"b\.nc is neither"):
        open_dataset(tmp_path)


def test_what_netcdf_never_wrote_is_nan(clean, tmp_path):
    path = write(clean[[PRESSURE]], tmp_path / "a.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("sp", "f4", clean[PRESSURE].dims)[:2] = 1e5
    values = open_dataset(path).surface_pressure.values
    assert (values[:2] == 1e5).all() and np.isnan(values[2:]).all()


def test_anemois_missing_dates_accumulations_and_model_levels(clean, tmp_path):
    data = clean.rename(SHORT).assign(tp=clean[PRESSURE], q_137=clean[PRESSURE])
    details = {"q_137": {"mars": {"levtype": "ml"}}}
    path = write_anemoi(
        data,
        tmp_path / "a.zarr",
        missing_dates=["2020-01-01T06:00:00"],
        variables_metadata=details,
    )
    opened = open_dataset(path)
    assert_same(opened.drop_vars("tp"), clean.drop_isel(time=1))
    assert "tp" in open_dataset(opened)
    assert "total_precipitation_6hr" in open_dataset(path, {"tp": "tp06"})
    details["tp"] = {"process": "accumulation", "period": ["6h", "12h"]}
    zarr.open_group(path).attrs["variables_metadata"] = details
    assert "total_precipitation_6hr" in open_dataset(path)
    zarr.open_group(path)["longitudes"][-14:] = np.arange(14) * 20
    with pytest.raises(UserError, match="reduced, projected or unstructured"):
        open_dataset(path)


def test_yearly_files_take_their_times_from_their_names(clean, tmp_path):
    times = [*clean.time.values[:3], *(clean.time.values[:3] + 366 * 24 * HOUR)]
    clean = clean.assign_coords(time=times)
    folder = write_yearly_hdf5(clean.rename(SHORT), tmp_path)
    assert_same(open_dataset(folder), clean)
    assert_same(open_dataset(folder / "train/2021.h5"), clean.isel(time=[3, 4, 5]))
    with h5py.File(folder / "train/2020.h5", "a") as file:
        file["fields"][1] = 0
    assert open_dataset(folder).temperature[1].isnull().all()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["u100", "t100"], ["u_component_of_wind", "temperature"]),
        (["u100", "u100m"], ["u_component_of_wind", "100m_u_component_of_wind"]),
        (["u10", "t500"], ["10m_u_component_of_wind", "temperature"]),
        (["z", "z500"], ["geopotential_at_surface", "geopotential"]),
    ],
)
def test_a_channels_number_is_a_level_or_a_height(clean, tmp_path, names, expected):
    data = xr.Dataset(dict.fromkeys(names, clean[PRESSURE]))
    assert set(open_dataset(write_yearly_hdf5(data, tmp_path))) == set(expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("dhours"), "dhours"),
        (lambda d: d.update(h5_path="Fields"), "no array 'Fields'"),
        (lambda d: d.update(dhours=2000), "more than a year holds"),
        (lambda d: d["coords"].pop("channel"), "does not label its channel"),
        (lambda d: d["coords"]["lat"].pop(), "5 entries on its lat axis"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(clean, tmp_path, spoil, message):
    write_yearly_hdf5(clean.rename(SHORT), tmp_path)
    description = json.loads((tmp_path / "data.json").read_text())
    spoil(description)
    (tmp_path / "data.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize("form", ["zarr", "nc", "anemoi", "hdf5"])
@pytest.mark.parametrize("count", [1, 3])
def test_fields_say_how_many_times_share_a_chunk(clean, tmp_path, form, count):
    data = xr.Dataset(
        {"tp06": in_units(clean[PRESSURE], "mm"), "lsm": clean.land_sea_mask}
    )
    if form == "anemoi":
        write_anemoi(data, tmp_path / "a", count)
    elif form == "hdf5":
        write_yearly_hdf5(data, tmp_path / "a", chunk=count)
    else:
        encoding = {
            "tp06": {"chunks" if form == "zarr" else "chunksizes": (14, count, 5)}
        }
        data = data.transpose("longitude", "time", ...).rename(time="valid_time")
        write(data, tmp_path / f"a.{form}", encoding=encoding)
    write(clean[["temperature"]], tmp_path / "b.nc")
    opened = with_precipitation_totals(
        open_dataset(tmp_path), ["total_precipitation_12hr"]
    )
    expected = {"preferred_chunks": {"time": count}} if count > 1 else {}
    for each in (opened, open_dataset(opened)):
        assert each.total_precipitation_6hr.encoding == expected
        assert each.total_precipitation_12hr.encoding == expected
        assert each.temperature.encoding == each.land_sea_mask.encoding == {}


def test_grib_variables_with_no_time_in_common_keep_their_own(clean, tmp_path):
    maps = clean[PRESSURE]
    messages = [
        grib_message(maps[0], shortName="msl"),
        grib_message(maps[1], shortName="sp"),
    ]
    opened = open_dataset(write_grib(tmp_path / "monthly.grib", messages))
    np.testing.assert_allclose(opened[PRESSURE], [maps[0], maps[1] * np.nan], 1e-6)
    np.testing.assert_allclose(opened.surface_pressure[1], maps[1], 1e-6)
