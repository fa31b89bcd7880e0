"""JAX's default device against float64 on the CPU.

With NEURALWX_TEST_ACCELERATOR=1 that is a GPU or TPU, where there is one.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import attention_errors
from synthetic import plain_task, random_weights

from neuralwx.geometry.grids import Grid
from neuralwx.geometry.icosahedron import mesh_hierarchy
from neuralwx.layers.attention_kernels import choose_kernel
from neuralwx.layers.harmonics import sphere_of
from neuralwx.layers.hop_attention import HopAttention
from neuralwx.layers.spherical_noise import SphericalNoise
from neuralwx.models.blueprint import Blueprint
from neuralwx.models.fgn import FGN, FGNOptions
from neuralwx.training.state import with_weights


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize("dtype, limit", [("float32", 1e-5), ("bfloat16", 0.03)])
def test_attention_at_the_papers_head_width(dtype, limit):
    mesh = mesh_hierarchy(3)[-1]
    assert (
        max(attention_errors(HopAttention(mesh, 4), mesh, 4, dtype, features=128))
        < limit
    )


def test_an_accelerator_gets_a_fused_kernel():
    backend = jax.default_backend()
    expected = {"cpu": "plain", "gpu": "cudnn_flash", "tpu": "tpu_flash"}[backend]
    assert (
        choose_kernel(backend, jnp.ones((1, 1, 128), jnp.bfloat16)).__name__ == expected
    )


def test_a_harmonic_round_trip_keeps_float32_accuracy():
    sphere = sphere_of(Grid.named("TL63"))
    field = np.random.default_rng(0).normal(size=(2, *sphere.nodal_shape))
    ours = sphere.to_nodal(sphere.to_modal(jnp.asarray(field, jnp.float32)))
    with jax.enable_x64(True), on_cpu():
        exact = np.asarray(sphere.to_nodal(sphere.to_modal(jnp.asarray(field))))
    np.testing.assert_allclose(ours, exact, atol=2e-5 * abs(exact).max())


def test_noise_is_the_same_as_on_the_cpu():
    def draw():
        return np.asarray(SphericalNoise(Grid.named("64x33"))(jax.random.key(0), 3))

    ours = draw()
    with on_cpu():
        np.testing.assert_allclose(ours, draw(), atol=1e-4)
    assert ours.std() == pytest.approx(1, abs=0.3)


def test_a_whole_network_in_bfloat16_stays_near_float32():
    options = FGNOptions(mesh_refinements=2, width=32, layers=1, heads=2, hops=2)
    blueprint = Blueprint(FGN, options, plain_task([("a",), ("b",)], "32x17"))
    frames = np.random.default_rng(0).normal(size=(2, 2, 17, 32))
    weights = random_weights(blueprint.build())

    @jax.jit
    def step(model, frames):
        key, forcings = jax.random.key(0), jnp.zeros((2, 0, 17, 32))
        state = model.advance(model.encode(frames, forcings, key), forcings[0], key)
        return model.decode(state) - frames[-1]

    low, high = (
        step(
            with_weights(dataclasses.replace(blueprint, precision=x).build(), weights),
            frames,
        )
        for x in ("bfloat16", "float32")
    )
    assert 0 < (low - high).std() < 0.05 * high.std()
