"""Integers that follow from positions and `logits_at` alone, which the proof can simply compute.

That shows which token an index picks, whether a sum is a position, and where a table ends.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int


class Example(NamedTuple):
    """How many tokens each row holds before a call, and which of the call's it is asked about."""

    held: Int[np.ndarray, " batch"]
    at: Int[np.ndarray, " batch"]


class Known(NamedTuple):
    """An array as a function of an `Example`. `reads` names the fields that it depends on."""

    compute: Callable[[Example], Any]
    reads: frozenset[str] = frozenset()


def derived(equation: Any, operands: Sequence[Known | None]) -> Known | None:
    """The result of an operation, if it can be computed from its operands."""
    name, known = equation.primitive.name, [x for x in operands if x is not None]
    if len(known) < len(operands) or not (name in _ELEMENTWISE or name in _MOVING):
        return None
    if (aval := equation.outvars[0].aval).dtype.kind not in "biu":
        return None

    def compute(example: Example) -> np.ndarray:
        values = [np.asarray(x.compute(example)) for x in known]
        if name in _ELEMENTWISE:
            result = _ELEMENTWISE[name](*values)
        else:
            result = _MOVING[name](values, equation.params, aval.shape)
        return np.broadcast_to(result, aval.shape).astype(aval.dtype)

    return Known(compute, frozenset().union(*(x.reads for x in known)))


def _on_axes(x: np.ndarray, axes: Sequence[int], rank: int) -> np.ndarray:
    return np.expand_dims(x, [axis for axis in range(rank) if axis not in axes])


def _reducing(function: Any) -> Callable[..., np.ndarray]:
    return lambda x, params, shape: function(x[0], tuple(params["axes"]))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "sign": np.sign,
    "min": np.minimum, "max": np.maximum, "rem": np.fmod, "div": lambda x, y: np.trunc(x / y),
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "convert_element_type": np.asarray, "copy": np.asarray,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}  # fmt: skip
_MOVING: dict[str, Callable[..., Any]] = {
    "iota": lambda x, p, shape: np.indices(shape, sparse=True)[p["dimension"]],
    "broadcast_in_dim": lambda x, p, shape: _on_axes(x[0], p["broadcast_dimensions"], len(shape)),
    "reshape": lambda x, p, shape: (
        x[0].transpose(p["dimensions"] or range(x[0].ndim)).reshape(shape)
    ),
    "squeeze": lambda x, p, shape: x[0].reshape(shape),
    "transpose": lambda x, p, shape: x[0].transpose(p["permutation"]),
    "concatenate": lambda x, p, shape: np.concatenate(x, p["dimension"]),
    "stack": lambda x, p, shape: np.stack(x, p["axis"]),
    "slice": lambda x, p, shape: x[0][
        *map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * len(shape))
    ],
    "reduce_max": _reducing(np.max),
    "reduce_or": _reducing(np.any),
}


def first_position(is_beyond: Callable[[int], bool]) -> int | None:
    """The least position for which this holds, if it holds for all later ones as well."""
    high = next((2**power for power in range(25) if is_beyond(2**power)), None)
    return high and high // 2 + 1 + bisect.bisect(range(high // 2 + 1, high), False, key=is_beyond)
