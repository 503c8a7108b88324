"""Cuts a long loop on the device into short runs, between which Ctrl-C can stop it."""

import time

import jax

from flax_cached_attn.decoding.inspection import ModelInfo

# A step costs more as the cache fills, so a measurement holds only so far ahead.
_MAX_STEPS = 1024
# Every process of a mesh must make the same calls, so there no clock decides.
_LONGER_WITHOUT_CLOCK = 16


class SliceSizer:
    """Chooses how many steps to run before the host looks again.

    Attributes:
        steps: For the next run. Runs grow by at most `growth` times, until they take `seconds`.
    """

    def __init__(self, seconds: float = 0.2, first: int = 2, growth: int = 16) -> None:
        self._seconds, self._first, self._growth = seconds, first, growth
        self._timed = jax.process_count() == 1
        self.restart()

    @classmethod
    def for_model(cls, info: ModelInfo) -> "SliceSizer":
        return cls(first=8 if info.is_small else 2)

    def restart(self) -> None:
        """Forgets what was measured, as when a step has become dearer."""
        self.steps = self._first if self._timed else self._first * _LONGER_WITHOUT_CLOCK
        self._began = time.perf_counter()

    def wait_for(self, result: jax.Array) -> None:
        """Waits for a run of `steps` steps to end, and sizes the next by the time that it took."""
        result.block_until_ready()
        began, self._began = self._began, time.perf_counter()
        if self._timed:
            affordable = int(self.steps * self._seconds / max(self._began - began, 1e-6))
            self.steps = max(1, min(affordable, self.steps * self._growth, _MAX_STEPS))
