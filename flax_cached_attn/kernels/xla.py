"""Attention in plain XLA operations, block by block with an online softmax.

On a CPU the loop over key blocks stops at the filled length, and a step on a cache that is mostly
full makes one pass instead. On an accelerator a loop whose trip count depends on data can cost a
trip to the host, so a short chunk always makes one masked pass with no control flow at all, and
generation lets the capacity grow with the filled length.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.core import min_dim
from jaxtyping import Array, Float, Int

from flax_cached_attn.kernels import joined_heads
from flax_cached_attn.kernels.backend import (
    BASIC,
    EVERY_PLATFORM,
    INT8,
    MASKS,
    SPANS,
    Attend,
    Backend,
)
from flax_cached_attn.kernels.call import SHORT_CHUNK, Call, Stored, is_at_most
from flax_cached_attn.kernels.copies import in_one_buffer, slots_on_a_cpu
from flax_cached_attn.kernels.lowering import Target, by_target
from flax_cached_attn.kernels.partial_sums import Sums, over_prompts
from flax_cached_attn.kernels.reference import real_queries

# How many scores a GPU holds at a time.
_MOST_SCORES = 1 << 25
# With more queries, over all heads, the spare arithmetic of joined heads costs a CPU too much.
_MOST_JOINED_ROWS = 64


class _Plan(NamedTuple):
    """How attention is divided and multiplied.

    Attributes:
        operand: The dtype of the matmuls' operands.
        slots: Cuts a block out of the cache.
        joins_heads: Whether to use the matmuls of `joined_heads`, or one for each KV head.
    """

    query_block: int
    key_block: int
    operand: jnp.dtype
    slots: Callable[[Array, Array, int], Array]
    joins_heads: bool = False


def attend(call: Call) -> Float[Array, "batch time heads value_dim"]:
    return by_target(_InXla(), call)


@dataclasses.dataclass(frozen=True)
class _InXla(Attend):
    def __call__(self, target: Target) -> Callable[[Call], Array]:
        return for_target(target)


def for_target(target: Target) -> Callable[[Call], Array]:
    # Joining the heads would undo a split of them over devices.
    if target.platform == "cpu":
        return functools.partial(attend_on_cpu, may_join_heads=not target.partitioned)
    if target.platform == "cuda" and not target.partitioned:
        return functools.partial(attend_on_gpu, target=target)
    return attend_on_accelerator


def attend_on_cpu(call: Call, may_join_heads: bool) -> Float[Array, "batch time heads value_dim"]:
    call = in_one_buffer(call)
    _, time, heads, _ = call.query.shape
    plan = _Plan(128, min_dim(128, call.capacity), call.score_dtype, slots_on_a_cpu)
    if not (may_join_heads and is_at_most(time * heads, _MOST_JOINED_ROWS)):
        return _blockwise(call, plan)
    plan = plan._replace(key_block=min_dim(256, call.capacity), joins_heads=True)
    if call.key.data.dtype != call.operand_dtype:  # XLA would convert the whole cache.
        return _blockwise(call, plan)
    in_one_pass = functools.partial(joined_heads.attend, target=Target("cpu"))
    if is_at_most(call.capacity, 2 * plan.key_block):
        return in_one_pass(call)
    # A block is copied before it is multiplied, which makes a slot about three times as dear.
    first, stop = _slots_in_reach(call, jnp.int32(0), time)
    in_blocks = functools.partial(_blockwise, plan=plan)
    return lax.cond(stop - first > call.capacity // 3, in_one_pass, in_blocks, call)


def attend_on_accelerator(call: Call) -> Float[Array, "batch time heads value_dim"]:
    call = in_one_buffer(call)
    is_short = is_at_most(call.query.shape[1], SHORT_CHUNK)
    key_block = call.capacity if is_short else min_dim(1024, call.capacity)
    slots = functools.partial(lax.dynamic_slice_in_dim, axis=1)
    return _blockwise(call, _Plan(512, key_block, call.operand_dtype, slots))


def attend_on_gpu(call: Call, target: Target) -> Float[Array, "batch time heads value_dim"]:
    call = in_one_buffer(call)
    batch, time, heads, _ = call.query.shape
    if is_at_most(time, SHORT_CHUNK):
        return joined_heads.attend(call, target)

    def slots(buffer: Array, start: Array, size: int) -> Array:
        # With its heads joined, the cache cannot be given the matmuls' layout, which is a copy.
        joined = buffer.reshape(*buffer.shape[:2], -1)
        block = lax.optimization_barrier(lax.dynamic_slice_in_dim(joined, start, size, axis=1))
        return block.reshape(batch, size, *buffer.shape[2:])

    queries, keys = 512, 1024
    while isinstance(batch, int) and keys > 128 and batch * heads * queries * keys > _MOST_SCORES:
        queries, keys = queries // 2, keys // 2
    return _blockwise(call, _Plan(queries, min_dim(keys, call.capacity), call.operand_dtype, slots))


def _blockwise(call: Call, plan: _Plan) -> Array:
    batch, time, heads, _ = call.query.shape
    # Queries of symbolic number are one block. The blocks of keys still bound the scores held.
    size = min(plan.query_block, time) if isinstance(time, int) else time
    one_block = functools.partial(_query_block, call, plan)
    if size == time:
        output = one_block(jnp.int32(0), call.query)
    else:
        starts = jnp.arange(0, time, size, dtype=jnp.int32)
        padded = jnp.pad(call.query, ((0, 0), (0, -time % size), (0, 0), (0, 0)))
        blocks = padded.reshape(batch, len(starts), size, heads, -1).swapaxes(0, 1)
        output = lax.map(lambda block: one_block(*block), (starts, blocks))
        output = output.swapaxes(0, 1).reshape(batch, len(starts) * size, heads, -1)[:, :time]
    return jnp.where(real_queries(call), output, 0).astype(call.query.dtype)


def _query_block(
    call: Call,
    plan: _Plan,
    start: Int[Array, ""],
    query: Float[Array, "batch size heads key_dim"],
) -> Float[Array, "batch size heads value_dim"]:
    (batch, size, heads, key_dim), key_block = query.shape, plan.key_block
    queries = start + jnp.arange(size, dtype=jnp.int32)
    # The heads of a group become rows of one matmul, so that each key is read once.
    query = query.swapaxes(1, 2).reshape(batch, call.kv_heads, -1, key_dim).astype(plan.operand)
    sums_of = functools.partial(_key_block, call, plan, query, queries)

    if key_block == call.capacity:
        sums = sums_of(jnp.int32(0))
    else:
        first, stop = _slots_in_reach(call, start, size)
        # Made from the inputs, so that they vary as the inputs do under a caller's `shard_map`.
        zeros = jnp.zeros_like(query, call.score_dtype, shape=(*query.shape[:-1], 1))
        empty = Sums(
            zeros + jnp.finfo(zeros.dtype).min, zeros, zeros.repeat(call.output_shape[-1], -1)
        )
        sums = lax.fori_loop(
            first // key_block,
            (stop + key_block - 1) // key_block,
            lambda block, sums: sums.merged(sums_of(block * key_block)),
            empty,
        )
    if call.prompts is not None:
        einsum = joined_heads.einsum_in(plan.operand, call)
        sums = sums.merged(over_prompts(call, einsum, query, queries))
    if call.sinks is not None:
        sinks = call.sinks.astype(call.score_dtype).repeat(size).reshape(1, call.kv_heads, -1, 1)
        sums = sums.merged(Sums(sinks, jnp.ones_like(sinks), jnp.zeros_like(sinks)))
    return sums.normalized().reshape(batch, heads, size, -1).swapaxes(1, 2)


def _slots_in_reach(
    call: Call, start: Int[Array, ""], size: int
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The range of slots that some row's queries `start` to `start + size` can see."""
    busy = call.lengths > start
    queries = start + jnp.arange(size, dtype=jnp.int32)[None]

    def of_queries(limits: Int[Array, "batch time"]) -> Array:
        return jnp.take(limits, queries[0], axis=1, mode="clip")

    last = start + size if call.ahead is None else (queries + of_queries(call.ahead)).max(1) + 1
    stop = jnp.where(busy, call.offsets + jnp.minimum(call.lengths, last), 0)
    if call.window is None and call.behind is None:
        return jnp.int32(0), jnp.minimum(stop.max(), call.capacity)
    oldest = start - (call.window or call.capacity) + 1
    if call.behind is not None:
        oldest = jnp.maximum(oldest, (queries - of_queries(call.behind)).min(1))
    first = jnp.where(stop > call.capacity, 0, call.offsets + oldest)
    first = jnp.where(busy, jnp.maximum(first, 0), call.capacity)
    return first.min(), jnp.minimum(stop.max(), call.capacity)


def _key_block(
    call: Call,
    plan: _Plan,
    query: Float[Array, "batch kv_heads rows key_dim"],
    queries: Int[Array, " queries"],
    first: Int[Array, ""],
) -> Sums:
    (batch, kv_heads, rows, _), size = query.shape, plan.key_block
    # The last block is moved back to fit; the slots that it then repeats are hidden.
    start = jnp.minimum(first, call.capacity - size)
    slots = start + jnp.arange(size, dtype=jnp.int32)
    visible = call.visible(queries, slots) & (slots >= first)[None, None, None]
    visible = jnp.broadcast_to(visible, (batch, call.query.shape[2], queries.size, size))
    visible = visible.reshape(batch, kv_heads, rows, size)
    live = (call.positions(slots) >= 0)[..., None, None]

    def block_of(stored: Stored) -> tuple[Array, Array | float]:
        data = plan.slots(stored.data, start, size) if size != call.capacity else stored.data
        if stored.scale is None:
            return data.astype(query.dtype), 1.0
        scale = lax.dynamic_slice_in_dim(stored.scale, start, size, axis=1)
        return data.astype(query.dtype), scale.swapaxes(1, 2)[:, :, None].astype(call.score_dtype)

    einsum = joined_heads.einsum_in(plan.operand, call)
    if plan.joins_heads:
        score = functools.partial(joined_heads.score, einsum)
        weigh = functools.partial(joined_heads.weigh, einsum)
    else:
        score = functools.partial(einsum, "bkrd,bskd->bkrs")
        weigh = functools.partial(einsum, "bkrs,bskd->bkrd")
    (key, key_scale), (value, value_scale) = block_of(call.key), block_of(call.value)
    scores = call.capped(score(query, key) * (key_scale * call.scale))
    if call.bias is not None:
        scores += call.bias_at(queries, slots).reshape(-1, *scores.shape[1:])
    # A zero weight does not cancel a NaN in a stale slot.
    value = jnp.where(live, value, 0)
    return Sums.of(scores, visible, value_scale, lambda weights: weigh(weights, value))


BACKEND = Backend(
    attend=attend,
    platforms=EVERY_PLATFORM,
    # `derivatives.attend` must serve these too, since it differentiates every call that this runs.
    features=BASIC | INT8 | MASKS | SPANS | {"softcap", "bias", "sinks", "unstored", "prompts"},
    follows_length_on=("cpu",),
)
