"""Attention in the form that is differentiated, which never holds the whole matrix of scores.

A block of queries meets all the keys within its reach. The block is checkpointed, so a backward
pass keeps only the inputs and computes each block's scores again. It is all ordinary JAX with fixed
trip counts, so it also has forward, batched and higher derivatives.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn.kernels import reference
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.copies import in_one_buffer
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.kernels.partial_sums import bias_for_prompts, by_prompt

# Causal attention runs as this many loops, each over the keys up to its own last query. Four do
# five eighths of the arithmetic of one; more would save little, and each has to be compiled.
_CAUSAL_LOOPS = 4
_FEWEST_QUERIES = 32
_SCORE, _WEIGH = "bkrd,bksd->bkrs", "bkrs,bksd->bkrd"


class Plan(NamedTuple):
    """The most queries and scores in one block, and the dtype of the matmuls' operands."""

    most_queries: int
    most_scores: int
    operand: jnp.dtype

    @classmethod
    def of(cls, call: Call, target: Target) -> "Plan":
        if target.platform == "cpu":
            return cls(128, 1 << 23, call.score_dtype)
        has_no_bfloat16 = target.is_before_ampere and call.operand_dtype == jnp.bfloat16
        return cls(1024, 1 << 25, call.score_dtype if has_no_bfloat16 else call.operand_dtype)


class _Loop(NamedTuple):
    """Consecutive blocks of queries, each of which reads this many consecutive keys."""

    first_block: int
    stop_block: int
    keys: int


def divides_into_blocks(call: Call) -> bool:
    """False if the call is empty, or is being exported for any length."""
    lengths = call.query.shape[1], call.capacity
    return all(isinstance(n, int) for n in lengths) and 0 not in (*call.query.shape, *lengths)


def attend(call: Call, plan: Plan | None = None) -> Float[Array, "batch time heads value_dim"]:
    call = in_one_buffer(call)
    # Any plan is right on any device, so the default device may choose it.
    plan = plan or Plan.of(call, Target.default())
    batch, time, heads, key_dim = call.query.shape
    size = _block_size(call, plan)
    blocks = -(-time // size)

    query, key, value = reference.decoded_arrays(call)
    query = jnp.pad(query, ((0, 0), (0, blocks * size - time), (0, 0), (0, 0)))
    # The heads of a group become rows of one matmul, so that each key is read once.
    query = query.reshape(batch, blocks, size, heads, key_dim).transpose(1, 0, 3, 2, 4)
    query = query.reshape(blocks, batch, call.kv_heads, -1, key_dim)
    key, value = key.swapaxes(1, 2), value.swapaxes(1, 2)
    prompts = _decoded_prompts(call)

    outputs = []
    for first, stop, keys in _loops(call, size, blocks):
        # A block may read a window of the keys, but none after the loop's last query.
        end = min(max(stop * size, keys), call.capacity)
        block = functools.partial(
            _block, call, plan, size, keys, prompts, key[:, :, :end], value[:, :, :end]
        )
        starts = jnp.arange(first, stop, dtype=jnp.int32) * size
        outputs.append(lax.map(jax.checkpoint(block), (starts, query[first:stop])))
    output = jnp.concatenate(outputs).reshape(blocks, batch, heads, size, -1)
    output = output.transpose(1, 0, 3, 2, 4).reshape(batch, blocks * size, heads, -1)[:, :time]
    return jnp.where(reference.real_queries(call), output, 0).astype(call.query.dtype)


def _decoded_prompts(call: Call) -> list[Float[Array, "prompts kv_heads slots dim"]]:
    """The keys and the values of any shared prompts in `score_dtype`, with zeros where stale."""
    if (prompts := call.prompts) is None:
        return []
    live = prompts.filled.reshape(len(prompts.key.data), -1, prompts.slots).any(1)[:, None, :, None]
    return [reference.decoded(x, live, call.score_dtype) for x in (prompts.key, prompts.value)]


def _is_triangular(call: Call) -> bool:
    """Whether it is known when compiling that query `t` sees no slot after slot `t`."""
    return call.uncached and call.ahead is None


def _block_size(call: Call, plan: Plan) -> int:
    batch, time, heads, _ = call.query.shape
    keys = (
        min(call.capacity, 2 * call.window)
        if _is_triangular(call) and call.window
        else call.most_keys
    )
    scores_per_query = (batch if isinstance(batch, int) else 1) * heads * keys
    size = plan.most_queries
    while size > _FEWEST_QUERIES and size * scores_per_query > plan.most_scores:
        size //= 2
    return min(size, time)


def _loops(call: Call, size: int, blocks: int) -> Iterator[_Loop]:
    if not _is_triangular(call):
        yield _Loop(0, blocks, call.capacity)
    elif call.window is not None and 2 * (call.window + size) <= call.capacity:
        yield _Loop(0, blocks, call.window + size)
    else:
        step = -(-blocks // _CAUSAL_LOOPS)
        for first in range(0, blocks, step):
            stop = min(first + step, blocks)
            yield _Loop(first, stop, min(stop * size, call.capacity))


def _block(
    call: Call,
    plan: Plan,
    size: int,
    keys: int,
    prompts: list[Float[Array, "prompts kv_heads prompt_slots dim"]],
    key: Float[Array, "batch kv_heads slots key_dim"],
    value: Float[Array, "batch kv_heads slots value_dim"],
    inputs: tuple[Int[Array, ""], Float[Array, "batch kv_heads rows key_dim"]],
) -> Float[Array, "batch kv_heads rows value_dim"]:
    """Attention of the `size` queries from `start` over the last `keys` keys that they may see."""
    start, query = inputs
    batch, heads = call.query.shape[0], call.query.shape[2]
    queries, slots = start + jnp.arange(size, dtype=jnp.int32), jnp.arange(keys, dtype=jnp.int32)
    if keys < key.shape[2]:
        first = jnp.clip(start + size - keys, 0, key.shape[2] - keys)
        key, value = (lax.dynamic_slice_in_dim(x, first, keys, axis=2) for x in (key, value))
        slots += first

    matmul = functools.partial(_matmul, plan.operand, call.precision)
    # Tied to `start`, or JAX moves a whole block of this constant out of the loop, into memory.
    hidden = start.astype(call.score_dtype) - jnp.inf

    def scores_from(products: Array, bias: Callable[[], Array], visible: Array) -> Array:
        scores = call.capped(products.reshape(batch, heads, size, -1) * call.scale)
        return jnp.where(visible, scores if call.bias is None else scores + bias(), hidden)

    bias = functools.partial(call.bias_at, queries, slots)
    scores = scores_from(matmul(_SCORE, query, key), bias, call.visible(queries, slots))
    if call.prompts is not None:
        bias = functools.partial(bias_for_prompts, call, queries)
        products = by_prompt(matmul, _SCORE, query, prompts[0])
        shared = scores_from(products, bias, call.prompts.filled[:, None, None])
        scores = jnp.concatenate([scores, shared], axis=-1)
    sinks = -jnp.inf if call.sinks is None else call.sinks.astype(scores.dtype)[None, :, None, None]
    weights = _softmax(scores, sinks).reshape(*query.shape[:-1], -1)
    if call.prompts is None:
        return matmul(_WEIGH, weights, value)
    own, shared = jnp.split(weights, [keys], axis=-1)
    return matmul(_WEIGH, own, value) + by_prompt(matmul, _WEIGH, shared, prompts[1])


@jax.custom_jvp
def _softmax(scores: Float[Array, "*rows keys"], sinks: Float[Array, "*#rows 1"]) -> Array:
    """The weights of the keys. They are all zero where every score is minus infinity."""
    peak = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    peak = jnp.maximum(peak, sinks)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sinks - peak)
    return weights * (1 / jnp.where(total == 0, 1, total))


@_softmax.defjvp
def _softmax_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    weights, (d_scores, d_sinks) = _softmax(*primals), tangents
    d_scores -= d_sinks  # Only differences from the sink count, and the sink's own is zero.
    return weights, weights * (d_scores - (weights * d_scores).sum(-1, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _matmul(operand: jnp.dtype, precision: Any, subscripts: str, a: Array, b: Array) -> Array:
    """A matmul of wide arrays, whose operands are rounded to `operand` in its derivatives too."""
    pair = a.astype(operand), b.astype(operand)
    return jnp.einsum(subscripts, *pair, precision=precision, preferred_element_type=a.dtype)


@_matmul.defjvp
def _matmul_tangent(
    operand: jnp.dtype, precision: Any, subscripts: str, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    def narrow(a: Array, b: Array) -> Array:
        pair = a.astype(operand), b.astype(operand)
        return jnp.einsum(subscripts, *pair, precision=precision).astype(a.dtype)

    (a, b), (d_a, d_b) = primals, tangents
    return _matmul(operand, precision, subscripts, a, b), narrow(d_a, b) + narrow(a, d_b)
