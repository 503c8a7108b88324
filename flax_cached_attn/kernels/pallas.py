"""A flash attention kernel for TPUs, which neither fetches nor multiplies blocks out of reach.

A block of the cache is read as one matrix whose rows are (slot, KV head) pairs, since that is how
it lies in memory. Every query head meets every row, and a mask keeps its own KV head's. A decode
step is bound by memory, so the spare arithmetic costs less than a transposition would. A long chunk
is not: its heads are first made rows of the batch.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from flax_cached_attn.kernels.backend import BASIC, INT8, Backend
from flax_cached_attn.kernels.call import Call

# The scores of one block, in float32, must fit a core's vector memory several times over.
_ROWS, _COLUMNS, _LANES = 256, 1024, 128
_LOWEST = float(np.finfo(np.float32).min)


def _check_arrays(call: Call) -> str | None:
    dtypes = {str(x.dtype) for x in (call.query, call.key.data, call.value.data)}
    if others := dtypes - {"float32", "bfloat16", "int8"}:
        return f"it takes float32, bfloat16 and int8, not {', '.join(sorted(others))}"
    return None


def attend(call: Call) -> Float[Array, "batch time heads value_dim"]:
    batch, time, heads, _ = call.query.shape
    kv_heads = call.kv_heads
    if kv_heads == 1 or (time * heads <= _ROWS and kv_heads <= 32):
        return _flash(call)

    def by_head(x: Array) -> Array:
        x = x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:]).swapaxes(1, 2)
        return x.reshape(batch * kv_heads, *x.shape[2:])

    query, key, value = jax.tree.map(by_head, (call.query, call.key, call.value))
    offsets, lengths = (x.repeat(kv_heads) for x in (call.offsets, call.lengths))
    changes = {"query": query, "key": key, "value": value, "offsets": offsets, "lengths": lengths}
    output = _flash(dataclasses.replace(call, **changes))
    return output.reshape(batch, kv_heads, time, -1).swapaxes(1, 2).reshape(call.output_shape)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Blocks of `tokens` queries and of `slots` keys."""

    tokens: int
    slots: int
    capacity: int
    window: int | None

    def reach(self, offset: Array, length: Array, block: Array) -> tuple[Array, Array]:
        """The first and last block of keys that a block of a row's queries can see."""
        stop = offset + jnp.minimum(length, (block + 1) * self.tokens)
        first = jnp.zeros_like(stop)
        if self.window is not None:
            oldest = jnp.maximum(offset + block * self.tokens - self.window + 1, 0)
            first = jnp.where(stop > self.capacity, first, oldest)
        last = jnp.where(length > block * self.tokens, jnp.clip(stop, 1, self.capacity) - 1, 0)
        size = jnp.int32(self.slots)
        return lax.div(jnp.minimum(first, last), size), lax.div(last, size)


def _flash(call: Call) -> Array:
    batch, time, heads, key_dim = call.query.shape
    kv_heads, capacity, value_dim = call.kv_heads, call.capacity, call.output_shape[-1]
    tiling = _Tiling(
        tokens=min(time, max(_ROWS // heads // 16, 1) * 16),
        slots=min(capacity, max(_COLUMNS // kv_heads // _LANES, 1) * _LANES),
        capacity=capacity,
        window=call.window,
    )
    rows, columns = tiling.tokens * heads, tiling.slots * kv_heads

    def key_block(b: Array, i: Array, j: Array, offsets: Any, lengths: Any) -> Array:
        # Naming the block that is already there fetches nothing.
        return jnp.clip(j, *tiling.reach(offsets[b], lengths[b], i))

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, rows, width), lambda b, i, *_: (b, i, 0))

    def of_cache(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, columns, width), lambda b, *at: (b, key_block(b, *at), 0))

    # What each row and column of a block stands for; a TPU cannot divide vectors of integers.
    row, column = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
    labels = [
        (row // heads)[:, None],
        (row % heads // (heads // kv_heads))[:, None],
        (column // kv_heads)[None],
        (column % kv_heads)[None],
        (column // kv_heads)[:, None],
    ]
    scales = [s.scale.reshape(batch, 1, -1) for s in (call.key, call.value) if s.scale is not None]
    scale_spec = pl.BlockSpec((None, 1, columns), lambda b, *at: (b, 0, key_block(b, *at)))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, pl.cdiv(time, tiling.tokens), pl.cdiv(capacity, tiling.slots)),
        in_specs=[
            of_queries(key_dim),
            of_cache(key_dim),
            of_cache(value_dim),
            [pl.BlockSpec(label.shape, lambda *_: (0, 0)) for label in labels],
            [scale_spec] * len(scales),
        ],
        out_specs=of_queries(value_dim),
        scratch_shapes=[pltpu.VMEM((rows, width), jnp.float32) for width in (1, 1, value_dim)],
    )
    matrices = (
        x.reshape(batch, -1, x.shape[-1]) for x in (call.query, call.key.data, call.value.data)
    )
    output = pl.pallas_call(
        functools.partial(_kernel, tiling, call.scale, call.softcap),
        jax.ShapeDtypeStruct((batch, time * heads, value_dim), call.query.dtype),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
    )(call.offsets, call.lengths, *matrices, labels, scales)
    return output.reshape(call.output_shape)


def _kernel(tiling: _Tiling, scale: float, softcap: float | None, *refs: Any) -> None:
    offsets, lengths, query, key, value, labels, scales, output, peak, weight, total = refs
    b, i, j = (pl.program_id(axis) for axis in range(3))
    offset, length = offsets[b], lengths[b]
    first, last = tiling.reach(offset, length, i)

    def positions(slots: Array) -> Array:
        """As `Call.positions`, with a scalar division only."""
        slots, newest = slots + j * tiling.slots, offset + length - 1
        held, oldest = slots, 0
        if tiling.window is not None:
            ahead = slots - lax.rem(newest, jnp.int32(tiling.capacity))
            held = newest + jnp.where(ahead > 0, ahead - tiling.capacity, ahead)
            oldest = offset - tiling.window + 1
        return jnp.where((slots < tiling.capacity) & (held <= newest) & (held >= oldest), held, -1)

    @pl.when(j == 0)
    def _begin() -> None:
        peak[...] = jnp.full_like(peak, _LOWEST)
        weight[...] = jnp.zeros_like(weight)
        total[...] = jnp.zeros_like(total)

    @pl.when((first <= j) & (j <= last) & (length > i * tiling.tokens))
    def _add_block() -> None:
        row_token, row_head, column_slot, column_head, value_slot = (ref[...] for ref in labels)
        narrow = query.dtype == jnp.bfloat16 and key.dtype != jnp.float32
        operand = jnp.bfloat16 if narrow else jnp.float32
        matmul = functools.partial(
            lax.dot_general,
            preferred_element_type=jnp.float32,
            precision=lax.Precision.DEFAULT if narrow else lax.Precision.HIGHEST,
        )
        pair = query[...].astype(operand), key[...].astype(operand)
        scores = matmul(*pair, (((1,), (1,)), ((), ()))) * scale
        if scales:
            scores *= scales[0][...]
        if softcap is not None:
            scores = softcap * jnp.tanh(scores / softcap)

        token, held = row_token + i * tiling.tokens, positions(column_slot)
        age = offset + token - held
        visible = (row_head == column_head) & (held >= 0) & (age >= 0) & (token < length)
        if tiling.window is not None:
            visible &= age < tiling.window
        scores = jnp.where(visible, scores, _LOWEST)

        highest = jnp.maximum(peak[...], scores.max(1, keepdims=True))
        shrink = jnp.exp(peak[...] - highest)
        weights = jnp.where(visible, jnp.exp(scores - highest), 0.0)
        peak[...] = highest
        weight[...] = shrink * weight[...] + weights.sum(1, keepdims=True)
        if scales:
            weights = jnp.where(visible, weights * scales[1][...], 0.0)
        # A zero weight does not cancel a NaN in a stale slot.
        values = jnp.where(positions(value_slot) >= 0, value[...].astype(jnp.float32), 0.0)
        pair = weights.astype(operand), values.astype(operand)
        total[...] = shrink * total[...] + matmul(*pair, (((1,), (0,)), ((), ())))

    @pl.when(j == pl.num_programs(2) - 1)
    def _end() -> None:
        output[...] = (total[...] / jnp.where(weight[...] == 0, 1.0, weight[...])).astype(
            output.dtype
        )


BACKEND = Backend(
    attend=attend,
    platforms=("accelerator",),
    features=BASIC | INT8 | {"softcap"},
    follows_length_on=("accelerator",),
    check_arrays=_check_arrays,
    compiles_anywhere=True,
)
