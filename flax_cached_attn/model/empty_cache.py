"""Makes an empty cache by tracing a model."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from flax_cached_attn.cache.allocation import require_cache, zeros
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import map_entries
from flax_cached_attn.core.checks import count
from flax_cached_attn.core.sharding import Split, committed_device
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.errors import CacheError
from flax_cached_attn.model.protocol import Method, Model, PassFlags, adapt, framework_of


def init_cache(
    model: Any,
    variables: Any = None,
    *example_args: Any,
    max_length: int | None,
    method: Method = None,
    **kwargs: Any,
) -> Any:
    """An empty cache for inputs like these. The model is traced, not run, and stays as it is.

    Args:
        model: A linen module whose attention layers have `decode=True`, or an NNX module.
        variables: A linen module's variables, among which a cache is ignored. An NNX module has
            none, and its inputs follow it directly.
        *example_args: Inputs with the right batch shape and dtypes, of any length.
        max_length: The capacity, which overrides the layers' field. `None` leaves it to them.
        method: The method to call in place of `__call__`, or its name.
        **kwargs: For the model.

    Returns:
        Linen's `"cache"` collection, or an `nnx.State` to give to `nnx.update`.
    """
    if framework_of(model) == "nnx" and variables is not None:
        variables, example_args = None, (variables, *example_args)
    adapted = adapt(model, variables, method)
    kwargs.pop("mutable", None)  # as copied from a call to `apply`
    return adapted.export_cache(empty_cache(adapted, example_args, kwargs, max_length))


def empty_cache(
    adapted: Model, example_args: tuple[Any, ...], kwargs: Mapping[str, Any], max_length: int | None
) -> Cache:
    """A plain, empty cache, on the mesh or the device where the weights and inputs are."""
    flags = PassFlags(
        allocate=True, max_length=None if max_length is None else count("max_length", max_length)
    )

    def trace(model: Model, arguments: PackedTree) -> Cache:
        args, keywords = arguments.unpack()
        return model.apply({}, args, keywords, flags)[1]

    shapes = jax.eval_shape(trace, adapted, PackedTree.pack((example_args, kwargs)))
    require_cache(adapted.name, shapes)
    if max_length is not None:
        map_entries(functools.partial(_check_capacity, max_length), shapes)
    split = Split.of_arguments(adapted, example_args)
    device = None if split else committed_device((adapted, example_args, kwargs))
    if device is None:
        return zeros(shapes, split)
    with jax.default_device(device):
        return jax.device_put(zeros(shapes, None), device)


def _check_capacity(max_length: int, path: str, entry: Entry) -> Entry:
    if entry.resizable and entry.limit != max_length:
        raise CacheError(
            f"`max_length={max_length}` did not reach the layer at '{path}', which has a capacity "
            f"of {entry.limit}: the model makes that cache itself. Set the size there and pass "
            "`max_length=None`, or use `resize_cache`."
        )
    return entry
