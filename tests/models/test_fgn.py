"""FGN, and a checkpoint in its published layout against a plain reading of the paper."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from dense import dense_attention, within_hops
from synthetic import HOUR, plain_task, waves
from toy import history

import neuralwx
from neuralwx import UserError
from neuralwx.data.forcings import compute_forcings
from neuralwx.geometry import graphs
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.icosahedron import mesh_hierarchy
from neuralwx.losses.ensemble import anchored_crps, weighted_crps
from neuralwx.models.fgn import FGN
from neuralwx.models.graph_model import scaled_features

SEA, CYCLONE, YEAR = "sea_surface_temperature", "cyclone_exists", "year_progress_sin"
DATA = waves(2)[["temperature", "land_sea_mask"]]
DATA[SEA] = (
    DATA["temperature"].sel(level=850, drop=True).where(DATA["land_sea_mask"] == 0)
)
NOISE = np.random.default_rng(0).normal(size=4)
WIDTH, EDGE_WIDTH = 8, 6


def fiddle(value):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        kind = {"type": "pyref", "module": "builtins", "name": type(value).__name__}
        return {
            "type": kind,
            "items": [[f"Key(key='{k}')", fiddle(x)] for k, x in items],
        }
    return {"type": "leaf", "value": value}


def description(layers=1):
    def table(weather, other):
        values = {
            "temperature": ("level", [weather] * 2),
            SEA: weather,
            "land_sea_mask": other,
            YEAR: other,
        }
        return {
            "data": json.loads(
                json.dumps(xr.Dataset(values, {"level": [500, 850]}).to_dict())
            )
        }

    network = {
        "mesh_num_splits": 1,
        "latent_dense_kwargs": {"output_size": WIDTH, "num_hidden_layers": 1},
        "norm_conditioning_latent_dense_kwargs": {"output_size": 4},
        "per_var_activation_fns": {CYCLONE: []},
        "points_to_mesh_model_ctor": {
            "ball_query_radius_fraction": 0.6,
            "deep_gnn_kwargs": {"aggregate_normalization": 4},
            "edge_encoder_dense_kwargs": {"output_size": EDGE_WIDTH},
        },
        "mesh_model_ctor": {
            "transformer_kwargs": {
                "num_layers": layers,
                "num_heads": 2,
                "attention_k_hop": 2,
                "ffw_hidden": 12,
            }
        },
    }
    tables = {
        "mean_by_level": table(270, 0),
        "stddev_by_level": table(20, 1),
        "diffs_stddev_by_level": table(2, 1),
    }
    root = {
        "task": {
            "input_variables": ["temperature", SEA, "land_sea_mask", YEAR],
            "target_variables": ["temperature", SEA, CYCLONE],
            "forcing_variables": [YEAR],
            "pressure_levels": [500, 850],
            "input_duration": "12h",
        },
        "predictor_kwargs": {
            "noisy_function_kwargs": network,
            "fgn_loss_function_kwargs": {},
        },
        "predictor_wrappers": [
            {"kwargs": tables},
            {"kwargs": {"fill_value": table(260, 0), "var_to_clean": SEA}},
        ],
    }
    return json.dumps(
        {"root": {"type": "ref", "key": "config"}, "objects": {"config": fiddle(root)}}
    )


def plain_forecast(parameters):
    """One step. A weight is drawn, under its published name, where it is first needed."""
    rng, grid, mesh = np.random.default_rng(1), Grid.of(DATA), mesh_hierarchy(1)[-1]
    points, nodes = graphs.Nodes.of_grid(grid), graphs.Nodes.of_mesh(mesh)

    def weight(name, *shape):
        return parameters.setdefault(
            f"params:multimodality_forward/{name}", rng.normal(size=shape) / 3
        )

    def times(x, name, width):
        return x @ weight(name, x.shape[-1], width)

    def linear(x, name, width):
        return times(x, f"{name}:w", width) + weight(f"{name}:b", width)

    def norm(x, name):
        scale, offset = np.split(
            linear(condition, f"{name}/linear", 2 * x.shape[-1]), 2
        )
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * (1 + scale) + offset

    def dense(projected, name):
        width = projected.shape[-1]
        x = linear(
            jax.nn.silu(projected + weight(f"{name}/mlp/linear_0:b", width)),
            f"{name}/mlp/linear_1",
            width,
        )
        return norm(x, f"{name}/normalization/linear_norm_conditioning")

    def embed(name, inputs, width=WIDTH):
        parts = (
            times(x, f"{name}/split_input_matmul:w_{leaf}", width)
            for leaf, x in inputs.items()
        )
        return dense(sum(parts), f"{name}/shared_dense")

    def update(name, *inputs):
        return inputs[0] + dense(
            times(np.concatenate(inputs, -1), f"{name}/mlp/linear_0:w", WIDTH), name
        )

    def messages(name, kind, pairs, features, ends):
        edge = embed(
            f"{name}/edge_encoder",
            {"spatial_feature=distance,rel_x,rel_y,rel_z": features},
            EDGE_WIDTH,
        )
        block = f"{name}/deep_gnn/processor_edges_0"
        parts = (
            times(x, f"{block}_{end}_{kind}:w", WIDTH)
            for end, x in {"edge": edge, **ends}.items()
        )
        return jax.ops.segment_sum(dense(sum(parts), f"{block}_{kind}"), pairs[:, 1])

    condition = times(
        NOISE,
        "global_norm_conditioning_encoder/split_input_matmul:w_input_noise_noise_channels=range(4)",
        4,
    )
    year = compute_forcings(
        [YEAR], DATA["time"].values[0] + np.arange(3) * 6 * HOUR, grid
    )[:, :, 0, 0]
    leaves = (
        f"input_{YEAR}_time=-21600",
        f"input_{YEAR}_time=0",
        f"forcing_{YEAR}_time=21600",
    )
    everywhere, position = (
        dict(zip(leaves, year, strict=True)),
        "spatial_feature=sin_lat,sin_lon,cos_lon",
    )
    inputs = {
        position: points.features[:, [0, 2, 1]],
        "input_land_sea_mask": DATA["land_sea_mask"].values.reshape(-1, 1),
    }
    names = {"temperature": "temperature_level=500,850", SEA: SEA, CYCLONE: CYCLONE}
    for name in ("temperature", SEA):
        for seconds, frame in zip(
            (-21600, 0), DATA[name].fillna(260).values, strict=True
        ):
            inputs[f"input_{names[name]}_time={seconds}"] = (
                frame.reshape(-1, 128).T - 270
            ) / 20
    on_grid = embed("grid_encoder", inputs | everywhere)
    x = embed("mesh_encoder", {position: nodes.features[:, [0, 2, 1]]} | everywhere)

    pairs = graphs.radius_edges(points, nodes, 0.6 * mesh.longest_edge)
    total = messages(
        "grid_to_mesh_gnn",
        "points_to_mesh_nodes",
        pairs,
        scaled_features(pairs, points, nodes),
        {"sender": on_grid[pairs[:, 0]]},
    )
    x = update("grid_to_mesh_gnn/deep_gnn/processor_nodes_0_mesh_nodes", x, total / 4)
    on_grid = update("grid_to_mesh_gnn/deep_gnn/processor_nodes_0_point_nodes", on_grid)

    block = "mesh_transformer/transformer/block_00"
    y = norm(x, f"{block}/block_00_norm_conditioning")
    heads = (
        times(y, f"{block}/mha_proj_{k}:w", WIDTH).reshape(-1, 2, 4) for k in "qkv"
    )
    x = x + linear(
        dense_attention(within_hops(mesh, 2), *heads).reshape(x.shape),
        f"{block}/mha_final",
        WIDTH,
    )
    y = linear(norm(x, f"{block}/block_00_norm_conditioning_1"), f"{block}/ffw_up", 12)
    x = x + linear(jax.nn.gelu(y), f"{block}/ffw_down", WIDTH)
    x = norm(x, "mesh_transformer/transformer/transformer_final_norm_conditioning")

    pairs = graphs.nearest_face_edges(mesh, points)
    ends = {"sender": x[pairs[:, 0]], "receiver": on_grid[pairs[:, 1]]}
    total = messages(
        "mesh_to_grid_gnn",
        "mesh_to_points_nodes",
        pairs,
        scaled_features(pairs, nodes, points),
        ends,
    )
    on_grid = update(
        "mesh_to_grid_gnn/deep_gnn/processor_nodes_0_point_nodes", on_grid, total
    )
    hidden = jax.nn.silu(
        linear(on_grid, "grid_decoder/shared_dense/mlp/linear_0", WIDTH)
    )

    def output(name, width):
        leaf = f"grid_decoder/split_output_linear:%s_{names[name]}_time=21600"
        return (
            (times(hidden, leaf % "w", width) + weight(leaf % "b", width))
            .T.reshape(-1, 8, 16)
            .squeeze()
        )

    return {
        "temperature": DATA["temperature"].values[-1] + 2 * output("temperature", 2),
        SEA: DATA[SEA].values[-1] + 2 * output(SEA, 1),
        CYCLONE: jax.nn.sigmoid(output(CYCLONE, 1) - 2),
    }


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, parameters = tmp_path_factory.mktemp("published"), {}
    expected = plain_forecast(parameters)
    np.savez(folder / "model.npz", **parameters)
    (folder / "model.json").write_text(description())
    return folder, expected


def test_published_weights_give_the_plain_forecast(published, monkeypatch):
    folder, expected = published
    monkeypatch.setattr(FGN, "noise", lambda self, key: jnp.asarray(NOISE))
    model = neuralwx.load(folder / "model.npz", stats=folder / "model.json")
    forecast = model.forecast(DATA, lead="6h").squeeze()
    assert set(forecast) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(forecast[name], values, atol=1e-4)


def test_a_constant_over_land_is_not_read_as_sea(published):
    model = neuralwx.load(published[0] / "model.npz", stats=published[0] / "model.json")
    xr.testing.assert_identical(
        *(model.forecast(x, lead="6h") for x in (DATA, DATA.fillna(273.15)))
    )


@pytest.mark.parametrize(
    "text, message",
    [
        (None, "needs its JSON file"),
        (description()[:999], "not the JSON file"),
        ("[]", "not the JSON file"),
        (
            '{"root": {"type": "ref", "key": "a"}, "objects": {"a": {"type": "ref", "key": "a"}}}',
            "not the JSON file",
        ),
        (description(layers=2), "another model"),
    ],
    ids=["none", "cut", "other", "loop", "deeper"],
)
def test_a_wrong_json_file_is_named(published, tmp_path, text, message):
    if text:
        (tmp_path / "model.json").write_text(text)
    with pytest.raises(UserError, match=message):
        neuralwx.load(
            published[0] / "model.npz", stats=text and tmp_path / "model.json"
        )


def test_crps_is_fair_and_a_missing_target_adds_zero_but_counts():
    task = plain_task([("a",)], "4x2")
    predictions = jnp.ones((1, 2, 1, 1, 2, 4)) * jnp.array([0.0, 2.0]).reshape(
        2, 1, 1, 1, 1
    )
    targets = jnp.ones((1, 1, 1, 2, 4))

    def loss(predictions, targets, **options):
        return weighted_crps(task, {}, predictions, targets, **options)[0]

    assert (loss(predictions, targets), loss(predictions, targets, fairness=0.0)) == (
        0,
        0.5,
    )
    patchy = (5 * targets).at[..., :2].set(jnp.nan)
    value, gradient = jax.value_and_grad(loss)(predictions, patchy)
    assert value == pytest.approx(3 / 2) and np.isfinite(gradient).all()


def test_the_anchor_weighs_a_shift_of_the_whole_field_more_than_a_pattern():
    task, targets = plain_task([("a",)], "4x2"), jnp.zeros((1, 1, 1, 2, 4))
    shift = jnp.ones((1, 1, 1, 1, 2, 4))
    pattern = shift * jnp.array([1, -1, 1, -1])
    losses = [float(anchored_crps(task, {}, x, targets)[0]) for x in (shift, pattern)]
    assert losses == pytest.approx([1.3, 1])


def test_one_member_is_refused(planned, waves_path):
    with pytest.raises(UserError, match="no spread"):
        planned("fgn:tiny", f"data.path={waves_path}", "members=1")


def test_training_learns_spread_and_trains_around_patchy_fields(train, tmp_path):
    data = waves()
    data["radius"] = data["total_precipitation_6hr"].where(lambda x: x > 0).drop_attrs()
    data["cloud_top"] = 1e6 * data["radius"]
    data.to_netcdf(tmp_path / "data.nc")
    run = train(
        "fgn:tiny", tmp_path / "run", f"data.path={tmp_path}/data.nc", "data.patchy=radius,cloud_top",
        "data.output_only=radius", "steps=80", "optimizer.learning_rate=1e-2", "eval_leads=6h",
        "phases[0].rollout_steps=(1,)",
    )  # fmt: skip
    rows = history(run, "train")
    assert rows[-1]["loss"] < rows[0]["loss"]
    forecast = neuralwx.load(run).forecast(data, lead="6h", members=4)
    assert np.isfinite(forecast["radius"]).all()
    assert forecast["temperature"].std("number").mean() > 0.01
