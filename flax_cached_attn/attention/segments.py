"""Packed sequences: several in one row, told apart by `segment_ids`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.core.checks import integers


def checked(
    segment_ids: Any, shape: tuple[int, ...], cached: bool
) -> Int[Array, "*batch time"] | None:
    """A caller's `segment_ids` for tokens of this `[*batch, time]` shape."""
    if segment_ids is None:
        return None
    if cached:
        raise ValueError(
            "`segment_ids` pack several sequences into a row, and a row of a cache holds one. "
            "Use them with mode='full'."
        )
    segment_ids = integers("segment_ids", segment_ids)
    if segment_ids.shape != shape:
        raise ValueError(
            f"`segment_ids` has shape {segment_ids.shape}; expected one id for each token, {shape}."
        )
    return jnp.asarray(segment_ids)


def positions(segment_ids: Int[Array, "*batch time"]) -> Int[Array, "*batch time"]:
    """Each token's position in its segment. A segment starts wherever the id changes."""
    steps = lax.broadcasted_iota(jnp.int32, segment_ids.shape, segment_ids.ndim - 1)
    before = jnp.concatenate([segment_ids[..., :1], segment_ids[..., :-1]], -1)
    starts = lax.cummax(jnp.where(segment_ids != before, steps, 0), segment_ids.ndim - 1)
    return steps - starts
