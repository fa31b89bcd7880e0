"""A learned particle simulator. See `docs/particles.md`."""
