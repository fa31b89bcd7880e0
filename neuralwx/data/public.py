"""The public ERA5 stores that presets name, and their pressure levels in hPa."""

PUBLIC_BUCKETS = (
    "gs://weatherbench2/",
    "gs://gcp-public-data-arco-era5/",
    "gs://dm_graphcast/",
    "gs://neuralgcm/",
)

_WEATHERBENCH = "gs://weatherbench2/datasets/era5/1959-2023_01_10"
# Both at 0.25°: six-hourly on 13 levels, and hourly on 37.
WEATHERBENCH_13 = f"{_WEATHERBENCH}-wb13-6h-1440x721_with_derived_variables.zarr"
WEATHERBENCH_37 = f"{_WEATHERBENCH}-full_37-1h-0p25deg-chunk-1.zarr"
# Hourly on 37 levels, with clouds. Most of its time axis, from 1900, is unwritten.
ARCO = "gs://gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3"

LEVELS_13 = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)
LEVELS_37 = (
    1, 2, 3, 5, 7, 10, 20, 30, 50, 70,
    *range(100, 250, 25), *range(250, 750, 50), *range(750, 1001, 25),
)  # fmt: skip
