import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.interpolate import make_interp_spline

from neuralwx.geometry.grids import Grid
from neuralwx.layers.columns import VerticalConvolution
from neuralwx.layers.harmonics import sphere_of
from neuralwx.layers.interpolation import interpolate
from neuralwx.layers.random_fields import RandomFields
from neuralwx.models.neuralgcm.networks import soft_clip


@pytest.mark.parametrize("latitudes", [1, 2500], ids=["whole", "by_meridian"])
def test_vertical_convolution_equals_laxs(latitudes):
    network = VerticalConvolution(3, 4, 2, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (3, 7, 5, latitudes))
    plain = x[..., 0].T
    for index, layer in enumerate(network.layers):
        plain = jax.nn.gelu(plain) if index else plain
        kernel = layer.kernel[...].reshape(5, plain.shape[-1], -1)
        layout = ("NWC", "WIO", "NWC")
        plain = jax.lax.conv_general_dilated(
            plain, kernel, [1], "SAME", dimension_numbers=layout
        )
    np.testing.assert_allclose(network(x)[..., 0], plain.T, atol=1e-6)


@jax.enable_x64(True)
def test_soft_clip_and_its_slope_equal_the_published_form():
    def published(x):
        softplus = jax.nn.softplus
        return 16 - softplus(32 - softplus(x + 16)) * 32 / softplus(32.0)

    x = jnp.arange(-60, 60, 0.25)
    ours, theirs = (jax.vmap(jax.value_and_grad(f))(x) for f in (soft_clip, published))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_random_fields_have_unit_variance_and_the_stated_scales():
    sphere = sphere_of(Grid.named("TL15"))
    fields = RandomFields(sphere, times=[2.0, 10.0], lengths=[0.2, 0.4])

    @jax.jit
    @jax.vmap
    def pair(key):
        first = fields.sample(key)
        return first, fields.advance(first, jax.random.fold_in(key, 1))

    first, second = map(np.asarray, pair(jax.random.split(jax.random.key(0), 1000)))
    for x in (first, second):
        np.testing.assert_allclose(
            np.var(sphere.to_nodal(x), axis=(0, 2, 3)), 1, rtol=0.03
        )
    correlation = (first * second).sum((0, 2, 3)) / (first**2).sum((0, 2, 3))
    assert correlation == pytest.approx(np.exp([-1 / 2, -1 / 10]), abs=0.01)
    power = (first**2).mean(0).sum(1) / sphere.mask.sum(0)
    assert power[:, 6] / power[:, 3] == pytest.approx(
        np.exp(-np.array([0.04, 0.16]) * 15), 0.1
    )


@pytest.mark.parametrize("extrapolate", [False, True])
def test_interpolation_equals_scipys(extrapolate):
    rng = np.random.default_rng(0)
    levels, values, targets = np.sort(rng.normal(size=(3, 6, 20)), axis=1)
    ours = interpolate(2 * targets, levels, np.sin(9 * values), extrapolate=extrapolate)
    for x, known, y, result in zip(
        2 * targets.T, levels.T, values.T, ours.T, strict=True
    ):
        x = x if extrapolate else np.clip(x, known[0], known[-1])
        expected = make_interp_spline(known, np.sin(9 * y), k=1)(x)
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
