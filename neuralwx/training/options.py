"""The trainer's settings."""

import dataclasses
import importlib.util

from neuralwx.errors import UserError


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    """Each is a top-level field of a config.

    Attributes:
      precision: what the model computes in.
      batch_size: examples in an update, over all devices.
      microbatch_size: examples that a device takes at once; gradients are accumulated
        over the rest. 0 gives the objective the whole batch, as a loss that is not a
        mean over examples needs.
      shard_optimizer: spread the optimiser's state and the EMA over `batch`.
      ema_steps: the length n of the weights' moving average, of decay 1 − 2/(n + 1).
      eval_every: updates between evaluations; 0 evaluates only at the end.
      lookback_steps: how much further back each restart after a fault goes.
      max_restarts: restarts allowed before training gets past a fault.
      spike_factor: a loss this many times its recent mean is a fault.
      profile_start: the first update of a profiler trace; 0 takes none.
      profile_steps: updates in the trace.
      tensorboard: write events to the run's folder.
      wandb_project: the Weights & Biases project to log to, if any.
      images_every: updates between the trackers' images; 0 is never.
      histograms_every: the same, for histograms of the weights and gradients.
    """

    seed: int = 0
    precision: str = "float32"
    batch_size: int = 1
    microbatch_size: int = 1
    shard_optimizer: bool = False
    ema_steps: int = 100
    log_every: int = 10
    eval_every: int = 500
    checkpoint_every: int = 500
    lookback_steps: int = 500
    max_restarts: int = 3
    spike_factor: float = 100.0
    profile_start: int = 0
    profile_steps: int = 3
    tensorboard: bool = True
    wandb_project: str = ""
    images_every: int = 1000
    histograms_every: int = 0

    def __post_init__(self) -> None:
        may_be_zero = {
            "seed",
            "microbatch_size",
            "shard_optimizer",
            "eval_every",
            "max_restarts",
            "profile_start",
            "tensorboard",
            "images_every",
            "histograms_every",
        }
        for name, value in dataclasses.asdict(self).items():
            least = 0 if name in may_be_zero else 1
            if not isinstance(value, str) and not value >= least:
                raise UserError(f"{name} is {value}, but must be at least {least}.")
        if self.wandb_project and not importlib.util.find_spec("wandb"):
            raise UserError("wandb_project needs wandb: pip install 'neuralwx[wandb]'.")
        if self.histograms_every and not self.is_tracked:
            raise UserError("histograms_every needs tensorboard or wandb_project.")

    @property
    def is_tracked(self) -> bool:
        return bool(self.tensorboard or self.wandb_project)

    def check_divides(self, shards: int) -> None:
        """Refuses a batch that `shards` devices cannot share in whole microbatches."""
        multiple = shards * (self.microbatch_size or 1)
        if self.batch_size % multiple:
            above = (self.batch_size // multiple + 1) * multiple
            raise UserError(
                f"batch_size {self.batch_size} cannot be split over {shards} device(s) "
                f"with microbatch_size {self.microbatch_size}. Use a multiple of "
                f"{multiple}, such as {above - multiple or 2 * above} or {above}."
            )
