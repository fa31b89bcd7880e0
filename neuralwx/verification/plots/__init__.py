"""The report's plots. Each returns a Matplotlib figure, and leaves pyplot alone."""

from neuralwx.verification.plots.curves import History, skill_curves, training_curves
from neuralwx.verification.plots.maps import error_maps, field_maps
from neuralwx.verification.plots.style import in_display_units

__all__ = [
    "History",
    "error_maps",
    "field_maps",
    "in_display_units",
    "skill_curves",
    "training_curves",
]
