"""Against DeepMind's `weathernext` package, where it can be imported, on random weights."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from synthetic import HOUR, MAP, START

import neuralwx
from neuralwx.configuration import from_config, load_config
from neuralwx.data.forcings import compute_forcings
from neuralwx.data.frames import Frames
from neuralwx.data.windows import Windows
from neuralwx.geometry.grids import Grid
from neuralwx.losses.ensemble import weighted_crps
from neuralwx.models.fgn import FGN, FGNOptions
from neuralwx.models.simulator import rollout
from neuralwx.pretrained.fgn import convert_weights
from neuralwx.pretrained.graph_models import read_graph_model
from neuralwx.training.state import Skeleton, weights_of

fgn = pytest.importorskip("weathernext.weathernext2.fgn")
hk = pytest.importorskip("haiku")
from weathernext.utils import checkpoint, fiddle_config_io

pytestmark = pytest.mark.slow

# Nothing is symmetric about these longitudes, so no point is equally near two triangles.
GRID = Grid(np.linspace(-82.5, 82.5, 12), np.arange(24) * 15 + 1.7)
NOISE = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
SMALLER = {
    "output_size": {512: 16, 768: 16}, "hidden_size": {512: 16, 768: 16}, "d_model": 16,
    "mesh_num_splits": 2, "attention_k_hop": 2, "num_heads": 2, "num_layers": 2,
    "ffw_hidden": 24, "attention_type": "mha",
}  # fmt: skip


def published(name):
    return fiddle_config_io.get_fiddle_config_path_by_name(
        f"weathernext2/configs/{name}"
    )


def write_config(name, path, changes):
    """The published JSON file, with other values at some keys."""
    with open(published(name)) as file:
        stored = json.load(file)
    for node in stored["objects"].values():
        for key, item in node.get("items", ()):
            new = changes.get(key.partition("'")[2][:-2])
            if new is not None:
                item["value"] = (
                    new.get(item["value"], item["value"])
                    if isinstance(new, dict)
                    else new
                )
    path.write_text(json.dumps(stored))
    return fiddle_config_io.get_fiddle_config(path.read_text())


def weather(config):
    """Four frames about the published means, with NaN over land and away from cyclones."""
    rng, tables = np.random.default_rng(1), config.predictor_wrappers[0]["kwargs"]
    times = START + np.arange(4) * 6 * HOUR
    data = xr.Dataset(coords={"time": times, **GRID.coords})
    for name in sorted({*config.task.input_variables, *config.task.target_variables}):
        mean, std, step = (
            tables[f"{kind}_by_level"].get(name, xr.DataArray(0.1))
            for kind in ("mean", "stddev", "diffs_stddev")
        )
        dims = (*mean.dims, *MAP)
        shape = (*mean.shape, *GRID.shape)
        data[name] = mean + std * xr.DataArray(rng.normal(size=shape), dims=dims)
        if name in config.task.target_variables:
            data[name] = (
                xr.DataArray(rng.normal(size=(4, *shape)), dims=("time", *dims)) * step
                + data[name]
            )
        if name == "sea_surface_temperature" or name.endswith("disc"):
            data[name] = data[name].where(
                xr.DataArray(rng.random(GRID.shape) > 0.3, dims=MAP)
            )
    return data.drop_vars(config.task.forcing_variables).astype(np.float32)


def their_arguments(config, data):
    names = config.task.forcing_variables
    forcings = compute_forcings(names, data["time"].values, GRID)
    data = data.copy()
    for name, fields in zip(names, forcings.swapaxes(0, 1), strict=True):
        is_daily = name.startswith("day")
        data[name] = (
            (("time", "longitude"), fields[:, 0])
            if is_daily
            else ("time", fields[:, 0, 0])
        )
    data = data.map(lambda x: x.expand_dims("batch") if "time" in x.dims else x)
    data = data.assign_coords(time=(np.arange(-1, 3) * 6 * HOUR).astype("m8[ns]"))
    data = data.assign_coords({k: x.astype(np.float32) for k, x in GRID.coords.items()})
    data = data.rename(latitude="lat", longitude="lon")
    return (
        data[list(config.task.input_variables)].isel(time=[0, 1]),
        data[list(config.task.target_variables)].isel(time=[2, 3]),
        data[list(names)].isel(time=[2, 3]),
    )


def flat(parameters):
    return {
        f"params:{module}:{k}": x
        for module, leaves in parameters.items()
        for k, x in leaves.items()
    }


@pytest.mark.parametrize("name", ["WeatherNext2", "WeatherNextCyclones_Mini"])
def test_fgn_has_deepminds_forecast_loss_and_gradient(name, tmp_path, monkeypatch):
    config = write_config(name, tmp_path / "model.json", SMALLER)
    # Their loss also trains the sea temperature over land, which no forecast shows.
    weights = config.predictor_kwargs["fgn_loss_function_kwargs"][
        "per_variable_weights"
    ]
    weights["sea_surface_temperature"] = 0.0
    data = weather(config)
    arguments = their_arguments(config, data)
    forecast = hk.transform(lambda *x: fgn.construct_predictor(config)(*x))
    loss = hk.transform(
        lambda *x: fgn.construct_predictor(config).loss(*x)[0].mean().data
    )
    rng, key = np.random.default_rng(2), jax.random.key(0)
    parameters = jax.tree.map(
        lambda x: (rng.normal(size=x.shape) / (2 * max(len(x), 16) ** 0.5)).astype(
            np.float32
        ),
        jax.eval_shape(forecast.init, key, *arguments),
    )
    with open(tmp_path / "model.npz", "wb") as file:
        checkpoint.dump(file, fgn.CheckPoint(parameters, "", ""))
    with monkeypatch.context() as patch:
        patch.setattr(jax.random, "normal", lambda *_, **__: jnp.asarray(NOISE))
        theirs = jax.jit(forecast.apply)(parameters, key, *arguments)
        their_loss, their_gradient = jax.jit(jax.value_and_grad(loss.apply))(
            parameters, key, *arguments
        )

    model = neuralwx.load(tmp_path / "model.npz", stats=tmp_path / "model.json")
    monkeypatch.setattr(FGN, "noise", lambda self, key: jnp.asarray(NOISE[1]))
    ours = model.forecast(data, start=START + 6 * HOUR, lead="12h").squeeze("time")
    task = model.blueprint.task
    for channel, scale in zip(task.channels, task.error_scales, strict=True):
        expected = (
            channel.of(theirs).isel(sample=1, batch=0).transpose("time", "lat", "lon")
        )
        np.testing.assert_allclose(
            channel.of(ours), expected.values, 2e-7, 1e-3 * scale
        )

    window = Windows(
        Frames(data, task.channels, GRID), task, data["time"].values[1:2], 2
    )[0]
    inputs, targets, forcings = map(jnp.asarray, window)
    skeleton = Skeleton.of(model.blueprint.build())

    def our_loss(parameters):
        members = []
        for noise in NOISE:
            monkeypatch.setattr(
                FGN, "noise", lambda self, key, noise=noise: jnp.asarray(noise)
            )
            fgn = skeleton.bind(parameters)
            members.append(
                rollout(fgn, fgn.encode(inputs, forcings[:2], key), forcings[2:], key)[
                    1
                ]
            )
        return weighted_crps(task, weights, jnp.stack(members)[None], targets[None])[0]

    value, gradient = jax.jit(jax.value_and_grad(our_loss))(model.weights)
    np.testing.assert_allclose(value, their_loss, 1e-5)
    for leaf, x in convert_weights(
        flat(jax.device_get(their_gradient)), model.blueprint.options, task
    ).items():
        expected = x - leaf.endswith("/scale")  # The conversion adds one.
        np.testing.assert_allclose(
            gradient[leaf], expected, atol=1e-2 * abs(expected).max()
        )


@pytest.mark.parametrize(
    "name, preset, count",
    [
        ("WeatherNext2", "0.25deg", 183_785_575),
        ("WeatherNextCyclones_Mini", "mini", 56_684_133),
    ],
)
def test_published_fgn_sizes_load_and_are_the_presets(name, preset, count, tmp_path):
    config = write_config(
        name, tmp_path / "model.json", {"mesh_num_splits": 1, "attention_type": "mha"}
    )
    init = hk.transform(lambda *x: fgn.construct_predictor(config)(*x)).init
    shapes = flat(
        jax.eval_shape(
            init, jax.random.key(0), *their_arguments(config, weather(config))
        )
    )
    assert sum(x.size for x in shapes.values()) == count
    np.savez(
        tmp_path / "model.npz",
        **{k: np.zeros(x.shape, np.int8) for k, x in shapes.items()},
    )
    blueprint, weights, spacing = read_graph_model(
        tmp_path / "model.npz", Path(published(name))
    )
    ours = load_config(f"fgn:{preset}")
    options = from_config(FGNOptions, ours.model)
    sizes = {"probabilities": (), "feed_forward_width": 0}
    assert dataclasses.replace(blueprint.options, **sizes) == options
    assert blueprint.options.feed_forward_width == 4 * options.width
    assert spacing == (1 if preset == "mini" else 0.25)
    theirs = config.predictor_kwargs["fgn_loss_function_kwargs"]["per_variable_weights"]
    for variable in config.task.target_variables:
        assert "cyclone" in variable or ours.loss_weights.get(
            variable, 1
        ) == theirs.get(variable, 1)
    coarse = dataclasses.replace(
        blueprint,
        options=dataclasses.replace(blueprint.options, mesh_refinements=1),
        task=blueprint.task.on_grid(GRID),
    )
    own = jax.eval_shape(lambda: weights_of(coarse.build()))
    assert {k: x.shape for k, x in own.items()} == {
        k: x.shape for k, x in weights.items()
    }
