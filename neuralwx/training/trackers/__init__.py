"""Copies of a run's numbers, images and histograms, for dashboards."""
