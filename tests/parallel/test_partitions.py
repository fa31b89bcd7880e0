import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from neuralwx.geometry.graphs import Nodes
from neuralwx.geometry.icosahedron import mesh_hierarchy
from neuralwx.layers.message_passing import Edges
from neuralwx.parallel.blocks import Blocks
from neuralwx.parallel.costs import collectives, matrix_operations
from neuralwx.parallel.mesh import arrange_devices, create_mesh, manually, sharded_on
from neuralwx.parallel.partitions import Partition, on_shards


def run_on(x, y, function, *arguments):
    mesh = create_mesh(x=x, y=y, devices=jax.devices()[: x * y])
    with jax.set_mesh(mesh):
        return jax.jit(function)(*arguments)


@pytest.mark.parametrize("seed", range(6))
def test_messages_on_a_random_graph_are_summed_as_without_shards(seed):
    rng, (x, y) = np.random.default_rng(seed), [(2, 1), (3, 2), (2, 4)][seed % 3]
    pairs = rng.integers(0, [31, 19], (rng.integers(1, 90), 2))
    weights, nodes = (
        rng.normal(size=(len(pairs), 1)),
        [rng.normal(size=(n, 2)) for n in (31, 19)],
    )
    expected = np.zeros((19, 2))
    np.add.at(
        expected, pairs[:, 1], weights * nodes[0][pairs[:, 0]] * nodes[1][pairs[:, 1]]
    )

    def send(edges, rows, shared):
        products = edges.from_senders(rows[0]) * edges.from_receivers(rows[1])
        return edges.sum_to_receivers(edges.features[...] * products)

    sides = [
        Partition.of(np.array_split(rng.permutation(n), x * y), 1) for n in (31, 19)
    ]
    edges = Edges(pairs, weights, 19)
    edges.split(*sides, with_senders=seed >= 3)
    rows = [side.arrange(each) for side, each in zip(sides, nodes, strict=True)]
    sums = run_on(x, y, functools.partial(on_shards, send), edges, rows, None)
    slots = sides[1].owners * sides[1].size + sides[1].slots
    np.testing.assert_allclose(np.asarray(sums)[slots], expected, atol=1e-5)


@pytest.mark.parametrize(
    "shape, x, y", [((721, 10), 4, 2), ((5, 7), 2, 4), ((4, 6), 1, 3)]
)
def test_a_map_of_any_shape_is_turned_cut_into_nodes_and_put_back(shape, x, y):
    blocks = Blocks(shape, x, y)
    maps = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)

    def there_and_back(maps, turn):
        nodes = blocks.to_nodes(maps, turn)
        return nodes, blocks.to_maps(nodes, turn)

    nodes, back = run_on(x, y, there_and_back, maps, 3)
    turned = np.roll(maps, 3, -1).reshape(2, -1).T
    np.testing.assert_array_equal(nodes, blocks.partition.arrange(turned))
    np.testing.assert_array_equal(back, maps)


def test_shards_of_the_mesh_are_equal_and_lie_with_their_blocks_of_the_grid():
    nodes = Nodes.of_mesh(mesh_hierarchy(4)[-1])
    groups = nodes.in_blocks(4, 2)
    blocks = (nodes.longitude % (2 * np.pi) // (np.pi / 2)) * 2 + (nodes.latitude > 0)
    assert np.ptp(list(map(len, groups))) <= 1
    assert (Partition.of(groups).owners == blocks).mean() > 0.95


class Device(types.SimpleNamespace):
    platform = device_kind = "gpu"


@pytest.mark.parametrize(
    "shape, changing",
    [((8, 1, 1, 2, 1), {0}), ((2, 2, 1, 2, 2), {0, 1}), ((1, 1, 1, 8, 2), {3})],
)
def test_only_the_first_axes_cross_between_slices(shape, changing):
    devices = [Device(id=i, slice_index=i % 4, process_index=i % 4) for i in range(16)]
    slices = np.vectorize(lambda x: x.slice_index)(arrange_devices(shape, devices))
    assert {axis for axis in range(5) if np.diff(slices, axis=axis).any()} == changing


def test_operations_and_traffic_count_every_turn_of_a_loop():
    mesh = create_mesh(x=4, y=2)

    def local(x):
        x = jax.lax.ppermute(x @ x, "y", [(0, 1), (1, 0)])
        return jax.lax.psum(x, "x")

    def program(x):
        with sharded_on(mesh):
            step = manually(local, PartitionSpec("y"), PartitionSpec("y"))
            return jax.lax.scan(lambda x, _: (step(x), None), x, length=5)[0]

    def gather(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))

    def sent(traced):
        found = collectives(traced.lower().compile().as_text(), 8)
        return {each.kind: each.sent_bytes for each in found}

    x = jax.device_put(jnp.ones((20, 10)), NamedSharding(mesh, PartitionSpec("y")))
    traced = jax.jit(program).trace(x)
    assert matrix_operations(traced.jaxpr) == 8 * 5 * 2 * 10**3
    assert sent(traced) == {
        "collective-permute": 5 * 400,
        "all-reduce": 5 * 400 * 2 * 3 / 4,
    }
    assert sent(jax.jit(gather).trace(x)) == {"all-gather": 400}
