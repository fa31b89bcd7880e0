"""The full-size presets on large meshes. As a script, it lowers one for 64 devices."""

import subprocess
import sys
from unittest import mock

import pytest
from jobs import environment

from benchmarks import presets
from neuralwx.layers import attention_kernels
from neuralwx.training.estimates import trace_update

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", presets.LAYOUTS)
def test_the_update_lowers_for_tpu_and_cuda_on_64_devices(name):
    subprocess.run([sys.executable, __file__, name], env=environment(64), check=True)


@pytest.mark.parametrize("name", ["graphcast:1deg", "gencast:1deg", "fgn:mini"])
def test_eight_shards_need_a_fifth_of_the_memory_and_gather_no_grid(name):
    figures = presets.run(1, [name])[name]
    whole, split = figures["1 devices"], figures["8 devices"]
    assert split["temporary_gib"] <= whole["temporary_gib"] / 5
    assert split["values_in_largest_all_gather"] < figures["grid_points"]


def lower(name):
    plan, traced = presets.planned(name), None
    has_attention = name.startswith(("gencast", "fgn"))
    kernels = {"tpu": "tpu_custom_call", "cuda": "cudnn"}
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    for platform, backend in (("tpu", "tpu"), ("cuda", "gpu")):
        with (
            mock.patch(f"{cudnn}.check_cudnn_version", lambda: 91000),
            mock.patch.object(attention_kernels, "_has_cudnn_attention", lambda: True),
        ):
            if has_attention or traced is None:
                with mock.patch("jax.default_backend", return_value=backend):
                    ((model, mesh),) = presets.on_meshes(name, plan, [64])
                traced = trace_update(model, plan.stages[0], mesh, plan.options)
            text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "mhlo.num_partitions = 64" in text
        is_fused = has_attention and plan.blueprint.precision == "bfloat16"
        assert (kernels[platform] in text) == is_fused


if __name__ == "__main__":
    lower(sys.argv[1])
