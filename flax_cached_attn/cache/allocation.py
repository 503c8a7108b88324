"""Makes an empty cache by tracing a model, and carries requests to the layers inside it."""

import contextlib
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from flax_cached_attn._checks import count
from flax_cached_attn._sharding import Split, committed_device
from flax_cached_attn._trees import Mixed
from flax_cached_attn.cache.entry import Cache, Entry, map_entries
from flax_cached_attn.errors import CacheError, ModelContractError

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
            of the model contract.
        unsized: Layers with no `max_length` give a capacity of 0, for generation to choose.
        split: Where the cache goes on a mesh.
    """

    allocate: bool = False
    max_length: int | None = None
    audit: bool = False
    unsized: bool = False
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
    mutable: Any = ("cache",),
) -> tuple[Any, Any]:
    """`model.apply` with a request. Returns the output and the mutable collections."""
    kwargs = dict(kwargs)
    if type(model).apply is not nn.Module.apply:
        with _requesting(request, root=type(model)):
            return _own_apply(model, variables, method, args, kwargs, mutable)
    rngs = kwargs.pop("rngs", None)

    def run(scope: Any) -> Any:
        # `Module.apply` binds the model in the same way, but offers no way to set flags.
        return bound_method(model.clone(parent=scope, _deep_clone=True), method)(*args, **kwargs)

    with _requesting(request):
        return flax.core.apply(run, mutable=mutable, flags={_FLAG: request})(variables, rngs=rngs)


@contextlib.contextmanager
def _requesting(request: Request, root: type | None = None) -> Iterator[None]:
    """Hands the request to the scopes that a further `apply` makes, which start with no flags."""
    # What an inner model does with its tokens is its own affair, so it is not audited.
    inner = dataclasses.replace(request, audit=False)

    def set_flag(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        scope = context.module.scope
        if scope is not None and _FLAG not in scope.flags and scope.is_mutable_collection("cache"):
            own = request if type(context.module) is root else inner
            scope.flags = flax.core.freeze({**scope.flags, _FLAG: own})
        return call(*args, **kwargs)

    try:
        with nn.intercept_methods(set_flag):
            yield
    except AssertionError as error:
        # Flax's `scan` fails a bare assertion when a leaf has too few axes to be stacked as asked.
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        if not error.args and innermost.filename.endswith("axes_scan.py"):
            raise CacheError(
                "`nn.scan` could not stack a collection on the axis that it was given. The cache "
                "must be stacked on axis 0: use `variable_axes={'cache': 0, ...}`."
            ) from error
        raise


def _own_apply(
    model: nn.Module,
    variables: Mapping[str, Any],
    method: Method,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mutable: Any,
) -> tuple[Any, Any]:
    kwargs["mutable"] = list(mutable) if isinstance(mutable, tuple) else mutable
    if method is not None:
        kwargs["method"] = method
    problem = (
        f"{type(model).__name__} overrides `apply`, which must then take `mutable` and `method` "
        "and return `(output, state)`, as Flax's does. Pass them on, or give it another name."
    )
    try:
        inspect.signature(model.apply).bind(variables, *args, **kwargs)
    except TypeError as error:
        raise ModelContractError(f"{problem} Calling it failed: {error}.") from None
    result = model.apply(variables, *args, **kwargs)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ModelContractError(problem)
    return result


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
        return apply(model, weights, request, method, args, keywords)[1].get("cache", {})

    shapes = jax.eval_shape(trace, Mixed.pack((variables, example_args, kwargs)))
    require_cache(model, shapes)
    if max_length is not None:
        map_entries(functools.partial(_check_capacity, max_length), shapes)
    split = Split.of_arguments(variables, example_args)
    device = None if split else committed_device((variables, example_args, kwargs))
    if device is None:
        return zeros(shapes, split)
    with jax.default_device(device):
        return jax.device_put(zeros(shapes, None), device)


def _check_capacity(max_length: int, path: str, entry: Entry) -> Entry:
    if entry.kind == "linear" and entry.capacity != max_length:
        raise CacheError(
            f"`max_length={max_length}` did not reach the layer at '{path}', which has a capacity "
            f"of {entry.capacity}: the model makes that cache itself. Set the size there and pass "
            "`max_length=None`, or use `resize_cache`."
        )
    return entry
