"""Training a particle simulator from its config, and scoring its rollouts."""

import dataclasses
import json
import logging

import numpy as np
from ml_collections import ConfigDict

from neuralwx import UserError
from neuralwx.configuration import from_config, to_config
from neuralwx.storage import write_atomically
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.runs import Run, experiment_config, start_run
from neuralwx.training.stages import Evaluation, Examples

from .animation import animate
from .data import Data, DataOptions, load_data
from .model import NetworkOptions, ParticleNetwork
from .neighbours import count_edges, with_room
from .objective import AccelerationLoss, Overflow
from .rollouts import Forecaster, position_errors
from .scenes import Windows
from .world import GIVEN, World

# Commands show what is logged under this name, wherever this folder is copied to.
logger = logging.getLogger("neuralwx.particles")

SCORES, ANIMATION, CAPACITY = "rollouts.json", "rollout.gif", "edge_capacity.json"
_FORMAT = {"format_version": 1}
_FRAMES_FOR_CAPACITY = 256
SPARE_EDGES = 0.05


def particle_config(options: NetworkOptions) -> ConfigDict:
    """`docs/particles.md` describes each field."""
    config = experiment_config(train, options)
    config.data.update(to_config(DataOptions()))
    config.microbatch_size = 0  # The loss is not a mean over examples.
    config.noise_std, config.relative_noise = 3e-4, False
    config.edge_capacity = 0
    config.rematerialize = False
    config.eval_leads = (1, 5, 20)
    config.eval_starts, config.final_eval_starts = 16, 64
    config.animation_steps = 120
    return config


def train(config: ConfigDict, folder: RunFolder) -> None:
    uses, outputs = ["data.stride", "eval_leads"], [SCORES, ANIMATION, CAPACITY]
    with start_run(config, folder, uses, outputs) as run:
        _check(config)
        data = load_data(from_config(DataOptions, config.data))
        logger.info(f"Read {(summary := str(data))}")
        model = run.build(
            ParticleNetwork, lambda: dataclasses.asdict(data.measure()), summary
        )
        data.check_suits(model.world)
        model.rematerialize = config.rematerialize
        capacity = folder.act(
            lambda: _first_capacity(config, folder, data, model.world)
        )
        while True:
            try:
                model = _fit(config, run, model, data, capacity)
                break
            except Overflow as overflow:
                capacity = _grow(folder, capacity + overflow.args[0])
        forecaster = Forecaster(model, capacity)
        folder.act(lambda: _score(config, folder, data, forecaster))
        folder.act(lambda: _illustrate(config, folder, data, forecaster))


def _check(config: ConfigDict) -> None:
    least = dict.fromkeys(("eval_starts", "final_eval_starts", "animation_steps"), 1)
    for name, limit in (least | {"noise_std": 0, "edge_capacity": 0}).items():
        if not config[name] >= limit:
            raise UserError(f"{name} is {config[name]}, but must be at least {limit}.")
    leads = config.eval_leads
    if not (leads and all(isinstance(x, int) and x > 0 for x in leads)):
        raise UserError(f"eval_leads is {leads}. Give numbers of steps, as in 1,5,20.")


def _fit(
    config: ConfigDict, run: Run, model: ParticleNetwork, data: Data, capacity: int
) -> ParticleNetwork:
    def examples(most: int) -> Examples:
        parts = data.train, data.held_out
        return Examples(*(Windows(x, data.particles, most=most) for x in parts))

    unit = np.mean(model.world.acceleration_std) if config.relative_noise else 1
    windows = Windows(data.train, data.particles, stride=config.data.stride)
    stage = run.stage(
        windows, AccelerationLoss(capacity, config.noise_std * float(unit))
    )
    periodic, final = examples(config.eval_starts), examples(config.final_eval_starts)
    return run.fit(
        model, [stage], Evaluation(AccelerationLoss(capacity), periodic, final)
    )


def _first_capacity(
    config: ConfigDict, folder: RunFolder, data: Data, world: World
) -> int:
    # Sums round differently at another capacity, so a resumed run must have the same.
    if folder.resuming and (folder.path / CAPACITY).exists():
        return json.loads((folder.path / CAPACITY).read_bytes())["edges"]
    if config.edge_capacity:
        return config.edge_capacity
    largest = max(data.scenes, key=lambda scene: len(scene.types))
    most = max(
        count_edges(world, positions[0], types)
        for scenes in (data.scenes, [largest])
        for positions, types in Windows(
            scenes, data.particles, frames=1, most=_FRAMES_FOR_CAPACITY
        )
    )
    return with_room(most, SPARE_EDGES)


def _grow(folder: RunFolder, needed: float) -> int:
    capacity = with_room(needed)
    logger.warning(
        f"A scene has more edges than there is room for. Going back to the last "
        f"checkpoint, with room for {capacity:,}."
    )
    content = json.dumps(_FORMAT | {"edges": capacity}).encode()
    folder.act(lambda: write_atomically(folder.path / CAPACITY, content))
    return capacity


def _score(
    config: ConfigDict, folder: RunFolder, data: Data, forecaster: Forecaster
) -> None:
    steps = min(max(config.eval_leads), max(map(len, data.held_out)) - GIVEN)
    windows = Windows(
        data.held_out, data.particles, GIVEN + steps, most=config.final_eval_starts
    )
    errors = position_errors(forecaster, windows)
    # JSON has no NaN, which a rollout that blows up gives.
    listed = {
        k: [x if np.isfinite(x) else None for x in each] for k, each in errors.items()
    }
    scores = _FORMAT | {"starts": len(windows), "position_mse": listed}
    write_atomically(folder.path / SCORES, json.dumps(scores, indent=1).encode())
    logger.info(
        f"Position MSE of {len(windows)} held-out rollouts, with the EMA weights:"
    )
    leads = sorted({min(lead, steps) for lead in config.eval_leads})
    rows = {f"step {lead}": slice(lead - 1, lead) for lead in leads}
    for label, part in (rows | {f"steps 1 to {steps}": slice(None)}).items():
        ours, theirs = (x[part].mean() for x in errors.values())
        logger.info(
            f"  {label:<15} forecast {ours:.3e}, constant velocity {theirs:.3e}"
        )


def _illustrate(
    config: ConfigDict, folder: RunFolder, data: Data, forecaster: Forecaster
) -> None:
    scene = data.held_out[0][: GIVEN + config.animation_steps]
    positions, types = map(np.asarray, Windows([scene], data.particles, len(scene))[0])
    forecast = forecaster.roll_out(positions, types, len(scene) - GIVEN)
    content = animate(forecaster.model.world, forecast, positions[GIVEN:], types)
    write_atomically(folder.path / ANIMATION, content)
    logger.info(f"Wrote {folder.path / SCORES} and {folder.path / ANIMATION}")
