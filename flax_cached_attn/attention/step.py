"""One pass of attention as a pure function: rotate, append to the cache, attend."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn._sharding import Split
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.cache import counters, storage
from flax_cached_attn.cache.entry import Linear, Ring
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What is fixed when compiling."""

    rope: Rotary | None
    window: int | None
    scale: float
    softcap: float | None
    precision: Any
    backend: str
    mask_is_over_new_tokens: bool
    split: Split | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """One call's arrays. The mask has its heads third, like the rest, to be split like them."""

    query: Float[Array, "*batch time heads key_dim"]
    key: Float[Array, "*batch time kv_heads key_dim"]
    value: Float[Array, "*batch time kv_heads value_dim"]
    lengths: Int[Array, "*batch"]
    mask: Bool[Array, "*batch time #heads keys"] | None


def step(
    settings: Settings,
    entry: Linear | Ring | None,
    tokens: Tokens,
    kernel: Callable[[Call], Array] | None = None,
) -> tuple[Float[Array, "*batch time heads value_dim"], Linear | Ring | None]:
    """Causal attention of `tokens`, after what `entry` holds if there is one.

    Args:
        settings: The layer's.
        entry: The layer's cache.
        tokens: The new tokens.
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
        output, entry = _compiled(settings, entry, tokens)
    else:
        output, entry = _step(settings, kernel, entry, tokens)
    return reshaped(entry, rows, batch, output)


# The layers of a model mostly look alike, and `jit` lets them share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _compiled(settings: Settings, entry: Linear | Ring | None, tokens: Tokens) -> Any:
    kernel = functools.partial(dispatch.attend, backend=settings.backend)
    local = functools.partial(_step, settings, kernel)
    split = settings.split or Split.of_keys(tokens.key)
    if split is None:
        return local(entry, tokens)
    rows, _, kv_heads, _ = tokens.key.shape
    split = split.fitted(rows, kv_heads)
    local = functools.partial(local, head_axes=split.heads)
    return split.run(local, (tokens.query, entry), entry, tokens)


def _step(
    settings: Settings,
    kernel: Callable[[Call], Array],
    entry: Linear | Ring | None,
    tokens: Tokens,
    head_axes: tuple[str, ...] = (),
) -> tuple[Array, Linear | Ring | None]:
    """One device's share of `step`, where heads are split over the mesh axes `head_axes`."""
    query, key, time = tokens.query, tokens.key, tokens.query.shape[1]
    steps = jnp.arange(time, dtype=jnp.int32)[None]
    offsets = jnp.zeros_like(tokens.lengths) if entry is None else entry.index
    if settings.rope is not None:
        query, key = (settings.rope(x, offsets[:, None] + steps) for x in (query, key))

    if entry is None:
        after, sound = None, (tokens.lengths >= 0) & (tokens.lengths <= time)
        lengths = jnp.where(sound, tokens.lengths, 0)
        keys, values = map(Stored, storage.with_finite_values(key, tokens.value))
    else:
        dtype, old_keys, old_values = entry.key.data.dtype, entry.key, entry.value
        if (too_large := storage.out_of_range(key, tokens.value, dtype)) is not None:
            rows = (too_large & (steps < tokens.lengths[:, None])).any(-1)
            entry = counters.flag_out_of_range(entry, _on_any_device(rows, head_axes, entry.fault))
        key, value = storage.with_finite_values(key, tokens.value, dtype)
        after = counters.advance(entry, tokens.lengths, time)
        sound, lengths = after.fault == 0, after.index - entry.index
        append = functools.partial(storage.append, entry, lengths=lengths, backend=settings.backend)
        kept_keys, keys, offsets = append(old_keys, key)
        kept_values, values, _ = append(old_values, value)
        after = after.replace(key=kept_keys, value=kept_values)

    output = kernel(
        Call(
            query=query,
            key=keys,
            value=values,
            offsets=offsets,
            lengths=lengths,
            mask=None if tokens.mask is None else tokens.mask.swapaxes(1, 2),
            mask_is_over_new_tokens=settings.mask_is_over_new_tokens,
            window=settings.window,
            scale=settings.scale,
            softcap=settings.softcap,
            precision=settings.precision,
            uncached=entry is None,
        )
    )
    padding = (steps >= tokens.lengths[:, None]) & (tokens.lengths >= 0)[:, None]
    return jnp.where((sound[:, None] | padding)[..., None, None], output, jnp.nan), after


def _on_any_device(
    flags: Bool[Array, " batch"], head_axes: tuple[str, ...], counter: Int[Array, " batch"]
) -> Bool[Array, " batch"]:
    """Joins the flags of the devices that share a counter, in our `shard_map` or a caller's."""
    flags_vary, counter_varies = (jax.typeof(x).mat.varying for x in (flags, counter))
    axes = (*head_axes, *sorted(flags_vary - counter_varies))
    return jax.lax.pmax(flags.astype(jnp.int32), axes) > 0 if axes else flags
