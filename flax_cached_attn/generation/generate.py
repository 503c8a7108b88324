"""`generate` and `stream`: one set of arguments, and one driver."""

from typing import Any, Unpack, overload

from flax_cached_attn.core.checks import count, is_traced
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.result import Generation
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.bulk import generate_in_rows
from flax_cached_attn.generation.driver import Driver
from flax_cached_attn.generation.options import GenerateOptions, Integers, TokenIds, with_options
from flax_cached_attn.generation.streaming import Stream
from flax_cached_attn.model.protocol import Variables


@overload
def generate(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[GenerateOptions],
) -> Generation: ...
@overload
def generate(
    model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Unpack[GenerateOptions]
) -> Generation: ...
@with_options  # type: ignore[misc]
def generate(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[GenerateOptions],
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
    return with_batch(_generate, model, variables, prompts, max_new_tokens, options)


def _generate(batch: Batch) -> Generation:
    max_rows = batch.options["max_rows"]
    if max_rows is not None and count("max_rows", max_rows) < len(batch.parents):
        return generate_in_rows(batch)
    driver = Driver(batch)
    driver.start()
    for _ in driver.decode(Pace()):
        pass
    return driver.result()


@overload
def stream(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[GenerateOptions],
) -> Stream: ...
@overload
def stream(
    model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Unpack[GenerateOptions]
) -> Stream: ...
@with_options  # type: ignore[misc]
def stream(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[GenerateOptions],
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
    if options["max_rows"] is not None:
        raise ValueError("`stream` has no `max_rows`. An `Engine` reports each request's tokens.")

    def begin(batch: Batch) -> Stream:
        if is_traced(batch.runner, batch.prompts, batch.sampler, batch.options):
            raise _under_jit()
        return Stream(Driver(batch))

    if is_traced(variables, prompts):
        raise _under_jit()
    return with_batch(begin, model, variables, prompts, max_new_tokens, options)


def _under_jit() -> TypeError:
    return TypeError("`stream` hands tokens to the host; under `jit`, use `generate`.")
