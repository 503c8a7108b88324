"""`generate` and `stream`: one batch on `Rows` of its own."""

import inspect
import itertools
from collections.abc import Generator, Iterator
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.core.checks import count
from flax_cached_attn.decoding.result import FinishReason, Generation
from flax_cached_attn.decoding.state import RUNNING
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.bulk import generate_in_rows
from flax_cached_attn.generation.options import GenerateOptions, TokenIds, with_options
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.rows import Rows
from flax_cached_attn.model.protocol import Variables
from flax_cached_attn.sampling.options import Integers

# A visit to the host costs a fast model a good part of a step, so one visit covers as many steps
# as take about this many seconds, which a reader does not notice.
_INTERVAL = 0.05


@overload
def generate(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Generation: ...
@overload
def generate(
    model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Any
) -> Generation: ...
@with_options(GenerateOptions)  # type: ignore[misc]
def generate(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Generation:
    """Continues each prompt, in a loop on the device that stops when every row has ended.

    It is greedy unless a sampling option is given. With array prompts it works inside `jit` and
    `grad`; no gradient flows through it.

    Args:
        model: A linen or NNX module that maps `[batch, time]` ids to `[batch, time, vocab]`
            logits, through this package's layers.
        variables: A linen model's variables. Leave it out for an NNX model.
        prompts: Non-empty lists of ids, or an array. Padding is never guessed from an id.
        max_new_tokens: The most tokens to add to a row: one number, or one for each prompt.

    Example:
        >>> import jax, jax.numpy as jnp, flax.linen as nn, flax_cached_attn as fca
        >>> attention = fca.SelfAttention(2, decode=True, rope=fca.Rotary())
        >>> model = nn.Sequential([nn.Embed(50, 16), attention, nn.Dense(50)])
        >>> variables = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
        >>> fca.generate(model, variables, [[5, 0, 6], [7]], max_new_tokens=4).tokens.shape
        (2, 4)
    """
    given = GenerateOptions(**options)
    return with_batch(_generate, model, variables, prompts, max_new_tokens, given)


def _generate(batch: Batch) -> Generation:
    max_rows = batch.options.max_rows
    if max_rows is not None and count("max_rows", max_rows) < len(batch):
        return generate_in_rows(batch, max_rows)
    rows = Rows(batch)
    rows.start(batch)
    for _ in rows.slices(SliceSizer.for_model(rows.target.info)):
        pass
    return rows.result(batch)


class Stream(Iterator[Int[np.ndarray, " batch"]]):
    """What `stream` returns.

    Attributes:
        result: The `Generation`, once the iterator is exhausted or closed; `None` before.
    """

    def __init__(self, batch: Batch) -> None:
        self.result: Generation | None = None
        self._batch, self._rows, self._sizer = batch, Rows(batch), SliceSizer(_INTERVAL, 1, 2)
        self._columns = self._produce()

    def __next__(self) -> Int[np.ndarray, " batch"]:
        return next(self._columns)

    def close(self) -> None:
        """Stops early. Rows that were still running end with `LENGTH`, a few tokens further on."""
        # One that has not begun, or was ended by an exception, has no state to conclude.
        under_way = inspect.getgeneratorstate(self._columns) == inspect.GEN_SUSPENDED
        self._columns.close()
        if under_way:
            self.result = self._rows.result(self._batch, cut_short=True)

    def _produce(self) -> Generator[np.ndarray, None, None]:
        batch, rows, column = self._batch, self._rows, 0
        rows.start(batch)
        self._sizer.restart()
        # The first token does not wait for the loop to compile.
        for state in itertools.chain([rows.state], rows.slices(self._sizer)):
            seen = jax.tree.map(lambda leaf: leaf[: len(batch)], rows.read(state))
            rows.check_answers(batch, seen)
            counts, running = seen.total - seen.start, seen.finish == RUNNING
            while column < (counts[running].min() if running.any() else counts.max()):
                at = np.minimum(seen.start + column, seen.tokens.shape[1] - 1)
                tokens = seen.tokens[np.arange(len(at)), at]
                yield np.where(column < counts, tokens, np.asarray(batch.sampler.pad_id))
                column += 1
        self.result = rows.result(batch)
        if len(failed := np.flatnonzero(seen.finish == FinishReason.NON_FINITE)):
            raise FloatingPointError(
                f"The logits of rows {failed.tolist()} were not finite, so those rows ended early. "
                "The stream's `result` holds what was generated."
            )


@overload
def stream(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Stream: ...
@overload
def stream(model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Any) -> Stream: ...
@with_options(GenerateOptions)  # type: ignore[misc]
def stream(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Stream:
    """Yields the tokens of `generate` as they come. Work begins with the first `next`.

    The stream is an iterator over NumPy arrays, `[batch]`, with `pad_id` for a row that has ended.
    Once it is exhausted or `close`d, its `result` is the `Generation`.

    Args:
        model: A linen or NNX module, as for `generate`.
        variables: A linen model's variables. Leave it out for an NNX model.
        prompts: Non-empty lists of ids, or an array.
        max_new_tokens: The most tokens to add to a row: one number, or one for each prompt.
    """
    if (given := GenerateOptions(**options)).max_rows is not None:
        raise ValueError("`stream` has no `max_rows`. An `Engine` reports each request's tokens.")
    name = "`stream`, unlike `generate`,"
    return with_batch(Stream, model, variables, prompts, max_new_tokens, given, on_host=name)
