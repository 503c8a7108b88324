"""Feeds prompts to a model, a chunk at a time, and makes the caches that this needs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn._checks import is_traced
from flax_cached_attn._sharding import Split
from flax_cached_attn.cache import allocation
from flax_cached_attn.cache.entry import Cache, map_entries
from flax_cached_attn.cache.operations import cache_lengths, resize_cache, select_rows
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.runner import Layout, Runner
from flax_cached_attn.generation.sizes import Sizes
from flax_cached_attn.generation.state import window


def prefill(
    runner: Runner, layout: Layout, sizes: Sizes, prompts: Prompts, cache: Cache, reused: Any
) -> tuple[Any, Float[Array, "batch vocab"]]:
    """Feeds each prompt from its token `reused` on, using up `cache`. Returns the last logits."""
    longest = (
        prompts.longest if is_traced(prompts.lengths) else int((prompts.lengths - reused).max())
    )
    tokens = prompts.padded(sizes.prefill_width)
    feed = functools.partial(_prefill, runner, cache, tokens, prompts.lengths, reused)
    chunk = sizes.chunk(longest)
    try:
        return feed(chunk, layout.vocabulary)
    except (AssertionError, IndexError, TypeError, ValueError):
        if chunk <= longest:
            raise
    # The model has a block size of which it told us nothing, and padding went past it.
    return feed(longest, layout.vocabulary)


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=1)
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

    unknown = jnp.full((len(tokens), vocabulary), jnp.nan, jnp.float32)
    cache, _, logits = lax.while_loop(lambda c: (c[1] < lengths).any(), feed, (cache, fed, unknown))
    # Traced ids could not be checked up front.
    valid = ((tokens >= 0) & (tokens < vocabulary)).all(-1, keepdims=True)
    return cache, jnp.where(valid, logits, jnp.nan)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_cache(layout: Layout, capacity: int, split: Split | None) -> Any:
    def sized(path: str, entry: Any) -> Any:
        def resize(leaf: Any) -> Any:
            axis = entry.index.ndim
            shape = (*leaf.shape[:axis], capacity, *leaf.shape[axis + 1 :])
            return jax.ShapeDtypeStruct(shape, leaf.dtype)

        return entry.map_slots(resize) if entry.kind == "linear" else entry

    return allocation.zeros(map_entries(sized, layout.shapes), split)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def copy_cache(cache: Cache, capacity: int, split: Split | None, copies: int = 1) -> Any:
    """A new cache with this capacity, and with each row `copies` times."""
    if copies > 1:
        rows = jnp.arange(len(cache_lengths(cache)) * copies) // copies
        cache = select_rows(cache, rows)
    return allocation.placed(jax.tree.map(jnp.copy, resize_cache(cache, capacity)), split)
