"""What `step` checks on the host, while its caller still has the cache and so can mend it.

This runs for every token, so it reads the counters of at most two layers.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Cache, Entry, StaticKeys
from flax_cached_attn.cache.leaves import check_not_donated, entries
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import CacheError


class _Layer(NamedTuple):
    """An entry's types, and the numbers of its counters among the cache's leaves."""

    path: str
    types: Entry
    numbers: dict[str, int]

    def counters(self, leaves: list[Array]) -> tuple[Entry, Any]:
        """The entry with those counters, and how many tokens each row is about to be fed."""
        found = {name: leaves[number] for name, number in self.numbers.items()}
        entry = self.types.replace(prefix=None, **found)
        return entry, counters.real_run(entry, None, entry.index.shape, 1)[0]


def check_before_step(cache: Cache) -> None:
    """Raises for a cache that is used up and, unless it is traced, for a row that cannot go on."""
    leaves, structure = jax.tree.flatten(cache)
    check_not_donated(leaves)
    if is_traced(leaves) or not isinstance(cache, Mapping):  # The program names a wrong type.
        return
    tightest, cross = _watched(structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))
    if tightest and to_host(leaves[tightest.numbers["index"]]).max() >= tightest.types.limit:
        counters.check_room(*tightest.counters(leaves), tightest.path)
    if cross and not to_host(leaves[cross.numbers["index"]]).all():
        entry, lengths = cross.counters(leaves)
        if (starts := (to_host(entry.index) == 0) & (lengths > 0)).any():
            raise CacheError(
                f"{counters.row_name(entry, starts)} is empty, and `step` does not read the source "
                f"of a `static_kv` layer{counters.place(cross.path)}. Start the row with `prefill`."
            )


@functools.lru_cache(maxsize=64)
def _watched(structure: Any, types: tuple[Any, ...]) -> tuple[_Layer | None, _Layer | None]:
    """The layer that fills first, and one that has a source."""
    leaves = [jax.ShapeDtypeStruct(*kind) for kind in types]
    numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
    layers = []
    for path, entry in entries(structure.unflatten(leaves)).items():
        found = entry.fields(("index", "fault", "pending"))
        layers.append(_Layer(path, entry, {name: numbers[id(x)] for name, x in found.items()}))
    limited = (layer for layer in layers if layer.types.limit)
    tightest = min(limited, key=lambda layer: layer.types.limit or 0, default=None)
    return tightest, next((layer for layer in layers if isinstance(layer.types, StaticKeys)), None)
