"""Maps of a held-out forecast, for the trackers."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.backends.backend_agg import FigureCanvasAgg

from neuralwx.data.channels import Channel
from neuralwx.data.task import Task
from neuralwx.data.times import format_duration
from neuralwx.data.windows import Window
from neuralwx.models.simulator import Simulator
from neuralwx.training.stages import Image
from neuralwx.verification.plots import error_maps
from neuralwx.weather.rollouts import trajectories


@dataclasses.dataclass(frozen=True, eq=False)
class Maps:
    """One member's forecast beside the truth, at the end of a window of `steps` steps."""

    task: Task
    channels: tuple[Channel, ...]
    steps: int

    def sample(
        self, model: Simulator, batch: Window, keys: PRNGKeyArray
    ) -> tuple[Array, Any]:
        chosen = np.array([self.task.channels.index(c) for c in self.channels])
        forecast = trajectories(
            model, batch, keys, 1, lambda state: model.decode(state)[chosen], False
        )
        return forecast[0, 0, -1], batch.targets[0, -1, chosen]

    def draw(self, sample: tuple[np.ndarray, np.ndarray]) -> dict[str, Image]:
        lead, images = format_duration(self.steps * self.task.step), {}
        for channel, *pair in zip(self.channels, *sample, strict=True):
            forecast, truth = (
                self.task.to_dataset(x[None].astype(float), (), [channel])[
                    channel.variable
                ].squeeze()
                for x in pair
            )
            canvas = FigureCanvasAgg(error_maps(forecast, truth, f"{channel}, {lead}"))
            canvas.draw()
            images[f"{channel}/{lead}"] = np.array(canvas.buffer_rgba())[..., :3]
        return images
