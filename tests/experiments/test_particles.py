"""The cell list, the network, its loss and its rollouts, against plain NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from neuralwx import UserError
from neuralwx.experiments.particles.model import NetworkOptions, ParticleNetwork, State
from neuralwx.experiments.particles.neighbours import find_neighbours
from neuralwx.experiments.particles.objective import (
    AccelerationLoss,
    Overflow,
    random_walk,
)
from neuralwx.experiments.particles.rollouts import Forecaster, position_errors
from neuralwx.experiments.particles.scenes import Scene, Windows
from neuralwx.experiments.particles.world import Box, World
from neuralwx.layers.mlp import MLP
from neuralwx.metrics import summarize
from neuralwx.training.state import weights_of, with_weights

BOX = Box((0.0, 0.2), (1.0, 0.9), (True, False))
WORLD = World(BOX, 0.25, 6, (3,), (0.001, 0), (0.01, 0.02), (0, -1e-4), (2e-3, 1e-3))
OPTIONS = NetworkOptions(width=8, coder_width=8, layers=2)


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def network(world=WORLD, **options):
    options, facts = dataclasses.replace(OPTIONS, **options), dataclasses.asdict(world)
    return randomized(lambda: ParticleNetwork(options, facts, rngs=nnx.Rngs(0)))


def randomized(build):
    model, rng = nnx.eval_shape(build), np.random.default_rng(0)
    for _, weight in nnx.iter_graph(model):
        if isinstance(weight, nnx.Param):
            weight.set_value(np.float32(rng.normal(0, 0.5, weight.shape)))
    return model


def scene(particles, frames=7, box=BOX):
    rng = np.random.default_rng(particles)
    start = rng.uniform(box.lower, box.upper, (particles, box.dimensions))
    steps = rng.normal(0, 1e-3, (frames, *start.shape))
    steps[0] *= 10
    positions = box.wrap(start + steps.cumsum(axis=0).cumsum(axis=0))
    return Scene(np.float32(positions), np.resize([5, 3, 5, 0], particles))


def nearest(box, offsets):
    images = offsets[..., None] + np.outer(box.sides * box.periodic, [0, -1, 1])
    return np.take_along_axis(images, np.abs(images).argmin(-1)[..., None], -1)[..., 0]


def all_pairs(box, radius, positions):
    offsets = nearest(box, positions[:, None] - positions)
    return np.nonzero(np.linalg.norm(offsets, axis=-1) < radius)


def plain_network(model, positions, velocities, types):
    world, options = model.world, model.options
    weights = jax.device_get(weights_of(model))
    box, radius = world.box, world.radius

    def mlp(name, *inputs):
        first = [weights[f"{name}/input_kernels/{i}"] for i in range(len(inputs))]
        x = np.hstack(inputs) @ np.vstack(first) + weights[f"{name}/biases/0"]
        for i in range(options.hidden_layers):
            x = (
                np.maximum(x, 0)
                if options.activation == "relu"
                else x / (1 + np.exp(-x))
            )
            x = x @ weights[f"{name}/kernels/{i}"] + weights[f"{name}/biases/{i + 1}"]
        if name == "decoder":
            return x
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}/norm/scale"] + weights[f"{name}/norm/offset"]

    receivers, senders = all_pairs(box, radius, positions)
    offsets = nearest(box, positions[receivers] - positions[senders])
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    gaps = np.hstack([positions - box.lower, box.upper - positions])
    gaps[:, np.tile(box.periodic, 2)] = np.inf
    history = (np.array(velocities) - world.velocity_mean) / world.velocity_std
    if options.features == "gns":
        nodes = [*history, np.clip(gaps / radius, -1, 1)]
        edges = [-offsets / radius, distances / radius]
    else:
        nodes = [
            positions,
            *history,
            np.exp(-((gaps / radius) ** 2)) * (gaps <= radius),
        ]
        edges = [offsets, np.exp(-((distances / radius) ** 2))]
    nodes = mlp("node_encoder", np.hstack([*nodes, np.eye(6)[types]]))
    edges = mlp("edge_encoder", np.hstack(edges))
    incoming = 1.0 * (receivers == np.arange(len(types))[:, None])
    if options.aggregation == "mean":
        incoming /= incoming.sum(1, keepdims=True)
    for i in range(options.layers):
        edges += mlp(f"layers/{i}/edge_mlp", edges, nodes[senders], nodes[receivers])
        nodes += mlp(f"layers/{i}/node_mlp", nodes, incoming @ edges)
    return mlp("decoder", nodes) * world.acceleration_std + world.acceleration_mean


@pytest.mark.parametrize(
    "box",
    [
        Box((0.1, -1.0), (0.9, 0.0), (False, True)),
        # With one cell, two cells and four.
        Box((0.0, 1.0, 2.0), (0.2, 1.35, 2.7), (True, True, True)),
    ],
)
def test_the_cell_list_finds_what_brute_force_does(box):
    find = jax.jit(find_neighbours, static_argnums=(0, 1, 4))
    for seed, spread in enumerate([1e-3, 0.1, 0.3, 0.5] * 3):
        rng = np.random.default_rng(seed)  # From one clump to beyond the walls.
        offsets = box.sides * spread * rng.uniform(-1, 2.4, (60, box.dimensions))
        positions, is_present = np.float32(box.lower + offsets), rng.random(60) < 0.9
        senders, receivers, needed = map(
            np.asarray, find(box, 0.15, positions, is_present, 3600)
        )
        pairs = np.transpose(all_pairs(box, 0.15, box.wrap(positions)))
        expected = pairs[is_present[pairs].all(axis=1)].tolist()
        assert sorted(np.c_[receivers, senders][:needed].tolist()) == expected
        assert (np.diff(receivers) >= 0).all() and (receivers[needed:] == 60).all()


def test_the_gns_features_and_other_options_follow_their_equations_in_3d():
    box = Box((0.0,) * 3, (0.5, 0.6, 0.4), (False,) * 3)
    world = World(box, 0.25, 6, (3,), *[(0.01, 0.02, 0.03)] * 4)
    model = network(world, features="gns", aggregation="mean", activation="silu")
    frames, types = (given := scene(20, 6, box)).positions, given.types
    state = State(frames[-1], box.velocities(frames))
    found, _ = jax.jit(lambda model, *x: model(*x, 400))(model, state, types)
    np.testing.assert_allclose(found, plain_network(model, *state, types), atol=1e-5)


def test_scenes_of_different_sizes_share_a_batch_and_padding_changes_nothing():
    model, scenes = network(), [scene(9), scene(20)]
    batch = jax.tree.map(lambda *x: np.stack(x), *Windows(scenes, 24))
    keys = jax.random.split(jax.random.key(0), 2)
    objective = jax.jit(AccelerationLoss(300, noise_std=3e-3))
    stored = [x.positions.copy() for x in scenes]
    loss, metrics = objective(model, batch, keys)
    errors = []
    for each, key in zip(scenes, keys, strict=True):
        is_free = each.types != 3
        noise = np.asarray(random_walk(key, 3e-3, 20, 2))[:, : len(is_free)]
        x = BOX.wrap(each.positions + noise * is_free[:, None])
        v = nearest(BOX, np.diff(x, axis=0))
        true_velocity = nearest(BOX, each.positions[6] - each.positions[5])
        velocity = v[4] + plain_network(model, x[5], v[:5], each.types)
        errors.extend((velocity - true_velocity)[is_free])
    standardized = np.divide(errors, WORLD.acceleration_std)
    assert float(loss) == pytest.approx(np.mean(standardized**2), 1e-3)
    for name in ("position_mse", "velocity_mse", "acceleration_mse"):
        assert summarize(metrics)[name] == pytest.approx(np.square(errors).mean(), 1e-3)

    # The same windows, drawn again with other noise, leave the trajectories as they were.
    again = jax.tree.map(lambda *x: np.stack(x), *Windows(scenes, 24))
    assert objective(model, again, keys[::-1])[0] != loss
    again.positions[...] = 0.5
    for each, before in zip(scenes, stored, strict=True):
        np.testing.assert_array_equal(each.positions, before)

    # That last batch is one dense clump, whose edges do not fit.
    with pytest.raises(Overflow):
        summarize(objective(model, again, keys)[1])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)]
)
def test_the_written_gradient_of_a_relu_mlp_is_the_automatic_one(dtype, tolerance):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(2, 30, 5)), dtype)

    def gradients(activation):
        options = {"hidden_layers": 2, "output_width": 12, "activation": activation}
        mlp = randomized(lambda: MLP([5], 16, **options, rngs=nnx.Rngs(0)))
        gradient = jax.grad(lambda mlp, x: jnp.sin(mlp(x)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(gradient)(mlp, x))

    plain = gradients(lambda x: jnp.maximum(x, 0))
    for ours, theirs in zip(gradients(jax.nn.relu), plain, strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = np.float32(ours), np.float32(theirs)
        assert np.abs(ours - theirs).max() < tolerance * np.abs(theirs).max()


def test_the_noise_is_a_random_walk_in_velocity():
    noise = np.asarray(jax.jit(lambda: random_walk(jax.random.key(1), 2.0, 9000, 2))())
    spreads = np.diff(noise, axis=0).std(axis=(1, 2))
    assert spreads == pytest.approx(2 * np.sqrt([1, 2, 3, 4, 5, 0]) / 6**0.5, rel=0.03)
    assert not noise[0].any()


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster(network(layers=1))


def test_a_rollout_is_semi_implicit_euler_and_walls_follow_their_path(forecaster):
    given = scene(12, frames=14)
    is_wall = (given.types == 3)[:, None]
    x, v = given.positions[5], list(nearest(BOX, np.diff(given.positions[:6], axis=0)))
    found = forecaster.roll_out(given.positions, given.types, 8)
    for frame, truth in zip(found, given.positions[6:], strict=True):
        free = v[-1] + plain_network(forecaster.model, x, v[-5:], given.types)
        v.append(np.where(is_wall, nearest(BOX, truth - x), free))
        moved = np.c_[(x + free)[:, 0] % 1, np.clip((x + free)[:, 1], 0.201, 0.899)]
        x = np.where(is_wall, truth, moved)
        np.testing.assert_allclose(frame, x, atol=1e-4)
        np.testing.assert_array_equal(frame[is_wall[:, 0]], truth[is_wall[:, 0]])
    with pytest.raises(UserError, match="walls move"):
        forecaster.roll_out(given.positions, given.types, 9)
    with pytest.raises(UserError, match="type 7"):
        forecaster.roll_out(given.positions, 7, 1)


def test_a_rollout_into_a_clump_grows_its_list_and_drops_no_edge(forecaster):
    weights = weights_of(forecaster.model)
    gentle = {
        k: x / 1000 for k, x in weights.items() if k.startswith("decoder/kernels/1")
    }
    gentle["decoder/biases/2"] = jnp.zeros(2)
    model = with_weights(forecaster.model, weights | gentle)
    ring = np.exp(2j * np.pi * np.arange(12) / 12) * np.linspace(0.3, 0.26, 6)[:, None]
    given = np.stack([0.5 + ring.real, 0.55 + ring.imag], axis=-1)
    growing = Forecaster(model, capacity=64)
    found = growing.roll_out(given, 5, 40)
    assert growing.capacity >= 144
    frames = np.concatenate([given, found])
    for step in range(40):
        v = np.diff(frames[step : step + 7], axis=0)
        expected = plain_network(model, frames[step + 5], v[:5], np.full(12, 5))
        np.testing.assert_allclose(v[5] - v[4], expected, atol=2e-7)


def test_constant_velocity_is_scored_by_its_analytic_error(forecaster):
    time = np.arange(10)[:, None, None]
    path = scene(12, 1).positions + time * [0.3, 0] - time**2 * [0, 1e-4]
    windows = Windows([Scene(BOX.wrap(path), np.full(12, 5))], 12, frames=10)
    errors = position_errors(forecaster, windows)["constant_velocity"]
    leads = np.arange(1, 5)
    assert errors == pytest.approx((1e-4 * leads * (leads + 1)) ** 2 / 2)
