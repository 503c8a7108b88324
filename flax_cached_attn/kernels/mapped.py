"""Helps a kernel to serve `jax.vmap` by taking the mapped axis as further rows of its batch.

A chooser opts in with a method `under_vmap(target, *args)`, which `lowering.by_target` calls.
Every array in `args` has a new first axis, of size 1 if all the mapped calls share the array.
The method returns the results along such an axis, or `None` to have XLA's own operations mapped.
It reaches kernels only through `by_target`, so that an outer `vmap` can fold its axis in as well.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped


def count(*args: Any) -> int:
    """How many calls are mapped."""
    return max(len(leaf) for leaf in jax.tree.leaves(args))


def is_shared(*args: Any) -> bool:
    """Whether all the mapped calls have the same values for these arguments."""
    return all(len(leaf) == 1 for leaf in jax.tree.leaves(args))


def shared(tree: Any) -> Any:
    """Arguments that are shared, as a single call takes them."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[1:]), tree)


def as_rows(
    array: Shaped[Array, "#calls #batch *rest"], calls: int, batch: int
) -> Shaped[Array, "calls*batch *rest"]:
    """The rows of every call, one call after another."""
    rest = array.shape[2:]
    return jnp.broadcast_to(array, (calls, batch, *rest)).reshape(calls * batch, *rest)


def each(function: Callable[..., Array], *args: Any) -> Shaped[Array, "calls ..."]:
    """Maps a function over the calls, without copying the arguments that they share."""
    leaves, tree = jax.tree.flatten(args)
    axes = [None if is_shared(leaf) else 0 for leaf in leaves]
    leaves = [shared(leaf) if is_shared(leaf) else leaf for leaf in leaves]

    def of_leaves(leaves: list[Array]) -> Array:
        return function(*jax.tree.unflatten(tree, leaves))

    return jax.vmap(of_leaves, (axes,), axis_size=count(*args))(leaves)


def lengths_by_layer(
    lengths: Int[Array, " batch"], layer: Int[Array, ""], layers: int
) -> Int[Array, "layers batch"]:
    """Lengths that make a call on every layer of a stack leave all but one layer alone.

    The native kernels need the rows of a layer to be adjacent, and they are not when the mapped
    axis is outside the layers' axis. So a kernel is given the rows of all the layers, and skips
    the rows that have no tokens. This repeats the new tokens for each layer, but copies no cache.
    """
    is_chosen = jnp.arange(layers, dtype=jnp.int32) == layer
    return jnp.where(is_chosen[:, None], lengths[None], 0)
