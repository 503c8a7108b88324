"""Hashes what a trace computes, so that traces of different lengths can be compared."""

import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.core.jaxprs import called, inner_jaxprs, interpret
from flax_cached_attn.proof.findings import Site
from flax_cached_attn.proof.traces import Trace

# JAX adds these, or leaves them out, where an axis has one element.
_LAYOUT = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"}
# These wrap an index around an axis, or keep it within one, by an integer that follows its size.
_BOUNDING = {"add", "lt", "le", "gt", "ge", "min", "max", "clamp"}
_SETTINGS = "y", "start_indices", "reverse"
_LARGE = 2**16


class _Value(NamedTuple):
    """A hash of what it comes from, and whether it could be the size of an axis."""

    code: int
    may_be_a_size: bool = False


class Outline:
    """A trace without its shapes.

    Attributes:
        codes: The hashes of its results.
    """

    def __init__(self, trace: Trace, whole: bool = False) -> None:
        """Only a `whole` one has what a `Recurrent` or an `attention_fn` does.

        Those may well work in chunks, whose number follows the length.
        """
        closed, states = trace.jaxpr, len(trace.jaxpr.out_avals) - 1
        if states and not whole:
            kept, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] + [False] * states, True)
            closed = ClosedJaxpr(kept, closed.consts)
        self._steps: dict[int, tuple[Site, list[int]]] = {}
        self._wrapped: list[_Value] = []
        results = self._function((), closed, []) + (self._wrapped if whole else [])
        self.codes = tuple(value.code for value in results)

    def first_beyond(self, other: "Outline") -> Site:
        """The first operation on the way to the results whose value `other` lacks."""
        needed, first = set(self.codes), Site()
        for code, (site, operands) in reversed(self._steps.items()):
            if code in needed and code not in other._steps:
                first = site
                needed.update(operands)
        return first

    def _function(self, outer: Site, jaxpr: Any, arguments: list[_Value]) -> list[_Value]:
        """Its results. Without `arguments`, those go by their places."""

        def apply(equation: Any, inputs: list[Any]) -> list[_Value]:
            site, name, inputs = (*outer, equation), equation.primitive.name, [*map(_value, inputs)]
            if (inner := called(equation)) is not None:
                return self._function(site, inner, inputs)
            if name in _LAYOUT:
                return inputs[:1]
            if equation.primitive in (stand_ins.LEAVE, stand_ins.CUSTOM):
                self._wrapped.append(inputs.pop())
            inputs += [x for body in inner_jaxprs(equation) for x in self._function(site, body, [])]
            operands = [x.code for x in inputs if not (x.may_be_a_size and name in _BOUNDING)]
            settings = name, *map(equation.params.get, _SETTINGS)
            codes = [hash((settings, n, *operands)) for n in range(len(equation.outvars))]
            for code in codes:
                self._steps.setdefault(code, (site, operands))
            return [*map(_Value, codes)]

        count = len(getattr(jaxpr, "jaxpr", jaxpr).invars)
        return [*map(_value, interpret(jaxpr, arguments or [*map(_Value, range(count))], apply))]


def _value(x: Any) -> _Value:
    if isinstance(x, _Value):
        return x
    is_array = isinstance(x, jax.Array)
    if is_traced(x) or (is_array and (x.size > _LARGE or not isinstance(x.dtype, np.dtype))):
        return _Value(hash(x.shape))  # a weight or a key that the model closes over
    x = np.asarray(x)
    sample = x.flat[:: x.size // _LARGE | 1].tobytes()
    return _Value(zlib.crc32(sample), x.size == 1 and x.dtype.kind in "iu" and x.item() > 0)
