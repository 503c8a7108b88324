"""Feeds prompts to a model, a chunk at a time."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.cache import allocation
from flax_cached_attn.cache.entry import Cache, by_rows
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.sharding import while_loop
from flax_cached_attn.decoding.chunked_gradients import scan_chunks
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.model.programs import program

_Carry = tuple[PackedCache, Array, Outputs]


@program(static=(5, 6), donate_argnums=1)
def prefill(
    runner: Runner,
    cache: PackedCache,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    fed: Int[Array, " batch"],
    chunk: int,
    info: ModelInfo,
) -> tuple[PackedCache, Outputs]:
    """Feeds `tokens[fed:lengths]` of each row. Returns the cache and each row's last outputs."""

    def feed(carry: _Carry) -> _Carry:
        cache, fed, last = carry
        counts, part = jnp.minimum(lengths - fed, chunk), read_columns(tokens, fed, chunk)
        new, cache = runner.feed_packed(cache, part, counts, in_prompt=fed)
        return cache, fed + counts, new.map(lambda x, old: by_rows(counts > 0, x[:, 0], old), last)

    # Under a caller's `shard_map`, this gives each shard of the prompts counters of its own.
    first = cache, fed + jnp.zeros_like(tokens[:, 0]), unknown_outputs(info, len(tokens))
    if chunk >= tokens.shape[1]:  # For a loop, a GPU's host would wait instead of working ahead.
        cache, _, last = feed(first)
    else:
        cache, _, last = while_loop(lambda carry: (carry[1] < lengths).any(), feed, first)
    return cache, with_valid_ids(last, tokens)


@program(static=(3, 4))
def short_prompts(
    runner: Runner,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    capacity: int,
    info: ModelInfo,
) -> tuple[PackedCache, Outputs]:
    """`prefill` in one pass, into a cache that it makes itself."""
    empty = allocation.zeros(info.cache_types(len(tokens), capacity), None)
    start = PackedCache.of_agreeing(empty), tokens, lengths, jnp.zeros_like(lengths)
    return prefill.__wrapped__(runner, *start, tokens.shape[1], info)  # type: ignore[attr-defined]


def in_chunks(
    runner: Runner,
    cache: Cache,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    chunk: int,
    last_only: bool = True,
) -> tuple[Cache, Outputs]:
    """Feeds whole prompts in a way that can be differentiated, which the loop above cannot.

    Returns the cache, and each row's last outputs or else those of all `width` columns.
    """
    batch, width = tokens.shape

    def feed(cache: Cache, start: Int[Array, ""]) -> tuple[Cache, Outputs]:
        fed = jnp.full_like(lengths, start)
        part, counts = read_columns(tokens, fed, chunk), jnp.clip(lengths - fed, 0, chunk)
        outputs, cache = runner.feed(cache, part, counts, last_only=last_only, in_prompt=fed)
        return cache, outputs

    if chunk >= width:
        cache, outputs = feed(cache, jnp.int32(0))
        return cache, outputs.map(lambda x: x[:, 0] if last_only else x[:, :width])
    cache, outputs = scan_chunks(feed, cache, jnp.arange(0, width, chunk, dtype=jnp.int32))
    if last_only:
        return cache, outputs.map(lambda x: x[(lengths - 1) // chunk, jnp.arange(batch), 0])
    return cache, outputs.map(
        lambda x: x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:])[:, :width]
    )


def unknown_outputs(info: ModelInfo, batch: int, xp: Any = jnp) -> Outputs:
    zeros = info.outputs.map(lambda x: xp.zeros((batch, *x.shape), x.dtype))
    if zeros.logits is None:
        return zeros.map(lambda x: xp.full_like(x, xp.nan) if _is_float(x) else x)
    return zeros._replace(logits=xp.full_like(zeros.logits, xp.nan))


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def with_valid_ids(last: Outputs, tokens: Int[Array, "batch width"]) -> Outputs:
    """NaN logits for a row with an id out of range. Traced ids could not be checked up front."""
    if last.logits is None:
        return last
    valid = ((tokens >= 0) & (tokens < last.logits.shape[-1])).all(-1, keepdims=True)
    return last._replace(logits=jnp.where(valid, last.logits, jnp.nan))
