"""Forecasts to files: the same values, bounded memory, and resuming."""

import contextlib
import errno
import functools
import re
import signal
import threading
import time
import tracemalloc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jobs import finished, started
from synthetic import HOUR, START, plain_task

import neuralwx
from neuralwx import UserError
from neuralwx.data.channels import Channel
from neuralwx.data.paths import draft_of
from neuralwx.inference import ensembles
from neuralwx.inference.drafts import FileOutput
from neuralwx.inference.forecaster import Forecaster
from neuralwx.inference.stepper import Stepper
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.simulator import Simulator

SEA = Channel("sea_surface_temperature")
LAND = np.arange(32 * 64).reshape(32, 64) % 7 == 0
TASK = plain_task(
    [SEA, ("temperature", 500.0), ("temperature", 850.0)],
    "64x32",
    input_frames=1,
    forcings=("day_progress_cos",),
    missing={SEA: LAND},
)
DATA = TASK.to_dataset(
    np.random.default_rng(0).normal(size=(2, 3, 32, 64)), ["time"], TASK.channels
).assign_coords(time=START + np.array([0, 6]) * HOUR)


class Walk(Simulator):
    """A random walk, with a key, a count and bfloat16 in its state."""

    stochastic = True

    def encode(self, frames, forcings, key):
        return jnp.nan_to_num(frames[-1]), key, jnp.zeros((), jnp.bfloat16)

    def advance(self, state, forcings, key):
        fields, own_key, count = state
        noise = jax.random.uniform(key, fields.shape) - jax.random.uniform(own_key)
        return fields + noise + forcings[0] * count, own_key, count + 1

    def decode(self, state):
        return state[0]


@pytest.fixture(scope="module")
def forecast():
    """Six trajectories of four steps, four at a time."""
    model = Forecaster(Blueprint(Walk, None, TASK), {}, Walk())
    return functools.partial(
        model.forecast,
        data=DATA,
        start=DATA["time"].values,
        lead="24h",
        members=3,
        devices=jax.devices()[:4],
    )


@pytest.fixture(scope="module")
def expected(forecast):
    return forecast()


@contextlib.contextmanager
def writes(full_at=None):
    """Counts them, with the state stored at every chance. One may fill the disk."""
    write, calls = FileOutput.write, []

    def counted(self, pieces):
        calls.append(pieces[0].place)
        write(self, pieces[:1] if len(calls) == full_at else pieces)
        if len(calls) == full_at:
            with self._explained():
                raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch.object(FileOutput, "write", counted),
        mock.patch.object(ensembles, "_SECONDS_BETWEEN_STATES", -1),
    ):
        yield calls


def interrupt(forecast, out, write, **arguments):
    with writes(write), pytest.raises(UserError, match=r"No space .* same command"):
        forecast(out=out, **arguments)


def assert_holds(out, expected):
    actual = neuralwx.open_dataset(out).load()
    xr.testing.assert_allclose(
        actual, expected, rtol=0, atol=2e-6 * ("grib" in out.name)
    )
    assert actual.attrs == expected.attrs
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    "name, write, left",
    [("out.zarr", 3, 6), ("out.nc", 8, 1), ("out.grib2", 3, 6), ("out.grib2", 5, 4)],
)
def test_a_stopped_forecast_goes_on_from_its_last_state(
    forecast, expected, tmp_path, name, write, left
):
    out = tmp_path / name
    interrupt(forecast, out, write)
    assert not out.exists()
    with pytest.raises(UserError, match="half written; run the same forecast"):
        neuralwx.open_dataset(out)
    with writes() as calls:
        assert not forecast(out=out).data_vars
    assert len(calls) == left
    assert_holds(out, expected)
    assert "fields are repeated" not in str(neuralwx.open_dataset(out).encoding)
    assert (expected[SEA.variable].isnull() == LAND).all()


@pytest.mark.parametrize("cause", ["damage", "devices"])
def test_without_a_state_that_fits_only_those_under_way_begin_again(
    forecast, expected, tmp_path, cause
):
    out = tmp_path / "out.grib2"
    interrupt(forecast, out, 8)
    state = draft_of(out, "forecast") / "state.npz"
    if cause == "damage":
        content = bytearray(state.read_bytes())
        content[5000] ^= 1
        state.write_bytes(content)
    with writes() as calls:
        forecast(out=out, devices=jax.devices()[: 4 if cause == "damage" else 2])
    assert calls == [(1, 1, lead) for lead in range(4)]
    assert_holds(out, expected)


def test_other_work_is_replaced_only_with_overwrite(forecast, expected, tmp_path):
    out = tmp_path / "out.nc"
    forecast(out=out, seed=1)
    with pytest.raises(UserError, match="exists"):
        forecast(out=out, seed=1)
    before = out.read_bytes()
    interrupt(forecast, out, 6, overwrite=True)
    assert out.read_bytes() == before
    with writes() as calls:  # The very same command.
        forecast(out=out, overwrite=True)
    assert len(calls) == 4
    out.unlink()
    interrupt(forecast, out, 6, seed=1)
    for change, word in [
        ({"seed": 0}, "seed"),
        ({"lead": "12h"}, "lead"),
        ({"members": 2}, "members"),
        ({"levels": 500}, "variables or levels"),
        ({"start": START}, "starts"),
        ({"data": DATA + 1}, "data"),
    ]:
        with pytest.raises(UserError, match=f"differs in its {word}.*--overwrite"):
            forecast(out=out, **{"seed": 1} | change)
    (draft_of(out, "forecast") / "progress.json").write_text("{")
    with pytest.raises(UserError, match="lost some of its files"):
        forecast(out=out, seed=1)
    forecast(out=out, overwrite=True)
    assert_holds(out, expected)


def test_a_second_forecast_leaves_the_first_alone(forecast, expected, tmp_path):
    out, finish = tmp_path / "out.zarr", FileOutput.finish

    def meet_a_second(*arguments):
        with pytest.raises(UserError, match="Another forecast is writing"):
            forecast(out=out, overwrite=True)
        finish(*arguments)

    with mock.patch.object(FileOutput, "finish", meet_a_second):
        forecast(out=out)
    assert_holds(out, expected)


def test_a_member_that_blew_up_before_the_stop_is_still_named(
    forecast, tmp_path, caplog
):
    with mock.patch.object(ensembles, "_BLOWN_UP", 5.0):
        failures = forecast().attrs["failures"]
        interrupt(forecast, tmp_path / "out.nc", 8)
        caplog.clear()
        forecast(out=tmp_path / "out.nc")
    assert "Member 0 from 2020-01-01T00:00 blew up" in caplog.text
    assert neuralwx.open_dataset(tmp_path / "out.nc").attrs["failures"] == failures


def test_what_cannot_be_written_is_refused_before_the_model_is_built(tmp_path):
    task = plain_task([("ozone_column",)], "64x32", input_frames=1)
    data = DATA[[SEA.variable]].rename({SEA.variable: "ozone_column"})
    unbuildable = Forecaster(Blueprint(Walk, None, task), {})
    for name, message in [("a.grib2", "no GRIB code"), ("a.csv", "must end in")]:
        with pytest.raises(UserError, match=message):
            unbuildable.forecast(data, lead="6h", out=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_forecast_too_large_for_its_disk_is_refused(forecast, tmp_path):
    with pytest.raises(UserError, match="GB free"):
        forecast(out=tmp_path / "out.nc", lead="9000d", members=10**6)
    assert not list(tmp_path.iterdir())


def test_the_devices_run_ahead_of_the_writing_but_not_far(forecast, tmp_path):
    run, write, taken, is_ahead = Stepper.run, FileOutput.write, [], threading.Event()

    def counted(*arguments):
        for step in run(*arguments):
            taken.append(None)
            if len(taken) == 3:
                is_ahead.set()
            yield step

    def slow(self, pieces):
        if not pieces[0].place[-1]:
            assert is_ahead.wait(60)
            time.sleep(0.2)
            assert len(taken) == 3
        write(self, pieces)

    with (
        mock.patch.object(Stepper, "run", counted),
        mock.patch.object(FileOutput, "write", slow),
    ):
        forecast(out=tmp_path / "out.nc", lead="3d", members=2)
    assert len(taken) == 12


def test_ten_times_the_leads_or_members_take_no_more_memory(forecast, tmp_path):
    """Of NumPy's own arrays, JAX's, and fetched ones, which neither of those counts."""
    write = FileOutput.write

    def peak(**arguments):
        alive, fetched = [], weakref.WeakValueDictionary()

        def measured(self, pieces):
            fetched.update({id(x.values.base): x.values.base for x in pieces})
            alive.append(sum(x.nbytes for x in (*jax.live_arrays(), *fetched.values())))
            write(self, pieces)

        with mock.patch.object(FileOutput, "write", measured):
            tracemalloc.start()
            forecast(out=tmp_path / "out.nc", overwrite=True, **arguments)
            traced = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return traced + max(alive)

    step = 4 * 3 * LAND.size * 4
    short = peak(lead="2d", members=2)
    assert peak(lead="20d", members=2) < short + 16 * step  # It has 72 more steps.
    assert peak(lead="2d", members=20) < short + 16 * step


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.text()
        time.sleep(0.005)


def test_the_command_resumes_after_sigkill_and_compiles_once(
    ensemble_run, waves_path, tmp_path, monkeypatch
):
    out, starts = tmp_path / "out" / "out.zarr", "2020-01-02T00/2020-01-03T00/12h"
    monkeypatch.setenv("NEURALWX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    line = (
        "forecast", f"--model={ensemble_run}", f"--data={waves_path}", f"--start={starts}",
        "--lead=5d", "--members=2", "--variables=t,msl", "--levels=850", f"--out={out}",
    )  # fmt: skip
    record = draft_of(out, "forecast") / "progress.json"
    with started(*line, processes=1) as (process,):
        wait_for(
            lambda: record.exists() and '"done": 0' not in record.read_text(), process
        )
        process.kill()
        process.wait()
        assert process.text().count("Compiling jit(advance)") == 1
    assert not out.exists()
    (log,) = finished(*line, processes=1)
    assert "Resuming after" in log and "cache hit for 'jit_advance'" in log
    whole = neuralwx.load(ensemble_run).forecast(
        waves_path, start=starts, lead="5d", members=2, devices=jax.devices()[:1]
    )
    chosen = whole[["mean_sea_level_pressure", "temperature"]].sel(level=[850])
    xr.testing.assert_allclose(neuralwx.open_dataset(out), chosen, rtol=1e-5)


@pytest.mark.slow
def test_two_processes_that_split_each_map_resume_midway(
    ensemble_run, waves_path, tmp_path
):
    out = tmp_path / "out.zarr"
    line = (
        "forecast", f"--model={ensemble_run}", f"--data={waves_path}", "--lead=20d",
        "--members=3", "--mesh.x=2", f"--out={out}",
    )  # fmt: skip
    draft = draft_of(out, "forecast")
    with started(*line, devices=2) as (leader, _):
        wait_for(lambda: any(draft.glob("*/temperature/0.0.1.*")), leader)
        leader.send_signal(signal.SIGSTOP)
        time.sleep(ensembles._SECONDS_BETWEEN_STATES)
        leader.send_signal(signal.SIGCONT)
        wait_for((draft / "state.npz").exists, leader)
    log, _ = finished(*line, devices=2)
    assert 0 < int(re.search(r"Resuming after (\d+) of 240", log)[1]) < 160
    whole = neuralwx.load(ensemble_run).forecast(waves_path, lead="20d", members=3)
    for name, field in neuralwx.open_dataset(out).items():
        xr.testing.assert_allclose(field, whole[name], atol=1e-3 * float(field.std()))
