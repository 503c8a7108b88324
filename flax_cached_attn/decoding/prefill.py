"""Feeds prompts to a model a chunk at a time, and makes the caches that this needs."""

import re
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flax_cached_attn.cache import allocation, operations, stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.lockstep import Lockstep
from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.core.sharding import Split, keeping_layout, while_loop
from flax_cached_attn.decoding.columns import read_columns
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.model.programs import program

Result = TypeVar("Result")
Logits = Float[Array, "batch vocab"]
# Work that pauses between its runs on the device, and then returns a result.
Paused = Generator[None, None, Result]

_ABOUT_LENGTH = (
    r"(?<![a-z])(block|len|length|long(er)?|size|context"
    r"|exceeds?|positions?|max(imum)?|limit|most|many)(?![a-z])"
)


def finish(work: Paused[Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as stop:
            return stop.value


def feed_prompts(
    runner: Runner,
    info: ModelInfo,
    prompts: Prompts,
    cache: Cache,
    fed: Any,
    chunk: int,
    pace: Pace,
) -> Paused[tuple[Any, Logits]]:
    """Feeds each prompt from its token `fed` on, using up `cache`. Returns the last logits."""
    tokens, lengths, first = prompts.tokens, prompts.lengths, fed
    longest = prompts.longest if is_traced(lengths) else int((lengths - fed).max())
    left = -(-longest // chunk)
    if left > pace.steps and not is_traced(runner, cache, tokens, lengths):
        as_before, chunks = keeping_layout(cache), -(-(lengths - fed) // chunk)
        while left > pace.steps:
            # Every row keeps its last chunk for the last run, which gives the logits.
            left -= pace.steps
            until = (first + np.maximum(chunks - left, 0) * chunk).astype(np.int32)
            cache, logits = prefill(runner, cache, tokens, until, fed, chunk, info.vocabulary)
            cache, fed = as_before(cache), until
            if is_traced(logits):
                break
            pace.wait_for(logits)
            yield

    def last_run(chunk: int) -> tuple[Any, Logits]:
        return prefill(runner, cache, tokens, lengths, fed, chunk, info.vocabulary)

    return within_block_size(last_run, info, chunk, longest)


def within_block_size(
    function: Callable[[int], Result], info: ModelInfo, chunk: int, longest: int
) -> Result:
    """`function(chunk)`, for prompts of up to `longest` tokens.

    A model may have a block size of which it told us nothing. If it seems to refuse the padding,
    it is given the prompt's own length. Any other error is the model's own, and is not tried again.
    """
    if chunk <= longest:
        return function(chunk)
    if chunk in info.refused_chunks:
        return function(longest)
    try:
        return function(chunk)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        if str(error) and not re.search(rf"\b{chunk}\b|{_ABOUT_LENGTH}", str(error), re.IGNORECASE):
            error.add_note(
                f"The prompt was padded from {longest} to {chunk} tokens. If that is too many for "
                "the model, give its layers a `max_length` or its `Positions` a `limit`."
            )
            raise
    result = function(longest)
    info.refused_chunks.add(chunk)
    return result


@program(static=(5, 6), donate_argnums=1)
def prefill(
    runner: Runner,
    cache: Cache,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    fed: Int[Array, " batch"],
    chunk: int,
    vocabulary: int,
) -> tuple[Any, Logits]:
    """Feeds `tokens[fed:lengths]` of each row."""

    def feed(carry: tuple[Lockstep, Array, Array]) -> tuple[Lockstep, Array, Array]:
        held, fed, logits = carry
        counts, part = jnp.minimum(lengths - fed, chunk), read_columns(tokens, fed, chunk)
        new, held = runner.feed_in_lockstep(held, part, counts, in_prompt=fed)
        return held, fed + counts, jnp.where((counts > 0)[:, None], new[:, 0], logits)

    # Under a caller's `shard_map`, this gives each shard of the prompts counters of its own.
    fed = fed + jnp.zeros_like(tokens[:, 0])
    unknown = jnp.full((len(tokens), vocabulary), jnp.nan, jnp.float32)
    first = Lockstep.of(cache), fed, unknown
    if chunk >= tokens.shape[1]:  # For a loop, a GPU's host would wait instead of working ahead.
        held, _, logits = feed(first)
    else:
        held, _, logits = while_loop(lambda carry: (carry[1] < lengths).any(), feed, first)
    # Traced ids could not be checked up front.
    valid = ((tokens >= 0) & (tokens < vocabulary)).all(-1, keepdims=True)
    return held.cache, jnp.where(valid, logits, jnp.nan)


@program(static=(0, 1, 2), keep_unused=True)
def empty_cache(info: ModelInfo, capacity: int, split: Split | None, anchor: Any = None) -> Any:
    """`anchor` is from `Placement.anchor`, and chooses the device."""

    def sized(path: str, entry: Any) -> Any:
        def resize(leaf: Any) -> Any:
            axis = entry.index.ndim
            shape = (*leaf.shape[:axis], capacity, *leaf.shape[axis + 1 :])
            return jax.ShapeDtypeStruct(shape, leaf.dtype)

        return entry.map_slots(resize) if entry.resizable else entry

    return allocation.zeros(map_entries(sized, info.held_shapes), split)


@program(static=(1, 2, 3), keep_unused=True)
def copy_cache(
    cache: Cache, capacity: int, split: Split | None, copies: int, anchor: Any = None
) -> Any:
    """A new cache with this capacity, and with each row `copies` times."""
    if copies > 1:
        rows = jnp.arange(next(iter(entries(cache).values())).batch[0] * copies) // copies
        cache = operations.select_rows(cache, rows)
    resized = operations.resize_cache(cache, capacity)
    return allocation.laid_out(jax.tree.map(jnp.copy, resized), split)


@program(static=(1, 2))
def converted_cache(cache: Cache, capacity: int, split: Split | None) -> Any:
    """A stacked cache unstacked, or the other way round, with this capacity."""
    convert = stacks.restacked if stacks.is_unstacked(cache) else stacks.unstacked
    return allocation.laid_out(convert(operations.resize_cache(cache, capacity)), split)


@program(static=(3,))
def copy_rows(
    cache: Cache, rows: Int[Array, " n"], keep: Int[Array, " n"] | None, split: Split | None
) -> Any:
    """A cache of these rows, each with only its first `keep` tokens if that is given."""
    cache = operations.select_rows(cache, rows)
    if keep is not None:
        excess = jnp.where(keep > 0, operations.cache_lengths(cache) - keep, 0)
        cache = operations.reset(operations.rewind(cache, excess), keep == 0)
    return allocation.laid_out(cache, split)


@program(donate_argnums=0)
def put_rows(
    whole: tuple[Cache, Logits], rows: Int[Array, " n"], part: tuple[Cache, Logits]
) -> Any:
    """Rows past the last are dropped."""
    logits = whole[1].at[rows].set(part[1], mode="drop")
    return operations.insert_rows(whole[0], rows, part[0]), logits


@program(donate_argnums=0)
def with_prefixes(cache: Cache, prefix_lengths: Int[Array, " batch"]) -> Any:
    return operations.with_prefix_lengths(cache, prefix_lengths)
