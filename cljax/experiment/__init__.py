"""A run: from its config to values, and the folder that records it."""
