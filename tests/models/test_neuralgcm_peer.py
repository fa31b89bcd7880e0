"""Against the `neuralgcm` package, with the same weights and the same random fields."""

import dataclasses
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from synthetic import HOUR

import neuralwx
from neuralwx.configuration import from_config, load_config
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.inference.forecaster import Forecaster
from neuralwx.models.neuralgcm.options import NeuralGCMOptions

pytestmark = pytest.mark.slow

CONFIGURATIONS = {
    "2.8deg": "deterministic_2_8_deg.gin",
    "stochastic": "stochastic_1_4_deg.gin",
    "1.4deg": "deterministic_1_4_deg.gin",
    "0.7deg": "deterministic_0_7_deg.gin",
}


@pytest.fixture(scope="module")
def peer():
    pytest.importorskip("neuralgcm")
    from benchmarks import neuralgcm_peer

    with neuralgcm_peer.same_noise():
        yield neuralgcm_peer


@pytest.fixture(scope="module")
def era5(shared):
    return neuralwx.open_dataset(shared("data/era5_19590102_37_levels.nc")).load()


def assert_agree(ours, theirs, data, record_property):
    """In the root mean square, to 1% of the change from the start."""
    assert set(ours) == set(theirs)
    for name, values in theirs.items():
        expected = np.asarray(values[-1], float)
        error = np.linalg.norm(ours[name].values[0, -1] - expected)
        share = error / np.linalg.norm(expected - data[name].values[0])
        record_property(name, share)
        assert share < 0.01, name


def test_the_demonstration_checkpoint_agrees_for_a_day(peer, era5, record_property):
    data = regrid(era5, Grid.named("TL63"))
    ours = neuralwx.load(peer.DEMO).forecast(era5, lead="24h")
    assert_agree(
        ours, peer.forecaster(peer.load(peer.DEMO), data, 4, 6)(), data, record_property
    )


def random_checkpoint(peer, size, era5, path):
    """Random values in the parameters that the peer makes for a paper's configuration."""
    folder = os.environ.get("NEURALGCM_PAPER_CONFIGS")
    if not folder:
        pytest.skip(
            "NEURALGCM_PAPER_CONFIGS does not name a folder of the paper's Gin files"
        )
    grid = Grid.named(load_config(f"neuralgcm:{size}").data.grid)
    checkpoint = peer.read_pickle(peer.DEMO)
    static = neuralwx.open_dataset(
        era5.from_dict(checkpoint["aux_ds_dict"])
    ).assign_coords(level=era5["level"])
    static = regrid(static, grid).transpose(..., "longitude", "latitude")
    checkpoint["aux_ds_dict"] = static.to_dict()
    checkpoint["model_config_str"] = Path(folder, CONFIGURATIONS[size]).read_text()
    data = regrid(era5, grid)
    rng = np.random.default_rng(0)

    def draw(leaf):
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.3
        return np.float32(0.5 * max(spread, 0.02) * rng.standard_normal(leaf.shape))

    checkpoint["params"] = jax.tree.map(draw, peer.parameter_shapes(checkpoint, data))
    path.write_bytes(pickle.dumps(checkpoint))
    return data


@pytest.mark.parametrize("size", CONFIGURATIONS)
def test_a_papers_configuration_is_its_preset_and_agrees_for_a_step(
    peer, era5, size, tmp_path, record_property
):
    path = tmp_path / "model.pkl"
    data = random_checkpoint(peer, size, era5, path)
    model = neuralwx.load(path)
    read = model.blueprint.options
    preset = from_config(NeuralGCMOptions, load_config(f"neuralgcm:{size}").model)
    for name, value in dataclasses.asdict(
        dataclasses.replace(preset, time_step="60min")
    ).items():
        assert getattr(read, name) == value or set(getattr(read, name)) == set(value), (
            name
        )
    if size == "0.7deg":  # Too large to run twice over on a laptop.
        return
    hourly = dataclasses.replace(model.blueprint.task, step=HOUR)
    model = Forecaster(dataclasses.replace(model.blueprint, task=hourly), model.weights)
    ours = model.forecast(data, lead="1h")
    assert_agree(
        ours, peer.forecaster(peer.load(path), data, 1, 1)(), data, record_property
    )


def test_height_in_place_of_geopotential_is_refused(peer, era5):
    heights = era5.assign(geopotential=(era5["geopotential"] / 9.81).drop_attrs())
    with pytest.raises(neuralwx.UserError, match="metres of height"):
        neuralwx.load(peer.DEMO).forecast(heights, lead="6h")
