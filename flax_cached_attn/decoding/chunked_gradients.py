"""A scan over the chunks of a text, whose backward pass holds one cache and one chunk's logits.

A rematerialized scan would keep its carry, the whole cache, for every chunk. But a linear cache is
only appended to, so the final one can stand in for all of them: later slots are out of sight.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.checks import is_traced

# Takes the arrays that all chunks share, the cache and a chunk. Returns the cache and an output.
_Body = Callable[[list[Array], Cache, Any], tuple[Cache, Any]]


def scan_chunks(
    step: Callable[[Cache, Any], tuple[Cache, Any]], cache: Cache, chunks: Any
) -> tuple[Cache, Any]:
    """Scans `step(cache, chunk) -> (cache, output)` over the first axis of `chunks`.

    A custom derivative treats whatever its function closes over as a constant, and a user's model
    may close over an array that is being differentiated. So the step is traced first, and every
    traced array that it reads becomes an argument.
    """
    first = jax.tree.map(lambda leaf: leaf[0], chunks)
    closed, shapes = jax.make_jaxpr(step, return_shape=True)(cache, first)
    jaxpr, constants = closed.jaxpr, [None if is_traced(x) else x for x in closed.consts]

    def body(fixed: list[Array], cache: Cache, chunk: Any) -> tuple[Cache, Any]:
        traced = iter(fixed)
        values = [next(traced) if x is None else x for x in constants]
        results = jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves((cache, chunk)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return _scan(body, [*filter(is_traced, closed.consts)], cache, chunks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan(body: _Body, fixed: list[Array], cache: Cache, chunks: Any) -> tuple[Cache, Any]:
    return lax.scan(functools.partial(body, fixed), cache, chunks)


@_scan.defjvp
def _differentiate(body: _Body, primals: Any, tangents: Any) -> Any:
    fixed, cache, chunks = primals
    for path, entry in entries(cache).items():
        if any(stored.data.dtype == jnp.int8 for stored in entry.stored):
            raise ValueError(
                f"`score` cannot be differentiated through an int8 cache{counters.place(path)}, "
                "which passes no gradient from one call to the next. Use a float `cache_dtype`."
            )
    if len(jax.tree.leaves(chunks)[0]) == 1:
        return jax.jvp(functools.partial(_scan.fun, body), primals, tangents)
    # A second derivative goes through these slots, so their gradient must not be stopped.
    final = entries(_scan(body, fixed, cache, chunks)[0])

    def with_final_slots(path: str, entry: Any) -> Any:
        if not entry.resizable:
            return entry
        slots = (x.fields(entry.content_fields) for x in (entry, final[path]))
        return entry.replace(**jax.tree.map(_with_value, *slots))

    def scan(fixed: list[Array], cache: Cache, chunks: Any) -> tuple[Cache, Any]:
        def step(cache: Cache, chunk: Any) -> tuple[Cache, Any]:
            return body(fixed, map_entries(with_final_slots, cache), chunk)

        return lax.scan(jax.checkpoint(step, prevent_cse=False), cache, chunks)

    return jax.jvp(scan, primals, tangents)


@jax.custom_jvp
def _with_value(array: Array, value: Array) -> Array:
    """`value`, with the derivative of `array`."""
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
