"""What a kernel is given, and the one definition of which key a query may see."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim, min_dim
from jaxtyping import Array, Bool, Float, Int, Shaped

# Decode steps and the checks of drafts are no longer than this.
SHORT_CHUNK = 16
_STATIC = {"static": True}


def is_at_most(size: int, limit: int) -> bool:
    """`size <= limit`. For the symbolic sizes of `jax.export`, whether that always holds."""
    return bool(max_dim(size, limit) == limit)


def may_round_inputs(precision: Any) -> bool:
    """Whether the precision is JAX's default, which leaves that to the device."""
    each = precision if isinstance(precision, tuple) else (precision,)
    return all(one in (None, "default", lax.Precision.DEFAULT) for one in each)


def resolved_precision(precision: Any) -> Any:
    """The precision now in force. A kernel is traced later, outside the caller's `with` block."""
    return precision or jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def bias_distances(
    time: int, capacity: int, window: int | None, sees_ahead: bool
) -> Int[Array, " distances"]:
    """The distances, query position minus key position, that the columns of `Call.bias` stand for.

    They descend, so that consecutive keys read consecutive columns. They end at 0 or, if the call
    has `ahead`, at `1 - time`.

    Args:
        time: The number of queries in a row.
        capacity: As `Call.most_keys`.
        window: The layer's window.
        sees_ahead: Whether the call has `ahead`.
    """
    behind, ahead = _reach(time, capacity, window, sees_ahead)
    return behind - jnp.arange(behind + 1 + ahead, dtype=jnp.int32)


def _reach(time: int, capacity: int, window: int | None, sees_ahead: bool) -> tuple[int, int]:
    """How far behind itself and how far ahead of itself a query may see."""
    return min_dim(capacity, window or capacity) - 1, time - 1 if sees_ahead else 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Keys or values as the cache holds them.

    Attributes:
        data: Floats, or int8 codes.
        scale: What to multiply int8 codes by.
        straight_through: Zeros that pass the gradient of this call's new tokens straight through
            the rounding to int8. Only derivatives read them.
    """

    data: Shaped[Array, "batch capacity kv_heads dim"]
    scale: Float[Array, "batch capacity kv_heads"] | None = None
    straight_through: Float[Array, "batch time kv_heads dim"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedPrompts:
    """The keys and values of prompts that are each continued by `batch / prompts` adjacent rows.

    They are never written to, so they are laid out as a matmul reads them, with the heads before
    the slots: `[prompts, kv_heads, slots, dim]`.

    Attributes:
        lengths: How many tokens of its prompt each row holds.
    """

    key: Stored
    value: Stored
    lengths: Int[Array, " batch"]

    @property
    def slots(self) -> int:
        return self.key.data.shape[2]

    @property
    def filled(self) -> Bool[Array, "batch slots"]:
        return jnp.arange(self.slots, dtype=jnp.int32)[None] < self.lengths[:, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """Attention of new tokens over a cache that already holds them, unless they are `unstored`.

    A query sees one span of positions: up to its own, unless `ahead` says more, and as far back as
    `window` and `behind` allow.

    Position `p` lives in slot `p % capacity`. A cache that has not wrapped is just a ring that
    has not wrapped yet, so no kernel tells the two apart. A ring that holds the new tokens has
    room for them and for the first one's whole window. Padded queries give zeros.

    Padded queries, and the keys and scales of stale slots, may be NaN. Float values are always
    finite (see `storage.with_finite_values`), though only `joined_heads.attend` depends on that.

    Attributes:
        offsets: The position of each row's first query.
        lengths: How many of each row's queries are real.
        mask: Further limits what is seen. Its last axis is the slots, or the new tokens if
            `mask_is_over_new_tokens`.
        bias: Added to the scores after `scale` and `softcap`. Column `i` is for distance
            `bias_distances(...)[i]`. Distances do not depend on where a cache starts, so one table
            is right for a linear cache, a ring and a straight copy of a ring.
        sinks: Logits that join each head's softmax and have no value. They are neither scaled nor
            capped.
        ahead: How many of the call's later tokens each query sees too.
        behind: The most earlier tokens that each query sees.
        unstored: The keys and values of the queries' own tokens, if the cache ends before them.
            `copies.in_one_buffer` gives the same call without them, which the methods here need.
        prompts: Tokens that come before those in the cache, and that every query of a row sees.
            Slots and `offsets` then count from the end of the row's prompt.
        uncached: Says that the keys are the queries' own tokens: `capacity` is `time`, and
            `offsets` are 0. A kernel may then skip keys by a plan that is fixed when compiling.
    """

    query: Float[Array, "batch time heads key_dim"]
    key: Stored
    value: Stored
    offsets: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    mask: Bool[Array, "batch #heads time keys"] | None = None
    bias: Float[Array, "heads distances"] | None = None
    sinks: Float[Array, " heads"] | None = None
    ahead: Int[Array, "batch time"] | None = None
    behind: Int[Array, "batch time"] | None = None
    unstored: tuple[Stored, Stored] | None = None
    prompts: SharedPrompts | None = None
    mask_is_over_new_tokens: bool = dataclasses.field(default=False, metadata=_STATIC)
    uncached: bool = dataclasses.field(default=False, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)
    scale: float = dataclasses.field(default=1.0, metadata=_STATIC)
    softcap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    precision: Any = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def capacity(self) -> int:
        return self.key.data.shape[1]

    @property
    def most_keys(self) -> int:
        """How many a row can have, in the cache and outside it."""
        unstored = 0 if self.unstored is None else self.query.shape[1]
        return self.capacity + unstored + (0 if self.prompts is None else self.prompts.slots)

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

    @property
    def bias_origin(self) -> int:
        """The column of `bias` for distance 0. Distance `d` is `d` columns before it."""
        assert self.bias is not None
        return self.bias.shape[1] - (1 if self.ahead is None else self.query.shape[1])

    def check(self) -> None:
        """Raises if a field does not fit the others, where a kernel would clamp its indices."""
        _, time, heads, _ = self.query.shape
        hides_earlier = self.mask is not None and not self.mask_is_over_new_tokens
        if self.prompts is not None and (hides_earlier or self.window or self.behind is not None):
            raise ValueError("A window, segments or a mask over the slots cannot hide `prompts`.")
        if self.bias is not None:
            reach = _reach(time, self.most_keys, self.window, self.ahead is not None)
            if self.bias.shape != (shape := (heads, sum(reach) + 1)):
                raise ValueError(f"This call needs a `bias` of {shape}, not {self.bias.shape}.")
        if self.sinks is not None and self.sinks.shape != (heads,):
            raise ValueError(f"This call needs `sinks` of {(heads,)}, not {self.sinks.shape}.")

    def features(self) -> frozenset[str]:
        """The optional fields that are set, such as `"mask"` or `"key.scale"`.

        A mask over the slots that is the same for every head and query is `"key_mask"` instead.
        """
        parts = {"": self, "key.": self.key, "value.": self.value}
        found = frozenset(
            prefix + field.name
            for prefix, part in parts.items()
            for field in dataclasses.fields(part)  # type: ignore[arg-type]
            if _is_set(field, getattr(part, field.name))
        )
        of_keys = (self.query.shape[0], 1, 1, self.capacity)
        if (
            self.mask is not None
            and self.mask.shape == of_keys
            and not self.mask_is_over_new_tokens
        ):
            return found - {"mask"} | {"key_mask"}
        return found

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
        new = positions - offsets

        def of_queries(limits: Int[Array, "batch time"]) -> Array:
            return jnp.take(limits, queries, axis=1, mode="clip")[:, None, :, None]

        seen = age >= (0 if self.ahead is None else -of_queries(self.ahead))
        if self.window is not None:
            seen &= age < self.window
        if self.behind is not None:
            seen &= age <= of_queries(self.behind)
        seen &= (positions >= 0) & (steps < self.lengths[:, None, None, None])
        if self.mask is None:
            return seen
        mask = jnp.take(self.mask, queries, axis=2, mode="clip")
        if not self.mask_is_over_new_tokens:
            return seen & jnp.take(mask, slots, axis=3, mode="clip")
        return seen & ((new < 0) | jnp.take_along_axis(mask, new, axis=3, mode="clip"))

    def bias_at(
        self, queries: Int[Array, " queries"], slots: Int[Array, " slots"]
    ) -> Float[Array, "#batch heads queries slots"]:
        """The bias of consecutive queries for consecutive slots; arbitrary where not visible."""
        assert self.bias is not None
        table, rows, columns = self.bias.astype(self.score_dtype), queries.size, slots.size

        def block(distance: Int[Array, " batch"]) -> Array:
            """The bias, if the first query is at this distance from the first slot's key."""
            first = self.bias_origin - distance - (rows - 1)
            at = first[:, None] + jnp.arange(rows - 1 + columns, dtype=jnp.int32)[None]
            return _toeplitz(jnp.take(table, at, axis=1, mode="clip").swapaxes(0, 1), rows)

        if self.uncached:
            return block(queries[:1] - slots[:1])
        if self.window is None:
            return block(self.offsets + queries[0] - slots[0])
        # The slots after the newest key's hold positions of the lap before.
        newest = (self.offsets + self.lengths - 1) % self.capacity
        distance = queries[0] - (self.lengths - 1) + newest - slots[0]
        this_lap = (slots[None] <= newest[:, None])[:, None, None]
        return jnp.where(this_lap, block(distance), block(distance + self.capacity))

    def capped(self, scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return scores if self.softcap is None else self.softcap * jnp.tanh(scores / self.softcap)

    def without_straight_through(self) -> "Call":
        return dataclasses.replace(
            self,
            key=Stored(self.key.data, self.key.scale),
            value=Stored(self.value.data, self.value.scale),
        )


def _toeplitz(
    diagonals: Float[Array, "*batch n"], rows: int
) -> Float[Array, "*batch rows columns"]:
    """The matrix with `diagonals[rows - 1 - i + j]` at `[i, j]`.

    It is made of whole slices, which cost half as much as single entries, in the gradient too.
    """
    if rows == 1:
        return diagonals[..., None, :]
    columns = diagonals.shape[-1] - rows + 1
    row = functools.partial(lax.dynamic_slice_in_dim, diagonals, slice_size=columns, axis=-1)
    return jax.vmap(row, out_axes=-2)(rows - 1 - jnp.arange(rows, dtype=jnp.int32))


def _is_set(field: dataclasses.Field[Any], value: Any) -> bool:
    if field.default is dataclasses.MISSING:
        return field.default_factory is not dataclasses.MISSING
    return value is not None if field.default is None else bool(value != field.default)
