"""WeatherBench-X's values of our metrics, for the benchmark and the parity tests."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits
from weatherbenchX import aggregation, binning, weighting
from weatherbenchX.data_loaders import xarray_loaders
from weatherbenchX.metrics import base, deterministic, probabilistic, wrappers

Metrics = Mapping[str, base.Metric]

# Latitudes and longitudes. They have no form for the extra-tropics, which are two boxes.
REGIONS = {
    "global": ((-90, 90), (0, 360)),
    "tropics": ((-20, 20), (0, 360)),
    "northern-hemisphere": ((20, 90), (0, 360)),
    "southern-hemisphere": ((-90, -20), (0, 360)),
    "arctic": ((60, 90), (0, 360)),
    "antarctic": ((-90, -60), (0, 360)),
    "europe": ((35, 75), (-12.5, 42.5)),
    "north-america": ((25, 60), (240, 285)),
    "north-atlantic": ((25, 65), (290, 350)),
    "north-pacific": ((25, 60), (145, 230)),
    "east-asia": ((25, 60), (102.5, 150)),
    "ausnz": ((-45, -12.5), (120, 175)),
}
BY_REGION = aggregation.Aggregator(
    ["init_time", "latitude", "longitude"],
    bin_by=[binning.Regions(REGIONS)],
    weigh_by=[weighting.GridAreaWeighting()],
    masked=True,
)


def of_mean(metric: base.Metric) -> base.Metric:
    mean = wrappers.EnsembleMean("predictions", skip_if_ensemble_dim_missing=True)
    return wrappers.WrappedMetric(metric, [mean])


def deterministic_metrics(climatology: xr.Dataset) -> dict[str, base.Metric]:
    return {
        "rmse": of_mean(deterministic.RMSE()),
        "mae": of_mean(deterministic.MAE()),
        "bias": of_mean(deterministic.Bias()),
        "acc": of_mean(deterministic.ACC(climatology)),
        "activity": of_mean(deterministic.PredictionActivity(climatology)),
    }


def ensemble_metrics() -> dict[str, base.Metric]:
    """Those that share one sort of the members, which is their faster CRPS."""
    return {
        "crps": probabilistic.CRPSEnsemble(use_sort=True),
        "rmse_unbiased": probabilistic.UnbiasedEnsembleMeanRMSE(),
        "spread": probabilistic.EnsembleRootMeanVariance(),
        "spread_skill": probabilistic.UnbiasedSpreadSkillRatio(),
        "rank_histogram": probabilistic.RankHistogram(),
    }


def evaluate(
    forecast: xr.Dataset,
    truth: xr.Dataset,
    metrics: Metrics,
    aggregator: aggregation.Aggregator = BY_REGION,
    threads: int = 1,
) -> dict[str, xr.DataArray]:
    """`METRIC.VARIABLE`, from chunks of one start, as their Beam pipeline would go.

    Chunks of one lead each take them three times as long.
    """
    predictions = xarray_loaders.PredictionsFromXarray(ds=forecast)
    targets = xarray_loaders.TargetsFromXarray(ds=truth[list(forecast)])
    for loader in (predictions, targets):
        loader.maybe_prepare_dataset()

    def add_up(start: np.ndarray) -> aggregation.AggregationState:
        chunk = start, forecast["prediction_timedelta"].values
        statistics = base.compute_unique_statistics_for_all_metrics(
            metrics, predictions.load_chunk(*chunk), targets.load_chunk(*chunk)
        )
        return aggregator.aggregate_statistics(statistics)

    starts = forecast["time"].values[:, None]
    # BLAS's own threads would fight with these, as they would with ours.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        state = aggregation.AggregationState.sum(pool.map(add_up, starts))
    values = state.metric_values(metrics).rename(lead_time="prediction_timedelta")
    return {str(name): x for name, x in values.items()}
