"""The compiled programs that make and copy caches."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.cache import allocation, operations, stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.model.programs import program


@program(static=(0, 1, 2, 3), keep_unused=True)
def empty_cache(
    info: ModelInfo, batch: int, capacity: int, split: Split | None, anchor: Any = None
) -> PackedCache:
    """`anchor` is from `Placement.anchor`, and chooses the device."""
    return PackedCache.of_agreeing(allocation.lazy_zeros(info.cache_types(batch, capacity), split))


@program(static=(1, 2, 3), keep_unused=True)
def imported_cache(
    cache: Cache, capacity: int, unstack: bool, split: Split | None, anchor: Any = None
) -> PackedCache:
    """A copy of a caller's cache, with this capacity."""
    cache = operations.resize_cache(cache, capacity)
    cache = stacks.unstacked(cache) if unstack else jax.tree.map(jnp.copy, cache)
    return PackedCache.of(allocation.laid_out(cache, split))


@program(static=(1, 2))
def exported_cache(packed: PackedCache, capacity: int, split: Split | None) -> Any:
    """The cache as the model has it, with this capacity."""
    cache = stacks.restacked(operations.resize_cache(packed.cache, capacity))
    return allocation.laid_out(jax.tree.map(jnp.copy, cache), split)


@program(static=(3, 4))
def copy_rows(
    packed: PackedCache,
    rows: Int[Array, " n"],
    keep: Int[Array, " n"] | None,
    capacity: int,
    split: Split | None,
) -> PackedCache:
    """A cache of these rows, each with only its first `keep` tokens if that is given."""
    cache = operations.select_rows(packed.cache, rows)
    if keep is not None:
        excess = jnp.where(keep > 0, operations.cache_lengths(cache) - keep, 0)
        cache = operations.reset(operations.rewind(cache, excess), keep == 0)
    return PackedCache.of(allocation.laid_out(operations.resize_cache(cache, capacity), split))


@program(static=(2, 3))
def share_rows(
    packed: PackedCache, rows: Int[Array, " n"], copies: int, capacity: int
) -> PackedCache:
    """`copies` rows for each of these, which share its keys and can take `capacity` more tokens."""
    cache = operations.select_rows(packed.cache, rows)
    return PackedCache.of(operations.sharing_prompts(cache, copies, capacity))


@program(static=(1,))
def unshared(packed: PackedCache, capacity: int) -> PackedCache:
    return packed.changed(operations.unshared, capacity)


@program(donate_argnums=0)
def put_rows(whole: tuple[PackedCache, Any], rows: Int[Array, " n"], part: Any) -> Any:
    """For a cache and a pytree of `[batch, ...]` arrays. Rows past the last are dropped."""
    return inserted(whole[0], rows, part[0]), set_rows(whole[1], rows, part[1])


def inserted(packed: Any, rows: Int[Array, " n"], other: Any) -> Any:
    return packed and packed.changed(operations.insert_rows, rows, other.cache)


@program()
def take_rows(tree: Any, rows: Int[Array, " n"]) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


@program()
def set_rows(tree: Any, rows: Int[Array, " n"], new: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.asarray(x).at[rows].set(y, mode="drop"), tree, new)


@program(static=(2,), donate_argnums=0)
def with_groups(
    packed: PackedCache, prefix_lengths: Int[Array, " batch"] | None, has_blocks: bool
) -> PackedCache:
    """Ready for prompts that have a bidirectional prefix, or blocks."""
    if prefix_lengths is not None:
        packed = packed.changed(operations.with_prefix_lengths, prefix_lengths)
    return packed.changed(operations.recording_blocks) if has_blocks else packed
