import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import xarray as xr
import zarr
from data.layouts import MAP, PRESSURE, north_first, write
from filelock import FileLock

from neuralwx import UserError, open_dataset, prepare_dataset
from neuralwx.data.channels import channels_of
from neuralwx.data.frames import Frames
from neuralwx.data.opening import read
from neuralwx.data.paths import draft_of
from neuralwx.data.statistics import compute_statistics
from neuralwx.data.stored_statistics import stored_statistics
from neuralwx.geometry.grids import Grid, latitude_weights
from neuralwx.preparation import building

HOUR = np.timedelta64(1, "h")
SEA = "sea_surface_temperature"

# Is killed without warning when the given function has run twice.
KILLED = """
import os, signal, sys
from neuralwx.preparation import building, tasks
tasks._THREADS = 1
name, source, out = sys.argv[1:]
original = getattr(building, name)
def fatal(*arguments):
    if fatal.calls == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    original(*arguments)
    fatal.calls += 1
fatal.calls = 0
setattr(building, name, fatal)
building.prepare_dataset(source, out, grid="8x4")
"""


def prepare(paths, out, **options):
    return prepare_dataset(paths, out, progress=False, **options)


@pytest.fixture(scope="module")
def hourly():
    random = np.random.default_rng(0)
    coords = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(140) * HOUR,
        "level": [500, 850],
        **Grid.named("16x8").coords,
    }
    land = np.arange(16) < 5
    fields = {
        "temperature": (
            tuple(coords),
            random.normal(size=(140, 2, 8, 16)).cumsum(0) + 250,
        ),
        "total_precipitation": (("time", *MAP), random.random((140, 8, 16))),
        SEA: (("time", *MAP), np.where(land, np.nan, np.full((140, 8, 16), 290))),
    }
    return xr.Dataset(fields, coords).astype(np.float32)


@pytest.fixture(scope="module")
def source(hourly, tmp_path_factory):
    return write(north_first(hourly), tmp_path_factory.mktemp("source") / "hourly.nc")


@pytest.fixture(scope="module")
def store(source):
    prepare(source, source.with_name("whole.zarr"), grid="8x4")
    return source.with_name("whole.zarr")


def statistics_of(data, times, step=6 * HOUR, grid=None, levels=()):
    channels = channels_of(data, ["temperature", SEA], levels)
    frames = Frames(data, channels, grid or Grid.of(data))
    return stored_statistics(data, frames, times, step), frames


def test_regridding_keeps_the_mean_and_a_constant_ocean_and_its_coast(hourly, store):
    def mean(field):
        return (field.mean("longitude") * latitude_weights(field.latitude.values)).mean(
            "latitude"
        )

    data = read(open_dataset(store))
    np.testing.assert_allclose(mean(data.temperature), mean(hourly.temperature), 1e-6)
    # Only the second of the new columns lies wholly over land.
    np.testing.assert_array_equal(data[SEA][5, 2], [290, np.nan, *[290] * 6])
    assert zarr.open_group(store)["temperature"].chunks == (1, 2, 4, 8)
    xr.testing.assert_equal(xr.open_zarr(store, chunks=None), data)


def test_selection_and_rain_summed_over_the_step(hourly, source, tmp_path):
    out = tmp_path / "out.zarr"
    prepare(
        source,
        out,
        variables=["t", "tp"],
        levels=[850],
        period="2020-01-01T05/2020-01-02",
        step="6h",
    )
    data, times = read(open_dataset(out)), slice(6, 48, 6)
    assert set(data) == {"temperature", "total_precipitation_6hr"}
    xr.testing.assert_equal(data.temperature, hourly.temperature[times, 1:])
    totals = hourly.total_precipitation.rolling(time=6).sum()[times]
    xr.testing.assert_allclose(data.total_precipitation_6hr, totals)


def test_static_fields_come_from_another_grid(clean, source, tmp_path):
    mask = xr.full_like(clean.land_sea_mask, 0.25).to_dataset(name="LAND_FRACTION")
    static = write(mask.assign(msl=clean[PRESSURE]), tmp_path / "static.nc")
    prepare(
        source,
        tmp_path / "out.zarr",
        period="2020-01-01T00/2020-01-01T02",
        static=static,
        rename={"LAND_FRACTION": "lsm"},
    )
    data = open_dataset(tmp_path / "out.zarr")
    np.testing.assert_allclose(data.land_sea_mask, np.full((8, 16), 0.25))
    assert PRESSURE not in data


def test_an_ensemble_is_kept_whole_or_cut_to_a_member(clean, tmp_path):
    ensemble = xr.concat([clean[[PRESSURE]], clean[[PRESSURE]] + 1], "number")
    ensemble = ensemble.assign_coords(number=[3, 4]).transpose("time", ...)
    prepare(ensemble, tmp_path / "all.zarr")
    xr.testing.assert_equal(read(open_dataset(tmp_path / "all.zarr")), ensemble)
    prepare(ensemble, tmp_path / "one.zarr", member=4)
    xr.testing.assert_equal(
        read(open_dataset(tmp_path / "one.zarr")), clean[[PRESSURE]] + 1
    )


@pytest.mark.parametrize(
    ("selection", "options", "message"),
    [
        ({"longitude": slice(8)}, {"grid": "8x4"}, "does not cover the globe"),
        ({"time": slice(None, None, 3)}, {"step": "6h"}, "not every hour"),
        ({"time": slice(None, None, 4)}, {"step": "6h"}, "no multiple"),
        ({"time": [0, 0]}, {}, "more than once"),
        ({}, {"variables": ["rain"]}, "no variable rain"),
        ({}, {"levels": [300]}, "--levels has 300"),
        ({}, {"period": "1999/2000"}, "the data runs from"),
        ({}, {"member": 1}, "no members"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(
    hourly, tmp_path, selection, options, message
):
    with pytest.raises(UserError, match=message):
        prepare(hourly.isel(selection), tmp_path / "out.zarr", **options)
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked_and_an_input_never(clean, tmp_path):
    out = tmp_path / "out.zarr"
    prepare(clean, out)
    with pytest.raises(UserError, match="--overwrite"):
        prepare(clean, out)
    with pytest.raises(UserError, match="among the inputs"):
        prepare(out, out, overwrite=True)
    prepare(clean[[PRESSURE]], out, overwrite=True)
    assert list(open_dataset(out)) == [PRESSURE] and list(tmp_path.iterdir()) == [out]


def test_faults_are_counted_and_never_stored_as_data(hourly, tmp_path):
    data = hourly.isel(time=[0, 1, 2, 2, 3, 6, 7, 8, 10]).copy(deep=True)
    data.temperature[5, 0, 0, 0] = np.nan
    encoding = {"temperature": {"chunks": (1, 2, 8, 16), "_FillValue": None}}
    path = write(data, tmp_path / "faulty.zarr", encoding=encoding)
    (path / "temperature/1.0.0.0").unlink()
    census = prepare(path, tmp_path / "out.zarr", grid="8x4")
    times = hourly.time.values
    assert (census.times, census.gaps, census.missing) == (7, 2, 3)
    assert list(census.repeated) == [times[2]]
    assert list(census.blank["temperature"]) == [times[1]]
    assert list(census.holed["temperature"]) == [times[6]]
    assert not len(census.holed[SEA]) and census.masked[SEA] == 5 / 16
    stored = open_dataset(tmp_path / "out.zarr")
    assert stored.temperature[1].isnull().all() and times[2] not in stored.time


@pytest.mark.parametrize(
    ("phase", "left"), [("_write_block", 1), ("_measure_block", 0)]
)
def test_a_killed_run_is_not_taken_for_a_store_and_resumes(
    source, store, tmp_path, monkeypatch, phase, left
):
    out = tmp_path / "out.zarr"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, phase, source, out], env=environment, check=False
    )
    assert killed.returncode == -signal.SIGKILL
    for path in (out, draft_of(out) / "new.zarr"):
        with pytest.raises(UserError, match="half written"):
            open_dataset(path)
    with pytest.raises(UserError, match="other files or options"):
        prepare(source, out, grid="8x5")

    written, original = [], building._write_block
    monkeypatch.setattr(
        building, "_write_block", lambda *x: written.append(original(*x))
    )
    prepare(source, out, grid="8x4")
    assert len(written) == left and list(tmp_path.iterdir()) == [out]
    resumed, whole = open_dataset(out), open_dataset(store)
    xr.testing.assert_identical(read(resumed), read(whole))
    times = whole.time.values
    assert (
        statistics_of(resumed, times)[0].moments
        == statistics_of(whole, times)[0].moments
    )


def test_a_run_does_not_resume_on_changed_files(hourly, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    path, out = (
        write(hourly.isel(time=slice(8)), tmp_path / "a.zarr"),
        tmp_path / "out.zarr",
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(building, "_measure", interrupt)
        prepare(path, out)
    zarr.open_group(path)["temperature"][0] = 1
    with pytest.raises(UserError, match="other files or options"):
        prepare(path, out)
    prepare(path, out, overwrite=True)
    assert (open_dataset(out).temperature[0] == 1).all()


def test_a_cluster_writes_the_same_store(source, store, tmp_path):
    from distributed import LocalCluster

    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        **options,
    ) as cluster:
        address = cluster.scheduler_address
        prepare(source, tmp_path / "out.zarr", grid="8x4", cluster=address)
        assert cluster.scheduler.n_tasks >= 3
    xr.testing.assert_identical(
        read(open_dataset(tmp_path / "out.zarr")), read(open_dataset(store))
    )


@pytest.mark.parametrize("period", [slice(None), slice(20, 110), slice(3, 12)])
def test_stored_statistics_are_those_of_the_period_alone(store, period):
    data = open_dataset(store)
    times = data.time.values[period]
    stored, frames = statistics_of(data, times, levels=[850])
    computed = compute_statistics(frames, times, 6 * HOUR, 1000)
    assert list(stored.moments) == list(computed.moments)
    np.testing.assert_allclose(
        list(stored.moments.values()), list(computed.moments.values()), 1e-12
    )
    np.testing.assert_allclose(stored.mean_fields, computed.mean_fields, 1e-6)


def test_stored_statistics_are_not_used_for_other_data(source, store, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    data = open_dataset(shutil.copytree(store, tmp_path / "copy.zarr"))
    times = data.time.values
    assert statistics_of(data, times)[0] is not None
    assert statistics_of(open_dataset(source), times)[0] is None
    assert statistics_of(data, times, step=12 * HOUR)[0] is None
    assert statistics_of(data, times, grid=Grid.named("4x3"))[0] is None
    assert (
        statistics_of(data.assign(temperature=data.temperature + 1), times)[0] is None
    )
    zarr.open_group(tmp_path / "copy.zarr")["temperature"][70, 0, 0, 0] = 0
    assert statistics_of(open_dataset(tmp_path / "copy.zarr"), times)[0] is None
    for reason in (
        "step of 6h",
        "another grid",
        "differs from",
        "temperature have changed",
    ):
        assert reason in caplog.text


def test_a_store_of_a_later_format_is_refused(store, tmp_path):
    path = shutil.copytree(
        store, tmp_path / "later.zarr", ignore=shutil.ignore_patterns(".zmetadata")
    )
    zarr.open_group(path).attrs["neuralwx_store_version"] = 2
    with pytest.raises(UserError, match="format 2"):
        open_dataset(path)


def test_the_command_describes_and_refuses(command, clean, tmp_path):
    data = north_first(clean).assign(
        temperature=clean.temperature.assign_attrs(units="degC")
    )
    path = write(data.rename(temperature="TEMP").drop_isel(time=2), tmp_path / "a.nc")
    result = command("prepare", path, "--describe", "--rename=TEMP=t", "--grid=8x4")
    for line in (
        "14x5, global",
        "TEMP: renamed to t",
        "converted from degC to K",
        "from 14x5 to 8x4",
        "Gaps: 1 (1 times missing)",
    ):
        assert line in result.stdout
    assert list(tmp_path.iterdir()) == [path]
    result = command("prepare", path, "--gird=8x4")
    assert result.returncode == 2 and "--gird" in result.stderr


def test_two_runs_never_write_one_store(clean, tmp_path):
    out = tmp_path / "out.zarr"
    draft_of(out).mkdir()
    with FileLock(draft_of(out) / "lock"), pytest.raises(UserError, match="Another"):
        prepare(clean, out)


def test_a_full_disk_is_named_and_the_same_call_goes_on(hourly, tmp_path):
    hourly.to_netcdf(tmp_path / "data.nc")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    write_block = building._write_block

    def write_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
        write_block(*arguments)

    try:
        with (
            mock.patch.object(building, "_write_block", write_on_a_full_disk),
            pytest.raises(UserError, match=r"File too large\. The same command"),
        ):
            prepare(tmp_path / "data.nc", tmp_path / "out.zarr")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    prepare(tmp_path / "data.nc", tmp_path / "out.zarr")
    np.testing.assert_allclose(
        open_dataset(tmp_path / "out.zarr")["temperature"], hourly["temperature"], 1e-6
    )
