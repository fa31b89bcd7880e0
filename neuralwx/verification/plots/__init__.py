"""The report's plots. Each returns a Matplotlib figure, and leaves pyplot alone."""

from neuralwx.verification.plots.cards import scorecard
from neuralwx.verification.plots.curves import (
    power_spectra,
    rank_histograms,
    skill_curves,
)
from neuralwx.verification.plots.maps import error_maps, field_maps
from neuralwx.verification.plots.training import History, training_curves

__all__ = [
    "History",
    "error_maps",
    "field_maps",
    "power_spectra",
    "rank_histograms",
    "scorecard",
    "skill_curves",
    "training_curves",
]
