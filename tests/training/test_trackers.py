import io
import json
import struct
import sys

import chex
import numpy as np
import PIL.Image
import pytest
import toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neuralwx import UserError, storage
from neuralwx.training.history import read_history
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.trackers import tensorboard, tracking

EVERYTHING = {"images_every": 5, "histograms_every": 5}


class Killed(BaseException):
    pass


def train(run, loss=toy.objective, steps=12, **options):
    return toy.train(run, [toy.stage(steps, loss=loss)], microbatch_size=0, **options)


def killed_after(step, monkeypatch, run, **options):
    write = tracking.Tracking.write

    def write_and_die(self, now, *arguments):
        write(self, now, *arguments)
        if now == step:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(tracking.Tracking, "write", write_and_die)
        train(run, **options)


def events(run):
    everything = dict.fromkeys(["scalars", "images", "histograms"], 0)
    return EventAccumulator(str(run / "tensorboard"), everything).Reload()


def curves(run):
    found = {}
    for row in read_history(run):
        step, split = row.pop("step"), row.pop("split")
        for name, value in row.items():
            found.setdefault(f"{split}/{name}", []).append((step, value))
    return found


def assert_shows_the_history(run):
    shown, expected = events(run), curves(run)
    assert set(shown.Tags()["scalars"]) == set(expected)
    for tag, curve in expected.items():
        points = [(event.step, event.value) for event in shown.Scalars(tag)]
        np.testing.assert_allclose(points, curve, rtol=1e-6, err_msg=tag)


@pytest.fixture(scope="module")
def untracked(tmp_path_factory):
    run = tmp_path_factory.mktemp("untracked")
    state = train(run, tensorboard=False)
    assert not (run / "tensorboard").exists()
    return state


def test_tensorboard_goes_on_after_a_kill_at_a_url_and_changes_no_weight(
    tmp_path, monkeypatch, untracked
):
    monkeypatch.setattr(storage, "_LEASE_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(tensorboard, "_FILE_BYTES", 3000)
    killed_after(7, monkeypatch, f"file://{tmp_path}", **EVERYTHING)
    chex.assert_trees_all_equal(train(f"file://{tmp_path}", **EVERYTHING), untracked)
    assert len(list((tmp_path / "tensorboard").iterdir())) > 2
    assert_shows_the_history(tmp_path)

    shown = events(tmp_path)
    images = shown.Images("images/error")
    assert [image.step for image in images] == [5, 10, 12]
    assert PIL.Image.open(io.BytesIO(images[0].encoded_image_string)).size == (4, 2)
    for group, norm in (("weights", "weight_norm"), ("gradients", "grad_norm")):
        each = [shown.Histograms(f"{group}/{name}") for name in untracked.weights]
        for parts in zip(*each, strict=True):
            squares = sum(part.histogram_value.sum_squares for part in parts)
            expected = dict(curves(tmp_path)[f"train/{norm}"])[parts[0].step]
            assert squares**0.5 == pytest.approx(expected, rel=1e-5)
        assert [part.step for part in each[0]] == [5, 10, 12]


def test_tensorboard_forgets_what_a_rollback_undoes(tmp_path):
    train(tmp_path, toy.faulty("nan", (11, 0)))
    assert (tmp_path / "restarts.json").exists()
    assert_shows_the_history(tmp_path)


def test_a_tracker_that_is_turned_on_later_gets_the_earlier_numbers(
    tmp_path, monkeypatch
):
    killed_after(7, monkeypatch, tmp_path, tensorboard=False)
    train(tmp_path)
    assert_shows_the_history(tmp_path)
    config = toy.get_config()
    (tmp_path / "config.json").write_text(
        json.dumps(
            {"format_version": 1, "config": RunFolder(tmp_path / "x", config).config}
        )
    )
    config.update(tensorboard=False, wandb_project="other", **EVERYTHING)
    assert RunFolder(tmp_path, config).resuming


def test_failures_are_reported_once_and_end_nothing(
    tmp_path, monkeypatch, caplog, untracked
):
    def fail(*arguments, **options):
        raise RuntimeError("broken")

    def append(path, content):
        """Fails half way through, while the loss of step 2 or 3 is written."""
        calls.append(path)
        if len(calls) in (2, 3):
            storage.append(path, content[:9])
            fail()
        storage.append(path, content)

    calls = []
    monkeypatch.setattr(tensorboard, "append", append)
    monkeypatch.setattr(toy.Swatch, "draw", fail)
    monkeypatch.setattr("neuralwx.training.trackers.wandb.WeightsAndBiases", fail)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    state = train(tmp_path, images_every=5, wandb_project="test")
    chex.assert_trees_all_equal(state, untracked)
    for what in ("TensorBoard", "W&B", "Making images"):
        assert caplog.text.count(f"{what} failed (RuntimeError: broken)") == 1
    steps = [event.step for event in events(tmp_path).Scalars("train/loss")]
    assert steps == [1, *range(4, 13)]


def test_only_the_leader_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "is_leader", lambda: False)
    other = tracking.Tracking(RunFolder(tmp_path, {}), toy.OPTIONS, 1)
    other.go_to(0)
    other.write(1, "scalar", "train", {"loss": 1.0})
    assert not list(tmp_path.iterdir())


def test_wandb_without_its_package_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'neuralwx\[wandb\]'"):
        train(tmp_path, wandb_project="test")


def offline_records(path):
    """A LevelDB log: blocks of 32 KiB, which hold whole records or their parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 2**15) < 7:
            at += room
        _, size, part = struct.unpack_from("<IHB", content, at)
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        if part in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_has_one_run_with_each_step_once(
    tmp_path, monkeypatch, caplog, untracked
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    run, options = tmp_path / "run", {"wandb_project": "test", **EVERYTHING}
    try:
        killed_after(7, monkeypatch, run, **options)
        chex.assert_trees_all_equal(train(run, **options), untracked)
    finally:
        wandb.teardown()
    assert "failed" not in caplog.text

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in offline_records(path)]
    runs = {(x.run.project, x.run.run_id) for x in records if x.HasField("run")}
    assert len(files) == 2 and len(runs) == 1
    rows = [
        {
            ".".join(item.nested_key) or item.key: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    assert [row["_step"] for row in rows] == list(range(len(rows)))

    def curve(name):
        return [(row["step"], row[name]) for row in rows if name in row]

    for name in ("train/loss", "eval_ema/rmse"):
        assert curve(name) == curves(run)[name]
    for name, kind in (("images/error", "image-file"), ("gradients/bias", "histogram")):
        assert curve(f"{name}._type") == [(5, kind), (10, kind), (12, kind)]


@pytest.mark.slow
@pytest.mark.parametrize("x, devices", [(1, 1), (2, 4)])
def test_a_weather_run_shows_maps(tmp_path, request, waves_path, caplog, x, devices):
    overrides = "steps=2", "images_every=2", "batch_size=2", f"mesh.x={x}"
    request.getfixturevalue("train")(
        "graphcast:tiny",
        tmp_path,
        f"data.path={waves_path}",
        *overrides,
        devices=devices,
    )
    shown = events(tmp_path)
    scored = {
        tag.split("/")[2] for tag in shown.Tags()["scalars"] if "eval/rmse/" in tag
    }
    assert scored and {tag.split("/")[1] for tag in shown.Tags()["images"]} == scored
    [image] = shown.Images(shown.Tags()["images"][0])
    assert np.std(PIL.Image.open(io.BytesIO(image.encoded_image_string))) > 10
    assert "failed" not in caplog.text
