import jax
import numpy as np
import pytest
from scipy.special import eval_legendre

from neuralwx.geometry.graphs import Nodes
from neuralwx.geometry.grids import Grid
from neuralwx.layers.harmonics import sphere_of
from neuralwx.layers.spherical_noise import SphericalNoise

DRAWS = 20_000


def test_each_degree_carries_the_same_variance():
    grid = Grid.named("TL15")
    fields = SphericalNoise(grid)(jax.random.key(0), DRAWS)
    coefficients = np.asarray(sphere_of(grid).to_modal(fields.swapaxes(1, 2)))
    power = (coefficients**2).mean(axis=0).sum(axis=0)[:16] / (4 * np.pi)
    np.testing.assert_allclose(power, 1 / 16, rtol=0.04)


@pytest.mark.parametrize("name", ["12x7", "12x6", "TL5", "15x4"])
def test_covariance_is_one_at_a_point_and_depends_on_distance_alone(name):
    grid = Grid.named(name)
    fields = np.asarray(SphericalNoise(grid)(jax.random.key(1), DRAWS)).reshape(
        DRAWS, -1
    )
    points = Nodes.of_grid(grid).positions
    degrees = range(len(grid.longitude) // 2)
    expected = np.mean([eval_legendre(n, points @ points.T) for n in degrees], axis=0)
    np.testing.assert_allclose(fields.T @ fields / DRAWS, expected, atol=0.04)
