"""Absolute positions that follow the cache, as a linen module."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.positions import positions_of, token_shape
from flax_cached_attn.linen.layer_cache import LinenCache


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
        mode: Mode = None,
        lengths: Any = None,
        segment_ids: Int[Array, "batch time"] | None = None,
    ) -> Int[Array, "batch time"]:
        """Gives int32 positions, and counts the real tokens in.

        Args:
            x: Token ids, `[*batch, time]`, or float features, `[*batch, time, features]`.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
            segment_ids: Positions start again wherever the id changes.
        """
        cache = LinenCache(self)
        return positions_of(cache, token_shape(x), self.limit, mode, lengths, segment_ids)
