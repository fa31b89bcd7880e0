"""Tiled attention against the dense form, and its accelerator kernels as far as a CPU can."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import attention_errors, within_hops
from flax import nnx
from jax.experimental.pallas import tpu as pallas_tpu

from neuralwx.geometry.icosahedron import mesh_hierarchy
from neuralwx.geometry.tiles import bisect, hop_tiles
from neuralwx.layers import attention_kernels
from neuralwx.layers.hop_attention import HopAttention
from neuralwx.parallel.compilation import jit
from neuralwx.parallel.mesh import create_mesh, map_over, sharded_on

MESHES = mesh_hierarchy(6)


def built_for(platform, mesh, hops):
    with mock.patch("jax.default_backend", lambda: platform):
        return HopAttention(mesh, hops)


@pytest.mark.parametrize("seed", range(8))
def test_tiles_hold_each_node_and_exactly_its_neighbourhood(seed):
    rng = np.random.default_rng(seed)
    mesh, hops, size = (
        MESHES[rng.integers(4)],
        int(rng.integers(1, 12)),
        int(rng.integers(5, 140)),
    )
    count = -(-len(mesh.vertices) // size)
    groups = bisect(mesh.vertices, count)
    tiles, expected = hop_tiles(mesh, hops, groups, size, 8), within_hops(mesh, hops)
    assert set(tiles.queries.ravel()) == set(range(len(mesh.vertices)))
    for queries, keys, mask in zip(*tiles, strict=True):
        for query, reached in zip(queries, mask.T, strict=True):
            np.testing.assert_array_equal(
                np.sort(keys[reached]), np.flatnonzero(expected[query])
            )
    assert np.ptp([len(part) for part in bisect(mesh.vertices, count)]) <= 1


def test_keys_computed_stay_about_twice_those_needed_as_the_mesh_grows():
    for mesh in MESHES[4:]:
        mask = HopAttention(mesh, 16).mask[...]
        assert mask.size < 2.2 * int(mask.sum())


@pytest.mark.parametrize(
    "platform, refinements, hops",
    [("cpu", 0, 1), ("cpu", 2, 3), ("cpu", 3, 40), ("gpu", 3, 2)],
)
@jax.enable_x64(True)
def test_outputs_and_gradients_equal_the_dense_form(platform, refinements, hops):
    mesh = MESHES[refinements]
    assert (
        max(attention_errors(built_for(platform, mesh, hops), mesh, hops, "float64"))
        < 1e-12
    )


def test_the_tpu_kernel_equals_the_dense_form_when_interpreted():
    attention = built_for("tpu", MESHES[2], 2)
    with pallas_tpu.force_tpu_interpret_mode():
        assert (
            max(attention_errors(attention, MESHES[2], 2, "bfloat16", members=0)) < 0.03
        )


def gradient(attention, x):
    def member(x):
        return attention(x, x, x).astype(jnp.float32).sum()

    return jax.grad(lambda x: (map_over("ensemble", member)(x) ** 2).sum())(x)


@pytest.fixture
def pretended_cudnn():
    """Tracing asks the machine for its cuDNN, which lowering does not need."""
    module = "jax._src.cudnn.fused_attention_stablehlo"
    with (
        mock.patch(f"{module}.check_cudnn_version", lambda: 91000),
        mock.patch.object(attention_kernels, "_has_cudnn_attention", lambda: True),
    ):
        yield


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(
    "platform, target, calls",
    [
        ("tpu", "tpu", ["tpu_custom_call"]),
        ("gpu", "cuda", ["fmhaScaleBiasSoftmax", "SoftmaxBackward"]),
    ],
)
def test_fused_kernels_lower_forward_and_backward(
    pretended_cudnn, platform, target, calls, devices
):
    mesh = create_mesh(ensemble=devices, devices=jax.devices()[:devices])
    x = jax.ShapeDtypeStruct(
        (4, 2562, 4, 128),
        jnp.bfloat16,
        sharding=jax.NamedSharding(mesh, jax.P("ensemble")),
    )
    graphdef, state = nnx.split(built_for(platform, MESHES[4], 16))

    def step(state, x):
        with sharded_on(mesh):
            return gradient(nnx.merge(graphdef, state), x)

    text = jax.jit(step).trace(state, x).lower(lowering_platforms=(target,)).as_text()
    assert all(call in text for call in calls)


def test_the_cudnn_kernel_is_called_as_jax_defines_it(pretended_cudnn):
    """JAX's own plain implementation stands in, with the very same arguments."""
    real = jax.nn.dot_product_attention
    with mock.patch("jax.nn.dot_product_attention") as call:
        call.side_effect = lambda *x, **options: real(
            *x, **options | {"implementation": "xla"}
        )
        errors = attention_errors(
            built_for("gpu", MESHES[2], 2), MESHES[2], 2, "bfloat16"
        )
    assert call.called and max(errors) < 0.03


def test_memory_of_the_gradient_grows_with_the_nodes_not_their_square():
    def temporary_bytes(mesh):
        x = jax.ShapeDtypeStruct((1, len(mesh.vertices), 2, 16), jnp.float32)
        compiled = jit(gradient).lower(HopAttention(mesh, 4), x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(MESHES[5]) < 4.2 * temporary_bytes(MESHES[4])
