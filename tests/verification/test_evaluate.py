import csv
import html

import pytest
import xarray as xr

from neuralwx import UserError, score
from neuralwx import evaluate as command_line
from neuralwx.verification import tables
from neuralwx.verification.evaluation import evaluate, name_forecasts

PRESSURE = "mean_sea_level_pressure"


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_command_writes_scores_and_report(command, forecast, truth, tmp_path):
    forecast[PRESSURE] += 2
    forecast.to_zarr(tmp_path / "forecast.zarr", zarr_format=2)
    truth.to_netcdf(tmp_path / "truth.nc")
    out = tmp_path / "out"
    out.mkdir()
    for name in ("notes.txt", "scores.csv"):
        (out / name).write_text("mine")

    arguments = ["--forecast=forecast.zarr", "--truth=truth.nc", "--out=out"]
    done = command("evaluate", *arguments, "--overwrite", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "persistence" in done.stdout
    files = {path.name for path in out.iterdir()}
    assert files == {"notes.txt", "report.html", "scores.csv", "scores.nc"}
    assert (out / "notes.txt").read_text() == "mine"
    xr.testing.assert_allclose(
        xr.load_dataset(out / "scores.nc"), score(forecast, truth)
    )
    header, *rows = read_rows(out / "scores.csv")
    assert ",".join(header) == "source,metric,variable,level,region,lead_hours,value"
    regions = {row[4] for row in rows}
    values = {tuple(row[:-1]): float(row[-1]) for row in rows}
    assert len(values) == len(rows) == (3 * 5 - 2) * 3 * len(regions) * 3
    assert values["forecast", "rmse", PRESSURE, "", "global", "24"] == pytest.approx(2)
    assert values["forecast", "rmse", "temperature", "850", "tropics", "6"] == 0


def test_command_names_a_missing_flag(command):
    done = command("evaluate", "--forecast=forecast.zarr", "--out=out")
    assert done.returncode == 2
    assert done.stderr.startswith("error: --truth is required")


@pytest.mark.parametrize("name", ["scores.nc", "scores.csv", "report.html"])
def test_an_existing_file_is_refused_before_inputs_are_opened(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists.*--overwrite"):
        evaluate("absent.zarr", "absent.nc", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_in_place_of_the_folder_is_refused(forecast, truth, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(UserError, match="--out"):
        evaluate(forecast, truth, tmp_path / "out", overwrite=True)


def test_a_failure_keeps_earlier_results(forecast, truth, tmp_path):
    (tmp_path / "scores.nc").write_text("earlier")
    with pytest.raises(UserError):
        evaluate(forecast, truth.where(False), tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("name", ["=1+1", "@a/b", " -1", "+a,\nb"])
def test_odd_names_stay_text_in_both_tables(forecast, truth, tmp_path, name):
    scores = score(forecast - 1, truth)[[PRESSURE]].rename({PRESSURE: name})
    tables.write_csv(tmp_path / "scores.csv", scores)
    tables.write_netcdf(tmp_path / "scores.nc", scores, {})
    rows = read_rows(tmp_path / "scores.csv")[1:]
    assert {row[2] for row in rows} == {f"'{name}"}
    assert min(float(row[-1]) for row in rows) < 0
    (stored,) = xr.load_dataset(tmp_path / "scores.nc").values()
    assert stored.long_name == name


def test_command_compares_forecasts_whose_names_stay_text(
    truth, make_forecast, tmp_path, monkeypatch
):
    variable = r'a"><script>$\nonsense{$'
    truth = truth[PRESSURE].assign_attrs(units=variable).to_dataset(name="p")
    forecast = make_forecast(truth, truth["time"].values[20:26])
    monkeypatch.chdir(tmp_path)
    (forecast + xr.DataArray([0, 2], dims="number")).to_netcdf("<script>$_$.nc")
    (forecast + 4).to_netcdf("=1+1.nc")
    truth.to_netcdf("truth.nc")
    arguments = ["--forecast=<script>$_$.nc", "--forecast==1+1.nc", "--truth=truth.nc"]
    options = [
        "--regions=tropics",
        f"--rename=p={variable}",
        f"--thresholds={variable}=1e5",
    ]
    command_line.FLAGS(["evaluate", *arguments, *options, "--out=out"])
    try:
        command_line.main()
    finally:
        command_line.FLAGS.unparse_flags()

    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<h3><script>$_$ against =1+1</h3>" in html.unescape(page)
    assert variable in html.unescape(page)
    sources, metrics, variables, _, regions, *_ = map(
        set, zip(*read_rows(tmp_path / "out/scores.csv")[1:], strict=True)
    )
    assert sources == {"<script>$_$", "'=1+1", "persistence", "climatology"}
    assert (variables, regions) == ({variable}, {"global", "tropics"})
    assert {"crps", "crps_biased", "brier>100000"} < metrics
    groups = xr.open_datatree(tmp_path / "out/scores.nc")
    assert set(groups.children) == {"scorecard", "rank_histograms", "spectra"}
    (card,) = groups["scorecard"].dataset.sel(against="=1+1", metric="rmse").values()
    assert card.values == pytest.approx(1 - 4)


def test_forecasts_are_named_after_their_files():
    assert name_forecasts(["a/f.zarr"], []) == "a/f.zarr"
    assert list(name_forecasts(["a/f.zarr", "g.nc"], [])) == ["f", "g"]
    assert list(name_forecasts(["a/f.nc", "b/f.nc"], [])) == ["a/f.nc", "b/f.nc"]
    with pytest.raises(UserError, match="--names"):
        name_forecasts(["f.nc", "g.nc"], ["new"])


def test_a_lone_case_with_no_baseline_on_a_tiny_grid_is_reported(
    make_truth, make_forecast, tmp_path
):
    truth = make_truth(shape=(4, 3), count=1)[[PRESSURE]]
    forecast = make_forecast(truth, ["2019-12-31"], [24]) + 2
    scores = evaluate(forecast, truth, tmp_path / "a" / "b")
    assert scores["source"].values.tolist() == ["forecast"]
    assert "Scorecard" not in (tmp_path / "a/b/report.html").read_text(encoding="utf-8")
