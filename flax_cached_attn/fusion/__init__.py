"""Runs a model's kernels, and the small operations between them, in few native calls."""
