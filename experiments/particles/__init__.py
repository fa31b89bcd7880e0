"""A learned particle simulator. See this folder's `README.md`."""
