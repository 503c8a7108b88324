"""What a kernel is given, and the one definition of which key a query may see."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

# Decode steps and the checks of drafts are no longer than this.
SHORT_CHUNK = 16
_STATIC = {"static": True}


def resolved_precision(precision: Any) -> Any:
    """The precision now in force. A kernel is traced later, outside the caller's `with` block."""
    return precision or jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Keys or values as the cache holds them.

    Attributes:
        data: Floats, or int8 codes.
        scale: What to multiply int8 codes by.
        carrier: Zeros that carry the gradient of this call's new tokens past the rounding to
            int8. Only the reference kernel reads them.
    """

    data: Shaped[Array, "batch capacity kv_heads dim"]
    scale: Float[Array, "batch capacity kv_heads"] | None = None
    carrier: Float[Array, "batch time kv_heads dim"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """Causal attention of new tokens over a cache that already holds them.

    Position `p` lives in slot `p % capacity`. A cache that has not wrapped is just a ring that
    has not wrapped yet, so no kernel tells the two apart. Padded queries give zeros.

    Padded queries, and the keys and scales of stale slots, may be NaN. Float values are always
    finite (see `storage.with_finite_values`), though only `xla.attend_on_gpu` depends on that.

    Attributes:
        offsets: The position of each row's first query.
        lengths: How many of each row's queries are real.
        mask: Further limits what is seen. Its last axis is the slots, or the new tokens if
            `mask_is_over_new_tokens`.
    """

    query: Float[Array, "batch time heads key_dim"]
    key: Stored
    value: Stored
    offsets: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    mask: Bool[Array, "batch #heads time keys"] | None = None
    mask_is_over_new_tokens: bool = dataclasses.field(default=False, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)
    scale: float = dataclasses.field(default=1.0, metadata=_STATIC)
    softcap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    precision: Any = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def capacity(self) -> int:
        return self.key.data.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.key.data.shape[2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.value.data.shape[-1])

    @property
    def score_dtype(self) -> jnp.dtype:
        """Scores, softmax and sums are never narrower than float32."""
        return jnp.promote_types(self.query.dtype, jnp.float32)

    @property
    def operand_dtype(self) -> jnp.dtype:
        """The narrowest type that holds both the queries and the keys."""
        stored, query = self.key.data.dtype, self.query.dtype
        return query if stored.itemsize == 1 else jnp.promote_types(query, stored)

    def positions(self, slots: Int[Array, " slots"]) -> Int[Array, "batch slots"]:
        """The position in each slot; negative where the slot is empty, stale or out of reach."""
        slots, last = slots[None], (self.offsets + self.lengths - 1)[:, None]
        if self.window is None:
            return jnp.where(slots <= last, slots, -1)
        positions = last - (last - slots) % self.capacity
        return jnp.where(positions > self.offsets[:, None] - self.window, positions, -1)

    def visible(
        self, queries: Int[Array, " queries"], slots: Int[Array, " slots"]
    ) -> Bool[Array, "batch #heads queries slots"]:
        """Whether each of these queries attends to each of these slots."""
        positions = self.positions(slots)[:, None, None, :]
        offsets = self.offsets[:, None, None, None]
        steps = queries[None, None, :, None]
        age = offsets + steps - positions
        seen = (positions >= 0) & (age >= 0) & (steps < self.lengths[:, None, None, None])
        if self.window is not None:
            seen &= age < self.window
        if self.mask is None:
            return seen
        mask = jnp.take(self.mask, queries, axis=2, mode="clip")
        if not self.mask_is_over_new_tokens:
            return seen & jnp.take(mask, slots, axis=3, mode="clip")
        new = positions - offsets
        return seen & ((new < 0) | jnp.take_along_axis(mask, new, axis=3, mode="clip"))

    def capped(self, scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return scores if self.softcap is None else self.softcap * jnp.tanh(scores / self.softcap)

    def without_carriers(self) -> "Call":
        return dataclasses.replace(
            self,
            key=Stored(self.key.data, self.key.scale),
            value=Stored(self.value.data, self.value.scale),
        )
