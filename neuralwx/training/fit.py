"""The training loop."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from tqdm.auto import tqdm

from neuralwx.errors import UserError
from neuralwx.metrics import summarize
from neuralwx.parallel.hosts import SharedError, is_leader, on_leader
from neuralwx.parallel.placement import fetch, place, place_from_leader, shardings_of
from neuralwx.storage import address
from neuralwx.training.batches import Batch, Feeder
from neuralwx.training.checkpoints import Arrays, partly_filled
from neuralwx.training.estimates import estimates_table
from neuralwx.training.evaluation import Evaluator
from neuralwx.training.keeper import Keeper
from neuralwx.training.monitoring import (
    Profiler,
    Stopwatch,
    logging_above_bars,
    peak_memory_bytes,
)
from neuralwx.training.options import TrainingOptions
from neuralwx.training.order import shuffled
from neuralwx.training.recovery import FaultDetector
from neuralwx.training.run_folder import PROFILE, RunFolder
from neuralwx.training.stages import Evaluation, Stage
from neuralwx.training.state import (
    Skeleton,
    TrainState,
    Weights,
    fresh_state,
    state_shapes,
    weights_of,
)
from neuralwx.training.stopping import Terminated, catching_sigterm
from neuralwx.training.trackers.tracking import Tracking
from neuralwx.training.update import Clock, compile_gradients, compile_update

logger = logging.getLogger(__name__)


def fit(
    model: nnx.Module,
    stages: Sequence[Stage],
    evaluation: Evaluation | None,
    *,
    folder: RunFolder,
    mesh: Mesh,
    options: TrainingOptions,
    optimizer_state: Arrays | None = None,
) -> TrainState:
    """Trains from the latest checkpoint in `folder`, or else from the leader's weights.

    The model itself is left as it is. A dry run, or SIGTERM, ends in `SystemExit`.

    Args:
      optimizer_state: the leader's, from another run's checkpoint, to begin with.
    """
    options.check_divides(mesh.shape["batch"])
    parameters = sum(x.size for x in weights_of(model).values())
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    logger.info(
        f"{parameters:,} parameters on {mesh.size} {mesh.devices.flat[0].device_kind} "
        f"device(s) of {jax.process_count()} process(es) ({axes})"
    )
    if folder.dry_run:
        for line in estimates_table(model, stages, evaluation, mesh, options):
            if is_leader():
                print(line, flush=True)
        raise SystemExit(0)
    with contextlib.ExitStack() as stack:
        trainer = _Trainer(model, stages, evaluation, folder, mesh, options, stack)
        return trainer.train(optimizer_state or {})


class _Fault(Exception):
    """Raised with the step and the cause."""


class _Trainer:
    def __init__(
        self,
        model: nnx.Module,
        stages: Sequence[Stage],
        evaluation: Evaluation | None,
        folder: RunFolder,
        mesh: Mesh,
        options: TrainingOptions,
        stack: contextlib.ExitStack,
    ):
        self.model, self.stages, self.evaluation = model, stages, evaluation
        self.run, self.mesh, self.options = folder.path, mesh, options
        self.boundaries = [0, *itertools.accumulate(stage.steps for stage in stages)]
        self.trainable = [
            frozenset(weights_of(model, stage.trainable)) for stage in stages
        ]
        pairs = list(zip(stages, self.trainable, strict=True))
        self.updates = [compile_update(*pair, mesh, options) for pair in pairs]
        self.gradients = [compile_gradients(*pair, mesh, options) for pair in pairs]
        skeleton = Skeleton.of(model)
        self.skeleton = place(skeleton, shardings_of(skeleton, mesh))
        if evaluation:
            self.evaluate = Evaluator(
                evaluation, self.skeleton, mesh, options, self.stop_if_asked
            )
        self.must_stop = stack.enter_context(catching_sigterm())
        self.keeper = Keeper(folder, options)
        stack.callback(self.keeper.close)
        self.tracking = Tracking(folder, options, self.boundaries[-1])
        stack.callback(self.tracking.close)
        first = options.profile_start * is_leader()
        self.profiler = Profiler(
            address(self.run / PROFILE),
            range(first, first and first + options.profile_steps),
        )
        stack.callback(self.profiler.close)
        stack.enter_context(logging_above_bars())
        self.stopwatch = Stopwatch()
        self.step = self.stage = 0

    def train(self, optimizer_state: Arrays) -> TrainState:
        while True:
            if found := self.keeper.find():
                self.resume(*found)
            else:
                self.begin(optimizer_state)
            lacks_score = found and self.step and "score" not in found[1]
            self.tracking.go_to(self.step)
            self.bar = tqdm(
                total=self.boundaries[-1], initial=self.step, unit="step", mininterval=1
            )
            try:
                with self.bar:
                    if lacks_score and self.due(self.options.eval_every):
                        self.run_evaluation()
                    while self.step < self.boundaries[-1]:
                        self.train_stage()
                self.stop_if_asked()
                self.keeper.wait()
                return self.state
            except _Fault as fault:
                step, cause = fault.args
                self.keeper.plan_restart(step, cause)
                logger.warning(
                    f"At step {step} {cause}. Restart {self.keeper.restarts.in_a_row} of "
                    f"{self.options.max_restarts}, with other data and noise."
                )

    def begin(self, optimizer_state: Arrays) -> None:
        """Makes the first state, and saves it for a fault to return to."""
        self.detector = FaultDetector(self.options.spike_factor)
        weights = place_from_leader(weights_of(self.model), self.state_shapes().weights)
        self.state = self.fresh_state(weights)
        if on_leader(lambda: bool(optimizer_state)):
            fresh = fetch(self.state.optimizer)
            kept = partly_filled(fresh, optimizer_state) if is_leader() else None
            optimizer = place_from_leader(kept, self.state.optimizer)
            self.state = self.state._replace(optimizer=optimizer)
        self.save()
        self.keeper.wait()

    def resume(self, step: int, progress: dict[str, Any]) -> None:
        """Takes up a checkpoint's place in the run, and its state."""
        if step > self.boundaries[-1]:
            raise SharedError(
                f"steps is {self.boundaries[-1]}, but {self.run} has made {step} already."
            )
        # A change of `steps` can renumber the stages.
        alike = [
            i
            for i, x in enumerate(self.trainable)
            if sorted(x) == progress["trainable"]
        ]
        if not alike:
            raise SharedError(
                f"With steps={self.boundaries[-1]}, no stage goes on from {self.run}."
            )
        self.step = step
        self.stage = min(alike, key=lambda index: abs(index - progress["stage"]))
        self.detector = FaultDetector(self.options.spike_factor, progress["usual_loss"])
        self.state = self.keeper.restore(step, self.state_shapes())
        logger.info(f"Resuming from step {step} of {self.boundaries[-1]}")

    def train_stage(self) -> None:
        """Trains to the end of the stage that the next update belongs to."""
        self.enter_stage(
            next(i for i, end in enumerate(self.boundaries[1:]) if end > self.step)
        )
        start, end = self.boundaries[self.stage : self.stage + 2]
        options, source = self.options, self.stages[self.stage].source
        order = shuffled(
            source,
            options.batch_size,
            seed=(options.seed, self.keeper.restarts.total, self.stage),
            consumed=(self.step - start) * options.batch_size,
        )
        batches = Feeder(source, self.mesh, options.batch_size).batches(
            itertools.islice(order, end - self.step)
        )
        intervals = (
            options.log_every,
            options.eval_every,
            options.checkpoint_every,
            options.lookback_steps,
            options.images_every,
            options.histograms_every,
        )
        with contextlib.closing(batches):
            while self.step < end:
                stop = min(end, *((self.step // n + 1) * n for n in intervals if n))
                self.record(self.advance(batches, stop))

    def enter_stage(self, index: int) -> None:
        previous, self.stage = self.stage, index
        if index == previous:
            return
        self.detector = FaultDetector(self.options.spike_factor)
        old, new = (
            (self.stages[i].optimizer, self.trainable[i]) for i in (previous, index)
        )
        if old != new:
            optimizer = self.fresh_state(self.state.weights).optimizer
            self.state = self.state._replace(optimizer=optimizer)

    def advance(self, batches: Iterator[Batch], stop: int) -> dict[str, float]:
        """Updates until step `stop`, then checks them all. Gives the last one's numbers."""
        results: list[Any] = []
        with self.stopwatch.stepping(stop - self.step):
            while self.step < stop:
                self.profiler.before(self.step + 1, self.state)
                self.stop_if_asked(results)
                try:
                    with self.stopwatch.waiting():
                        batch = next(batches)
                except UserError:
                    self.save_to_stop(results)
                    raise
                clock = Clock(
                    self.step,
                    self.step - self.boundaries[self.stage],
                    self.keeper.restarts.total,
                )
                inputs = self.state, self.skeleton, batch.arrays, clock
                self.tracking.before(self.step + 1, self.gradients[self.stage], inputs)
                self.state, result = self.updates[self.stage](*inputs)
                batch.read_on()
                self.step += 1
                self.bar.update()
                # The host stays one update ahead. Each more would hold a batch, and delay
                # a run that is told to stop.
                jax.block_until_ready(results[-1:])
                results.append(result)
            return self.check(results)[-1]

    def stop_if_asked(self, unchecked: Sequence[Any] = ()) -> None:
        if self.must_stop():
            self.save_to_stop(unchecked)
            raise Terminated

    def save_to_stop(self, unchecked: Sequence[Any]) -> None:
        self.check(unchecked)
        self.save()
        self.keeper.wait()
        logger.warning(
            f"Saved step {self.step} and stopped. The same command, without --overwrite, resumes."
        )

    def check(self, results: Sequence[Any]) -> list[dict[str, float]]:
        """The numbers of the latest updates, unless one of them was a fault."""
        rows, first = [], self.step + 1 - len(results)
        for step, (numbers, metrics) in enumerate(jax.device_get(results), first):
            numbers = jax.tree.map(float, numbers)
            rows.append(numbers | summarize(metrics))
            if cause := self.detector.check(numbers):
                raise _Fault(step, cause)
        return rows

    def record(self, numbers: dict[str, float]) -> None:
        """Logs, saves and evaluates, as each is due. An evaluation is long, and may fail."""
        options = self.options
        self.bar.set_postfix(loss=f"{numbers['loss']:.4g}", refresh=False)
        if self.due(options.log_every):
            costs = {**self.stopwatch.read(), "peak_memory_bytes": peak_memory_bytes()}
            row = {**numbers, "stage": self.stage, **costs}
            self.keeper.log(self.step, "train", row)
            self.tracking.write(self.step, "scalar", "train", row)
        self.tracking.histograms(self.step, self.state.weights)
        if illustrator := self.evaluation and self.evaluation.illustrator:
            sample = functools.partial(self.evaluate.sample, self.state.ema)
            self.tracking.images(self.step, sample, illustrator.draw)
        intervals = options.checkpoint_every, options.lookback_steps, options.eval_every
        if any(map(self.due, intervals)):
            self.save()
        if self.due(options.eval_every):
            self.run_evaluation()

    def run_evaluation(self) -> None:
        """Logs the three evaluations, and gives the checkpoint the score for the best."""
        if self.evaluation is None:
            return
        is_last = self.step == self.boundaries[-1]
        examples = self.evaluation.final if is_last else self.evaluation.periodic
        rows = {}
        for split, weights, source in (
            ("eval_train", self.state.weights, examples.train),
            ("eval", self.state.weights, examples.held_out),
            ("eval_ema", self.state.ema, examples.held_out),
        ):
            start = time.perf_counter()
            numbers = self.evaluate(weights, source)
            rows[split] = numbers | {"seconds": time.perf_counter() - start}
            self.keeper.log(self.step, split, rows[split])
        logger.info(
            f"Step {self.step}: "
            + ", ".join(f"{split} loss {x['loss']:.4g}" for split, x in rows.items())
        )
        if is_last:  # Scores can be compared only on the same examples.
            numbers = self.evaluate(self.state.ema, self.evaluation.periodic.held_out)
        # Only now, since an evaluation that is cut short is made again.
        for split, row in rows.items():
            self.tracking.write(self.step, "scalar", split, row)
        self.keeper.set_score(self.step, numbers["loss"])

    def save(self) -> None:
        progress = {
            "stage": self.stage,
            "trainable": sorted(self.trainable[self.stage]),
            "usual_loss": self.detector.usual_loss,
        }
        self.keeper.save(self.step, self.state, progress)

    def due(self, interval: int) -> bool:
        return self.step == self.boundaries[-1] or (
            interval > 0 and self.step % interval == 0
        )

    def state_shapes(self) -> TrainState:
        return state_shapes(
            self.model, self.stages[self.stage], self.mesh, self.options.shard_optimizer
        )

    def fresh_state(self, weights: Weights) -> TrainState:
        create = functools.partial(
            fresh_state,
            optimizer=self.stages[self.stage].optimizer,
            trainable=self.trainable[self.stage],
        )
        shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes())
        return jax.jit(create, out_shardings=shardings)(weights)
