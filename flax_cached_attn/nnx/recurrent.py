"""Recurrent state in the cache, as an NNX module."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Array, Int

from flax_cached_attn.attention import recurrence
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.cache.entry import OwnState
from flax_cached_attn.nnx.layer_cache import CachedLayer, NNXCache


class Recurrent(CachedLayer):
    """Keeps a model's own state for each row in the cache: a token shift, a convolution, an RNN.

    The state goes with its row through every cache function except `rewind`.

    Args:
        decode: Whether calls use the cache unless their `mode` says otherwise. If it is left unset,
            they do not, and a call raises while the layer holds a cache.
    """

    def __init__(self, decode: bool | None = None) -> None:
        self.decode = decode

    def __call__(
        self,
        step: recurrence.Step,
        initial: recurrence.State,
        x: Any,
        *,
        mode: Mode = None,
        lengths: Any = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        decode: bool | None = None,
    ) -> Any:
        """Runs `step` over each row's real tokens, and returns its `[batch, time, ...]` outputs.

        Args:
            step: `step(state, x_t) -> (state, y_t)`, for one token of every row.
            initial: The state of a row with no tokens: a pytree of `[batch, ...]` arrays.
            x: A `[batch, time, ...]` array, or a pytree of them.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
            segment_ids: The state starts again wherever the id changes.
            decode: Overrides the attribute.
        """
        cache, mode = self._open(x, decode, mode)
        return recurrence.over_tokens(cache, step, initial, x, mode, lengths, segment_ids)

    def parallel(
        self,
        function: recurrence.Chunk,
        initial: recurrence.State,
        x: Any,
        *,
        mode: Mode = None,
        lengths: Any = None,
        decode: bool | None = None,
    ) -> Any:
        """For a recurrence that handles all of a call's tokens at once. Returns its outputs.

        Args:
            function: `function(state, x, lengths) -> (state, y)`. The state that it returns must
                be that after each row's first `lengths` tokens; the rest of `x` is zeros.
            initial: The state of a row with no tokens: a pytree of `[batch, ...]` arrays.
            x: A `[batch, time, ...]` array, or a pytree of them.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
            decode: Overrides the attribute.
        """
        cache, mode = self._open(x, decode, mode)
        return recurrence.over_chunk(cache, function, initial, x, mode, lengths)

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts from `initial`. The state gets its shapes at the first call.

        Args:
            input_shape: `[batch, max_length, ...]`, as for the attention layer's method.
            dtype: Is not used.
        """
        self._start_cache(OwnState.empty(tuple(input_shape[:1]), state=()))

    def _open(self, x: Any, decode: bool | None, mode: Mode) -> tuple[NNXCache, Mode]:
        cache = NNXCache(self, decode, mode)
        if cache.is_surveyed:
            cache.report(recurrence.token_shape(x)[1:], x)
        return cache, "full" if cache.is_surveyed else mode
