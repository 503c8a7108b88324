"""Makes an empty cache by tracing a model, and carries requests to the layers inside it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from flax_cached_attn._checks import count
from flax_cached_attn._sharding import Split
from flax_cached_attn._trees import Mixed
from flax_cached_attn.cache.entry import Cache, Entry, map_entries
from flax_cached_attn.errors import ModelContractError

Method = Callable[..., Any] | str | None

_FLAG = "flax_cached_attn"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller of a model wants from the layers in it.

    It travels as a flag of Flax's scope, which lifted transforms pass on and `nn.jit` keys its
    traces by. A global would do neither.

    Attributes:
        allocate: Make an empty cache and store nothing in it.
        max_length: Overrides the layers' field.
        audit: This is generation's trial pass of one token. Layers raise if they see a breach
            of the model contract, and give a capacity of 0 where they have no `max_length`.
        split: Where the cache goes on a mesh.
    """

    allocate: bool = False
    max_length: int | None = None
    audit: bool = False
    split: Split | None = None


def request_of(module: nn.Module) -> Request:
    assert module.scope is not None
    return module.scope.flags.get(_FLAG, Request())


def apply(
    model: nn.Module,
    variables: Mapping[str, Any],
    request: Request,
    method: Method,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> tuple[Any, Any]:
    """`model.apply` with a mutable cache and a request. Returns the output and the cache."""
    kwargs = dict(kwargs)
    rngs = kwargs.pop("rngs", None)

    def run(scope: Any) -> Any:
        # `Module.apply` binds the model in the same way, but offers no way to set flags.
        return bound_method(model.clone(parent=scope, _deep_clone=True), method)(*args, **kwargs)

    with_flag = flax.core.apply(run, mutable=["cache"], flags={_FLAG: request})
    output, changed = with_flag(variables, rngs=rngs)
    return output, changed.get("cache", {})


def bound_method(model: nn.Module, method: Method) -> Callable[..., Any]:
    if method is None or isinstance(method, str):
        return getattr(model, method or "__call__")
    function = method.__func__ if isinstance(getattr(method, "__self__", 0), nn.Module) else method  # type: ignore[attr-defined]
    return functools.partial(function, model)


def without_cache(model: nn.Module, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The variables other than the cache, once both arguments are seen to be what they should."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an instance of a flax.linen module, got {model!r:.80}.")
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"`variables` must be a mapping such as {{'params': ...}}, got {type(variables)}."
        )
    return {name: collection for name, collection in variables.items() if name != "cache"}


def require_cache(model: nn.Module, cache: Cache) -> None:
    if not jax.tree.leaves(cache):
        raise ModelContractError(
            f"{type(model).__name__} made no cache. Import its attention layers from "
            "flax_cached_attn and build them with `decode=True`."
        )


def zeros(shapes: Cache, split: Split | None) -> Any:
    """An empty cache of these shapes, on a mesh if there is a `split`."""
    return _on_mesh(lambda leaf, to: jnp.zeros(leaf.shape, leaf.dtype, device=to), shapes, split)


def placed(cache: Cache, split: Split | None) -> Any:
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
            fitted = split.fitted(entry.batch[0], entry.key.data.shape[-2] if entry.key else 1)
            stack = entry.marker.ndim
            spec = PartitionSpec(*[None] * stack, *fitted.spec(leaf.ndim - stack))
            return NamedSharding(split.mesh, spec)

        return jax.tree.map(lambda leaf: function(leaf, sharding(leaf)), entry)

    return map_entries(change, cache)


def init_cache(
    model: nn.Module,
    variables: Mapping[str, Any],
    *example_args: Any,
    max_length: int | None,
    method: Method = None,
    **kwargs: Any,
) -> Any:
    """An empty `"cache"` collection for inputs like these. The model is traced, not run.

    Args:
        model: A linen module whose attention layers have `decode=True`.
        variables: Its variables. A cache among them is ignored.
        *example_args: Inputs with the right batch shape and dtypes, of any length.
        max_length: The capacity, which overrides the layers' field. `None` leaves it to them.
        method: As for `model.apply`.
        **kwargs: For the model.
    """
    request = Request(
        allocate=True, max_length=None if max_length is None else count("max_length", max_length)
    )
    variables = without_cache(model, variables)
    kwargs.pop("mutable", None)  # as copied from a call to `apply`

    def trace(arguments: Mixed) -> Any:
        weights, args, keywords = arguments.unpack()
        return apply(model, weights, request, method, args, keywords)[1]

    shapes = jax.eval_shape(trace, Mixed.pack((variables, example_args, kwargs)))
    require_cache(model, shapes)
    return zeros(shapes, Split.of_arguments(variables, example_args))
