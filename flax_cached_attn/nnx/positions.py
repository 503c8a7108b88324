"""Absolute positions that follow the cache, as an NNX module."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Array, Int, Shaped

from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.positions import positions_of, token_shape
from flax_cached_attn.cache.entry import Counter
from flax_cached_attn.core.checks import count
from flax_cached_attn.nnx.layer_cache import CachedLayer, NNXCache


class Positions(CachedLayer):
    """Each token's position in its row: what `jnp.arange(time)` is without a cache.

    Args:
        decode: Whether to count in the cache, as for the attention layers.
        limit: The size of the position table. Going past it is an overflow. A traced row that
            overflows gets position `limit`, for which `nnx.Embed` gives NaN.
    """

    def __init__(self, decode: bool | None = None, limit: int | None = None) -> None:
        self.decode, self.limit = decode, None if limit is None else count("limit", limit)

    def __call__(
        self,
        x: Shaped[Array, "batch time *features"],
        *,
        mode: Mode = None,
        lengths: Any = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        decode: bool | None = None,
    ) -> Int[Array, "batch time"]:
        """Gives int32 positions, and counts the real tokens in.

        Args:
            x: Token ids, `[*batch, time]`, or float features, `[*batch, time, features]`.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
            segment_ids: Positions start again wherever the id changes.
            decode: Overrides the attribute.
        """
        cache, shape = NNXCache(self, decode, mode), token_shape(x)
        if cache.is_surveyed:
            cache.report(shape[-1:], x)
            return positions_of(cache, shape, None, "full", None, None)
        return positions_of(cache, shape, self.limit, mode, lengths, segment_ids)

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts at position 0. It takes the same arguments as the attention layer's method.

        Args:
            input_shape: `[*batch, max_length, features]`, or `[batch, max_length]`.
            dtype: Is not used.
        """
        if len(input_shape) < 2:
            raise ValueError(f"`input_shape` must be [batch, time, ...], got {tuple(input_shape)}.")
        batch = tuple(input_shape[: max(len(input_shape) - 2, 1)])
        self._start_cache(Counter.empty(batch, size=self.limit))
