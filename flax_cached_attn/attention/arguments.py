"""The keywords of a call of an attention layer, and their checks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import segments
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.core.checks import integers, is_traced, per_row

Bias = Callable[[Int[Array, " n"]], Float[Array, "#heads n"]]
# Those that a mask and `lengths` cannot express.
_BEYOND_FLAX = "bias", "sinks", "prefix_lengths", "segment_ids", "block_ids", "shared_kv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """A call's keywords as the caller gave them. `CachedAttention.__call__` documents each."""

    mask: Shaped[Array, "..."] | None = None
    mode: Mode = None
    lengths: Any = None
    bias: Bias | None = None
    sinks: Float[Array, " heads"] | None = None
    prefix_lengths: Any = None
    segment_ids: Any = None
    block_ids: Any = None
    shared_kv: Any = None
    return_kv: bool = False

    @classmethod
    def among(cls, variables: dict[str, Any]) -> "Arguments":
        """From the `locals()` of a layer's `__call__`."""
        return cls(**{field.name: variables[field.name] for field in dataclasses.fields(cls)})

    @property
    def go_beyond_flax(self) -> bool:
        return self.return_kv or any(getattr(self, name) is not None for name in _BEYOND_FLAX)

    def groups(self, shape: tuple[int, ...], cached: bool) -> Groups:
        """The prefix, the blocks and the segments of tokens of this `[*batch, time]` shape."""
        prefix, blocks = self.prefix_lengths, self.block_ids
        if prefix is not None:
            prefix = per_row("prefix_lengths", integers("prefix_lengths", prefix), shape[:-1])
            if not is_traced(prefix) and (prefix < 0).any():
                raise ValueError(f"`prefix_lengths` cannot be negative; got {prefix.tolist()}.")
        if blocks is not None:
            blocks = jnp.asarray(segments.per_token("block_ids", blocks, shape))
        return Groups(prefix, blocks, segments.checked(self.segment_ids, shape, cached))

    def bias_table(self, heads: int, distances: Int[Array, " n"]) -> Float[Array, "heads n"]:
        if not callable(self.bias):
            raise TypeError(
                "`bias` must be a function from `[n]` distances to `[heads, n]`, since a cached "
                f"call has no fixed matrix of scores; got {type(self.bias).__name__}."
            )
        table, (n,) = jnp.asarray(self.bias(distances)), distances.shape
        if table.shape not in ((heads, n), (1, n)):
            raise ValueError(
                f"For {n} distances, `bias` must return [heads, n], here {(heads, n)}; it "
                f"returned {table.shape}."
            )
        return jnp.broadcast_to(table, (heads, n)).astype(jnp.result_type(table, jnp.float32))

    def sink_logits(self, heads: int) -> Float[Array, " heads"] | None:
        if self.sinks is None:
            return None
        sinks = jnp.asarray(self.sinks[...])  # which also reads an `nnx.Param`
        if sinks.shape != (heads,):
            raise ValueError(
                f"`sinks` has shape {sinks.shape}; expected a logit for each of the {heads} heads."
            )
        return sinks.astype(jnp.result_type(sinks, jnp.float32))
