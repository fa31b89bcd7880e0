"""Models of other things than weather, built on the public API alone."""
