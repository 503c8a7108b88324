"""Reads entries from the named arrays of a model's cache, and writes them back.

What has to be known when compiling (is this a ring, and how wide?) is in the *name* of a scalar
leaf, `kind_...`, because names survive `jit` and values do not.

A cache is any nested mapping: a dict, a `FrozenDict`, or an `nnx.State`, whose keys may be ints
and whose leaves are `nnx.Variable`s.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flax_cached_attn.cache.entry import (
    Cache,
    Counter,
    Entry,
    Keys,
    Linear,
    OwnState,
    Ring,
    StaticKeys,
)
from flax_cached_attn.cache.forked import Forked
from flax_cached_attn.core.checks import is_concrete
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import Stored

_MARKER = re.compile(r"kind_(linear|static|state|ring_[1-9]\d*|positions(_[1-9]\d*)?)")
_OTHER_NAMES = re.compile(
    r"cache_(index|fault)|(next|prefix)_lengths|(last|next)_block_ids|oldest_position|state_\d+"
    r"|(cached|source)_(key|value)|cached_latent|(key|value)_scale"
    r"|shared_(lengths|(key|value)(_scale)?)"
)
_KEYS = {"cached_key", "cached_latent"}
_COUNTERS = {"index": "cache_index", "fault": "cache_fault", "pending": "next_lengths"}
_OPTIONAL = {
    "prefix": "prefix_lengths",
    "block_id": "last_block_ids",
    "next_blocks": "next_block_ids",
}


def is_entry_leaf(name: Any) -> bool:
    """Whether some kind of entry has a leaf of this name."""
    return bool(_MARKER.fullmatch(str(name)) or _OTHER_NAMES.fullmatch(str(name)))


def leaves_of(entry: Entry) -> dict[str, Array]:
    """An entry's arrays, by the names that they have in a cache."""
    named = {name: getattr(entry, field) for field, name in (_COUNTERS | _OPTIONAL).items()}
    match entry:
        case Counter():
            kind = f"positions_{entry.size}" if entry.size else "positions"
        case Linear():
            kind = "linear"
        case Ring():
            kind, named["oldest_position"] = f"ring_{entry.window}", entry.oldest
        case StaticKeys():
            kind = "static"
        case OwnState():
            kind = "state"
            named |= {f"state_{i}": leaf for i, leaf in enumerate(entry.state)}
    names = _stored_names(kind, is_latent=len(entry.stored) == 1)
    for (field, name), stored in zip(names.items(), entry.stored, strict=False):
        named[name], named[f"{field}_scale"] = stored.data, stored.scale
    if isinstance(entry, Forked):
        named["shared_lengths"] = entry.prompt_lengths
        for field, stored in zip(names, entry.prompts, strict=True):
            named[f"shared_{field}"], named[f"shared_{field}_scale"] = stored.data, stored.scale
    return {f"kind_{kind}": entry.marker} | {k: v for k, v in named.items() if v is not None}


def _stored_names(kind: str, is_latent: bool) -> dict[str, str]:
    start = "source" if kind == "static" else "cached"
    return {"key": "cached_latent"} if is_latent else {x: f"{start}_{x}" for x in ("key", "value")}


def read_entry(node: Cache, path: str) -> Entry | None:
    """The entry that the leaves directly in `node` make up, if it has any leaves."""
    leaves = {name: leaf for name, leaf in node.items() if not isinstance(leaf, Mapping)}
    if not leaves:
        return None
    marker = next((name for name in leaves if _MARKER.fullmatch(str(name))), None)
    if marker is None:
        raise _foreign(path, leaves)

    def take(name: str) -> Any:
        if not hasattr(leaves.get(name), "shape"):
            raise CacheError(f"The cache has lost its leaf '{path}{name}'; use a new `init_cache`.")
        return jax.tree.leaves(leaves.pop(name))[0]  # the array in a Variable

    def take_stored(name: str, scale: str) -> Stored:
        data = take(name)
        return Stored(data, take(scale) if data.dtype == jnp.int8 else None)

    check_not_donated(leaves)
    kind, _, number = marker.removeprefix("kind_").partition("_")
    fields = {"marker": take(marker)} | {field: take(name) for field, name in _COUNTERS.items()}
    if kind in ("linear", "ring"):
        fields |= {field: take(name) for field, name in _OPTIONAL.items() if name in leaves}
    if kind in ("linear", "ring", "static"):
        for field, name in _stored_names(kind, "cached_latent" in leaves).items():
            fields[field] = take_stored(name, f"{field}_scale")
    entry: Entry
    if kind == "positions":
        entry = Counter(**fields, size=int(number) if number else None)
    elif kind == "ring":
        entry = Ring(**fields, window=int(number), oldest=take("oldest_position"))
    elif kind == "state":
        arrays = sum(str(name).startswith("state_") for name in leaves)
        entry = OwnState(**fields, state=tuple(take(f"state_{i}") for i in range(arrays)))
    elif kind == "linear" and "shared_lengths" in leaves:
        names = [f"shared_{field}" for field in ("key", "value") if field in fields]
        prompts = tuple(take_stored(name, f"{name}_scale") for name in names)
        entry = Forked(**fields, prompts=prompts, prompt_lengths=take("shared_lengths"))
    else:
        entry = (Linear if kind == "linear" else StaticKeys)(**fields)
    if leaves:
        raise _foreign(path, leaves)
    if not _is_whole(entry):
        shapes = {name: f"{x.dtype}{list(x.shape)}" for name, x in leaves_of(entry).items()}
        raise CacheError(
            f"The cache's leaves at '{path or '/'}' do not belong together: {shapes}. "
            "Change a cache with `select_rows`, `resize_cache` and the like, not leaf by leaf."
        )
    return entry


def check_not_donated(cache: Any) -> None:
    leaves = jax.tree.leaves(cache)
    concrete = set(filter(is_concrete, set(map(type, leaves))))
    if any(type(leaf) in concrete and leaf.is_deleted() for leaf in leaves):
        raise CacheError(
            "This cache's memory has been reused, by `step` or by a `jit` that it was donated to. "
            "Go on with the cache that the call returned. To keep the old one too, step on a copy: "
            "`jax.tree.map(jnp.copy, cache)`. Caches that come from one another, as by `rewind` or "
            "`apply`, may share memory."
        )


def _is_whole(entry: Entry) -> bool:
    rows, rank = entry.index.shape, entry.index.ndim
    others = {"marker": None, "next_blocks": None}
    if entry.pending.shape[:-1] == rows and entry.pending.ndim:  # a mask
        others["pending"] = None
    counters = jax.tree.leaves(entry.only_counters().replace(**others))
    content = jax.tree.leaves(entry.fields(entry.content_fields) | {"prompts": None})
    if (
        rows[: entry.marker.ndim] != entry.marker.shape
        or any(leaf.shape != rows or leaf.dtype != jnp.int32 for leaf in counters)
        or any(leaf.shape[:rank] != rows for leaf in content)
    ):
        return False
    if not isinstance(entry, Keys):
        return True
    slots = entry.key.data.shape[:-1]
    return (
        len(slots) == rank + 2
        and (entry.rewind_limit or 0) >= 0
        and entry.stored[-1].data.shape[:-1] == slots
        and all(x.scale is None or x.scale.shape == slots for x in entry.stored)
    )


def _foreign(path: str, leaves: Cache) -> CacheError:
    if "cached_key" in leaves:
        return CacheError(
            f"The cache leaf '{path}cached_key' was not made by a flax_cached_attn layer. Import "
            "that attention layer from flax_cached_attn, and make a new cache with `init_cache`."
        )
    return CacheError(
        f"The cache leaf '{path}{next(iter(leaves))}' is not one of flax_cached_attn's, so there "
        "is no telling how to keep it in step. Replace a position counter with `Positions`, and "
        "keep any other state with `Recurrent`."
    )


def map_entries(function: Callable[[str, Any], Entry], cache: Cache) -> Any:
    """The cache, in the form that it came in, with each entry replaced by `function(path, it)`."""
    _check_is_cache(cache)

    def visit(node: Cache, path: str) -> dict[Any, Any]:
        entry = read_entry(node, path)
        own = {} if entry is None else leaves_of(function(path, entry))
        if entry is not None and node["cache_index"] is not entry.index:
            boxes = {name: jax.tree.structure(node.get(name, node["cache_index"])) for name in own}
            own = {name: jax.tree.unflatten(boxes[name], [leaf]) for name, leaf in own.items()}
        return own | {name: visit(child, f"{path}{name}/") for name, child in _children(node)}

    result = visit(cache, "")
    if not jax.tree.leaves(result):
        raise _no_layers()
    container: Any = type(cache)
    return container(result) if container.__module__.startswith("flax.") else result


def in_form_of(like: Cache, cache: Cache) -> Any:
    """The entries of `cache` in the containers of `like`, which has the same layers."""
    found = entries(cache)
    return map_entries(lambda path, _: found[path], like)


def entries(cache: Cache) -> dict[str, Any]:
    """Every entry, by its path."""
    _check_is_cache(cache)
    found = {path: read_entry(node, path) for path, node in _nodes(cache, "")}
    if not any(found.values()):
        raise _no_layers()
    return {path: entry for path, entry in found.items() if entry is not None}


def attention_nodes(cache: Cache) -> list[Any]:
    """The self-attention layers' parts of a cache, which may hold leaves of the model's own."""
    return [node for _, node in _nodes(cache, "") if "cache_fault" in node and _KEYS & node.keys()]


def foreign_leaves(cache: Cache) -> dict[str, Any]:
    """By path, the leaves of the modules that keep no entry."""
    return {
        f"{path}{name}": leaf
        for path, node in _nodes(cache, "")
        for name, leaf in node.items()
        if "next_lengths" not in node and not isinstance(leaf, Mapping)
    }


def split_off_foreign(cache: Cache) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The layers' leaves, and those that the model keeps for itself.

    The leaves of Flax's own attention count as a layer's, so that reading them names the remedy.
    """
    leaves = {name: leaf for name, leaf in cache.items() if not isinstance(leaf, Mapping)}
    parts = (leaves, {}) if "next_lengths" in leaves or "cached_key" in leaves else ({}, leaves)
    for name, child in _children(cache):
        for part, found in zip(parts, split_off_foreign(child), strict=True):
            part.update({name: found} if found else {})
    return parts


def _children(node: Cache) -> list[tuple[Any, Cache]]:
    children = [(name, child) for name, child in node.items() if isinstance(child, Mapping)]
    return sorted(children, key=lambda item: (isinstance(item[0], str), item[0]))


def _nodes(node: Cache, path: str) -> Iterator[tuple[str, Cache]]:
    yield path, node
    for name, child in _children(node):
        yield from _nodes(child, f"{path}{name}/")


def _check_is_cache(cache: Any) -> None:
    if not isinstance(cache, Mapping):
        raise TypeError(
            f'Expected a model\'s "cache" collection or `nnx.state(model, nnx.Cache)`, got a '
            f"{type(cache).__name__}."
        )
    if "params" in cache and isinstance(cache.get("cache"), Mapping):
        raise CacheError('These are all the variables; pass only `variables["cache"]`.')


def _no_layers() -> CacheError:
    return CacheError(
        "The cache has no layers. Build the model with `decode=True`, and make its cache with "
        "`init_cache`."
    )
