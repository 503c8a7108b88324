"""Hands the compiled loop's tokens to the host as they come."""

import inspect
import time
from collections.abc import Generator, Iterator

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn._checks import to_host
from flax_cached_attn.generation.loop import Progress
from flax_cached_attn.generation.result import FinishReason, Generation
from flax_cached_attn.generation.run import Run
from flax_cached_attn.generation.state import RUNNING

# A visit to the host costs a fast model a good part of a step, so one visit covers as many steps
# as take about this many seconds, which a reader does not notice.
_INTERVAL = 0.05


class Stream(Iterator[Int[np.ndarray, " batch"]]):
    """What `stream` returns.

    Attributes:
        result: The `Generation`, once the iterator is exhausted or closed; `None` before.
    """

    def __init__(self, run: Run) -> None:
        self.result: Generation | None = None
        self._run = run
        self._columns = self._produce()

    def __next__(self) -> Int[np.ndarray, " batch"]:
        return next(self._columns)

    def close(self) -> None:
        """Stops early. Rows that were still running end with `LENGTH`, a few tokens further on."""
        # One that has not begun, or was ended by an exception, has no state to conclude.
        under_way = inspect.getgeneratorstate(self._columns) == inspect.GEN_SUSPENDED
        self._columns.close()
        if under_way:
            self.result = self._run.result(cut_short=True)

    def _produce(self) -> Generator[np.ndarray, None, None]:
        column = 0
        for seen in self._reports():
            counts, running = seen.total - seen.start, seen.finish == RUNNING
            while column < (counts[running].min() if running.any() else counts.max()):
                at = np.minimum(seen.start + column, seen.tokens.shape[1] - 1)
                tokens = seen.tokens[np.arange(len(at)), at]
                yield np.where(column < counts, tokens, self._run.pad_id)
                column += 1
        self.result = self._run.result()
        if len(failed := np.flatnonzero(seen.finish == FinishReason.NON_FINITE)):
            raise FloatingPointError(
                f"The logits of rows {failed.tolist()} were not finite, so those rows ended early. "
                "The stream's `result` holds what was generated."
            )

    def _reports(self) -> Iterator[Progress]:
        run = self._run
        # The first token should not wait for the loop to compile.
        seen = jax.tree.map(to_host, run.start())
        yield seen
        if seen.done:
            return
        steps, ahead, stage = 1, run.advance(1), run.stage
        while not seen.done:
            # The next steps are under way while these are read and handed out.
            began, current, its_stage = time.perf_counter(), ahead, stage
            ahead, stage = run.advance(steps), run.stage
            yield (seen := jax.tree.map(to_host, current))
            if seen.cramped and its_stage == run.stage:
                run.next_stage()
            # Every process of a mesh must make the same calls, so there no clock decides.
            if jax.process_count() == 1:
                affordable = int(steps * _INTERVAL / (time.perf_counter() - began))
                steps = max(1, min(affordable, steps + 1))
