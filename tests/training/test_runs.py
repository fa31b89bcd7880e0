import dataclasses
import shutil

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import toy

from neuralwx import UserError, load
from neuralwx.metrics import Mean
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.run_folder import RunFolder, saved_steps
from neuralwx.training.runs import experiment_config, load_model, start_run
from neuralwx.training.state import weights_of


class Described(toy.Linear):
    @dataclasses.dataclass(frozen=True)
    class Options:
        start: float = 0.0
        label: str = "first"

    def __init__(self, options, facts, *, dtype, rngs):
        super().__init__(options.start)
        self.options, self.mean, self.dtype = options, tuple(facts["mean"]), dtype


def train(workdir, mean=(1.0, 2.0), data="23 points", **fields):
    config = experiment_config(train, Described.Options())
    config.update(steps=4, batch_size=8, ema_steps=3, eval_every=2, log_every=1)
    config.update_from_flattened_dict(fields)
    with start_run(config, RunFolder(workdir, config)) as run:
        model = run.build(Described, lambda: {"mean": np.array(mean)}, data)
        stages = [run.stage(toy.Points(), toy.objective)]
        return model, run.fit(model, stages, toy.evaluation())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    fields = {"model.start": 0.5, "schedule.name": "linear", "precision": "bfloat16"}
    return run, train(run, **fields)[1], fields


def test_a_run_follows_its_config_and_loads_as_it_ended(finished):
    run, trained, _ = finished
    rates = [row["learning_rate"] for row in toy.history(run, "train")]
    assert rates == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    model = load_model(run, Described)
    assert (model.options.start, model.mean, model.dtype) == (0.5, (1, 2), jnp.bfloat16)
    chex.assert_trees_all_equal(weights_of(model), weights_of(trained))
    raw = load_model(run, Described, weights="raw", precision="float32")
    chex.assert_trees_all_equal(weights_of(raw), Checkpoints(run).read(4, "weights"))
    assert raw.dtype == jnp.float32


def test_a_fine_tune_takes_weights_facts_and_unchanged_options(finished, tmp_path):
    fields = {"model.label": "second", "init_changes": ("label",), "steps": 1}
    first, _ = train(tmp_path, mean=(9.0,), init_from=str(finished[0]), **fields)
    chex.assert_trees_all_equal(weights_of(first), weights_of(finished[1]))
    model = load_model(tmp_path, Described)
    assert (model.options, model.mean) == (Described.Options(0.5, "second"), (1, 2))


def test_a_resume_keeps_the_facts_and_refuses_other_data(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    assert train(run, mean=(9.0,), **finished[2])[0].mean == (1, 2)
    with pytest.raises(UserError, match=r"gives 24 points, .* began with 23 points"):
        train(run, data="24 points", **finished[2])


@pytest.mark.parametrize(
    "field, value",
    [
        ("members", 2),
        ("data.levels", (500,)),
        ("steps", 0),
        ("precision", "float16"),
        ("schedule.warmup", 2.0),
    ],
)
def test_a_bad_field_is_named_and_nothing_is_written(tmp_path, field, value):
    with pytest.raises(UserError, match=field):
        train(tmp_path / "run", **{field: value})
    assert not (tmp_path / "run").exists()


def test_a_run_of_another_class_is_refused(finished, tmp_path):
    with pytest.raises(UserError, match="holds a Described, not a Linear"):
        load_model(finished[0], toy.Linear)
    with pytest.raises(UserError, match="is not a run"):
        load_model(tmp_path, Described)
    with pytest.raises(UserError, match="is not a weather model"):
        load(finished[0])


def test_a_fine_tune_does_not_replace_its_source(finished):
    with pytest.raises(UserError, match="which this run would replace"):
        RunFolder(finished[0], {"init_from": f"{finished[0]}/"}, overwrite=True)


def test_a_metric_can_void_any_update_and_fit_then_goes_on(tmp_path):
    seen = []

    def void_the_sixth(value):
        seen.append(value)
        if len(seen) == 6:
            raise OverflowError
        return value

    def objective(model, batch, keys):
        loss, _ = toy.objective(model, batch, keys)
        return loss, {"checked": Mean(loss, 1.0, void_the_sixth)}

    config = toy.get_config()
    config.update(steps=8, batch_size=8, log_every=4, eval_every=0)
    with start_run(config, RunFolder(tmp_path, config)) as run:
        stages = [run.stage(toy.Points(), objective)]
        with pytest.raises(OverflowError):
            run.fit(toy.Linear(), stages, None)
        assert saved_steps(tmp_path) == [0, 4]
        run.fit(toy.Linear(), stages, None)
    assert seen[4:6] == seen[6:8] and len(seen) == 10


def test_an_experiments_outputs_are_replaced_only_on_request(tmp_path):
    (tmp_path / "film.gif").write_text("mine")
    with (
        pytest.raises(UserError, match="--overwrite"),
        RunFolder(tmp_path, {}).claim({}, ["film.gif"]),
    ):
        pass
    assert (tmp_path / "film.gif").exists()
    with RunFolder(tmp_path, {}, overwrite=True).claim({}, ["film.gif"]):
        assert not (tmp_path / "film.gif").exists()
