"""Hands the compiled loop's tokens to the host as they come."""

import inspect
import itertools
from collections.abc import Generator, Iterator

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.core.checks import to_host
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.result import FinishReason, Generation
from flax_cached_attn.decoding.state import RUNNING
from flax_cached_attn.generation.driver import Driver

# A visit to the host costs a fast model a good part of a step, so one visit covers as many steps
# as take about this many seconds, which a reader does not notice.
_INTERVAL = 0.05


class Stream(Iterator[Int[np.ndarray, " batch"]]):
    """What `stream` returns.

    Attributes:
        result: The `Generation`, once the iterator is exhausted or closed; `None` before.
    """

    def __init__(self, driver: Driver) -> None:
        self.result: Generation | None = None
        self._driver, self._pace = driver, Pace(_INTERVAL, 1, 2)
        self._columns = self._produce()

    def __next__(self) -> Int[np.ndarray, " batch"]:
        return next(self._columns)

    def close(self) -> None:
        """Stops early. Rows that were still running end with `LENGTH`, a few tokens further on."""
        # One that has not begun, or was ended by an exception, has no state to conclude.
        under_way = inspect.getgeneratorstate(self._columns) == inspect.GEN_SUSPENDED
        self._columns.close()
        if under_way:
            self.result = self._driver.result(cut_short=True)

    def _produce(self) -> Generator[np.ndarray, None, None]:
        driver, column = self._driver, 0
        self._pace.restart()
        # The first token does not wait for the loop to compile.
        slices = itertools.chain([driver.start()], driver.decode(self._pace))
        for progress in slices:
            seen = jax.tree.map(to_host, progress.state)
            counts, running = seen.total - seen.start, seen.finish == RUNNING
            while column < (counts[running].min() if running.any() else counts.max()):
                at = np.minimum(seen.start + column, seen.tokens.shape[1] - 1)
                tokens = seen.tokens[np.arange(len(at)), at]
                yield np.where(column < counts, tokens, np.asarray(driver.batch.sampler.pad_id))
                column += 1
        self.result = self._driver.result()
        if len(failed := np.flatnonzero(seen.finish == FinishReason.NON_FINITE)):
            raise FloatingPointError(
                f"The logits of rows {failed.tolist()} were not finite, so those rows ended early. "
                "The stream's `result` holds what was generated."
            )
