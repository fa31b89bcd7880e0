"""The statistics of one field in one case, summed over each region."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from neuralwx.verification.ensembles import Summary, count_members, summarize
from neuralwx.verification.regions import Regions
from neuralwx.verification.seeps import RainClimate
from neuralwx.verification.spectra import MidlatitudeSpectrum

Map = Float[np.ndarray, " point"]
Members = Float[np.ndarray, "member point"]
Field = Float[np.ndarray, "level point"]


class Case(NamedTuple):
    """One variable at one start and lead. What there is no source for is None."""

    forecasts: Sequence[Float[np.ndarray, "member level point"]]
    truth: Field
    initial: Field | None
    normal: Field | None
    rain: RainClimate | None


class Sums(NamedTuple):
    """Weighted sums, which add up over starts. The last of the spectra is the truth's."""

    statistics: dict[str, Float[np.ndarray, "source region"]]
    ranks: Float[np.ndarray, "forecast region rank"]
    spectra: Float[np.ndarray, "forecast+1 wavenumber"]


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Sums for each source: the forecasts, then persistence and climatology.

    Attributes:
        thresholds: Of the events "above this value" that get Brier scores.
        members: The most that any forecast has. Ensemble statistics need several.
        needs_start: Whether a point is scored only if the truth has it at the start.
    """

    regions: Regions
    spectrum: MidlatitudeSpectrum
    thresholds: Sequence[float]
    members: int
    needs_start: bool = True

    def __call__(self, case: Case, level: int) -> Sums:
        truth = case.truth[level]
        present = np.isfinite(truth)
        if case.initial is not None and self.needs_start:
            present &= np.isfinite(case.initial[level])
        forecasts = [members[:, level] for members in case.forecasts]
        baselines = [
            x[None, level] for x in (case.initial, case.normal) if x is not None
        ]

        totals = []
        ranks = np.zeros((len(forecasts), len(self.regions.names), self.members + 1))
        for source, members in enumerate(forecasts + baselines):
            summary = None
            if len(members) > 1:
                summary = summarize(members, truth, self.regions.weights, present)
            maps = self._maps(case, level, members, summary)
            total = self._add_up(maps, present)
            if self.members > 1:
                total |= self._ensemble_totals(total, summary, len(members))
            if summary:
                # Points that are not present go to one more bin, which is dropped.
                bins = np.where(present, summary.rank, self.members + 1)
                counts = self.regions.histogram(bins, self.members + 2)[:, :-1]
                ranks[source] = counts + 0 * total["error"][:, None]
            totals.append(total)

        spectra = np.array([self.spectrum(x) for x in (*forecasts, truth[None])])
        statistics = {name: np.array([x[name] for x in totals]) for name in totals[-1]}
        return Sums(statistics, ranks, spectra)

    def _maps(
        self, case: Case, level: int, members: Members, summary: Summary | None
    ) -> dict[str, Map]:
        """Each statistic at each point."""
        truth = case.truth[level]
        if summary:
            error = summary.error.astype(np.float64)
        else:
            error = np.subtract(members[0], truth, dtype=np.float64)
        maps = {
            "weight": np.ones_like(error),
            "error": error,
            "absolute_error": np.abs(error),
            "squared_error": error * error,
        }
        if summary:
            maps["member_error"] = summary.absolute_error
            maps["distance"], maps["variance"] = summary.distance, summary.variance

        # A comparison hides a value that is not finite. Zero times the error shows it.
        def brier(threshold: Map | np.float64) -> Map:
            chance = count_members(members > threshold) / len(members)
            return (chance - (truth > threshold)) ** 2 + 0 * (error + threshold)

        if case.normal is not None:
            observed = np.subtract(truth, case.normal[level], dtype=np.float64)
            predicted = observed + error
            maps["covariance"] = predicted * observed
            maps["power"], maps["truth_power"] = predicted**2, observed**2
            if self.members > 1:
                maps["brier"] = brier(case.normal[level])
        for threshold in self.thresholds:
            maps[f"brier>{threshold:.10g}"] = brier(np.float64(threshold))
        if case.rain:
            scored = case.rain.is_scored(level)
            errors = case.rain.errors(level, members.mean(axis=0), truth)
            maps["seeps"] = np.where(scored, errors + 0 * error, 0)
            maps["seeps_weight"] = scored.astype(np.float64)
        return maps

    def _add_up(
        self, maps: dict[str, Map], present: Bool[np.ndarray, " point"]
    ) -> dict[str, np.ndarray]:
        fields = list(maps.values())
        if not present.all():
            fields = [np.where(present, field, 0) for field in fields]
        return dict(zip(maps, self.regions.sums(fields), strict=True))

    def _ensemble_totals(
        self, total: dict[str, np.ndarray], summary: Summary | None, count: int
    ) -> dict[str, np.ndarray]:
        """Those that follow from other sums. A single state is an ensemble of one."""
        undefined = np.full_like(total["error"], np.nan)
        error = total.pop("member_error", total["absolute_error"])
        distance, variance = total.pop("distance", 0), total.get("variance", undefined)
        # The norm is over the globe, which is the first region.
        norm = summary.energy if summary else np.sqrt(total["squared_error"][0])
        return {
            "crps": error - distance / 2,
            "crps_biased": error - distance / 2 * (count - 1) / count,
            "variance": variance,
            "unbiased_error": total["squared_error"] - variance / count,
            "energy": np.append(norm * np.sqrt(total["weight"][0]), undefined[1:]),
        }
