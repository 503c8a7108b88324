"""Makes an empty cache by tracing a model."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax

from flax_cached_attn.cache.allocation import require_cache, zeros
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import map_entries, split_off_foreign
from flax_cached_attn.core.checks import count
from flax_cached_attn.core.sharding import Split, committed_device
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.errors import CacheError
from flax_cached_attn.model.protocol import CallLog, Model, PassFlags


def empty_cache(
    adapted: Model,
    example_args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    max_length: int | None,
    log: CallLog | None = None,
) -> Cache:
    """A plain, empty cache, on the mesh or the device where the weights and inputs are.

    What a model keeps there for itself has the value that it is made with.
    """
    max_length = None if max_length is None else count("max_length", max_length)
    flags = PassFlags(allocate=True, max_length=max_length, keeps_initial_state=True, log=log)

    def trace(model: Model, arguments: PackedTree) -> tuple[Cache, Cache]:
        args, keywords = arguments.unpack()
        return split_off_foreign(model.apply({}, args, keywords, flags)[1])

    given = adapted, PackedTree.pack((example_args, kwargs))
    shapes, foreign = jax.eval_shape(trace, *given)
    require_cache(adapted.name, shapes)
    if max_length is not None:
        map_entries(functools.partial(_check_capacity, max_length), shapes)
    split = Split.of_arguments(adapted, example_args)
    device = None if split else committed_device((adapted, example_args, kwargs))
    with jax.default_device(device) if device else contextlib.nullcontext():
        cache = zeros(shapes, split)
    if foreign:  # The compiler drops all of the model that these values do not need.
        cache = _merged(cache, jax.jit(lambda *given: trace(*given)[1])(*given))
    return cache if device is None else jax.device_put(cache, device)


def _merged(first: Cache, second: Cache) -> Cache:
    both = {name: _merged(first[name], second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}


def _check_capacity(max_length: int, path: str, entry: Entry) -> Entry:
    if entry.resizable and entry.limit != max_length:
        raise CacheError(
            f"`max_length={max_length}` did not reach the layer at '{path}', which has a capacity "
            f"of {entry.limit}: the model makes that cache itself. Set the size there and pass "
            "`max_length=None`, or use `resize_cache`."
        )
    return entry
