"""A GIF of a forecast beside the truth."""

import io

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from .rollouts import Path
from .world import PADDING, World

_MOST_FRAMES, _MILLISECONDS = 60, 60


def animate(world: World, forecast: Path, truth: Path, types: np.ndarray) -> bytes:
    """Walls are black, and other particles have their type's colour. Axis 1 points up."""
    is_3d, is_present = world.box.dimensions == 3, types != PADDING
    order = [0, 2, 1] if is_3d else [0, 1]
    colours = np.where(world.is_free(types), [f"C{max(x, 0)}" for x in types], "black")
    canvas = FigureCanvasAgg(figure := Figure((8, 4.2), dpi=80))
    panels = figure.subplots(1, 2, subplot_kw={"projection": "3d" if is_3d else None})
    figure.subplots_adjust(0.03, 0.04, 0.97, 0.86, wspace=0.06)
    size, clouds = np.clip(60 / is_present.sum() ** 0.5, 1, 8), []
    for panel, title, path in zip(
        panels, ("Forecast", "Truth"), (forecast, truth), strict=True
    ):
        for name, axis in zip("xyz", order, strict=False):
            limits = world.box.lower[axis], world.box.upper[axis]
            panel.set(**{f"{name}lim": limits, f"{name}ticks": []})
        panel.set(title=title, aspect="equal")
        for colour in np.unique(colours[is_present]):
            (dots,) = panel.plot(*[[]] * len(order), "o", color=colour, ms=size, mew=0)
            clouds.append((dots, path[:, is_present & (colours == colour)][..., order]))
    images = []
    for step in range(0, len(truth), -(-len(truth) // _MOST_FRAMES)):
        for dots, path in clouds:
            (dots.set_data_3d if is_3d else dots.set_data)(*path[step].T)
        figure.suptitle(f"Step {step + 1}")
        canvas.draw()
        images.append(Image.fromarray(np.array(canvas.buffer_rgba())))
    images[0].save(
        content := io.BytesIO(),
        "GIF",
        save_all=True,
        append_images=images[1:],
        duration=_MILLISECONDS,
        loop=0,
    )
    return content.getvalue()
