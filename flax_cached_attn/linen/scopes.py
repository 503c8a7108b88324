"""Carries `PassFlags` to the layers inside a linen model.

They travel as a flag of Flax's scope, which lifted transforms pass on and `nn.jit` keys its traces
by. A global would do neither.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import numpy as np

from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.protocol import Method, PassFlags, adapter_of

_FLAG = "flax_cached_attn"


def _is_to_linen(module: nn.Module) -> bool:
    """It does not import NNX to find out."""
    return isinstance(module, getattr(sys.modules.get("flax.nnx.bridge"), "ToLinen", ()))


def flags_of(module: nn.Module) -> PassFlags:
    assert module.scope is not None
    return module.scope.flags.get(_FLAG, PassFlags())


def apply(
    model: nn.Module,
    variables: Mapping[str, Any],
    flags: PassFlags,
    method: Method,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    mutable: Any = ("cache",),
) -> tuple[Any, Any]:
    """`model.apply` with these flags. Returns the output and the mutable collections."""
    kwargs = dict(kwargs)
    if type(model).apply is not nn.Module.apply:
        with _handing_on(flags, root=type(model)):
            return _own_apply(model, variables, method, args, kwargs, mutable)
    rngs = kwargs.pop("rngs", None)

    def run(scope: Any) -> Any:
        # `Module.apply` binds the model in the same way, but offers no way to set flags.
        return bound_method(model.clone(parent=scope, _deep_clone=True), method)(*args, **kwargs)

    with _handing_on(flags):
        return flax.core.apply(run, mutable=mutable, flags={_FLAG: flags})(variables, rngs=rngs)


@contextlib.contextmanager
def _handing_on(flags: PassFlags, root: type | None = None) -> Iterator[None]:
    """Hands the flags to the scopes that a further `apply` makes, which start with none."""
    # What an inner model does with its tokens is its own affair, so it is not audited.
    inner = dataclasses.replace(flags, audit=False)

    def set_flag(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        scope = context.module.scope
        if scope is not None and _FLAG not in scope.flags and scope.is_mutable_collection("cache"):
            own = flags if type(context.module) is root else inner
            scope.flags = flax.core.freeze({**scope.flags, _FLAG: own})
        if scope is not None and flags.keeps_initial_state:
            scope.put_variable = functools.partial(_put_once, scope)
        with contextlib.ExitStack() as during_call:
            if scope is not None and "param" not in vars(scope):
                scope.param = functools.partial(_quick_param, scope)
                during_call.callback(delattr, scope, "param")
            if (
                scope is not None
                and context.method_name == "__call__"
                and _is_to_linen(context.module)
            ):
                during_call.enter_context(_reaching_nnx(context.module))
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


def _quick_param(
    scope: Any, name: str, init_fn: Any, *args: Any, unbox: bool = True, **kwargs: Any
) -> Any:
    """A scope's `param`, which does not trace an initialiser that is given the parameter's shape.

    Flax traces the initialiser at every use, which is a third of the time to trace a model.
    """
    shapes = [np.shape(x) for x in jax.tree.leaves(scope.get_variable("params", name))]
    if args and type(args[0]) in (tuple, list) and shapes == [tuple(args[0])]:
        return scope.variable("params", name, unbox=unbox).value
    return type(scope).param(scope, name, init_fn, *args, unbox=unbox, **kwargs)


def _put_once(scope: Any, collection: str, name: str, value: Any) -> None:
    """A scope's `put_variable`, by which a leaf of the cache keeps the first value that it gets."""
    if collection != "cache" or isinstance(value, Mapping) or not scope.has_variable("cache", name):
        type(scope).put_variable(scope, collection, name, value)


@contextlib.contextmanager
def _reaching_nnx(wrapper: Any) -> Iterator[None]:
    """A `ToLinen` builds its NNX module at each call, which must then be given the flags."""
    build, path = wrapper.nnx_class, "".join(f"{name}/" for name in wrapper.path)
    cache, flags = wrapper.variables.get("cache", {}), flags_of(wrapper)

    def prepared(*args: Any, **kwargs: Any) -> Any:
        return adapter_of("nnx").prepare_inside_linen(build(*args, **kwargs), flags, path, cache)

    object.__setattr__(wrapper, "nnx_class", prepared)
    try:
        yield
    finally:
        object.__setattr__(wrapper, "nnx_class", build)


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
