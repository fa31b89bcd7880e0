import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from synthetic import waves
from toy import history

import neuralwx
from neuralwx import UserError
from neuralwx.configuration import load_config
from neuralwx.data.frames import Frames

PRESSURE = "mean_sea_level_pressure"
ONE_STAGE = ("phases[0].rollout_steps=(1,)", "eval_leads=6h")


def test_a_run_learns_logs_each_variable_and_writes_a_report(tiny_run):
    first, last = history(tiny_run, "train")
    assert (first["stage"], last["stage"], last["step"]) == (0, 1, 20)
    names = {f"loss/{x}" for x in (PRESSURE, "temperature", "total_precipitation_6hr")}
    assert last["loss"] == pytest.approx(sum(last[name] for name in names))
    assert "mean sea level pressure" in (tiny_run / "report.html").read_text()


def test_evaluation_in_training_equals_scoring_a_forecast(tiny_run):
    (row,) = history(tiny_run, "eval_ema")
    data = waves()
    starts = "2020-01-19T00/2020-01-19T12/12h"
    scores = neuralwx.score(
        neuralwx.load(tiny_run).forecast(data, start=starts, lead="24h"), data
    )
    rmse = scores[PRESSURE].sel(source="forecast", metric="rmse", region="global")
    assert row["examples"] == 2
    logged = [row[f"rmse/{PRESSURE}/{lead}"] for lead in ("6h", "24h")]
    assert logged == pytest.approx(rmse.values[[0, 3]], rel=1e-4)


@pytest.mark.slow
def test_two_devices_give_the_losses_of_one(train, tiny_run, waves_path, tmp_path):
    run = train("graphcast:tiny", tmp_path, f"data.path={waves_path}", devices=2)
    for one, two in zip(history(tiny_run), history(run), strict=True):
        assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    "change, field",
    [
        ("model.width=32", "model.width"),
        ("data.variables=temperature", "data.variables"),
    ],
)
def test_resuming_with_another_model_is_refused(
    train, tiny_run, waves_path, change, field
):
    with pytest.raises(UserError, match=field):
        train("graphcast:tiny", tiny_run, f"data.path={waves_path}", change)


def test_resuming_on_changed_data_or_with_too_few_steps_changes_nothing(
    train, tiny_run, waves_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with pytest.raises(UserError, match="has made 20 already"):
        train("graphcast:tiny", "~/run", f"data.path={waves_path}", "steps=5")
    monkeypatch.setattr(
        "neuralwx.weather.selection.open_global", lambda path, rename: waves(90)
    )
    with pytest.raises(UserError, match="began with training on 72 times"):
        train("graphcast:tiny", run, f"data.path={waves_path}")
    assert (run / "config.json").read_text() == (tiny_run / "config.json").read_text()


def test_flags_take_lists_as_users_type_them_and_add_to_the_loss_weights():
    flags = [
        "eval_leads=6h,24h", "data.variables=temperature,2m_temperature", "data.levels=500",
        "data.output_only=[a, b]", "loss_weights.temperature=2", "loss_weights={'vorticity': 3}",
    ]  # fmt: skip
    config = load_config("graphcast:1deg", [f"--config.{flag}" for flag in flags])
    assert config.eval_leads == ("6h", "24h") and config.data.levels == (500,)
    assert config.data.variables == ("temperature", "2m_temperature")
    assert config.data.output_only == ("a", "b")
    weights = config.loss_weights
    assert (weights.temperature, weights.vorticity, weights[PRESSURE]) == (2, 3, 0.1)


def test_fine_tuning_matches_variables_and_levels_by_name(train, tiny_run, tmp_path):
    data = waves()
    data[list(data)[::-1]].sortby("level", ascending=False).to_netcdf(
        tmp_path / "data.nc"
    )
    run = train(
        "graphcast:tiny", tmp_path / "run", f"data.path={tmp_path}/data.nc", *ONE_STAGE,
        f"init_from={tiny_run}", "optimizer.learning_rate=0.0", "steps=1", "seed=5",
        "data.levels=850,500", f"data.variables=total_precipitation_6hr,temperature,{PRESSURE}",
    )  # fmt: skip
    xr.testing.assert_equal(
        *(neuralwx.load(x).forecast(data, lead="12h") for x in (run, tiny_run))
    )


@pytest.mark.slow
def test_a_thousand_tiny_updates_move_the_weights_in_bfloat16(
    train, tiny_run, waves_path, tmp_path
):
    train(
        "graphcast:tiny", tmp_path, f"data.path={waves_path}", f"init_from={tiny_run}",
        *ONE_STAGE, "precision=bfloat16", "steps=1000", "batch_size=1", "log_every=500",
        "optimizer.learning_rate=3e-7", "phases[0].schedule=constant",
    )  # fmt: skip
    name = (
        "encoder/grid_embedder/norm/scale"  # Near 1, where bfloat16 has steps of 2⁻⁸.
    )
    before, after = (neuralwx.load(x).weights[name] for x in (tiny_run, tmp_path))
    assert after.dtype == np.float32
    assert 1e-5 < abs(after - before).max() < 1e-3


def test_gaps_and_land_are_trained_around(train, tmp_path):
    data = waves(120).rename({PRESSURE: "sst"}).drop_isel(time=20)
    data["sst"] = (data["sst"] / 350).where(data["land_sea_mask"] == 0)
    data["temperature"].loc[{"time": ["2020-01-10T06", "2020-01-29T00"]}] = np.nan
    data.to_netcdf(tmp_path / "data.nc")
    run = train(
        "graphcast:tiny", tmp_path / "run", f"data.path={tmp_path}/data.nc", *ONE_STAGE,
        "data.input_frames=3", "data.optional_frames=1", "loss=energy",
    )  # fmt: skip
    assert not (run / "restarts.json").exists()
    assert history(run, "eval")[0]["examples"] == 6 - 2

    # A new analysis has a number over land: the stored mask is applied.
    model = neuralwx.load(run)
    clean, filled = (model.forecast(x, lead="12h") for x in (data, data.fillna(273.15)))
    xr.testing.assert_identical(clean, filled)
    assert (clean["sea_surface_temperature"].isnull() == data["land_sea_mask"]).all()
    without_oldest = model.forecast(data.tail(time=2), lead="12h")["temperature"]
    assert np.isfinite(without_oldest).all() and not without_oldest.equals(
        clean["temperature"]
    )


def test_each_stage_reads_only_its_own_window(train, waves_path, tmp_path, monkeypatch):
    lengths, read = [], Frames.__getitem__
    monkeypatch.setattr(
        Frames, "__getitem__", lambda self, x: lengths.append(len(x)) or read(self, x)
    )

    def first_example(model, stages, *arguments, **options):
        lengths.clear()
        for stage in stages:
            stage.source[0]
        raise KeyboardInterrupt

    monkeypatch.setattr("neuralwx.weather.experiment.fit", first_example)
    with pytest.raises(KeyboardInterrupt):
        train(
            "graphcast:tiny",
            tmp_path,
            f"data.path={waves_path}",
            "phases[0].rollout_steps=1,4,12",
        )
    assert lengths == [3, 6, 14]


def test_the_guides_own_model_and_loss_train_and_load(train, waves_path, tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    path = tmp_path / "mine.py"
    path.write_text(guide.split("```python\n")[1].split("```")[0])
    run = train(path, tmp_path / "run", f"data.path={waves_path}")
    with pytest.raises(UserError, match="model_class"):
        neuralwx.load(run)
    model = neuralwx.load(run, model_class=load_config(str(path)).model_class)
    scores = neuralwx.score(
        model.forecast(waves(), start="2020-01-20", lead="6h"), waves()
    )
    rmse = scores[PRESSURE].sel(metric="rmse", region="global").squeeze()
    assert rmse.sel(source="forecast") < 0.5 * rmse.sel(source="persistence")


@pytest.mark.parametrize(
    "override, message",
    [
        ("data.path=nowhere/*.nc", "No file matches"),
        ("data.variables=snow", "no variable snow"),
        ("data.levels=300", "300 hPa"),
        ("data.train_period=1999/2001", "data.train_period"),
        ("data.eval_period=2020/2021/2022", "data.eval_period"),
        ("data.eval_period=2020/2020", "held out"),
        ("data.step=9h", "no multiple"),
        ("data.grid=fine", "LONxLAT"),
        ("phases[0].rollout_steps=(99,)", "rollout of 99"),
        ("phases[0].schedule=wavy", "cosine"),
        ("phases[0].trainable=nothing", "trainable"),
        ("phases[0].trainable=(", "trainable"),
        ("loss_weights={'snow': 1}", "loss_weights has snow"),
        ("loss_weights.snow=1", "loss_weights has snow"),
        ("loss=mae", "mse, crps"),
        ("loss={'kind': 'crps', 'fairnes': 0.9}", "fairness"),
        ("model={'width': 8}", "one by one"),
        ("optimizer.name=sgd", "adamw or muon"),
        ("precision=float16", "bfloat16"),
        ("members=2", "deterministic"),
        ("phases[0].members=2", "deterministic"),
        ("loss=denoising", "no diffusion model"),
        ("model.hops=4", "model.processor=transformer"),
        ("model.processor=lstm", "message_passing or transformer"),
        ("phases[0].rematerialize=all", "encoder, processor, decoder"),
        ("data.patchy=snow", "data.patchy has snow"),
        ("mesh.x=3", "must divide"),
        ("steps=0", "steps"),
        ("steps=1e3", "steps"),
        ("stesp=1", "stesp"),
        ("batch_size=0", "batch_size"),
        ("init_from=nowhere", "does not exist"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(
    train, waves_path, tmp_path, override, message
):
    with pytest.raises(UserError, match=message):
        train("graphcast:tiny", tmp_path / "run", f"data.path={waves_path}", override)
    assert not (tmp_path / "run").exists()


def test_the_commands_go_from_a_finished_run_to_scores(
    command, tiny_run, waves_path, tmp_path
):
    shutil.copytree(tiny_run, tmp_path / "runs" / "graphcast_tiny")
    forecast = (
        "forecast", "--model=runs/graphcast_tiny", f"--data={waves_path}", "--lead=1d",
        "--start=2020-01-19T00/2020-01-19T12/12h", "--out=out.zarr",
    )  # fmt: skip
    resumed, *others = (
        command(*arguments, cwd=tmp_path)
        for arguments in (
            ("train", "--config=graphcast:tiny", f"--config.data.path={waves_path}"),
            forecast,
            (
                "evaluate",
                "--forecast=out.zarr",
                f"--truth={waves_path}",
                "--out=scores",
            ),
        )
    )
    assert [x.returncode for x in (resumed, *others)] == [0, 0, 0]
    assert "parameters on 1 cpu" in resumed.stderr and "step 20 of 20" in resumed.stderr
    assert (tmp_path / "scores" / "scores.csv").exists()
    again = command(*forecast, cwd=tmp_path)
    assert again.returncode == 2 and "--overwrite" in again.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["train"], "--config"),
        (["train", "--config=graphcast:huge"], "tiny"),
        (
            ["forecast", "--model=x", "--data=a.nc", "b.nc", "--lead=1d", "--out=o.nc"],
            "b.nc",
        ),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, tmp_path, arguments, message):
    result = command(*arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
