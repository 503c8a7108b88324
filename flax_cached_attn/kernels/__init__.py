"""Pure functions on arrays: attention on each backend, cache writes and a matmul."""
