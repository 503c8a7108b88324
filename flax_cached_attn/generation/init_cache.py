"""`init_cache`: an empty cache for a model that its user will call directly."""

from typing import Any

from flax_cached_attn.cache.leaves import foreign_leaves
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.decoding import direct_calls
from flax_cached_attn.model.empty_cache import empty_cache
from flax_cached_attn.model.protocol import CallLog, Method, adapt, framework_of


def init_cache(
    model: Any,
    variables: Any = None,
    *example_args: Any,
    max_length: int | None,
    method: Method = None,
    check_model: bool = True,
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
        check_model: Whether to refuse a model that a cache would certainly break. What another
            argument or the model's own state could explain, such as an offset, is let be.
        **kwargs: For the model.

    Returns:
        Linen's `"cache"` collection, or an `nnx.State` to give to `nnx.update`.
    """
    if framework_of(model) == "nnx" and variables is not None:
        variables, example_args = None, (variables, *example_args)
    adapted, log = adapt(model, variables, method), CallLog()
    kwargs.pop("mutable", None)  # as copied from a call to `apply`
    cache = empty_cache(adapted, example_args, kwargs, max_length, log)
    if check_model and not adapted.is_bundled:
        arguments = PackedTree.pack((example_args, kwargs))
        example = direct_calls.Example(adapted, arguments, log.calls, bool(foreign_leaves(cache)))
        direct_calls.check(example, max_length)
    return adapted.export_cache(cache)
