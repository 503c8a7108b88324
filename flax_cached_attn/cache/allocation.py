"""Makes an empty cache from its shapes, and lays a cache out on a mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import map_entries
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.lowering import Target, with_kernels
from flax_cached_attn.kernels.native import copies as native_copies

# A smaller cache reuses memory that the allocator already holds, which is quicker to overwrite.
_LEAST_LAZY_BYTES = 2**25


def require_cache(name: str, cache: Cache) -> None:
    if not jax.tree.leaves(cache):
        raise ModelContractError(
            f"{name} made no cache. Import its attention layers from "
            "flax_cached_attn and build them with `decode=True`."
        )


def resized(leaf: Any, axis: int, size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*leaf.shape[:axis], size, *leaf.shape[axis + 1 :]), leaf.dtype)


def resized_types(shapes: Cache, batch: int, capacity: int) -> Cache:
    """The types of a cache like this one, with so many rows and, but for its rings, slots."""

    def sized(path: str, entry: Any) -> Entry:
        entry = entry.map_rows(lambda leaf: resized(leaf, entry.marker.ndim, batch))
        slots = functools.partial(resized, axis=entry.index.ndim, size=capacity)
        return entry.map_slots(slots) if entry.resizable else entry

    return map_entries(sized, shapes)


def zeros(shapes: Cache, split: Split | None) -> Any:
    """An empty cache of these shapes, on a mesh if there is a `split`."""
    return _on_mesh(lambda leaf, to: jnp.zeros(leaf.shape, leaf.dtype, device=to), shapes, split)


def lazy_zeros(shapes: Cache, split: Split | None) -> Any:
    """`zeros`, for a compiled program. On a CPU, a large cache then pays only for what is used."""

    def natively(jaxpr: Any, target: Target) -> Sequence[Array]:
        if not target.is_one_cpu:
            return jax.core.eval_jaxpr(jaxpr, ())
        return native_copies.zeros([variable.aval for variable in jaxpr.outvars])

    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    if split is not None or size < _LEAST_LAZY_BYTES or not native.status().automatic:
        return zeros(shapes, split)
    return with_kernels(lambda: zeros(shapes, None), natively)


def laid_out(cache: Cache, split: Split | None) -> Any:
    """The cache, laid out as `zeros` would have it."""
    return _on_mesh(
        lambda leaf, to: leaf if to is None else jax.lax.with_sharding_constraint(leaf, to),
        cache,
        split,
    )


def _on_mesh(function: Callable[[Any, Any], Any], cache: Cache, split: Split | None) -> Any:
    def change(path: str, entry: Entry) -> Entry:
        def sharding(leaf: Any) -> NamedSharding | None:
            if split is None or len(entry.batch) != 1:
                return None
            heads = entry.stored[0].data.shape[-2] if entry.stored else 1
            stack = entry.marker.ndim
            # Only keys and values have heads. Recurrent state is split by rows alone.
            axes = leaf.ndim - stack if entry.stored else min(leaf.ndim - stack, 1)
            spec = PartitionSpec(*[None] * stack, *split.fitted(entry.batch[0], heads).spec(axes))
            return NamedSharding(split.mesh, spec)

        return jax.tree.map(lambda leaf: function(leaf, sharding(leaf)), entry)

    return map_entries(change, cache)
