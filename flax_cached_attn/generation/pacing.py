"""Cuts a long loop on the device into short runs, between which Ctrl-C can stop it."""

import time

import jax

_SECONDS = 0.2
_FIRST_STEPS = 2
_GROWTH = 16
# A step costs more as the cache fills, so a measurement holds only so far ahead.
_MAX_STEPS = 1024
# Every process of a mesh must make the same calls, so there no clock decides.
_STEPS_WITHOUT_CLOCK = 32


class Pace:
    """Chooses how many steps to run before the host looks again.

    Attributes:
        steps: For the next run.
    """

    def __init__(self) -> None:
        self._timed = jax.process_count() == 1
        self.steps = _FIRST_STEPS if self._timed else _STEPS_WITHOUT_CLOCK
        self._began = time.perf_counter()

    def wait_for(self, result: jax.Array) -> None:
        """Waits for a run of `steps` steps to end, and sizes the next by the time that it took."""
        result.block_until_ready()
        began, self._began = self._began, time.perf_counter()
        if self._timed:
            affordable = int(self.steps * _SECONDS / max(self._began - began, 1e-6))
            self.steps = max(1, min(affordable, self.steps * _GROWTH, _MAX_STEPS))
