"""Which operations a native program can run, and what each is there."""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from flax_cached_attn.kernels.native.layouts import Layout
from flax_cached_attn.kernels.native.program import (
    ELEMENT_TYPES,
    KERNELS,
    MOST_AXES,
    STEPS,
    TYPES,
    Expression,
)

# An array of up to this many elements may be written out where XLA would not build it.
SMALL = 2**14
_BOOL, _FLOAT32, _BFLOAT16 = map(np.dtype, (bool, jnp.float32, jnp.bfloat16))
_POWERS, _LOGIC = {2: "square", 3: "cube"}, {"and": "mul", "or": "max"}
# The result of these is one of their operands, up to its sign, and so needs no rounding.
_EXACT_STEPS = {"abs", "neg", "max", "min", "select_n"}
_ON_FLOATS = {*STEPS, "ge"} - {"load", "round", "cube", "select_n"}
# The operations that have a native form, each with the parameters that this form honours. XLA
# keeps an operation that sets any other parameter, such as one that a later JAX adds.
_VIEWS: dict[str, set[str]] = {
    "reshape": {"new_sizes"},
    "squeeze": {"dimensions"},
    "broadcast_in_dim": {"shape", "broadcast_dimensions"},
    "transpose": {"permutation"},
    "slice": {"start_indices", "limit_indices", "strides"},
    "split": {"sizes", "axis"},
    "convert_element_type": {"new_dtype", "weak_type"},
    "stop_gradient": set(),
    "optimization_barrier": set(),
    "layout_constraint": {"layout"},
}
_PARAMETERS = _VIEWS | {name: set[str]() for name in (*_ON_FLOATS, *_LOGIC, "select_n")}
_PARAMETERS |= {"concatenate": {"dimension"}, "reduce_sum": {"axes"}, "integer_pow": {"y"}}


class Kind(enum.Enum):
    """A view's elements are its operand's, in another order or in a wider float type."""

    VIEW = enum.auto()
    KERNEL = enum.auto()
    ELEMENTWISE = enum.auto()
    SUM = enum.auto()
    CONCATENATION = enum.auto()
    OTHER = enum.auto()


def kind_of(equation: Any) -> Kind:
    name, params = equation.primitive.name, equation.params
    avals = [v.aval for v in (*equation.outvars[:1], *equation.invars)]
    dtypes = [getattr(aval, "dtype", None) for aval in avals]
    if not (equation.invars and equation.outvars) or not all(dtype in TYPES for dtype in dtypes):
        return Kind.OTHER
    result, *operands = dtypes
    if name == "ffi_call" and params["target_name"] in KERNELS and result in ELEMENT_TYPES:
        return Kind.KERNEL
    given = {key for key, value in params.items() if value is not None}
    if name not in _PARAMETERS or given - _PARAMETERS[name]:
        return Kind.OTHER
    if any(aval.ndim > MOST_AXES for aval in avals):
        return Kind.OTHER
    if name in _VIEWS and len(operands) == 1 and _is_exact(operands[0], result):
        return Kind.VIEW
    if not all(aval.dtype in ELEMENT_TYPES and aval.size for aval in avals):
        return Kind.OTHER
    if name == "concatenate":
        return Kind.CONCATENATION
    if name == "reduce_sum":
        is_along_rows = (*params["axes"],) == (avals[0].ndim,) and avals[1].shape[-1] > 1
        return Kind.SUM if is_along_rows and result == _FLOAT32 else Kind.OTHER
    if name == "select_n":
        is_known = operands == [_BOOL, result, result]
    elif name in _LOGIC:
        is_known = result == _BOOL
    elif name == "convert_element_type":
        is_known = result == _BFLOAT16
    else:
        is_known = name in _ON_FLOATS or (name == "integer_pow" and params["y"] in _POWERS)
        is_known &= {*operands} in ({_FLOAT32}, {_BFLOAT16})
    return Kind.ELEMENTWISE if is_known else Kind.OTHER


def _is_exact(old: Any, new: Any) -> bool:
    """Whether a native program converts between these types by merely reading the array."""
    widens = old in ELEMENT_TYPES and new in (_FLOAT32, _BFLOAT16) and old.itemsize < new.itemsize
    return widens or old == new


def viewed(equation: Any, number: int, old: Layout) -> Layout | None:
    """The result of this number, of a view of `old`; `None` if strides cannot describe it."""
    params, shape = equation.params, equation.outvars[number].aval.shape
    match equation.primitive.name:
        case "broadcast_in_dim":
            return old.broadcast(shape, params["broadcast_dimensions"])
        case "transpose":
            return old.transposed(params["permutation"])
        case "slice":
            return old.sliced(params["start_indices"], shape, params["strides"])
        case "split":
            return old.part(params["axis"], sum(params["sizes"][:number]), shape)
    return old.reshaped(shape)


def applied(equation: Any, operands: Sequence[Expression]) -> Expression:
    """The result of an elementwise operation."""
    name, aval = equation.primitive.name, equation.outvars[0].aval
    operands = [x._replace(arrays=tuple([_as(aval.shape, a) for a in x.arrays])) for x in operands]
    if name == "convert_element_type":
        return Expression.apply("round", *operands)
    if name == "ge":
        return Expression.apply("le", *operands[::-1])
    step = _POWERS[equation.params["y"]] if name == "integer_pow" else _LOGIC.get(name, name)
    result = Expression.apply(step, *operands)
    is_exact = aval.dtype != _BFLOAT16 or step in _EXACT_STEPS
    return result if is_exact else Expression.apply("round", result)


def _as(shape: tuple[int, ...], array: Layout) -> Layout:
    return array if array.shape == shape else array.broadcast(shape, range(len(array.shape)))
