"""One variable's totals as labelled scores, rank histograms, spectra and scorecard."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from neuralwx.data.names import LEAD
from neuralwx.verification.accumulation import Totals
from neuralwx.verification.bootstrap import ESTIMATES, batch_of_each_start, differences
from neuralwx.verification.metrics import is_defined, metrics_of
from neuralwx.verification.pairing import Pairing
from neuralwx.verification.spectra import WAVENUMBER

Statistics = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Labeller:
    """Each method takes the variable whose levels and units the result has."""

    pairing: Pairing
    members: Mapping[str, int]  # Of each source.
    regions: Sequence[str]

    def scores(self, name: str, sums: Statistics) -> xr.DataArray:
        metrics = metrics_of({key: x.sum(axis=0) for key, x in sums.items()})
        values = np.stack(list(metrics.values()), axis=1)
        values[~self._defined(list(metrics))] = np.nan
        axes = {"source": list(self.members), "metric": list(metrics)}
        scores = self._label(name, values, {**axes, "region": self.regions})
        return scores.assign_attrs(self._units(name), metrics=" ".join(metrics))

    def scorecard(self, name: str, sums: Statistics) -> xr.DataArray:
        cases, starts = self.pairing.cases, self.pairing.starts
        batches = batch_of_each_start(cases)
        by_lead = []
        for index, lead in enumerate(self.pairing.leads):
            used = np.unique(batches[cases[:, index]])
            own = {key: x[..., index][used] for key, x in sums.items()}
            metrics = differences(own, starts[cases[:, index]], lead)
            by_lead.append(np.stack(list(metrics.values()), axis=2))
        values, defined = np.stack(by_lead, axis=-1), self._defined(list(metrics))
        values[:, ~(defined[:1] & defined[1:])] = np.nan
        axes = {"estimate": ESTIMATES, "against": list(self.members)[1:]}
        axes |= {"metric": list(metrics), "region": self.regions}
        return self._label(name, values, axes).assign_attrs(self._units(name))

    def rank_histogram(self, name: str, totals: Totals) -> xr.DataArray:
        """Ranks that a smaller ensemble does not have are NaN."""
        shares = totals.ranks / totals.ranks.sum(axis=-1, keepdims=True)
        for own, members in zip(shares, self.pairing.members.values(), strict=True):
            own[..., members + 1 :] = np.nan
        axes = {"source": list(self.pairing.forecasts), "region": self.regions}
        histogram = self._label(name, shares, axes, "rank")
        return histogram.isel(source=[x > 1 for x in self.pairing.members.values()])

    def spectrum(self, name: str, totals: Totals) -> xr.DataArray:
        axes = {"source": [*self.pairing.forecasts, "truth"]}
        power = totals.spectra / totals.spectra_counts
        units = {key: f"({x})**2 m" for key, x in self._units(name).items()}
        return self._label(name, power, axes, WAVENUMBER).assign_attrs(units)

    def _defined(self, metrics: Sequence[str]) -> np.ndarray:
        return np.array(
            [
                [[is_defined(x, *source, y) for y in self.regions] for x in metrics]
                for source in self.members.items()
            ],
            bool,
        )

    def _units(self, name: str) -> dict[str, str]:
        attributes = self.pairing.truth[name].attrs | self.pairing.first[name].attrs
        return {"units": attributes["units"]} if attributes.get("units") else {}

    def _label(
        self, name: str, values: np.ndarray, axes: Mapping[str, Sequence], *counted: str
    ) -> xr.DataArray:
        """The values have `axes`, level, lead, and then any axis that counts from 0."""
        coords: dict = {axis: np.array(x, str) for axis, x in axes.items()}
        coords[LEAD] = self.pairing.leads.values
        coords |= {axis: np.arange(values.shape[-1]) for axis in counted}
        array = xr.DataArray(values, coords, (*axes, "level", LEAD, *counted))
        array = array.isel({LEAD: self.pairing.cases.any(axis=0)})
        if "level" not in self.pairing.first[name].dims:
            return array.squeeze("level")
        levels = self.pairing.first["level"].values
        return array.assign_coords(level=("level", levels, {"units": "hPa"}))


def gather(fields: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """One dataset, in which a variable is NaN for the metrics that only others have."""
    metrics = dict.fromkeys(
        metric for field in fields.values() for metric in field["metric"].values
    )
    return xr.Dataset({k: x.reindex(metric=list(metrics)) for k, x in fields.items()})
