"""Recurrent state in the cache, as a linen module."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Int

from flax_cached_attn.attention import recurrence
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.linen.layer_cache import LinenCache


class Recurrent(nn.Module):
    """Keeps a model's own state for each row in the cache: a token shift, a convolution, an RNN.

    The state goes with its row through every cache function except `rewind`.

    Attributes:
        decode: Whether calls use the cache unless their `mode` says otherwise.

    Example:
        >>> import jax.numpy as jnp, flax_cached_attn as fca
        >>> def shift(previous, x):
        ...     return x, previous
        >>> fca.Recurrent().apply({}, shift, jnp.zeros(1), jnp.array([[1.0, 2.0, 3.0]])).tolist()
        [[0.0, 1.0, 2.0]]
    """

    decode: bool = False

    def __call__(
        self,
        step: recurrence.Step,
        initial: recurrence.State,
        x: Any,
        *,
        mode: Mode = None,
        lengths: Any = None,
        segment_ids: Int[Array, "batch time"] | None = None,
    ) -> Any:
        """Runs `step` over each row's real tokens, and returns its `[batch, time, ...]` outputs.

        Args:
            step: `step(state, x_t) -> (state, y_t)`, for one token of every row.
            initial: The state of a row with no tokens: a pytree of `[batch, ...]` arrays.
            x: A `[batch, time, ...]` array, or a pytree of them.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
            segment_ids: The state starts again wherever the id changes.
        """
        return recurrence.over_tokens(
            LinenCache(self), step, initial, x, mode, lengths, segment_ids, self.is_initializing()
        )

    @nn.compact
    def parallel(
        self,
        function: recurrence.Chunk,
        initial: recurrence.State,
        x: Any,
        *,
        mode: Mode = None,
        lengths: Any = None,
    ) -> Any:
        """For a recurrence that handles all of a call's tokens at once. Returns its outputs.

        Args:
            function: `function(state, x, lengths) -> (state, y)`. The state that it returns must
                be that after each row's first `lengths` tokens; the rest of `x` is zeros.
            initial: The state of a row with no tokens: a pytree of `[batch, ...]` arrays.
            x: A `[batch, time, ...]` array, or a pytree of them.
            mode: As for the attention layers.
            lengths: `[batch]` real tokens in each row, which is padded on the right.
        """
        return recurrence.over_chunk(LinenCache(self), function, initial, x, mode, lengths)
