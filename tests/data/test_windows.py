import numpy as np
import pytest
from synthetic import HOUR, START, atmosphere, plain_task, waves

from neuralwx import UserError, open_dataset
from neuralwx.configuration import load_config
from neuralwx.data.channels import Channel
from neuralwx.data.frames import Frames
from neuralwx.data.opening import read_into
from neuralwx.data.times import parse_period, parse_starts, spread_starts
from neuralwx.data.windows import Windows
from neuralwx.geometry.grids import Grid
from neuralwx.weather.stages import training_windows

PRESSURE = "mean_sea_level_pressure"


def windows_of(data, steps=1, **fields):
    data, task = open_dataset(data), plain_task([(PRESSURE,)], **fields)
    times = np.unique(data["time"])
    return training_windows(
        Frames(data, task.channels, task.grid), task, times, times, steps
    )


def test_any_number_of_frames_at_a_multiple_of_the_datas_step():
    data = waves(30, hours=3)
    source = windows_of(data, 2, input_frames=3, forcings=("day_progress_cos",))
    window = source[1]
    assert len(source) == 30 - 2 * 4
    np.testing.assert_array_equal(window.inputs[:, 0], data[PRESSURE][[1, 3, 5]])
    np.testing.assert_array_equal(window.targets[:, 0], data[PRESSURE][[7, 9]])
    clock = np.cos(2 * np.pi * np.array([3, 9, 15, 21, 27]) / 24)
    np.testing.assert_allclose(window.forcings[:, 0, 0, 0], clock, atol=1e-6)


@pytest.mark.parametrize(
    "kept", [[*range(5), *range(6, 12)], [*range(6), *range(5, 12)]]
)
def test_windows_at_a_missing_or_repeated_time_are_skipped_and_counted(kept, caplog):
    source = windows_of(waves(12).isel(time=kept))
    assert ((source.starts - START) // (6 * HOUR)).tolist() == [
        1,
        2,
        3,
        7,
        8,
        9,
        10,
    ]
    assert "Skipping" in caplog.text


def test_an_unwritten_chunk_is_never_data(tmp_path):
    path = tmp_path / "data.zarr"
    encoding = {PRESSURE: {"chunks": (1, 8, 16), "_FillValue": None}}
    waves(12)[[PRESSURE]].to_zarr(path, zarr_format=2, encoding=encoding)
    (path / PRESSURE / "5.0.0").unlink()
    source = windows_of(path)
    for index in range(len(source)):
        window = source.whole(index)
        assert window.inputs.min() > 9e4 and window.targets.min() > 9e4
    assert len(source.skipped) == 3
    assert [source[i] is None for i in range(2, 7)] == [
        False,
        True,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("grid", ["24x13", "10x5"])
def test_a_region_of_a_window_is_read_alone_and_equals_that_of_the_whole(
    grid, monkeypatch
):
    sea, data = "sea_surface_temperature", open_dataset(atmosphere(4))
    channels = [Channel("sea_ice_cover"), Channel("temperature", 500.0)]
    frames = Frames(data, [*channels, Channel(sea)], Grid.named(grid))
    land = np.isnan(frames[frames.times[:1]][0, 0])
    task = plain_task(
        channels, grid, forcings=("day_progress_cos", sea), missing={channels[0]: land}
    )
    windows = Windows(frames, task, frames.times[1:3], 1)
    whole, sizes = windows[1], {}

    def watched(fields, *arguments):
        sizes.update({name: np.prod(x.shape[-2:]) for name, x in fields.items()})
        read_into(fields, *arguments)

    monkeypatch.setattr("neuralwx.data.frames.read_into", watched)
    for region in [(slice(1, 3), slice(0, 4)), (slice(3, 5), slice(7, 10))]:
        for part, expected in zip(windows.within(*region)[1], whole, strict=True):
            np.testing.assert_array_equal(part, expected[..., *region])
        # The land of a prescribed field is filled from wherever the nearest sea is.
        assert sizes["temperature"] < 24 * 13 / 3 and sizes[sea] == 24 * 13


def test_data_that_is_all_holes_is_refused():
    data = waves(12)
    data[PRESSURE][::2, 0, 0] = np.nan
    with pytest.raises(UserError, match=f"{PRESSURE} has missing values"):
        windows_of(data)


def test_hourly_precipitation_is_summed_where_every_hour_is_there():
    hourly = waves(24, hours=1).rename(total_precipitation_6hr="total_precipitation")

    def totals(data, hours):
        data = open_dataset(data)
        frames = Frames(data, [Channel("total_precipitation_6hr")], plain_task([]).grid)
        return frames[START + np.array(hours) * HOUR][:, 0]

    whole, holed = totals(hourly.drop_isel(time=15), [12, 18])
    np.testing.assert_allclose(
        whole, hourly["total_precipitation"][7:13].sum("time"), 1e-6
    )
    assert np.isnan(holed).all()
    with pytest.raises(UserError, match="not every hour"):
        totals(hourly.isel(time=slice(None, None, 6)), [12])


def test_a_period_includes_the_whole_of_its_last_day():
    first, last = parse_period("2025-12-01/2026-01-31", "period")
    assert first == np.datetime64("2025-12-01")
    assert np.datetime64("2026-01-31T23:59") < last < np.datetime64("2026-02-01")
    assert len(parse_starts("2026-02-01T00/2026-02-07T12/12h", "start")) == 14


def test_evaluation_starts_are_even_and_alternate_between_00_and_12():
    starts = spread_starts(START + np.arange(400) * 6 * HOUR, 10)
    assert ((starts - START) // HOUR % 24).tolist() == [0, 12] * 5
    assert np.ptp(np.diff(starts)) <= 48 * HOUR


@pytest.mark.parametrize(
    "preset",
    ["graphcast:0.25deg", "gencast:1deg", "fgn:0.25deg", "neuralgcm:2.8deg", "era5"],
)
def test_the_papers_presets_hold_out_what_follows_their_training(preset):
    data = load_config(preset).data
    train, held_out = (
        parse_period(x, "") for x in (data.train_period, data.eval_period)
    )
    assert train[0] < train[1] < held_out[0] < held_out[1]
