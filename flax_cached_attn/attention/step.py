"""One pass of attention as a pure function: rotate, append to the cache, attend."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache import counters, storage
from flax_cached_attn.cache.entry import Linear, Ring
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What is fixed when compiling."""

    rope: Rotary | None
    window: int | None
    scale: float
    softcap: float | None
    precision: Any
    backend: str
    split: Split | None
    mask_is_over_new_tokens: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """One call's arrays. The mask has its heads third, like the rest, to be split like them.

    Attributes:
        positions: For the rotary embedding, in place of the tokens' positions in their rows.
        prefix_lengths: How many of this call's first tokens all see one another.
    """

    query: Float[Array, "*batch time heads key_dim"]
    key: Float[Array, "*batch time kv_heads key_dim"]
    value: Float[Array, "*batch time kv_heads value_dim"]
    lengths: Any
    mask: Bool[Array, "*batch time #heads keys"] | None
    positions: Int[Array, "*batch time"] | None = None
    segment_ids: Int[Array, "*batch time"] | None = None
    prefix_lengths: Int[Array, "*batch"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreTerms:
    """What joins the scores of every row alike, as the fields of `Call` with these names."""

    bias: Float[Array, "heads distances"] | None = None
    sinks: Float[Array, " heads"] | None = None


def step(
    options: StepOptions,
    entry: Linear | Ring | None,
    tokens: Tokens,
    terms: ScoreTerms,
    kernel: Callable[[Call], Array] | None = None,
) -> tuple[Float[Array, "*batch time heads value_dim"], Linear | Ring | None]:
    """Causal attention of `tokens`, after what `entry` holds if there is one.

    Args:
        options: What the layer's fields and the pass fix when compiling.
        entry: The layer's cache.
        tokens: The new tokens.
        terms: The bias and the sinks.
        kernel: Runs in place of the backend, outside any `jit` of ours, so it may call Flax.
    """
    batch = tokens.lengths.shape

    def reshaped(
        entry: Linear | Ring | None, old: tuple[int, ...], new: tuple[int, ...], rest: Any
    ) -> Any:
        def move(leaf: Array) -> Array:
            return leaf if old == new else leaf.reshape(new + leaf.shape[len(old) :])

        return jax.tree.map(move, rest), None if entry is None else entry.map_rows(move)

    rows = (math.prod(batch),)
    tokens, entry = reshaped(entry, batch, rows, tokens)
    if kernel is None:
        output, entry = _compiled(options, entry, tokens, terms)
    else:
        output, entry = _step(options, kernel, entry, tokens, terms)
    return reshaped(entry, rows, batch, output)


# The layers of a model mostly look alike, and `jit` lets them share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _compiled(
    options: StepOptions, entry: Linear | Ring | None, tokens: Tokens, terms: ScoreTerms
) -> Any:
    kernel = functools.partial(dispatch.attend, backend=options.backend)
    local = functools.partial(_step, options, kernel)
    split = options.split or Split.of_keys(tokens.key)
    if split is None:
        return local(entry, tokens, terms)
    rows, _, kv_heads, _ = tokens.key.shape
    split = split.fitted(rows, kv_heads)

    def as_tokens(term: Array) -> Array:
        """`[heads, ...]` becomes `[batch, 1, heads, ...]`, to be split as the tokens are."""
        return jnp.broadcast_to(term, (rows, 1, *term.shape))

    def share(entry: Linear | Ring | None, tokens: Tokens, terms: ScoreTerms) -> Any:
        return local(entry, tokens, jax.tree.map(lambda term: term[0, 0], terms), split.heads)

    return split.run(share, (tokens.query, entry), entry, tokens, jax.tree.map(as_tokens, terms))


def _step(
    options: StepOptions,
    kernel: Callable[[Call], Array],
    entry: Linear | Ring | None,
    tokens: Tokens,
    terms: ScoreTerms,
    head_axes: tuple[str, ...] = (),
) -> tuple[Array, Linear | Ring | None]:
    """One device's share of `step`, where heads are split over the mesh axes `head_axes`."""
    query, key, time = tokens.query, tokens.key, tokens.query.shape[1]
    steps = jnp.arange(time, dtype=jnp.int32)[None]
    offsets = jnp.zeros_like(tokens.lengths) if entry is None else entry.index
    if options.rope is not None:
        positions = offsets[:, None] + steps if tokens.positions is None else tokens.positions
        query, key = (options.rope(x, positions) for x in (query, key))

    if entry is None:
        after, valid = None, (tokens.lengths >= 0) & (tokens.lengths <= time)
        lengths = jnp.where(valid, tokens.lengths, 0)
        keys, values = map(Stored, storage.with_finite_values(key, tokens.value))
    else:
        dtype, old_keys, old_values = entry.key.data.dtype, entry.key, entry.value
        if (too_large := storage.out_of_range(key, tokens.value, dtype)) is not None:
            rows = (too_large & (steps < tokens.lengths[:, None])).any(-1)
            entry = counters.flag_out_of_range(entry, _on_any_device(rows, head_axes, entry.fault))
        key, value = storage.with_finite_values(key, tokens.value, dtype)
        after = counters.advance(entry, tokens.lengths, time)
        valid, lengths = after.fault == 0, after.index - entry.index
        append = functools.partial(storage.append, entry, lengths=lengths, backend=options.backend)
        kept_keys, keys, offsets = append(old_keys, key)
        kept_values, values, _ = append(old_values, value)
        after = after.replace(key=kept_keys, value=kept_values)

    groups = Groups(tokens.prefix_lengths, None, tokens.segment_ids)
    ahead, behind = groups.spans(offsets, time, None)
    output = kernel(
        Call(
            query=query,
            key=keys,
            value=values,
            offsets=offsets,
            lengths=lengths,
            mask=None if tokens.mask is None else tokens.mask.swapaxes(1, 2),
            bias=terms.bias,
            sinks=terms.sinks,
            ahead=ahead,
            behind=behind,
            mask_is_over_new_tokens=options.mask_is_over_new_tokens,
            window=options.window,
            scale=options.scale,
            softcap=options.softcap,
            precision=options.precision,
            uncached=entry is None,
        )
    )
    padding = (steps >= tokens.lengths[:, None]) & (tokens.lengths >= 0)[:, None]
    return jnp.where((valid[:, None] | padding)[..., None, None], output, jnp.nan), after


def _on_any_device(
    flags: Bool[Array, " batch"], head_axes: tuple[str, ...], counter: Int[Array, " batch"]
) -> Bool[Array, " batch"]:
    """Joins the flags of the devices that share a counter, in our `shard_map` or a caller's."""
    flags_vary, counter_varies = (jax.typeof(x).mat.varying for x in (flags, counter))
    axes = (*head_axes, *sorted(flags_vary - counter_varies))
    return jax.lax.pmax(flags.astype(jnp.int32), axes) > 0 if axes else flags
