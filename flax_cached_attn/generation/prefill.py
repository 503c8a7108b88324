"""Feeds prompts to a model, a chunk at a time, and makes the caches that this needs."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flax_cached_attn._checks import is_traced
from flax_cached_attn._sharding import Split, keeping_layout, while_loop
from flax_cached_attn.cache import allocation, stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.operations import resize_cache, select_rows
from flax_cached_attn.generation.pacing import Pace
from flax_cached_attn.generation.programs import program
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.runner import Layout, Runner
from flax_cached_attn.generation.sizes import Sizes
from flax_cached_attn.generation.state import window

Result = TypeVar("Result")

_ABOUT_LENGTH = (
    r"(?<![a-z])(block|len|length|long(er)?|size|context"
    r"|exceeds?|positions?|max(imum)?|limit|most|many)(?![a-z])"
)


def prefill(
    runner: Runner, layout: Layout, sizes: Sizes, prompts: Prompts, cache: Cache, reused: Any
) -> tuple[Any, Float[Array, "batch vocab"]]:
    """Feeds each prompt from its token `reused` on, using up `cache`. Returns the last logits."""
    tokens, lengths = prompts.padded(sizes.prefill_width), prompts.lengths
    longest = prompts.longest if is_traced(lengths) else int((lengths - reused).max())

    def feed(chunk: int) -> tuple[Any, Array]:
        filled, fed, static = cache, reused, (chunk, layout.vocabulary)
        left, pace = -(-longest // chunk), Pace()
        if left > pace.steps and not is_traced(runner, cache, tokens, lengths):
            as_before, chunks = keeping_layout(cache), -(-(lengths - reused) // chunk)
            while left > pace.steps:
                # Every row keeps its last chunk for the last run, which gives the logits.
                left -= pace.steps
                until = (reused + np.maximum(chunks - left, 0) * chunk).astype(np.int32)
                filled, logits = _prefill(runner, filled, tokens, until, fed, *static)
                filled, fed = as_before(filled), until
                if is_traced(logits):
                    break
                pace.wait_for(logits)
        return _prefill(runner, filled, tokens, lengths, fed, *static)

    return with_a_chunk(feed, layout, sizes, len(tokens), longest)


def with_a_chunk(
    function: Callable[[int], Result], layout: Layout, sizes: Sizes, batch: int, longest: int
) -> Result:
    """Calls `function` with the width of chunk for a prefill of up to `longest` tokens a row.

    A model may have a block size of which it told us nothing. If it seems to refuse the padding,
    it is given the prompt's own length. Any other error is the model's own, and is not tried again.
    """
    chunk = sizes.chunk(longest, batch, 0 if layout.takes_logits_at else layout.vocabulary)
    if chunk <= longest:
        return function(chunk)
    if chunk in layout.refused_chunks:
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
    layout.refused_chunks.add(chunk)
    return result


@program(static=(5, 6), donate_argnums=1)
def _prefill(
    runner: Runner,
    cache: Cache,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    fed: Int[Array, " batch"],
    chunk: int,
    vocabulary: int,
) -> tuple[Any, Float[Array, "batch vocab"]]:
    def feed(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        cache, fed, logits = carry
        counts = jnp.minimum(lengths - fed, chunk)
        new, cache = runner.feed(cache, window(tokens, fed, chunk), counts)
        return cache, fed + counts, jnp.where((counts > 0)[:, None], new[:, 0], logits)

    # Under a caller's `shard_map`, this gives each shard of the prompts counters of its own.
    fed = fed + jnp.zeros_like(tokens[:, 0])
    unknown = jnp.full((len(tokens), vocabulary), jnp.nan, jnp.float32)
    cache, _, logits = while_loop(lambda c: (c[1] < lengths).any(), feed, (cache, fed, unknown))
    # Traced ids could not be checked up front.
    valid = ((tokens >= 0) & (tokens < vocabulary)).all(-1, keepdims=True)
    return cache, jnp.where(valid, logits, jnp.nan)


@program(static=(0, 1, 2), keep_unused=True)
def empty_cache(layout: Layout, capacity: int, split: Split | None, anchor: Any = None) -> Any:
    """`anchor` is from `Placement.anchor`, and chooses the device."""

    def sized(path: str, entry: Any) -> Any:
        def resize(leaf: Any) -> Any:
            axis = entry.index.ndim
            shape = (*leaf.shape[:axis], capacity, *leaf.shape[axis + 1 :])
            return jax.ShapeDtypeStruct(shape, leaf.dtype)

        return entry.map_slots(resize) if entry.resizable else entry

    return allocation.zeros(map_entries(sized, layout.held_shapes), split)


@program(static=(1, 2, 3), keep_unused=True)
def copy_cache(
    cache: Cache, capacity: int, split: Split | None, copies: int, anchor: Any = None
) -> Any:
    """A new cache with this capacity, and with each row `copies` times."""
    if copies > 1:
        rows = jnp.arange(next(iter(entries(cache).values())).batch[0] * copies) // copies
        cache = select_rows(cache, rows)
    return allocation.laid_out(jax.tree.map(jnp.copy, resize_cache(cache, capacity)), split)


@program(static=(1, 2))
def converted_cache(cache: Cache, capacity: int, split: Split | None) -> Any:
    """A stacked cache unstacked, or the other way round, with this capacity."""
    convert = stacks.restacked if stacks.is_unstacked(cache) else stacks.unstacked
    return allocation.laid_out(convert(resize_cache(cache, capacity)), split)
