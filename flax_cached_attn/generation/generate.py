"""`generate` and `stream`: one set of arguments, and one compiled loop."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn._checks import is_traced, to_host
from flax_cached_attn._sharding import under_automatic_axes
from flax_cached_attn.cache.allocation import Method
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.generation.result import FinishReason, Generation
from flax_cached_attn.generation.run import Run
from flax_cached_attn.generation.state import RUNNING


def generate(
    model: nn.Module,
    variables: Mapping[str, Any],
    prompts: Sequence[Sequence[int]] | Int[Array, "batch time"] | np.ndarray,
    max_new_tokens: int,
    *,
    prompt_lengths: Any = None,
    attention_mask: Any = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    repetition_penalty: Any = None,
    key: Any = None,
    processors: Sequence[Callable[..., Array]] = (),
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    method: Method = None,
    model_kwargs: Mapping[str, Any] | None = None,
    row_kwargs: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
    return_cache: bool = False,
    num_samples: int = 1,
    prefix_cache: PrefixCache | None = None,
    draft: Draft | PromptLookup | None = None,
) -> Generation:
    """Continues each prompt, in a loop on the device that stops when every row has ended.

    It is greedy unless a sampling option is given. With array prompts it works inside `jit` and
    `grad`; no gradient flows through it.

    Args:
        model: Maps `[batch, time]` ids to `[batch, time, vocab]` logits, through this package's
            layers with `decode=True`.
        variables: Its variables.
        prompts: Non-empty lists of ids, or an array. Padding is never guessed from an id.
        max_new_tokens: The most tokens to add to a row.
        prompt_lengths: Real tokens in each row of a right-padded array.
        attention_mask: Or 1 at each real token of an array padded on either side.
        temperature: 0 is greedy. Like the next four, a scalar or one value per row.
        top_k: Keeps the `k` likeliest tokens; 0 keeps all.
        top_p: Keeps the likeliest tokens until their mass reaches it.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
        repetition_penalty: Divides positive and multiplies negative logits of the row's tokens.
        key: A JAX key, which sampling needs.
        processors: Pure functions of `(logits, tokens, lengths)`, or of the first one or two,
            that return logits. They run after the penalty and before the temperature.
        eos_id: One id or several that end a row.
        pad_id: Fills `tokens` after a row's end.
        method: The model's method to call, as for `apply`.
        model_kwargs: Keyword arguments for it.
        row_kwargs: Keyword arguments with one row per prompt, which are forked with their rows.
        cache: A cache that the prompts continue. It is copied, and stays usable.
        return_cache: Whether to return a cache that holds every returned token.
        num_samples: Rows for each prompt, from one prefill; a prompt's rows are adjacent.
        prefix_cache: Reuses, and stores, the keys of token prefixes.
        draft: Decodes speculatively. The result's distribution does not change.

    Example:
        >>> import jax, jax.numpy as jnp, flax.linen as nn, flax_cached_attn as fca
        >>> attention = fca.SelfAttention(2, decode=True, rope=fca.Rotary())
        >>> model = nn.Sequential([nn.Embed(50, 16), attention, nn.Dense(50)])
        >>> variables = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
        >>> fca.generate(model, variables, [[5, 0, 6], [7]], max_new_tokens=4).tokens.shape
        (2, 4)
    """
    return under_automatic_axes(_to_the_end, dict(locals()))


def _to_the_end(arguments: dict[str, Any]) -> Generation:
    run = Run(**arguments)
    progress = run.start()
    while True:
        if not run.has_next_stage or is_traced(progress) or not progress.done:
            progress = run.advance()
        # Only a further stage is worth waiting for the device.
        if not run.has_next_stage or (not is_traced(progress) and progress.done):
            return run.result()
        run.next_stage()


class Stream(Iterator[Int[np.ndarray, " batch"]]):
    """What `stream` returns: an iterator over one token per row, `pad_id` once a row has ended.

    Attributes:
        result: The `Generation`, once the iterator is exhausted or closed; `None` before.
    """

    def __init__(self, run: Run) -> None:
        self.result: Generation | None = None
        self._run, self._started = run, False
        self._columns = self._produce()

    def __next__(self) -> Int[np.ndarray, " batch"]:
        return next(self._columns)

    def close(self) -> None:
        """Stops early. Rows that were still running end with `LENGTH`, a few tokens further on."""
        self._columns.close()
        if self._started and self.result is None:
            self.result = self._run.result(cut_short=True)

    def _produce(self) -> Any:
        run, column = self._run, 0
        ahead, stage = run.start(), run.stage
        self._started = True
        while self.result is None:
            # The next step is under way while this one is read and handed out. Not so the first,
            # whose token should not wait for the loop to compile.
            current, its_stage = ahead, stage
            if column:
                ahead, stage = run.advance(steps=1), run.stage
            seen = jax.tree.map(to_host, current)
            counts, running = seen.total - seen.start, seen.finish == RUNNING
            was_first = column == 0
            while column < (counts[running].min() if running.any() else counts.max()):
                at = np.minimum(seen.start + column, seen.tokens.shape[1] - 1)
                yield np.where(column < counts, seen.tokens[np.arange(len(at)), at], run.pad_id)
                column += 1
            if seen.done:
                self.result = run.result()
            elif seen.cramped and its_stage == run.stage:
                run.next_stage()
            if was_first and not seen.done:
                ahead, stage = run.advance(steps=1), run.stage
        if len(failed := np.flatnonzero(seen.finish == FinishReason.NON_FINITE)):
            raise FloatingPointError(
                f"The logits of rows {failed.tolist()} were not finite, so those rows ended early. "
                "The stream's `result` holds what was generated."
            )


def stream(model: nn.Module, variables: Mapping[str, Any], *args: Any, **options: Any) -> Stream:
    """Takes the arguments of `generate`, and yields its tokens as they come.

    Arguments are checked at once; work begins with the first `next`.
    """
    arguments = inspect.signature(generate).bind(model, variables, *args, **options)
    arguments.apply_defaults()
    if is_traced(arguments.arguments):
        raise TypeError("`stream` hands tokens to the host; under `jit`, use `generate`.")
    return Stream(Run(**arguments.arguments))
