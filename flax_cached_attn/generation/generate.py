"""`generate` and `stream`: one set of arguments, and one compiled loop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn._checks import is_traced
from flax_cached_attn._sharding import under_automatic_axes
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.generation.result import Generation
from flax_cached_attn.generation.run import Run
from flax_cached_attn.generation.streaming import Stream
from flax_cached_attn.model import Method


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
    max_length: int | None = None,
    check_model: bool = True,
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
        eos_id: One id or several, which end any row.
        pad_id: Fills `tokens` after a row's end.
        method: The model's method to call, as for `apply`.
        model_kwargs: Keyword arguments for it.
        row_kwargs: Keyword arguments with one row per prompt, which are forked with their rows.
        cache: A cache that the prompts continue. It is copied, and stays usable.
        return_cache: Whether to return a cache that holds every returned token.
        num_samples: Rows for each prompt, from one prefill; a prompt's rows are adjacent.
        prefix_cache: Reuses, and stores, the keys of token prefixes.
        draft: Decodes speculatively. The result's distribution does not change.
        max_length: The capacity of the cache, which then never grows. It overrides the layers'
            field. A request that cannot fit raises; under `jit`, a row that overflows is flagged.
        check_model: Whether to check, the first time that this model is met, that its logits do
            not depend on how its input is split into calls.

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
    run.start()
    if run.needs_loop:
        run.run_to_the_end()
    return run.result()


def stream(model: nn.Module, variables: Mapping[str, Any], *args: Any, **options: Any) -> Stream:
    """Takes the arguments of `generate`, and yields its tokens as they come.

    Arguments are checked at once; work begins with the first `next`.

    Returns:
        An iterator over NumPy arrays, `[batch]`, with `pad_id` for a row that has ended. Once it
        is exhausted or `close`d, its `result` is the `Generation`.
    """
    arguments = inspect.signature(generate).bind(model, variables, *args, **options)
    arguments.apply_defaults()
    if is_traced(arguments.arguments):
        raise TypeError("`stream` hands tokens to the host; under `jit`, use `generate`.")
    return Stream(Run(**arguments.arguments))
