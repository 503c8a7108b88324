"""Chooses between a native call and its XLA equivalent when the program is lowered.

While tracing, nobody knows yet where the program will run. A native call is right only on a CPU,
in a program that is neither exported (the receiver may not have the library) nor partitioned by
the compiler (which would gather every operand onto every device). A primitive defers the choice.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array


def native_or(portable: Callable[..., Array], native: Callable[..., Array], *args: Any) -> Array:
    """`native(*args)` where that can run, else `portable(*args)`. Not differentiable."""
    leaves, tree = jax.tree.flatten(args)
    return _choice.bind(*leaves, native=_Flat(native, tree), portable=_Flat(portable, tree))


@dataclasses.dataclass(frozen=True)
class _Flat:
    """A function of pytrees as one of their leaves; comparable, so that lowerings are shared."""

    function: Callable[..., Array]
    tree: Any

    def __call__(self, *leaves: Array) -> Array:
        return self.function(*jax.tree.unflatten(self.tree, leaves))


def _abstract(*avals: Any, native: _Flat, portable: _Flat) -> Any:
    return jax.make_jaxpr(native)(*avals).out_avals[0]


def _batched(
    leaves: Sequence[Array], axes: Sequence[int | None], *, native: _Flat, portable: _Flat
) -> tuple[Array, int]:
    return jax.vmap(portable, in_axes=tuple(axes))(*leaves), 0


def _lower(context: Any, *operands: Any, native: _Flat, portable: _Flat, on_cpu: bool) -> Any:
    chosen = native if on_cpu and _stays_on_one_device(context.module_context) else portable
    return mlir.lower_fun(chosen, multiple_results=False)(context, *operands)


def _stays_on_one_device(module: Any) -> bool:
    if module.lowering_parameters.for_export:
        return False
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # inside `shard_map`
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", None) == 1


_choice = Primitive("native_or_portable")
_choice.def_impl(lambda *leaves, native, portable: portable(*leaves))
_choice.def_abstract_eval(_abstract)
batching.primitive_batchers[_choice] = _batched
mlir.register_lowering(_choice, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_choice, functools.partial(_lower, on_cpu=True), platform="cpu")
