"""A particle simulator. With no `data.path`, it learns a fluid that it simulates itself.

`tiny` takes seconds and `small` minutes on two cores. `full` is for accelerators.
"""

from ml_collections import ConfigDict

from neuralwx.configuration import choose_size
from neuralwx.experiments.particles.experiment import particle_config
from neuralwx.experiments.particles.model import NetworkOptions


def tiny() -> ConfigDict:
    config = _quick(width=16, layers=1)
    config.data.update(scenes=3, frames=60)
    config.update(steps=20, batch_size=2, ema_steps=5, log_every=5)
    config.update(eval_starts=2, final_eval_starts=4, animation_steps=10)
    return config


def small() -> ConfigDict:
    config = _quick(width=48, layers=4)
    config.optimizer.name = "muon"
    config.update(steps=12_000, batch_size=1, ema_steps=200, log_every=100)
    config.update(eval_every=2000, checkpoint_every=1000, lookback_steps=1000)
    return config


def _quick(width: int, layers: int) -> ConfigDict:
    """A recipe that learns sooner than the paper's, and suits any unit of length."""
    options = NetworkOptions(
        width, width, layers, hidden_layers=1, features="gns", clamp=False
    )
    config = particle_config(options)
    config.update(noise_std=0.3, relative_noise=True)
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.01, clip_norm=1.0)
    config.schedule.update(name="linear", warmup=0.02)
    config.spike_factor = 1e4  # One splash can have a hundred times the usual loss.
    return config


def full() -> ConfigDict:
    """PhysicsNeMo's Lagrangian MeshGraphNet: 20 passes over DeepMind's Water."""
    # That example clamps to the stated bounds, which real positions pass.
    config = particle_config(NetworkOptions(clamp=False))
    config.optimizer.update(learning_rate=1e-4, b2=0.999, weight_decay=0.0)
    config.optimizer.clip_norm = 0.0
    config.schedule.update(name="cosine", final=0.01)
    config.update(steps=995_000, batch_size=20, ema_steps=1000, log_every=100)
    config.update(eval_every=10_000, checkpoint_every=1000, lookback_steps=1000)
    config.update(eval_leads=(1, 20, 200), eval_starts=64, animation_steps=600)
    return config


def get_config(size: str = "full") -> ConfigDict:
    return choose_size(size, {"tiny": tiny, "small": small, "full": full})()
