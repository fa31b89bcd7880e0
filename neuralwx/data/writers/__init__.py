"""Writing a forecast a step at a time, to memory, Zarr, NetCDF or GRIB."""
