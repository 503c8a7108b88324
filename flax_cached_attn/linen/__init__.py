"""The linen layers, and the adapter through which generation calls a linen model."""
