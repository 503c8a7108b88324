"""Holds the layers of an `nn.scan` stack as entries of their own, as generation on a GPU does.

The entry at `path/` becomes those at `path/[0]/`, `path/[1]/` and so on, so that every function
on caches serves either form.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import leaves_of, read_entry
from flax_cached_attn.rewriting.unrolling import stack_layers, unstack_layers, without_stacking


def unstacked(cache: Cache) -> dict[str, Any]:
    """The cache with an entry for each layer."""
    children = {name: unstacked(node) for name, node in cache.items() if isinstance(node, Mapping)}
    entry = read_entry(cache, "")
    if entry is None or not entry.marker.ndim:
        return {**cache, **children}
    leaves = {name: unstack_layers(leaf) for name, leaf in leaves_of(entry).items()}
    for i in range(entry.marker.shape[0]):
        children[f"[{i}]"] = unstacked({name: layers[i] for name, layers in leaves.items()})
    return children


def restacked(cache: Cache) -> dict[str, Any]:
    """The cache as the model has it."""
    nodes = {name: restacked(n) if isinstance(n, Mapping) else n for name, n in cache.items()}
    layers: list[Any] = []
    while f"[{len(layers)}]" in nodes:
        layers.append(nodes.pop(f"[{len(layers)}]"))
    return nodes | (jax.tree.map(stack_layers, *layers) if layers else {})


def by_layers(model: Callable[[Cache], tuple[Any, Cache]], cache: Cache) -> tuple[Any, Any]:
    """Calls a model that takes and returns a stacked cache on an unstacked one, with no copy."""

    def call() -> tuple[Any, Any]:
        output, stacked = model(restacked(cache))
        return output, unstacked(stacked)

    return without_stacking(call)


def is_unstacked(cache: Cache) -> bool:
    """Whether `restacked` would change it."""
    return "[0]" in cache or any(is_unstacked(n) for n in cache.values() if isinstance(n, Mapping))
