"""The graph models on meshes, in float64. NeuralGCM's are among its own slow tests."""

import jax
import numpy as np
import pytest
from layouts import gradients_on, worst_error
from synthetic import atmosphere, random_weights

from neuralwx import UserError
from neuralwx.parallel.costs import collectives

TURNING = ("model.random_longitude=True", "model.neighbours=1")
REMATERIALIZED = "phases[0].rematerialize=encoder,processor,decoder"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """No number of shards divides it, and its land is all in one hemisphere."""
    data = atmosphere(40, "27x13")
    data["sea_surface_temperature"] = data["sea_surface_temperature"].where(
        data["latitude"] > 0, data["sea_surface_temperature"].fillna(290)
    )
    path = tmp_path_factory.mktemp("data") / "atmosphere.nc"
    data.to_netcdf(path)
    return path


@pytest.mark.parametrize(
    "name, fields, layout",
    [
        ("graphcast", (*TURNING, REMATERIALIZED), {"x": 2, "y": 2}),
        ("fgn", ("members=4",), {"ensemble": 4, "y": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gencast", ("members=2",), {"ensemble": 2, "x": 2, "y": 2}),
                ("gencast", ("members=4", "loss=crps"), {"ensemble": 4, "x": 2}),
                ("gencast", TURNING, {"x": 2, "y": 2, "microbatch": 0}),
                ("graphcast", ("phases[0].rollout_steps=(3,)",), {"y": 8}),
                ("fgn", (REMATERIALIZED,), {"x": 8}),
            ]
        ),
    ],
)
@jax.enable_x64(True)
def test_raw_gradients_do_not_depend_on_the_mesh(planned, path, name, fields, layout):
    model, (stage,), _ = planned(
        f"{name}:tiny", f"data.path={path}", "precision=float64",
        "phases[0].rollout_steps=(1,)", *fields,
    )  # fmt: skip
    weights = random_weights(model)
    expected, _ = gradients_on(model, weights, stage)
    actual, program = gradients_on(model, weights, stage, 8, **layout)
    assert np.isfinite(expected["loss"]) and worst_error(actual, expected) < 1e-10
    gathers = [x for x in collectives(program.as_text(), 8) if x.kind == "all-gather"]
    assert all(x.values < 27 * 13 for x in gathers)


@pytest.mark.parametrize(
    "shards, message", [("mesh.z=2", "Set mesh.z to 1"), ("mesh.y=8", "Use fewer")]
)
def test_a_layout_that_cannot_work_is_refused(train, tmp_path, path, shards, message):
    with pytest.raises(UserError, match=message):
        train(
            "fgn:tiny",
            tmp_path,
            f"data.path={path}",
            "data.grid=8x5",
            shards,
            "batch_size=4",
            devices=8,
        )
