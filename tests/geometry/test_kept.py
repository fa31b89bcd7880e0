from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from neuralwx.geometry import graphs
from neuralwx.geometry.grids import Grid

NODES = graphs.Nodes.of_grid(Grid.named("16x8"))


def edges(radius=0.5, nodes=NODES):
    return graphs.radius_edges(NODES, nodes, radius)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURALWX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_graph_is_built_once_for_the_same_arguments(cache):
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(edges, [0.5] * 8)
    assert len(list((cache / "graphs").iterdir())) == 1
    with mock.patch("scipy.spatial.KDTree", side_effect=AssertionError):
        np.testing.assert_array_equal([edges(), *others], [first] * 8)
    turned = graphs.Nodes(NODES.latitude, NODES.longitude + 0.2)
    assert len({len(x) for x in (first, edges(0.7), edges(nodes=turned))}) == 3


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-99], lambda x: x[:999] + b"\xff" + x[1000:]]
)
def test_a_damaged_graph_is_built_again(cache, damage):
    expected, (path,) = edges(), (cache / "graphs").iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    np.testing.assert_array_equal(edges(), expected)
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_made_is_done_without(cache):
    cache.touch()
    assert len(edges())
