"""Readers that turn each kind of file into lazy datasets, still as they are stored."""
