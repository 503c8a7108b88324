"""Small argument checks that every layer of the package shares."""

import functools
import numbers
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np

_FRAMEWORKS = ("flax_cached_attn", "flax", "jax", "contextlib")


def warn(message: str) -> None:
    """Gives a `UserWarning` that points at the user's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, level)


def is_list(value: Any) -> bool:
    """Whether it is a sequence other than text."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def leaf_types(tree: Any) -> set[type]:
    """A model has hundreds of leaves of one type, and asking each for its class is slow."""
    return set(map(type, jax.tree.leaves(tree)))


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys, or the type of one."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", bool), jax.dtypes.prng_key)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value cannot be looked at."""
    return any(issubclass(kind, jax.core.Tracer) for kind in leaf_types(trees))


def under_jit() -> bool:
    """Whether operations are being staged, which they are not under `grad` or `vmap` alone."""
    return not at_top_level() and is_traced(jax.device_put(0))


def at_top_level() -> bool:
    """Whether no transformation is running."""
    return jax.extend.core.get_opaque_trace_state() == _top_level()


@functools.cache
def _top_level() -> Any:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()


def is_concrete(kind: type) -> bool:
    """Whether values of this type are JAX arrays that lie on devices."""
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def to_host(array: Any) -> np.ndarray:
    """A concrete array as NumPy, gathered first if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def as_array(value: Any) -> Any:
    """NumPy if the value is concrete, so that it stays checkable inside a caller's `jit`."""
    return jax.numpy.asarray(value) if is_traced(value) else to_host(value)


def integers(name: str, value: Any) -> Any:
    """`as_array`, for an argument that must hold integers."""
    array = as_array(value)
    if array.size and not np.issubdtype(array.dtype, np.integer):
        raise TypeError(f"`{name}` must hold integers, but its dtype is {array.dtype}.")
    if not is_traced(array) and array.size and np.abs(array).max() >= 2**31:
        raise ValueError(f"`{name}` holds {np.abs(array).max()}, which does not fit in int32.")
    return array.astype(np.int32)


def count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Checks a size that has to be known when compiling."""
    if is_traced(value):
        raise TypeError(f"`{name}` sets a shape, so it must be a Python int: make it static.")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an int, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {value}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"`{name}` is {value}, over the limit of {maximum:,}. Ask for fewer.")
    return int(value)


def per_row(name: str, array: Any, batch: tuple[int, ...]) -> Any:
    """Broadcasts a scalar over the rows, and refuses any other shape than the batch's."""
    if array.shape not in ((), batch):
        raise ValueError(
            f"`{name}` has shape {array.shape}; expected a scalar or one value per row, {batch}."
        )
    return (jax.numpy if is_traced(array) else np).broadcast_to(array, batch)


def numpy_for(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is traced, and otherwise NumPy, with which nothing compiles."""
    return jax.numpy if is_traced(trees) else np
