"""A small language model, on the same trainer as the weather models."""
