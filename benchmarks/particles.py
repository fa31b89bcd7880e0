"""The particle network at PhysicsNeMo's size, in float32, graph building included."""

import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy.spatial import KDTree

from benchmarks.race import Side, race
from neuralwx.experiments.particles.experiment import SPARE_EDGES
from neuralwx.experiments.particles.model import NetworkOptions, ParticleNetwork
from neuralwx.experiments.particles.neighbours import with_room
from neuralwx.experiments.particles.objective import AccelerationLoss
from neuralwx.experiments.particles.rollouts import Forecaster
from neuralwx.experiments.particles.scenes import Window
from neuralwx.experiments.particles.world import GIVEN, WINDOW, Box, World
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.state import Skeleton, weights_of
from neuralwx.training.update import loss_and_gradients

RADIUS = 0.015
# A particle then has about 8 edges, as in DeepMind's Water.
_SPACING = 0.0091
_ROLLOUT_STEPS = 2
_PEER_SETTINGS = {
    "physicsnemo": {"concat_trick": False, "compiled": False},
    "physicsnemo_concat_trick": {"concat_trick": True, "compiled": False},
    "physicsnemo_concat_trick_compiled": {"concat_trick": True, "compiled": True},
}


def train(rounds: int, particles: int = 2000) -> dict[str, Any]:
    """The loss and its gradient, from one window of positions."""
    peers = {}
    if importlib.util.find_spec("physicsnemo"):
        from benchmarks import particles_peer as peer

        peers = {
            name: functools.partial(peer.train, particles, **setting)
            for name, setting in _PEER_SETTINGS.items()
        }
    result = race(functools.partial(_train, particles), peers, rounds, 1e-2)
    return result | {"edges": _edge_count(pool(particles)[1])}


def scaling(rounds: int) -> dict[str, Any]:
    """`growth` is a rollout step's time for each particle at 20,000 over that at 2,000."""
    sizes = 2000, 6000, 20_000
    sides = {str(size): functools.partial(_rollout, size) for size in sizes}
    seconds = race(sides.pop("2000"), sides, rounds, 0)["seconds"].values()
    each = np.divide(list(seconds), sizes) / _ROLLOUT_STEPS
    return {
        "growth": round(each[-1] / each[0], 2),
        "particles": sizes,
        "seconds_per_step": (each * sizes).round(4).tolist(),
    }


def pool(particles: int) -> tuple[World, Window]:
    """A square of water on a jittered lattice, in the corner of a box."""
    rng, side = np.random.default_rng(0), int(np.ceil(particles**0.5))
    present = np.stack(np.divmod(np.arange(particles), side), axis=1) * _SPACING + 0.105
    present += rng.normal(0, _SPACING / 6, present.shape)
    # The peer's distances are too coarse to tell on which side of the radius these lie.
    while len(doubtful := _near_the_radius(present)):
        present[doubtful] += rng.normal(0, RADIUS / 100, (len(doubtful), 2))
    path = rng.normal(0, 1e-4, (WINDOW, particles, 2)).cumsum(axis=0).cumsum(axis=0)
    positions = present + path - path[GIVEN - 1]
    box = Box((0.1, 0.1), (0.1 + 2 * side * _SPACING,) * 2, (False, False))
    world = World(box, RADIUS, 6, (3,), (0, 0), (2e-3, 2e-3), (0, 0), (1e-4, 1e-4))
    return world, Window(positions.astype(np.float32), np.full(particles, 5, np.int32))


def network(world: World) -> ParticleNetwork:
    return ParticleNetwork(
        NetworkOptions(), dataclasses.asdict(world), rngs=nnx.Rngs(0)
    )


def _near_the_radius(positions: np.ndarray) -> np.ndarray:
    tree = KDTree(positions)
    pairs = tree.query_pairs(1.003 * RADIUS) - tree.query_pairs(0.997 * RADIUS)
    return np.unique([first for first, _ in pairs])


def _edge_count(window: Window) -> int:
    tree = KDTree(window.positions[GIVEN - 1])
    return int(tree.count_neighbors(tree, RADIUS))


def _train(particles: int) -> Side:
    world, window = pool(particles)
    model, mesh = network(world), create_mesh(devices=jax.devices()[:1])
    objective = AccelerationLoss(with_room(_edge_count(window), SPARE_EDGES))
    step = functools.partial(loss_and_gradients, objective, mesh, 0)
    batch = jax.device_put(jax.tree.map(lambda x: x[None], window))
    keys = jax.random.split(jax.random.key(0), 1)
    arguments = weights_of(model), {}, Skeleton.of(model), batch, keys
    compiled = jit(step).lower(*arguments).compile()
    return Side(
        lambda: compiled(*arguments),
        lambda result: {"loss": result[0][0], **result[1]},
        compiled,
    )


def _rollout(particles: int) -> Side:
    world, window = pool(particles)
    forecaster = Forecaster(network(world))
    # Scenes of different sizes have no outputs to compare.
    return Side(
        lambda: forecaster.roll_out(*window, _ROLLOUT_STEPS),
        lambda path: {"is_finite": np.array(float(np.isfinite(path).all()))},
    )
