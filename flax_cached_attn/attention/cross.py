"""Cross-attention over keys and values that are projected once for a row, and kept."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.layer_cache import LayerCache
from flax_cached_attn.attention.options import Heads, Options
from flax_cached_attn.attention.step import StepOptions
from flax_cached_attn.cache import counters, storage
from flax_cached_attn.cache.entry import NO_SOURCE, StaticKeys, flagged
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored

# Computes a layer's keys and values.
Projection = Callable[[], tuple[Heads, Heads]]


def with_source(
    options: Options,
    cache: LayerCache,
    entry: StaticKeys | None,
    project: Projection | None,
    lengths: Int[Array, "*batch"],
) -> tuple[StaticKeys, StaticKeys]:
    """The entry before this call, and with the keys of the rows whose first token is in it.

    The projection does not run if no row starts here. In traced code that takes a `cond`, unless
    the pass is known to continue, which lets the compiler drop all that feeds the projection.
    """
    if entry is None or entry.capacity == 0:
        if project is None:
            raise _no_source(cache)
        key, value = project()
        empty = options.empty_entry(key, value, key.shape[-3])
        before = empty if entry is None else entry.replace(key=empty.key, value=empty.value)
        return before, _filled(
            options, cache, before, lambda: (key, value), jnp.asarray(lengths) > 0
        )

    starts = (entry.index == 0) & (jnp.asarray(lengths) > 0)
    some_start = None if is_traced(starts) else bool(to_host(starts).any())
    if project is None and some_start:
        raise _no_source(cache)
    if project is None or cache.flags.continues:
        return entry, entry.replace(fault=flagged(entry.fault, jnp.where(starts, NO_SOURCE, 0)))
    fill = functools.partial(_filled, options, cache, project=project, rows=starts)
    if some_start is not None:
        return entry, fill(entry) if some_start else entry

    def as_it_is(entry: StaticKeys) -> StaticKeys:
        key, value = (
            stored if stored.scale is None else Stored(stored.data, stored.scale, _zeros(stored))
            for stored in entry.stored
        )
        return entry.replace(key=key, value=value)

    return entry, jax.lax.cond(starts.any(), fill, as_it_is, entry)


def as_kept(entry: StaticKeys) -> StaticKeys:
    """Without the straight-through terms, which last one call."""
    key, value = (Stored(stored.data, stored.scale) for stored in entry.stored)
    return entry.replace(key=key, value=value)


def _zeros(stored: Stored) -> Array:
    return jnp.zeros_like(stored.data, jnp.float32)


def _filled(
    options: Options,
    cache: LayerCache,
    entry: StaticKeys,
    project: Projection,
    rows: Bool[Array, "*batch"],
) -> StaticKeys:
    """The entry with newly projected keys and values in these rows."""
    key, value = project()
    options.check_heads(cache, entry, key, value)
    if key.shape[-3] != entry.capacity or not entry.capacity:
        raise CacheError(
            f"The source has {key.shape[-3]} tokens, and the cache{cache.place} was made for "
            f"{entry.capacity}. Pad every source to one length of at least 1, and hide the padding "
            "with `mask`; or make a cache for this source with `init_cache`."
        )
    dtype = entry.key.data.dtype
    if (too_large := storage.out_of_range(key, value, dtype)) is not None:
        entry = counters.flag_out_of_range(entry, rows & too_large.any(-1))

    def merged(old: Stored, new: Heads) -> Stored:
        def chosen(new: Array, old: Array) -> Array:
            return jnp.where(rows.reshape(rows.shape + (1,) * (old.ndim - rows.ndim)), new, old)

        if old.scale is not None:
            old, new = Stored(old.data, old.scale, _zeros(old)), new.astype(jnp.float32)
        return jax.tree.map(chosen, storage.encode(new, dtype), old)

    key, value = storage.with_finite_values(key, value, dtype)
    return entry.with_stored([*map(merged, entry.stored, (key, value))])


def _no_source(cache: LayerCache) -> CacheError:
    return CacheError(
        f"{cache.layer_name}{cache.place} has `static_kv` and was given no keys, but a row has "
        "none in the cache yet. Pass the source in each row's first call."
    )


def checked_mask(
    mask: Any, query_shape: tuple[int, ...], source: int
) -> Bool[Array, "*batch #heads #time source"] | None:
    """A caller's mask with the full batch and source axes."""
    if mask is None:
        return None
    *batch, time, heads, _ = query_shape
    full, given = (*batch, heads, time, source), jnp.shape(mask)
    mask = masked.with_rank(mask, len(full))
    if mask.ndim != len(full) or any(
        n not in (1, m) for n, m in zip(mask.shape, full, strict=True)
    ):
        raise ValueError(f"`mask` has shape {given}; expected one that broadcasts to {full}.")
    return jnp.broadcast_to(mask, (*batch, *mask.shape[-3:-1], source))


def decoded(stored: Stored, dtype: Any) -> Heads:
    if stored.scale is None:
        return stored.data.astype(dtype)
    exact = stored.data.astype(jnp.float32) * stored.scale[..., None]
    return (exact if stored.straight_through is None else exact + stored.straight_through).astype(
        dtype
    )


def attend(
    options: StepOptions,
    query: Float[Array, "*batch time heads key_dim"],
    entry: StaticKeys,
    mask: Bool[Array, "*batch #heads #time source"] | None,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "*batch time heads value_dim"]:
    """Every query attends to all of its row's source that the mask leaves."""
    batch = query.shape[:-3]

    def with_one_batch_axis(x: Array) -> Array:
        return x if len(batch) == 1 else x.reshape(math.prod(batch), *x.shape[len(batch) :])

    mask = None if mask is None else mask.swapaxes(-2, -3)
    if mask is not None and sinks is None:
        # With no cache, as in Flax, a query that may see nothing gets the mean of the values.
        sees_nothing = ~mask.any(-1, keepdims=True)
        query, mask = jnp.where(sees_nothing, 0, query), mask | sees_nothing
    arrays = jax.tree.map(with_one_batch_axis, (query, *entry.stored, mask))
    output = attend_in_source(options, *arrays, sinks)
    return output.reshape(*batch, *output.shape[1:])


@functools.partial(jax.jit, static_argnums=0)
def attend_in_source(
    options: StepOptions, query: Array, key: Stored, value: Stored, mask: Any, sinks: Any
) -> Array:
    rows, _, kv_heads, _ = key.data.shape
    if sinks is not None:  # laid out like the rest, to be split like them
        sinks = jnp.broadcast_to(sinks, (rows, 1, *sinks.shape))
    local = functools.partial(_as_one_query, options)
    split = options.split or Split.of_keys(key.data)
    if split is None:
        return local(query, key, value, mask, sinks)
    return split.fitted(rows, kv_heads).run(local, query, query, key, value, mask, sinks)


def _as_one_query(
    options: StepOptions,
    query: Float[Array, "batch time heads key_dim"],
    key: Stored,
    value: Stored,
    mask: Bool[Array, "batch #time #heads source"] | None,
    sinks: Float[Array, "batch 1 heads"] | None,
) -> Float[Array, "batch time heads value_dim"]:
    """Kernels are causal, and a token at the source's last position sees all of it.

    So the queries go in as further heads of that one token, each in the group of its KV head.
    """
    rows, time, heads, _ = query.shape
    _, source, kv_heads, _ = key.data.shape

    def as_heads(x: Array) -> Array:
        x = jnp.broadcast_to(x, (rows, time, heads, x.shape[-1]))
        x = x.reshape(rows, time, kv_heads, heads // kv_heads, -1).swapaxes(1, 2)
        return x.reshape(rows, 1, time * heads, -1)

    if mask is not None and mask.shape[1:3] != (1, 1):
        mask = as_heads(mask).swapaxes(1, 2)
    call = Call(
        query=as_heads(query),
        key=key,
        value=value,
        offsets=jnp.full(rows, source - 1, jnp.int32),
        lengths=jnp.ones(rows, jnp.int32),
        mask=mask,
        sinks=None if sinks is None else as_heads(sinks[..., None])[0, 0, :, 0],
        scale=options.scale,
        softcap=options.softcap,
        precision=options.precision,
    )
    output = dispatch.attend(call, options.backend)
    output = output.reshape(rows, kv_heads, time, heads // kv_heads, -1).swapaxes(1, 2)
    return output.reshape(rows, time, heads, -1)
