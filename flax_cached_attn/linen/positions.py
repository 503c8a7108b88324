"""Absolute positions that follow the cache."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from flax_cached_attn._checks import count, is_traced
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Counter
from flax_cached_attn.errors import CacheError
from flax_cached_attn.linen import state


class Positions(nn.Module):
    """Each token's position in its row: what `jnp.arange(time)` is without a cache.

    Attributes:
        decode: Whether to count in the cache, as for the attention layers.
        limit: The size of the position table. Going past it is an overflow. A traced row that
            overflows gets position `limit`, for which `nn.Embed` gives NaN.
    """

    decode: bool = False
    limit: int | None = None

    def __call__(
        self,
        x: Shaped[Array, "batch time *features"],
        *,
        mode: state.Mode = None,
        lengths: Any = None,
    ) -> Int[Array, "batch time"]:
        """Takes token ids, `[*batch, time]`, or float features, `[*batch, time, features]`."""
        has_features = jnp.ndim(x) > 1 and jnp.issubdtype(x.dtype, jnp.inexact)
        if jnp.ndim(x) == 0:
            raise ValueError("`Positions` takes `[batch, time]` ids or features, got a scalar.")
        *leading, time = x.shape[:-1] if has_features else x.shape
        batch = tuple(leading)
        size = None if self.limit is None else count("limit", self.limit)

        cached = state.uses_cache(mode, self.decode, time)
        entry = state.read(self, batch, Counter, size=size) if cached else None
        writes = cached and not state.only_allocates(self)
        if cached:
            state.audit(self, entry, time)
        else:
            state.audit_uncached(self, mode, time)
        if writes and entry is None and mode != "prefill":
            raise CacheError(
                "`Positions` has no cache, and cannot know whether the attention layers will "
                "store this input. Make the cache with `init_cache`, or pass mode='prefill'."
            )
        lengths = state.lengths_for(entry, lengths, batch, time)
        before = Counter.empty(batch, size=size) if entry is None else entry
        if (
            entry is None
            and not is_traced(lengths)
            and lengths.max(initial=0) > (self.limit or time)
        ):
            raise counters.overflow(before, lengths, state.path_of(self))
        counters.check_room(before, lengths, state.path_of(self))
        after = counters.advance(before, jnp.asarray(lengths), time)
        if cached:
            state.store(self, after if writes else before)

        steps = jnp.arange(time, dtype=jnp.int32).reshape((1,) * len(batch) + (-1,))
        positions = before.index[..., None] + steps
        if self.limit is None:
            return positions
        # Padding may run past the table, and must still look something up.
        failed = (after.fault != 0)[..., None] & (steps < lengths[..., None])
        return jnp.where(failed, self.limit, jnp.minimum(positions, self.limit - 1))
