"""A noisy linear regression, to try the trainer on. As a script it trains in a folder."""

import dataclasses
import sys
from pathlib import Path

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


class Linear(nnx.Module):
    def __init__(self, start=0.0):
        self.kernel = nnx.Param(jnp.full(3, start))
        self.bias = nnx.Param(jnp.full((), start))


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
    errors = batch["x"] @ model.kernel[...] + model.bias[...] - batch["y"] + noise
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
    examples = Examples(Points(3), held_out or Points(5))
    folder = RunFolder(run, {})
    with folder.claim({}):
        return fit(
            model or Linear(),
            stages or [stage(10), stage(10, source=Points(11))],
            Evaluation(objective, examples, Examples(Points(3), Points(7))),
            folder=folder,
            mesh=create_mesh(devices=jax.devices()[:devices]),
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


if __name__ == "__main__":
    train(Path(sys.argv[1]), [stage(60), stage(60, source=Points(11))])
