"""A small ensemble on a simulated atmosphere, in a few minutes on a laptop.

It is FGN, trained with the CRPS on single steps and then on rollouts, with an EMA.
"""

from ml_collections import ConfigDict

from neuralwx.configuration import load_config
from neuralwx.weather.selection import SIMULATED


def get_config() -> ConfigDict:
    config = load_config("fgn:small")
    config.data.path = SIMULATED
    config.data.input_frames = 2
    config.data.optional_frames = 0
    config.model.neighbours = 1
    config.model.width = 64
    config.model.layers = 1
    config.steps = 850
    for phase, share in zip(config.phases, (0.72, 0.22, 0.06), strict=True):
        phase.share = share
    config.phases[2].update(rollout_steps=(6,), peak=0.25)
    config.ema_steps = 50
    config.eval_every = 0
    config.eval_members = config.final_eval_starts = 4
    config.checkpoint_every = config.lookback_steps = 300
    return config
