"""One layer's part of a cache, with a type for each kind. An empty entry is all zeros.

Every array has the axes of any scan stack first, then the batch axes. `leaves.py` turns entries
into the named arrays of a model's cache, and back.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Int8, Shaped

from flax_cached_attn.core.sharding import layout_for
from flax_cached_attn.kernels.call import SharedPrompts, Stored

Cache = Mapping[Any, Any]

# A row's `fault` is 0 if it is valid, the capacity it needed if it overflowed, or one of these.
REWOUND_TOO_FAR = -1
BAD_ARGUMENT = -2
LEFT_BEHIND = -3
OUT_OF_RANGE = -4
SPLIT_BLOCK = -5
NO_SOURCE = -6
OUT_OF_STEP = -7
SAW_HIDDEN = -8
PAST_A_TABLE = -9
# This and every number below it is a `HiddenNote`.
HIDDEN = -16

NO_LIMIT = 2**31 - 1

# The counters that an entry gains when it first needs them.
OPTIONAL = ("prefix", "block_id")

_STATIC = {"static": True}


def flagged(old: Int[Array, "*rows"], new: Any) -> Int[Array, "*rows"]:
    """A row keeps its first fault."""
    return jnp.where(old == 0, new, old).astype(jnp.int32)


def flagged_over_note(old: Int[Array, "*rows"], new: Any) -> Int[Array, "*rows"]:
    """`flagged`, where `old` may be a `HiddenNote`, which a layer would go on from."""
    return flagged(jnp.where((old <= HIDDEN) & (new != 0), 0, old), new)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """What every kind has, and what it does unless it says otherwise.

    Attributes:
        marker: A scalar, which a scan gives the axes of its stack.
        index: How many tokens each row holds.
        fault: What went wrong with the row in traced code, which cannot raise.
        pending: One more than the lengths set for the next call; 0 if none are. Or, with an
            axis for that call's tokens, the mask that `with_attention_mask` set.
        prefix: Where the row's bidirectional prefix ends, or its last block if that is later. Keys
            before there have seen later tokens. `None` in a cache that has never had either.
        block_id: That of the block which ends there, or 0. `None` in one that has had no block.
        next_blocks: The `block_ids` that generation gives to the next call.
    """

    marker: Int8[Array, "*stack"]
    index: Int[Array, "*rows"]
    fault: Int[Array, "*rows"]
    pending: Int[Array, "*rows"] | Int[Array, "*rows time"]
    prefix: Int[Array, "*rows"] | None = None
    block_id: Int[Array, "*rows"] | None = None
    next_blocks: Int[Array, "*rows time"] | None = None

    # Whether it holds a key and a value for each of those tokens, in slot `position % capacity`.
    holds_keys: ClassVar[bool] = False
    # Whether `resized` changes its capacity, which is then its `limit`.
    resizable: ClassVar[bool] = False
    gives_positions: ClassVar[bool] = False
    # The fields that are not counters; the counters that an empty row has at 0; and the fields
    # that a snapshot copies whole.
    content_fields: ClassVar[tuple[str, ...]] = ()
    _cleared_fields: ClassVar[tuple[str, ...]] = ("index", "fault", *OPTIONAL)
    _snapshot_fields: ClassVar[tuple[str, ...]] = OPTIONAL

    @classmethod
    def empty(cls, batch: tuple[int, ...], **fields: Any) -> Self:
        """An entry with no tokens. `fields` are those of the kind that are not counters."""
        names = {"pending", *cls._cleared_fields} - {*OPTIONAL}
        counters: dict[str, Any] = {name: jnp.zeros(batch, jnp.int32) for name in sorted(names)}
        return cls(marker=jnp.zeros((), jnp.int8), **counters, **fields)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.index.shape[self.marker.ndim :]

    @property
    def has_pending_mask(self) -> bool:
        return self.pending.ndim > self.index.ndim

    def with_nothing_pending(self) -> Self:
        return self.replace(pending=jnp.zeros_like(self.index))

    @property
    def limit(self) -> int | None:
        """How many tokens a row can take; `None` if there is no end to it."""
        return None

    def room(self) -> Int[Array, "*rows"]:
        """How many more tokens each row can take."""
        return (NO_LIMIT if self.limit is None else self.limit) - self.index

    @property
    def rewind_limit(self) -> int | None:
        """How far a row can always be rewound, a prefix aside; `None` if to its start."""
        return None

    @property
    def stored(self) -> tuple[Stored, ...]:
        """Its keys and values, if it has any."""
        return ()

    def describe(self) -> str:
        """Names the kind for an error, with all that another entry must share to take its place."""
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def fields(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def only_counters(self) -> Self:
        """Without its large arrays, which an eager `jit` would copy."""
        return self.replace(**dict.fromkeys(self.content_fields))

    def map_rows(self, function: Callable[..., Any], *others: Self) -> Self:
        """Maps over every leaf that has the batch axes."""
        parts = [entry.replace(marker=None) for entry in (self, *others)]
        return jax.tree.map(function, *parts).replace(marker=self.marker)

    def select(self, rows: Int[Array, " n"]) -> Self:
        """The rows with these indices into the first batch axis."""
        axis = self.marker.ndim
        at = (slice(None),) * axis + (rows,)

        def take(leaf: Array) -> Array:
            layout = layout_for(leaf, axis, len(rows))
            return jnp.asarray(leaf).at[at].get(mode="clip", out_sharding=layout)

        return self.map_rows(take)

    def insert(self, rows: Int[Array, " n"], other: Self) -> Self:
        """With row `rows[i]` replaced by row `i` of `other`. An index past the end is skipped."""
        at = (slice(None),) * self.marker.ndim + (rows,)

        def put(old: Array, new: Array) -> Array:
            layout = layout_for(old, self.marker.ndim, self.batch[0])
            return jnp.asarray(old).at[at].set(new, mode="drop", out_sharding=layout)

        return self.tracking(*other.tracked).map_rows(put, other.tracking(*self.tracked))

    def reset(self, rows: Bool[Array, "*rows"]) -> Self:
        """With these rows emptied. Stale keys stay where they are, since no query can see them."""
        old = self.fields(self._cleared_fields)
        return self.replace(**jax.tree.map(lambda leaf: by_rows(rows, 0, leaf), old))

    def grown_to(self, index: Int[Array, "*rows"]) -> Self:
        return self.replace(index=index)

    def shortest(self) -> Int[Array, "*rows"]:
        """The fewest of its tokens that a row can be cut back to, short of emptying it."""
        return jnp.zeros_like(self.index) if self.prefix is None else self.prefix

    def why_not_rewound(self) -> str:
        """For a kind with a `rewind_limit`, why a row can go back no further, and the remedy."""
        raise NotImplementedError

    def rewind(self, count: Int[Array, "*rows"]) -> Self:
        """Without each row's last `count` tokens. A row that cannot go back so far gets a fault."""
        target = self.index - count
        fault = jnp.where((target == 0) | (target >= self.shortest()), 0, REWOUND_TOO_FAR)
        fault = flagged(self.fault, jnp.where(count < 0, BAD_ARGUMENT, fault))
        moved = self.replace(index=jnp.where(fault == 0, target, self.index), fault=fault)
        return moved.reset((fault == 0) & (target == 0) & (count > 0))

    def resized(self, capacity: int) -> Self:
        return self

    @property
    def tracked(self) -> tuple[str, ...]:
        return tuple(name for name in OPTIONAL if getattr(self, name) is not None)

    def tracking(self, *names: str) -> Self:
        """With these optional counters, which are 0 if it lacked them."""
        return self.replace(
            **{n: jnp.zeros_like(self.index) for n in names if n not in self.tracked}
        )

    def is_valid(self) -> Bool[Array, "*rows"]:
        """Whether a row has no fault, and has met no NaN or infinite key."""
        return self.fault == 0

    def snapshot(self) -> dict[str, Any]:
        """The arrays from which a row is restored, apart from a linear cache's keys and values."""
        return {name: x for name, x in self.fields(self._snapshot_fields).items() if x is not None}

    def restored(self, snapshot: dict[str, Any], lengths: Int[Array, "*rows"]) -> Self:
        """An empty entry with the first `lengths` tokens of the rows of a snapshot."""
        used, old = lengths > 0, self.fields(tuple(snapshot))
        new = jax.tree.map(lambda kept, empty: by_rows(used, kept, empty), snapshot, old)
        return self.replace(index=lengths, **new)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Counter(Entry):
    """The count of a `Positions` layer, whose table has `size` positions."""

    size: int | None = dataclasses.field(metadata=_STATIC)

    gives_positions = True

    @property
    def limit(self) -> int | None:
        return self.size

    def describe(self) -> str:
        return "a position counter" + (f" up to {self.size}" if self.size else "")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keys(Entry):
    """The kinds that have keys and values, `[*rows, capacity, kv_heads, dim]`.

    Attributes:
        value: `None` in latent attention, whose values are a part of its keys.
    """

    key: Stored
    value: Stored | None = None

    content_fields: ClassVar[tuple[str, ...]] = ("key", "value")

    @property
    def capacity(self) -> int:
        return self.key.data.shape[self.index.ndim]

    @property
    def stored(self) -> tuple[Stored, ...]:
        return (self.key,) if self.value is None else (self.key, self.value)

    @property
    def offsets(self) -> Int[Array, "*rows"]:
        """The position of each row's next token, counted from the first in its own slots."""
        return self.index

    @property
    def shared_prompts(self) -> SharedPrompts | None:
        return None

    def with_stored(self, stored: Sequence[Stored]) -> Self:
        return self.replace(**dict(zip(("key", "value"), stored, strict=False)))

    def map_slots(self, function: Callable[..., Any], *others: Self) -> Self:
        """Maps over every leaf that has a slot axis, which is axis `index.ndim`."""
        return self.with_stored(jax.tree.map(function, *(x.stored for x in (self, *others))))

    def is_valid(self) -> Bool[Array, "*rows"]:
        valid, axis = super().is_valid(), self.index.ndim
        for stored in self.stored if self.holds_keys else ():
            numbers = stored.data if stored.scale is None else stored.scale
            finite = jnp.isfinite(numbers).all(tuple(range(axis + 1, numbers.ndim)))
            slots = jax.lax.broadcasted_iota(jnp.int32, finite.shape, axis)
            valid &= (finite | (slots >= self.index[..., None])).all(-1)
        return valid

    def _heads(self) -> str:
        return " and ".join(f"{x.data.dtype}{list(x.data.shape[-2:])}" for x in self.stored)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Keys):
    """Self-attention over every earlier token, up to a capacity."""

    holds_keys = resizable = True
    window: ClassVar[None] = None

    @property
    def limit(self) -> int:
        return self.capacity

    def describe(self) -> str:
        return f"a linear cache of {self._heads()}"

    def resized(self, capacity: int) -> Self:
        """With another capacity. A row that holds more has overflowed."""
        resized = self.resized_slots(capacity)
        if capacity >= self.capacity:
            return resized
        excess = jnp.maximum(-resized.room(), 0)
        fault = flagged_over_note(self.fault, jnp.where(excess > 0, self.index, 0))
        return resized.replace(fault=fault, index=self.index - excess)

    def resized_slots(self, capacity: int) -> Self:
        """With slots added or cut off at the end. The counters stay as they are."""
        extra, axis = capacity - self.capacity, self.index.ndim

        def resize(leaf: Array) -> Array:
            widths = [(0, extra * (i == axis), 0) for i in range(leaf.ndim)]
            return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), widths)

        return self.map_slots(resize) if extra else self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring(Keys):
    """Self-attention over a sliding window. Slots beyond the window let it be rewound.

    Attributes:
        oldest: The first position that has not been overwritten.
    """

    window: int = dataclasses.field(metadata=_STATIC)
    oldest: Int[Array, "*rows"]

    holds_keys = True
    _cleared_fields = (*Entry._cleared_fields, "oldest")
    _snapshot_fields = (*OPTIONAL, "oldest", "key", "value")

    @property
    def rewind_limit(self) -> int:
        return self.capacity - self.window

    def describe(self) -> str:
        return f"a ring with a window of {self.window} and {self.capacity} slots of {self._heads()}"

    def grown_to(self, index: Int[Array, "*rows"]) -> Self:
        return self.replace(index=index, oldest=jnp.maximum(self.oldest, index - self.capacity))

    def shortest(self) -> Int[Array, "*rows"]:
        held = jnp.where(self.oldest == 0, 0, self.oldest + self.window - 1)
        return jnp.maximum(super().shortest(), held)

    def why_not_rewound(self) -> str:
        return "its ring has overwritten keys that would be needed; raise `rewind_slack`"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class StaticKeys(Keys):
    """Cross-attention's keys and values, which are projected once for a row.

    `index` counts the queries, whose positions a bias needs. A row takes its keys with its first
    query, so it has none while `index` is 0.
    """

    _snapshot_fields = ("key", "value")

    def describe(self) -> str:
        return f"static keys for a source of {self.capacity} tokens, of {self._heads()}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnState(Entry):
    """A layer's recurrent state. A row whose `index` is 0 stands for the initial value.

    Attributes:
        state: The leaves of the layer's pytree.
    """

    state: tuple[Shaped[Array, "*rows_and_features"], ...]

    content_fields = _snapshot_fields = ("state",)

    @property
    def rewind_limit(self) -> int:
        return 0

    def describe(self) -> str:
        arrays = (f"{x.dtype}{list(x.shape[self.index.ndim :])}" for x in self.state)
        return f"recurrent state of {', '.join(arrays)}"

    def reset(self, rows: Bool[Array, "*rows"]) -> Self:
        state = jax.tree.map(lambda leaf: by_rows(rows, jnp.zeros_like(leaf), leaf), self.state)
        return super().reset(rows).replace(state=state)

    def is_valid(self) -> Bool[Array, "*rows"]:
        """An infinity is valid here: a running maximum starts at one."""
        valid = super().is_valid()
        for leaf in self.state:
            valid &= ~jnp.isnan(leaf).any(tuple(range(self.index.ndim, leaf.ndim)))
        return valid

    def shortest(self) -> Int[Array, "*rows"]:
        return self.index

    def rewind(self, count: Int[Array, "*rows"]) -> Self:
        fault = jnp.where(count < 0, BAD_ARGUMENT, jnp.where(count > 0, REWOUND_TOO_FAR, 0))
        return self.replace(fault=flagged(self.fault, fault))

    def why_not_rewound(self) -> str:
        return (
            "recurrent state keeps no earlier values; keep a copy of the cache from before those "
            "tokens, or `reset` the row and feed it again"
        )


def by_rows(rows: Bool[Array, "*rows"], chosen: Any, others: Array) -> Array:
    return jnp.where(rows.reshape(rows.shape + (1,) * (others.ndim - rows.ndim)), chosen, others)
