"""The check and benchmark for a machine that has a GPU."""
