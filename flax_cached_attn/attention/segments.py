"""Several sequences in one row of a call, told apart by `segment_ids`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.core.checks import as_array, integers


def checked(
    segment_ids: Any, shape: tuple[int, ...], cached: bool
) -> Int[Array, "*batch time"] | None:
    """A caller's `segment_ids` for tokens of this `[*batch, time]` shape."""
    if segment_ids is None:
        return None
    if cached and as_array(segment_ids).dtype == jnp.bool_:
        raise TypeError(
            "`segment_ids` number the segments, and are not flags. From flags at the first token "
            "of each, make them with `starts.cumsum(-1)`."
        )
    ids = jnp.asarray(per_token("segment_ids", segment_ids, shape))
    # One token can only continue its row, which is an ordinary step.
    return None if cached and shape[-1] == 1 else ids


def per_token(name: str, ids: Any, shape: tuple[int, ...]) -> Int[Any, "*batch time"]:
    """Ids, or flags, for tokens of this shape."""
    ids = as_array(ids)
    ids = integers(name, ids.astype("int32") if ids.dtype == bool else ids)
    if ids.shape != shape:
        raise ValueError(
            f"`{name}` has shape {ids.shape}; expected one id for each token, {shape}."
        )
    return ids


def positions(
    segment_ids: Int[Array, "*batch time"], held: Int[Array, "*batch"] | None = None
) -> Int[Array, "*batch time"]:
    """Each token's position in its segment. A segment starts wherever the id changes.

    The first segment follows the tokens that its row `held` before the call.
    """
    steps = lax.broadcasted_iota(jnp.int32, segment_ids.shape, segment_ids.ndim - 1)
    before = jnp.concatenate([segment_ids[..., :1], segment_ids[..., :-1]], -1)
    starts = lax.cummax(jnp.where(segment_ids != before, steps, 0), segment_ids.ndim - 1)
    return steps - (starts if held is None else jnp.where(starts == 0, -held[..., None], starts))
