"""Holds one set of counters for all the attention layers of a cache that are alike.

Their counters are equal, but a compiler cannot know that. So each layer would advance its own, and
work out its own slots and rotary angles. Given the same arrays, the compiler does all that once,
and a call of the program passes a third as many arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flax_cached_attn.cache.entry import OUT_OF_STEP, Cache, Entry, flagged
from flax_cached_attn.cache.leaves import entries, map_entries

_SHARED = ("marker", "index", "fault", "pending", "oldest", "prompt_lengths")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedCache:
    """A cache as generation's loops carry it.

    Attributes:
        arrays: Its distinct leaves.
        structure: That of the cache.
        sources: For each leaf of the cache, which of the arrays it is.
    """

    arrays: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    sources: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, cache: Cache) -> "PackedCache":
        """Layers that are alike pool their faults, and flag a row if its length differs."""
        found, groups = entries(cache), {group[0]: group[1:] for group in _groups(cache)}

        def pooled(path: str, entry: Entry) -> Entry:
            if not (others := [found[other] for other in groups.get(path, ())]):
                return entry
            apart = functools.reduce(jnp.logical_or, [e.index != entry.index for e in others])
            faults = [entry.fault, *(e.fault for e in others), jnp.where(apart, OUT_OF_STEP, 0)]
            return entry.replace(fault=functools.reduce(flagged, faults))

        return cls.of_agreeing(map_entries(pooled, cache))

    @classmethod
    def of_agreeing(cls, cache: Cache) -> "PackedCache":
        """For a cache that is empty or has come out of a `PackedCache`. It computes nothing."""
        leaves, structure = jax.tree.flatten(cache)
        kept, sources = _plan(structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))
        return cls([leaves[i] for i in kept], structure, sources)

    @property
    def cache(self) -> Cache:
        """One array stands in several places in it, so it cannot be donated."""
        return self.structure.unflatten([self.arrays[i] for i in self.sources])

    def changed(self, function: Callable[..., Cache], *args: Any) -> "PackedCache":
        return PackedCache.of(function(self.cache, *args))

    def separated(self) -> Cache:
        """The cache, with an array of its own in every place."""
        leaves, first = [self.arrays[i] for i in self.sources], dict[int, int]()
        repeats = [at for at, i in enumerate(self.sources) if first.setdefault(i, at) != at]
        for at, copy in zip(repeats, _copies([leaves[at] for at in repeats]), strict=True):
            leaves[at] = copy
        return self.structure.unflatten(leaves)


@jax.jit
def _copies(arrays: list[Array]) -> list[Array]:
    return [jnp.copy(array) for array in arrays]


@functools.lru_cache(maxsize=256)
def _plan(structure: Any, types: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The numbers of the leaves that are kept, and `PackedCache.sources`."""
    leaves = [jax.ShapeDtypeStruct(*kind) for kind in types]
    cache, numbers = structure.unflatten(leaves), {id(leaf): i for i, leaf in enumerate(leaves)}
    found, leaders = entries(cache), list(range(len(leaves)))
    for first, *others in _groups(cache):
        for name in (name for name in _SHARED if hasattr(found[first], name)):
            leader, *followers = (numbers[id(getattr(found[p], name))] for p in (first, *others))
            for follower in followers:
                leaders[follower] = leader
    places = {leaf: place for place, leaf in enumerate(sorted(set(leaders)))}
    return tuple(places), tuple(places[leader] for leader in leaders)


def _groups(cache: Cache) -> list[list[str]]:
    """The paths of the layers that are alike."""
    alike: dict[Hashable, list[str]] = {}
    for path, entry in entries(cache).items():
        # One layer alone may have keys that are too large for float16, and the error names it.
        if entry.holds_keys and entry.key.data.dtype != jnp.float16:
            kind = entry.describe(), entry.capacity, entry.marker.shape, entry.index.shape
            alike.setdefault(kind, []).append(path)
    return list(alike.values())
