"""A linen layer's entry, in the `"cache"` collection."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.attention.agreement import Surroundings
from flax_cached_attn.attention.layer_cache import AnyEntry, LayerCache
from flax_cached_attn.cache.entry import LEFT_BEHIND, Entry
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import CacheError
from flax_cached_attn.linen import surroundings
from flax_cached_attn.linen.scopes import flags_of


def path_of(module: nn.Module) -> str:
    return "".join(f"{name}/" for name in module.path)


class LinenCache(LayerCache):
    flax_allocates_in_a_call = True

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.layer_name, self.path, self.decode = type(layer).__name__, path_of(layer), layer.decode
        self.flags = flags_of(layer)
        self.only_allocates = layer.is_initializing() or self.flags.allocate

    def has_entry(self) -> bool:
        return "cache_index" in self._layer.variables.get("cache", {})

    def read_leaves(self) -> Mapping[str, Any]:
        surroundings.note_start(self._layer)
        if not (self.peeks or self._layer.is_mutable_collection("cache")):
            raise CacheError(
                f"{self.layer_name}{self.place} writes to the cache: pass `mutable=['cache']` to "
                "`apply`, and name 'cache' in the `variable_axes` of any `nn.scan` or `nn.vmap` "
                "around it. For a pass with no cache, use mode='full'."
            )
        return self._layer.variables.get("cache", {})

    def write_leaves(self, leaves: Mapping[str, Array]) -> None:
        for name, leaf in leaves.items():
            self._layer.put_variable("cache", name, leaf)

    def surroundings(self) -> Surroundings:
        return surroundings.records(self._layer)

    def change_attention_faults(self, change: Callable[[Array], Array]) -> None:
        surroundings.change_attention_faults(self._layer, change)

    def before_appending(self, entry: Entry, lengths: Int[Array, "*batch"], time: int) -> None:
        surroundings.check_own_counters(self._layer, lengths, time)

    def checked_against_others(self, entry: AnyEntry) -> AnyEntry:
        # Such a cache was made for a model with fewer layers, and this one would forget the past.
        if (index := surroundings.held_before(self._layer)) is None:
            return entry
        if not is_traced(index) and to_host(index).any():
            raise self.misfit("it has nothing for this layer, though others hold tokens")
        return entry.replace(fault=jnp.where(jnp.any(index), LEFT_BEHIND, entry.fault))
