"""A scorecard's rows and cells, as the report and the plot both show them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuralwx.data.channels import Channel
from neuralwx.data.names import LEAD
from neuralwx.verification.channels import headline_channels
from neuralwx.verification.display import headline_leads, lead_hours, metric_title
from neuralwx.verification.scores import Verification
from neuralwx.verification.tables import metrics_in

# Lower is better in each.
_METRICS = ("rmse", "crps", "seeps")
_USUAL_REGIONS = ("global", "northern-hemisphere", "tropics", "southern-hemisphere")
# Percentages at which a cell's colour deepens.
_STEPS = (2, 10)
_BLUES, _REDS = ("#d9e9f5", "#a9cde6", "#6fadd5"), ("#fde3d5", "#f8bb9e", "#ee8f70")


class Cell(NamedTuple):
    """A change of score and its interval, as percentages of the other source's score."""

    change: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """Empty unless the interval lies to one side of zero."""
        return "better" if self.high < 0 else "worse" if self.low > 0 else ""

    @property
    def colour(self) -> str:
        shades = {"better": _BLUES, "worse": _REDS}.get(self.verdict)
        depth = sum(abs(self.change) >= step for step in _STEPS)
        return shades[depth] if shades else "#f4f5f6"

    @property
    def text(self) -> str:
        size = abs(self.change)
        if not size < 999.5:
            return ">999" if size > 0 else "nan"
        return f"{self.change:+.{int(size < 9.95)}f}".replace("-", "−")


class Row(NamedTuple):
    channel: str
    metric: str
    cells: list[list[Cell]]  # By region, then by lead.


@dataclasses.dataclass(frozen=True)
class Scorecard:
    forecast: str
    against: str
    regions: Sequence[str]
    hours: Sequence[float]
    rows: Sequence[Row]

    @classmethod
    def of(
        cls,
        verification: Verification,
        against: str,
        channels: Sequence[Channel] | None = None,
    ) -> "Scorecard":
        """At the headline leads, and by default for the headline channels."""
        scores = verification.scores
        regions = scores["region"].values.tolist()
        usual = [name for name in _USUAL_REGIONS if name in regions]
        regions = (usual + [name for name in regions if name not in usual])[:4]
        where = {"region": regions, LEAD: scores[LEAD].values[headline_leads(scores)]}
        reference = scores.sel(source=against).sel(where)
        differences = verification.scorecard.sel(against=against).sel(where)
        rows = []
        for channel in channels or headline_channels(scores, 10):
            theirs, apart = channel.of(reference), channel.of(differences)
            with np.errstate(all="ignore"):
                percent = np.moveaxis(100 * apart.values / theirs.values, 0, -1)
            for metric in (x for x in _METRICS if x in metrics_in(theirs)):
                values = percent[theirs.indexes["metric"].get_loc(metric)].tolist()
                cells = [[Cell(*x) for x in region] for region in values]
                rows.append(Row(channel.title, metric_title(metric), cells))
        forecast = str(scores["source"].values[0])
        return cls(forecast, against, regions, lead_hours(reference).tolist(), rows)
