"""Decides from a model's trace whether a cache gives what one uncached pass does."""
