"""Weights by name, from a folder that stands for the buckets."""

import shutil
import sys

import fsspec
import pytest

import neuralwx
from neuralwx import UserError
from neuralwx.data import paths
from neuralwx.pretrained import catalog

FILE = "dm_graphcast/gencast/params/GenCast 1p0deg Mini <2019.npz"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Each file of the catalog holds its own address."""
    monkeypatch.setenv("NEURALWX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NEURALWX_MIRROR", str(tmp_path / "mirror"))
    for entry in catalog.CATALOG.values():
        for address in (entry.weights, *entry.statistics):
            path = tmp_path / "mirror" / address.partition("://")[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(address)
    return tmp_path / "mirror"


def test_a_name_loads_with_its_licence_and_then_needs_no_source(mirror, shared, caplog):
    case = shared("reference/gencast")
    shutil.copyfile(case / "params.npz", mirror / FILE)
    for table in (case / "stats").iterdir():
        shutil.copyfile(table, mirror / "dm_graphcast/gencast/stats" / table.name)
    neuralwx.load("gencast-mini")
    shutil.rmtree(mirror)
    caplog.clear()
    model, direct = neuralwx.load("gencast-mini"), neuralwx.load(case / "params.npz")
    assert "CC BY 4.0" in caplog.text and "CC BY 4.0" in repr(model)
    assert model.blueprint.task.statistics == direct.blueprint.task.statistics
    assert all((x == direct.weights[name]).all() for name, x in model.weights.items())


def test_each_name_has_its_own_files_as_its_reader_wants_them(mirror):
    assert len({x.weights for x in catalog.CATALOG.values()}) == len(catalog.CATALOG)
    for name, entry in catalog.CATALOG.items():
        weights, stats = catalog.fetch(name)
        assert weights.read_text() == entry.weights
        if name.startswith("neuralgcm"):
            assert stats is None and "BY-SA" in entry.licence
        elif name.startswith("weathernext"):
            assert stats.suffix == ".json" and stats.is_file()
        else:
            family = name.partition("-")[0]
            assert f"/{family}/stats/" in (stats / "mean_by_level.nc").read_text()


def test_a_fetch_that_fails_or_is_damaged_leaves_nothing(mirror, monkeypatch):
    def cut_short(self, source, target, **options):
        shutil.copyfile(source, target)
        raise ConnectionResetError("reset")

    def cached():
        return list((mirror.parent / "cache").rglob("*.*z"))

    with monkeypatch.context() as patch:
        patch.setattr(type(fsspec.filesystem("file")), "get_file", cut_short)
        with pytest.raises(UserError, match=r"Cannot fetch .*reset"):
            neuralwx.load("gencast-mini")
    assert not cached()
    with pytest.raises(UserError, match=r"not a whole .* removed"):
        neuralwx.load("gencast-mini")
    assert not cached()
    (mirror / FILE).unlink()
    with pytest.raises(UserError, match=r"Mini <2019.npz \(no such file\)"):
        neuralwx.load("gencast-mini")


def test_buckets_are_read_anonymously_or_the_extra_is_named(mirror, monkeypatch):
    asked = []

    def local(url, **options):
        asked.append(options)
        return fsspec.filesystem("file"), str(mirror / url.removeprefix("gs://"))

    monkeypatch.delenv("NEURALWX_MIRROR")
    monkeypatch.setattr(paths.fsspec, "url_to_fs", local)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gcsfs", None)
        with pytest.raises(UserError, match="gcs extra: pip install gcsfs"):
            neuralwx.load("gencast-mini")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    for name in ("gencast-mini", "neuralgcm-2.8deg"):
        assert catalog.fetch(name)[0].read_text() == catalog.CATALOG[name].weights
    assert asked and all(options == {"token": "anon"} for options in asked)


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("gencast-tiny", {}, "does not exist.* gencast-mini"),
        ("gencast-mini", {"stats": "."}, "its own statistics"),
        ("gencast-mini", {"weights": "best"}, "one set of weights"),
        ("gencast-mini", {"precision": "half"}, "precision"),
    ],
)
def test_mistakes_are_named_before_anything_is_fetched(
    mirror, name, arguments, message
):
    with pytest.raises(UserError, match=message):
        neuralwx.load(name, **arguments)
    assert not (mirror.parent / "cache/published").exists()
