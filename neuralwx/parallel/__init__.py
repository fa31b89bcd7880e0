"""Processes, the device mesh, what is split over it, and compilation."""
