"""What GraphCast, GenCast and FGN must all do."""

import chex
import jax
import jax.numpy as jnp
import pytest
from synthetic import plain_task, random_weights

from neuralwx.models.blueprint import Blueprint
from neuralwx.models.fgn import FGN
from neuralwx.models.gencast import GenCast
from neuralwx.models.graphcast import GraphCast
from neuralwx.models.normalization import History
from neuralwx.models.simulator import rollout, step_key
from neuralwx.parallel.compilation import jit
from neuralwx.training.state import Skeleton, weights_of

KEY = jax.random.key(1)


def case(model_class, grid="15x7", **sizes):
    options = model_class.Options(
        **{"mesh_refinements": 1, "width": 12, "layers": 1} | sizes
    )
    task = plain_task([("a",), ("b",)], grid)
    frames = jax.random.normal(KEY, (2, 2, *task.grid.shape))
    return Blueprint(model_class, options, task).build(), History(frames, frames[:, :0])


@pytest.mark.parametrize("model_class", [GraphCast, FGN])
def test_cache_and_rematerialisation_leave_the_gradient_as_it_is(model_class):
    model, start = case(model_class)
    skeleton = Skeleton.of(model)

    def fast(weights):
        model = skeleton.bind(weights)
        model.rematerialize = ("processor", "decoder")
        model.fill_cache()
        return jnp.mean(rollout(model, start, start.forcings, KEY)[1][-1] ** 2)

    def plain(weights):
        model, state = skeleton.bind(weights), start
        for step, forcing in enumerate(start.forcings, 1):
            state = model.advance(state, forcing, step_key(KEY, step))
        return jnp.mean(model.decode(state) ** 2)

    gradients = [
        jax.jit(jax.grad(loss))(random_weights(model)) for loss in (fast, plain)
    ]
    chex.assert_trees_all_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "part, sizes",
    [
        ("encoder", {"grid": "64x32"}),
        ("processor", {"mesh_refinements": 3, "layers": 3}),
        ("decoder", {"grid": "64x32"}),
    ],
)
def test_each_part_saves_memory_when_rematerialised(part, sizes):
    model, start = case(GraphCast, **sizes)

    def temporary_bytes(*parts):
        model.rematerialize = parts

        def loss(weights, skeleton):
            return (
                skeleton.bind(weights)
                .advance(start, start.forcings[0], KEY)
                .frames.var()
            )

        lowered = jit(jax.grad(loss)).lower(weights_of(model), Skeleton.of(model))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(part) < 0.9 * temporary_bytes()


def test_a_large_grid_is_decoded_in_blocks_to_the_same_result(monkeypatch):
    model, start = case(FGN)

    def advance():
        return jax.jit(lambda x: x.advance(start, start.forcings[0], KEY))(model)

    whole = advance()
    monkeypatch.setattr("neuralwx.layers.grid_mesh._LARGEST_WHOLE_GRID", 0)
    chex.assert_trees_all_close(advance(), whole, atol=1e-5)


def test_the_sampler_repeats_only_what_depends_on_the_noise():
    model, start = case(GenCast, noise_levels=2)
    model.fill_cache()
    program = jax.make_jaxpr(lambda x: x.advance(start, start.forcings[0], KEY))(model)
    (loop,) = (str(x) for x in program.eqns if x.primitive.name == "scan")
    inputs = model.normalization.input_count + 3
    edges = [len(x.edges.senders[...]) for x in (model.encoder, model.decoder)]
    assert f"[105,{inputs}]" in str(program) and f"[105,{inputs}]" not in loop
    assert not any(f"[{count},4]" in loop for count in edges)
