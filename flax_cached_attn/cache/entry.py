"""One layer's part of the `"cache"` collection, and how to find such parts in a model's.

An empty cache is all zeros. What has to be known when compiling (is this a ring, and how wide?)
is in the *name* of a scalar leaf, `kind_...`, because names survive `jit` and values do not.
Stacking by `nn.scan` gives that scalar axes, which is how a stack is told from a batch.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jaxtyping import Array, Int, Int8

from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import Stored

Cache = Mapping[str, Any]

# A row's `fault` is 0 if it is sound, the capacity it needed if it overflowed, or one of these.
REWOUND_TOO_FAR = -1
BAD_ARGUMENT = -2
LEFT_BEHIND = -3

_KIND = re.compile(r"kind_(linear|ring_[1-9]\d*|positions(_[1-9]\d*)?)")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """The state of one attention layer or position counter.

    Attributes:
        kind: `linear`, `ring_<window>`, `positions` or `positions_<limit>`.
        pending: One more than the lengths set for the next call; 0 if none are.
        oldest: The first position that a ring has not overwritten.
    """

    kind: str = dataclasses.field(metadata={"static": True})
    marker: Int8[Array, "*stack"]
    index: Int[Array, "*stack_and_batch"]
    fault: Int[Array, "*stack_and_batch"]
    pending: Int[Array, "*stack_and_batch"]
    oldest: Any = None
    key: Stored | None = None
    value: Stored | None = None

    @classmethod
    def empty(cls, kind: str, batch: tuple[int, ...], **stored: Stored) -> "Entry":
        names = ["index", "fault", "pending"] + ["oldest"] * kind.startswith("ring")
        fields: dict[str, Any] = {name: jnp.zeros(batch, jnp.int32) for name in names} | stored
        return cls(kind=kind, marker=jnp.zeros((), jnp.int8), **fields)

    @property
    def window(self) -> int | None:
        return int(self.kind[5:]) if self.kind.startswith("ring_") else None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.index.shape[self.marker.ndim :]

    @property
    def capacity(self) -> int:
        assert self.key is not None
        return self.key.data.shape[self.index.ndim]

    @property
    def limit(self) -> int | None:
        """How many tokens a row can take; `None` if there is no end to it."""
        if self.kind == "linear":
            return self.capacity
        return int(self.kind[10:]) if self.kind.startswith("positions_") else None

    def replace(self, **changes: Any) -> "Entry":
        return dataclasses.replace(self, **changes)

    def map_rows(self, function: Callable[..., Any], *others: "Entry") -> "Entry":
        """Maps over every leaf that has the batch axes."""
        parts = [entry.replace(marker=None) for entry in (self, *others)]
        return jax.tree.map(function, *parts).replace(marker=self.marker)

    def map_slots(self, function: Callable[..., Any], *others: "Entry") -> "Entry":
        """Maps over every leaf that has a slot axis, which is axis `index.ndim`."""
        key, value = jax.tree.map(function, *((e.key, e.value) for e in (self, *others)))
        return self.replace(key=key, value=value)

    def leaves(self) -> dict[str, Array]:
        """As the collection holds it."""
        named = {
            f"kind_{self.kind}": self.marker,
            "cache_index": self.index,
            "cache_fault": self.fault,
            "next_lengths": self.pending,
            "oldest_position": self.oldest,
        }
        for name, stored in (("key", self.key), ("value", self.value)):
            if stored is not None:
                named |= {f"cached_{name}": stored.data, f"{name}_scale": stored.scale}
        return {name: leaf for name, leaf in named.items() if leaf is not None}


def read_entry(node: Cache, path: str) -> Entry | None:
    """The entry that the leaves directly in `node` make up, if it has any leaves."""
    leaves = {name: leaf for name, leaf in node.items() if not isinstance(leaf, Mapping)}
    if not leaves:
        return None
    marker = next((name for name in leaves if _KIND.fullmatch(str(name))), None)
    if marker is None:
        raise _foreign(path, leaves)

    def take(name: str) -> Any:
        if not hasattr(leaves.get(name), "shape"):
            raise CacheError(f"The cache has lost its leaf '{path}{name}'; use a new `init_cache`.")
        return leaves.pop(name)

    def stored(name: str) -> Stored:
        data = take(f"cached_{name}")
        return Stored(data, take(f"{name}_scale") if data.dtype == jnp.int8 else None)

    kind = marker.removeprefix("kind_")
    entry = Entry(
        kind=kind,
        marker=take(marker),
        index=take("cache_index"),
        fault=take("cache_fault"),
        pending=take("next_lengths"),
        oldest=take("oldest_position") if kind.startswith("ring") else None,
        key=None if kind.startswith("positions") else stored("key"),
        value=None if kind.startswith("positions") else stored("value"),
    )
    if leaves:
        raise _foreign(path, leaves)
    if not _is_whole(entry):
        shapes = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in entry.leaves().items()}
        raise CacheError(
            f"The cache's leaves at '{path or '/'}' do not belong together: {shapes}. "
            "Change a cache with `select_rows`, `resize_cache` and the like, not leaf by leaf."
        )
    return entry


def _is_whole(entry: Entry) -> bool:
    rows, rank = entry.index.shape, entry.index.ndim
    counters = jax.tree.leaves((entry.index, entry.fault, entry.pending, entry.oldest))
    if rows[: entry.marker.ndim] != entry.marker.shape:
        return False
    if any(leaf.shape != rows or leaf.dtype != jnp.int32 for leaf in counters):
        return False
    if entry.key is None or entry.value is None:
        return True
    slots = entry.key.data.shape[:-1]
    return (
        len(slots) == rank + 2
        and slots[:rank] == rows
        and slots[rank] >= (entry.window or 0)
        and entry.value.data.shape[:-1] == slots
        and all(s.scale is None or s.scale.shape == slots for s in (entry.key, entry.value))
    )


def _foreign(path: str, leaves: Cache) -> CacheError:
    if "cached_key" in leaves:
        return CacheError(
            f"The cache leaf '{path}cached_key' was not made by a flax_cached_attn layer. Import "
            "that attention layer from flax_cached_attn, and make a new cache with `init_cache`."
        )
    return CacheError(
        f"The cache leaf '{path}{next(iter(leaves))}' is not one of flax_cached_attn's, so there "
        "is no telling how to keep it in step. Replace a position counter with `Positions`. "
        "Generation carries no other state: keep that in a collection of its own, and step the "
        "model yourself, with `apply(..., mutable=['cache', <that collection>])`."
    )


def map_entries(function: Callable[[str, Entry], Entry], cache: Cache) -> Any:
    """The cache with each entry replaced by `function(path, entry)`."""
    if not isinstance(cache, Mapping):
        raise TypeError(f'Expected a model\'s "cache" collection, got a {type(cache).__name__}.')
    if "params" in cache and isinstance(cache.get("cache"), Mapping):
        raise CacheError('These are all the variables; pass only `variables["cache"]`.')

    def visit(node: Cache, path: str) -> dict[str, Any]:
        entry = read_entry(node, path)
        own = {} if entry is None else function(path, entry).leaves()
        children = sorted(name for name in node if isinstance(node[name], Mapping))
        return own | {name: visit(node[name], f"{path}{name}/") for name in children}

    result = visit(cache, "")
    if not jax.tree.leaves(result):
        raise CacheError("The cache has no layers. Build the model with `decode=True`.")
    return FrozenDict(result) if isinstance(cache, FrozenDict) else result


def entries(cache: Cache) -> dict[str, Entry]:
    """Every entry, by its path."""
    found: dict[str, Entry] = {}
    map_entries(found.setdefault, cache)
    return found
