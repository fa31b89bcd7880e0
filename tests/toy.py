"""A noisy linear regression, to try the trainer on. It is also a config."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from neuralwx.metrics import Mean
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.fit import fit
from neuralwx.training.history import read_history
from neuralwx.training.optimizers import OptimizerOptions
from neuralwx.training.options import TrainingOptions
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.runs import experiment_config, start_run
from neuralwx.training.stages import Evaluation, Examples, Stage

OPTIONS = TrainingOptions(
    batch_size=4,
    ema_steps=5,
    log_every=1,
    eval_every=5,
    checkpoint_every=4,
    lookback_steps=4,
)
ADAM = OptimizerOptions()
FAULTS = {
    "nan": lambda loss, model: loss * jnp.nan,
    "infinite": lambda loss, model: loss + jnp.inf,
    "gradient": lambda loss, model: loss + jnp.sqrt(0 * model.bias[...]),
    "spike": lambda loss, model: loss * 1000,
}


class Linear(nnx.Module):
    def __init__(self, start=0.0):
        self.kernel = nnx.Param(jnp.full(3, start))
        self.bias = nnx.Param(jnp.full((), start))
        self.gains = nnx.Param(jnp.zeros((3, 4)))


@dataclasses.dataclass
class Points:
    size: int = 23

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = np.random.default_rng(index).normal(size=3).astype(np.float32)
        return {"x": x, "y": x @ np.float32([1, -2, 3]) + 1, "index": np.float32(index)}


def objective(model, batch, keys):
    noise = 0.1 * jax.vmap(jax.random.normal)(keys)
    errors = batch["x"] @ model.kernel[...] + model.bias[...] - batch["y"]
    errors += noise * (1 + model.gains[...].mean())
    count = jnp.asarray(len(errors))
    metrics = {
        "rmse": Mean(jnp.sum(errors**2), count, np.sqrt),
        "index": Mean(batch["index"].sum(), count),
    }
    return jnp.mean(errors**2), metrics


def stage(steps, *, loss=objective, optimizer=ADAM, rate=0.05, **fields):
    schedule = optax.linear_schedule(rate, rate / 2, 10)
    return Stage(
        steps, fields.pop("source", Points()), loss, optimizer, schedule, **fields
    )


def train(run, stages=None, *, model=None, devices=1, held_out=None, **options):
    stages = stages or [stage(10), stage(10, source=Points(11))]
    arguments = stages, model or Linear(), jax.devices()[:devices], held_out
    return fit_in(RunFolder(run, {}), *arguments, **options)


def evaluation(held_out=None):
    examples = Examples(Points(3), held_out or Points(5))
    return Evaluation(objective, examples, Examples(Points(3), Points(7)))


def fit_in(folder, stages, model, devices, held_out, **options):
    with folder.claim({}):
        return fit(
            model,
            stages,
            evaluation(held_out),
            folder=folder,
            mesh=create_mesh(devices=devices),
            options=dataclasses.replace(OPTIONS, **options),
        )


def history(run, split=None):
    """The numbers of each row, less the timings, which never repeat."""
    costs = (
        "split",
        "seconds",
        "seconds_per_step",
        "data_wait_seconds",
        "peak_memory_bytes",
    )
    return [
        {name: x for name, x in row.items() if name not in costs}
        for row in read_history(run)
        if split in (None, row["split"])
    ]


def faulty(kind, *moments):
    """The toy objective, spoilt at each (step, restarts so far), known by its noise."""

    def spoilt(model, batch, keys):
        root = jax.random.key(OPTIONS.seed)
        marked = [
            jax.random.split(jax.random.fold_in(jax.random.fold_in(root, k), n - 1), 4)[
                0
            ]
            for n, k in moments
        ]
        loss, metrics = objective(model, batch, keys)
        spoil = (jnp.stack(marked) == keys[0]).any()
        return jax.lax.cond(
            spoil, lambda: FAULTS[kind](loss, model), lambda: loss
        ), metrics

    return spoilt


def experiment(config, folder):
    """Two stages, with a NaN in one process's share of the twelfth update."""
    half = config.steps // 2
    stages = [stage(half, loss=faulty("nan", (12, 0))), stage(half, source=Points(11))]
    with start_run(config, folder) as run:
        run.fit(Linear(), stages, evaluation())


def get_config():
    config = experiment_config(experiment)
    config.update(dataclasses.asdict(OPTIONS), steps=120, shard_optimizer=True)
    return config
