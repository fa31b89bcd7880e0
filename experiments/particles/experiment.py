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
from .objective import USES, AccelerationLoss, Overflow
from .rollouts import Forecaster, position_errors
from .scenes import Windows
from .world import GIVEN, World

# Commands show what is logged under this name, wherever this folder is copied to.
logger = logging.getLogger("neuralwx.particles")

SCORES, ANIMATION, CAPACITY = "rollouts.json", "rollout.gif", "edge_capacity.json"
_FORMAT = {"format_version": 1}
_FRAMES_FOR_CAPACITY = 256
SPARE_EDGES = 0.05

Capacities = dict[str, int]  # by use


def particle_config(options: NetworkOptions) -> ConfigDict:
    """This folder's `README.md` describes each field."""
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
        capacities = folder.act(
            lambda: _first_capacities(config, folder, data, model.world)
        )
        while True:
            try:
                model = _fit(config, run, model, data, capacities)
                break
            except Overflow as overflow:
                capacities = _grow(folder, capacities, *overflow.args)
        forecaster = Forecaster(model, capacities["evaluation"])
        folder.act(lambda: _score(config, folder, data, forecaster))
        folder.act(lambda: _illustrate(config, folder, data, forecaster))


def _check(config: ConfigDict) -> None:
    least = dict.fromkeys(("eval_starts", "final_eval_starts", "animation_steps"), 1)
    for name, limit in (least | {"noise_std": 0, "edge_capacity": 0}).items():
        if not limit <= config[name] < np.inf:
            raise UserError(f"{name} is {config[name]}, but must be at least {limit}.")
    leads = config.eval_leads
    if not (leads and all(isinstance(x, int) and x > 0 for x in leads)):
        raise UserError(f"eval_leads is {leads}. Give numbers of steps, as in 1,5,20.")


def _fit(
    config: ConfigDict,
    run: Run,
    model: ParticleNetwork,
    data: Data,
    capacities: Capacities,
) -> ParticleNetwork:
    def examples(most: int) -> Examples:
        parts = data.train, data.held_out
        return Examples(*(Windows(x, data.particles, most=most) for x in parts))

    unit = np.mean(model.world.acceleration_std) if config.relative_noise else 1
    windows = Windows(data.train, data.particles, stride=config.data.stride)
    training = AccelerationLoss(capacities["training"], config.noise_std * float(unit))
    scoring = AccelerationLoss(capacities["evaluation"], use="evaluation")
    periodic, final = examples(config.eval_starts), examples(config.final_eval_starts)
    return run.fit(
        model, [run.stage(windows, training)], Evaluation(scoring, periodic, final)
    )


def _first_capacities(
    config: ConfigDict, folder: RunFolder, data: Data, world: World
) -> Capacities:
    # Sums round differently at another capacity, so a resumed run must have the same.
    if folder.resuming and (folder.path / CAPACITY).exists():
        return json.loads((folder.path / CAPACITY).read_bytes())["edges"]
    if config.edge_capacity:
        return dict.fromkeys(USES, config.edge_capacity)
    largest = max(data.scenes, key=lambda scene: len(scene.types))
    most = max(
        count_edges(world, positions[0], types)
        for scenes in (data.scenes, [largest])
        for positions, types in Windows(
            scenes, data.particles, frames=1, most=_FRAMES_FOR_CAPACITY
        )
    )
    return dict.fromkeys(USES, with_room(most, SPARE_EDGES))


def _grow(folder: RunFolder, old: Capacities, use: str, dropped: float) -> Capacities:
    new = old | {use: with_room(old[use] + dropped)}
    logger.warning(
        f"A scene has more edges than {use} has room for. Going back to the last "
        f"checkpoint, with room for {new[use]:,}."
    )
    content = json.dumps(_FORMAT | {"edges": new}).encode()
    folder.act(lambda: write_atomically(folder.path / CAPACITY, content))
    return new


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
