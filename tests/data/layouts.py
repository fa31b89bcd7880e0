"""Writes a clean dataset again in the conventions and formats that users have."""

import itertools
import json
import zipfile

import eccodes
import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr

from neuralwx.data.opening import read

MAP = ("latitude", "longitude")
PRESSURE = "mean_sea_level_pressure"


def write(dataset, path, **options):
    if path.suffix == ".nc":
        dataset.to_netcdf(path, **options)
    else:
        dataset.to_zarr(path, **{"zarr_format": 2, **options})
    return path


def assert_same(opened, expected, rtol=1e-6):
    loaded = read(opened)
    xr.testing.assert_allclose(loaded, expected, rtol=rtol, atol=0)
    for name, field in expected.items():
        assert loaded[name].attrs["units"] == field.attrs["units"]
        assert loaded[name].dtype == opened[name].dtype


def in_units(field, units, scale=1.0, offset=0.0):
    return ((field - offset) / scale).assign_attrs(units=units)


def north_first(data):
    return data.isel(latitude=slice(None, None, -1))


def dateline_first(data):
    longitude = (data.longitude + 180) % 360 - 180
    return data.assign_coords(longitude=longitude).sortby("longitude")


def repeated_end(data):
    longitude = [*data.longitude.values, data.longitude.values[0] + 360]
    return data.isel(longitude=[*range(14), 0]).assign_coords(longitude=longitude)


def levels_in_pascals(data):
    return data.assign_coords(level=data.level * 100.0).isel(level=[2, 1, 0])


def other_units(data):
    return data.assign(
        temperature=in_units(data.temperature, "degC", offset=273.15),
        geopotential=in_units(data.geopotential, "gpm", 9.80665),
        mean_sea_level_pressure=in_units(data[PRESSURE], "hPa", 100),
    )


def shuffled_times(data):
    return data.isel(time=[3, 0, 5, 1, 2, 4])


def grib_message(field, **keys):
    """One map as GRIB 2, its rows and columns in the order that it has them."""
    latitude, longitude = field.latitude.values, field.longitude.values % 360
    time = pd.Timestamp(field.time.values)
    handle = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    values = field.values.astype(float)
    settings = {
        "Ni": len(longitude),
        "Nj": len(latitude),
        "jScansPositively": int(latitude[1] > latitude[0]),
        "jPointsAreConsecutive": int(field.dims[0] == "longitude"),
        "latitudeOfFirstGridPointInDegrees": float(latitude[0]),
        "latitudeOfLastGridPointInDegrees": float(latitude[-1]),
        "longitudeOfFirstGridPointInDegrees": float(longitude[0]),
        "longitudeOfLastGridPointInDegrees": float(longitude[-1]),
        "iDirectionIncrementInDegrees": float((longitude[1] - longitude[0]) % 360),
        "jDirectionIncrementInDegrees": float(abs(latitude[1] - latitude[0])),
        "dataDate": int(f"{time:%Y%m%d}"),
        "dataTime": time.hour * 100,
        "bitsPerValue": 24,
        "missingValue": 1e30,
        "bitmapPresent": int(np.isnan(values).any()),
    }
    if "level" in field.coords:
        settings |= {"typeOfLevel": "isobaricInhPa", "level": int(field.level)}
    for key, value in (settings | keys).items():
        eccodes.codes_set(handle, key, value)
    eccodes.codes_set_values(handle, np.nan_to_num(values.ravel(), nan=1e30))
    message = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return message


def grib_messages(data, **keys):
    """Each map of a dataset whose variables have ecCodes' short names."""
    for name, field in data.items():
        field = field if "time" in field.dims else field.expand_dims(time=data.time[:1])
        axes = [axis for axis in field.dims if axis not in MAP]
        for index in itertools.product(*(range(field.sizes[x]) for x in axes)):
            one = field.isel(dict(zip(axes, index, strict=True)))
            yield grib_message(one, shortName=name, **keys)


def channels(data, separator):
    """The names of a dataset's maps, and their values by time, channel, row, column."""
    maps = {}
    for name, field in data.items():
        field = field.broadcast_like(data.time).transpose("time", ..., *MAP)
        if "level" in field.dims:
            for level in data.level.values:
                maps[f"{name}{separator}{level}"] = field.sel(level=level).values
        else:
            maps[name] = field.values
    return list(maps), np.stack(list(maps.values()), 1).astype(np.float32)


def write_anemoi(data, path, chunk=1, **attributes):
    names, values = channels(data, "_")
    values = values.reshape(*values.shape[:2], 1, -1)
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.attrs.update(variables=names, **attributes)
    group.create_array("data", data=values, chunks=(chunk, *values.shape[1:]))
    group.create_array("dates", data=data.time.values.astype("M8[s]"))
    rows, columns = np.meshgrid(data.latitude, data.longitude, indexing="ij")
    group.create_array("latitudes", data=rows.ravel())
    group.create_array("longitudes", data=columns.ravel())
    return path


def write_yearly_hdf5(data, folder, annotated=False, chunk=None):
    """Without annotation, the times must be six-hourly from each 1 January."""
    (folder / "train").mkdir(parents=True)
    for year, part in data.groupby("time.year"):
        names, values = channels(part, "")
        with h5py.File(folder / "train" / f"{year}.h5", "w") as file:
            chunks = chunk and (chunk, *values.shape[1:])
            file.create_dataset("fields", data=values, chunks=chunks)
            if annotated:
                file["timestamp"] = part.time.values.astype("M8[s]").astype(float)
                file["channel"] = np.array(names, "S")
    coords = {
        "lat": data.latitude.values.tolist(),
        "lon": data.longitude.values.tolist(),
    }
    description = {
        "h5_path": "fields",
        "dhours": 6,
        "coords": {**coords, "channel": names},
    }
    (folder / "data.json").write_text(json.dumps(description))
    return folder


def zipped(path, *files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, file.name)
            file.unlink()
    return path
