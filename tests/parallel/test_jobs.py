"""Whole runs and forecasts, on one process and on two."""

import numpy as np
import pytest
import toy
import xarray as xr
from jobs import finished
from synthetic import atmosphere

import neuralwx
from neuralwx.data.public import LEVELS_13

MESHES = {
    "graphcast": ("mesh.x=2", "mesh.y=2", "shard_optimizer=True"),
    "gencast": ("mesh.x=2", "mesh.y=4"),
    "fgn": ("mesh.ensemble=2", "mesh.x=2", "mesh.y=2"),
    "neuralgcm": ("mesh.ensemble=2", "mesh.x=2"),
}
# The CRPS has kinks, at which float32's rounding turns the sign of a point's gradient.
LIMITS = {"neuralgcm": 1e-8, "fgn": (1e-4, 1e-2)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """33 latitudes and 13 levels. Two holes lie in the east, one of them held out."""
    data = atmosphere(40, "18x33", LEVELS_13)
    data["temperature"][[9, 37], 3, 20, 15] = np.nan
    path = tmp_path_factory.mktemp("data") / "atmosphere.nc"
    data.to_netcdf(path)
    return path


def fields_for(name, path):
    return (
        f"data.path={path}", "data.eval_period=2020-01-08/2020-01-10", "batch_size=2",
        "log_every=1", "phases[0].rollout_steps=(1,)", "eval_leads=6h", "eval_starts=1",
        "final_eval_starts=12", *(["precision=float64"] if name == "neuralgcm" else []),
    )  # fmt: skip


def run_job(name, run, fields, **layout):
    flags = (f"--config.{x}" for x in fields)
    return finished(
        "train", f"--config={name}:tiny", f"--workdir={run}", *flags, **layout
    )


def worst_differences(run, expected):
    """Relative, in every loss, held-out ones too, and in every gradient norm."""
    pairs = list(zip(toy.history(run), toy.history(expected), strict=True))
    assert all(one.get("examples") == other.get("examples") for one, other in pairs)
    return np.array(
        [
            np.max([abs(one[k] / other[k] - 1) for one, other in pairs if k in one])
            for k in ("loss", "grad_norm")
        ]
    )


@pytest.mark.slow
def test_two_hosts_that_split_each_map_train_and_forecast_as_one_device(
    train, path, tmp_path
):
    fields = (*fields_for("fgn", path), "steps=13", "precision=float64")
    alone = train("fgn:tiny", tmp_path / "alone", *fields)
    logs = run_job(
        "fgn", tmp_path / "job", (*fields, "mesh.x=2", "mesh.y=2"), devices=2
    )
    assert worst_differences(tmp_path / "job", alone).max() < 1e-8
    assert toy.history(alone, "eval")[-1]["examples"] < 11
    assert "training windows with missing" in logs[0] and "Training on" not in logs[1]
    assert (tmp_path / "job" / "report.html").exists()

    starts = "2020-01-05T00/2020-01-05T12/6h"
    finished(
        "forecast", f"--model={alone}", f"--data={path}", f"--start={starts}", "--lead=12h",
        "--members=3", f"--out={tmp_path}/forecast.nc", devices=2,
    )  # fmt: skip
    expected = neuralwx.load(alone).forecast(path, start=starts, lead="12h", members=3)
    actual = neuralwx.open_dataset(tmp_path / "forecast.nc")
    assert list(actual) == list(expected)
    for name, field in expected.items():
        xr.testing.assert_allclose(
            actual[name], field, atol=1e-5 * float(abs(field).max())
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", MESHES)
def test_one_device_eight_and_twice_four_agree(name, path, tmp_path, record_property):
    fields = fields_for(name, path)
    run_job(name, tmp_path / "alone", fields, processes=1)
    for processes in (1, 2):
        run = tmp_path / str(processes)
        run_job(
            name,
            run,
            fields + MESHES[name],
            processes=processes,
            devices=8 // processes,
        )
        worst = worst_differences(run, tmp_path / "alone")
        record_property(f"{processes} process(es)", worst)
        assert (worst < LIMITS.get(name, 1e-4)).all()
