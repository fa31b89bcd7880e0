"""A causal transformer on a UTF-8 file, or on token ids in a `.npy`. Set `data.path`.

`tiny` takes seconds and `small` minutes on two cores. `full` is for an accelerator.
"""

from ml_collections import ConfigDict

from neuralwx.configuration import choose_size
from neuralwx.experiments.text.experiment import text_config
from neuralwx.experiments.text.model import LanguageModel


def tiny() -> ConfigDict:
    options = LanguageModel.Options(16, width=32, layers=1, heads=2, dropout=0.05)
    config = _config(options, steps=40, batch_size=8, learning_rate=1e-2)
    config.update(ema_steps=5, eval_every=20, eval_tokens=2048, log_every=10)
    return config


def small() -> ConfigDict:
    options = LanguageModel.Options(128, width=128, layers=3, heads=2, dropout=0.05)
    config = _config(options, steps=4000, batch_size=16, learning_rate=4e-3)
    config.update(eval_every=1000, checkpoint_every=1000, lookback_steps=1000)
    return config


def full() -> ConfigDict:
    """Of the size of nanoGPT's model of Shakespeare's characters."""
    options = LanguageModel.Options()
    config = _config(options, steps=2000, batch_size=64, learning_rate=1e-3)
    config.update(precision="bfloat16", eval_every=100)
    return config


def _config(
    options: LanguageModel.Options, steps: int, batch_size: int, learning_rate: float
) -> ConfigDict:
    config = text_config(options)
    config.update(steps=steps, batch_size=batch_size, microbatch_size=0)
    config.update(ema_steps=200, log_every=50)
    config.optimizer.update(learning_rate=learning_rate, b2=0.99, clip_norm=1.0)
    config.schedule.update(name="linear", warmup=0.03)
    return config


def get_config(size: str = "full") -> ConfigDict:
    return choose_size(size, {"tiny": tiny, "small": small, "full": full})()
