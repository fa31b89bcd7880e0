"""SEEPS: the stable equitable error in probability space (Rodwell et al. 2010)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from neuralwx.data.precipitation import hours_of


class RainClimate(NamedTuple):
    """What divides precipitation into dry, light and heavy at each point.

    Attributes:
        dry_threshold: The most that counts as dry, in metres.
        dry_fraction: How often it is dry.
        wet_threshold: The least that counts as heavy: a third of wet times are.
    """

    dry_threshold: float
    dry_fraction: Float[np.ndarray, "level point"]
    wet_threshold: Float[np.ndarray, "level point"]

    @classmethod
    def of(
        cls, sample: Float[np.ndarray, "time level point"], dry_threshold: float
    ) -> "RainClimate":
        """From a sample, which is sorted in place. Missing values are skipped."""
        sample.sort(axis=0)
        known = np.isfinite(sample).sum(axis=0)
        dry = (sample <= dry_threshold).sum(axis=0)
        position = np.clip(dry + (known - dry - 1) * 2 / 3, 0, len(sample) - 1)
        below, above = (
            np.take_along_axis(sample, index.astype(int)[None], axis=0)[0]
            for index in (np.floor(position), np.ceil(position))
        )
        return cls(dry_threshold, dry / known, below + position % 1 * (above - below))

    def is_scored(self, level: int) -> Bool[np.ndarray, " point"]:
        """Climates that are nearly always dry, or wet, would swamp the mean."""
        dry = self.dry_fraction[level]
        return (dry >= 0.1) & (dry <= 0.85) & np.isfinite(self.wet_threshold[level])

    def errors(
        self,
        level: int,
        forecast: Float[np.ndarray, " point"],
        truth: Float[np.ndarray, " point"],
    ) -> Float[np.ndarray, " point"]:
        """A penalty for each of the two thresholds that lies between the two."""
        p = self.dry_fraction[level].astype(np.float64)
        said_wet, wet = (x > self.dry_threshold for x in (forecast, truth))
        said_heavy = said_wet & (forecast >= self.wet_threshold[level])
        heavy = wet & (truth >= self.wet_threshold[level])
        missed = (wet > said_wet) + 3 * (heavy > said_heavy)
        false = (said_wet > wet) / p + 3 * (said_heavy > heavy) / (2 + p)
        return (missed / (1 - p) + false) / 2


def dry_threshold(variable: str) -> float | None:
    """WeatherBench 2's, in metres; None unless the variable is a precipitation total."""
    hours = hours_of(variable)
    return None if not hours else 1e-4 if hours <= 6 else 2.5e-4
