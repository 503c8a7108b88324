"""A loop that carries its small integer arrays as one, so that one kernel updates them all."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.core.sharding import while_loop

Carry = TypeVar("Carry")
Joined = tuple[Int[Array, "counters batch"], list[Any]]


def while_loop_with_joined(
    like: Int[Array, " batch"],
    goes_on: Callable[[Carry], Array],
    body: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """`while_loop`, in which the carry's arrays of the type of `like` are stacked."""
    leaves, structure = jax.tree.flatten(carry)
    places = [i for i, leaf in enumerate(leaves) if jax.typeof(leaf) == jax.typeof(like)]

    def joined(carry: Carry) -> Joined:
        leaves = jax.tree.leaves(carry)
        others = [None if i in places else leaf for i, leaf in enumerate(leaves)]
        return jnp.stack([leaves[i] for i in places]), others

    def apart(both: Joined) -> Carry:
        counters = dict(zip(places, both[0], strict=True))
        leaves = [counters.get(i, leaf) for i, leaf in enumerate(both[1])]
        return jax.tree.unflatten(structure, leaves)

    return apart(
        while_loop(lambda x: goes_on(apart(x)), lambda x: joined(body(apart(x))), joined(carry))
    )
