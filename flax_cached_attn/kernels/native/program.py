"""Writes a list of kernel calls and elementwise operations, which one native call then runs.

An instruction is a run of integers, which `src/program.h` reads. It names an array by a buffer's
number, an offset and a type, with strides for an elementwise operation or a shape for a kernel.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flax_cached_attn.kernels.native.layouts import Buffer, Layout, merged

# The steps of an expression, by JAX's names where it has them.
STEPS = ["load", "round", "abs", "neg", "square", "cube", "sqrt", "rsqrt", "tanh", "logistic"]
STEPS += ["add", "sub", "mul", "div", "max", "min", "le", "select_n"]
# Each kernel's attributes, in the order of its parameters.
KERNELS = {
    "fca_matmul": ("transposed", "rounded", "narrow"),
    "fca_experts": ("transposed", "rounded", "narrow"),
    "fca_attend": ("window", "scale", "softcap", "narrow"),
    "fca_write": (),
    "fca_take": (),
}
# XLA's numbers for the types that elementwise operations take, and for all that kernels do.
ELEMENT_TYPES = {jnp.dtype(t): n for t, n in dict(bool=1, int8=2, float32=11, bfloat16=16).items()}
TYPES = ELEMENT_TYPES | {np.dtype("int32"): 4}
MOST_AXES, MOST_LOADS = 8, 11
_LINE = 64


class Expression(NamedTuple):
    """Steps in postfix order, and the arrays that its loads take in turn. Those have one shape."""

    steps: tuple[int, ...]
    arrays: tuple[Layout, ...]

    @classmethod
    def of(cls, array: Layout) -> "Expression":
        return cls((STEPS.index("load"),), (array,))

    @classmethod
    def apply(cls, name: str, *operands: "Expression") -> "Expression":
        steps, arrays = (sum(parts, ()) for parts in zip(*operands, strict=True))
        return cls((*steps, STEPS.index(name)), arrays)

    @property
    def is_array(self) -> bool:
        return len(self.steps) == 1


@dataclasses.dataclass
class Program:
    """Instructions, in which buffers get their numbers and places only when it is run."""

    _code: list[int] = dataclasses.field(default_factory=list)
    # Where the code names each buffer. The byte offset within it comes next.
    _mentions: list[list[tuple[int, Buffer]]] = dataclasses.field(default_factory=list)

    def evaluate(self, expression: Expression, result: Layout, is_sum: bool = False) -> None:
        """The result has the expression's shape; for a sum, with a last stride of 0."""
        arrays, steps = (result, *expression.arrays), expression.steps
        shape, strides = merged(result.shape, tuple([x.strides for x in arrays]), is_sum)
        self._begin(is_sum, len(shape), *shape, len(steps), *steps)
        for array, own in zip(arrays, strides, strict=True):
            self._name(array, *own)

    def kernel(self, name: str, arrays: Sequence[Layout], attributes: Mapping[str, Any]) -> None:
        """The arrays are its operands and then its result, and must be dense."""
        self._begin(-1 - [*KERNELS].index(name))
        for array in arrays:
            self._name(array, len(array.shape), *array.shape)
        for value in (np.asarray(attributes[key]) for key in KERNELS[name]):
            is_float = value.dtype.kind == "f"
            self._code.append(int(value.astype(float).view(np.int64) if is_float else value))

    def run(self, inputs: Mapping[Buffer, Any], wanted: Sequence[Buffer]) -> dict[Buffer, Array]:
        """The arrays in the wanted buffers. Any others that are not inputs share one scratch."""
        named = dict.fromkeys(buffer for mentions in self._mentions for _, buffer in mentions)
        operands = [buffer for buffer in named if buffer in inputs]
        results = list(dict.fromkeys([*wanted, *(buffer for buffer in named if buffer.replaces)]))
        numbers = {buffer: number for number, buffer in enumerate(operands + results)}
        code, size = self._placed(numbers)
        types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in results]
        arrays = jax.ffi.ffi_call(
            "fca_run",
            [*types, jax.ShapeDtypeStruct((size,), np.uint8)],
            input_output_aliases={
                numbers[b.replaces]: n for n, b in enumerate(results) if b.replaces
            },
        )(*(inputs[buffer] for buffer in operands), code=np.array(code, np.int64))
        return dict(zip(results, arrays, strict=False))

    def _begin(self, *numbers: int) -> None:
        self._code += numbers
        self._mentions.append([])

    def _name(self, array: Layout, *rest: int) -> None:
        self._mentions[-1].append((len(self._code), array.buffer))
        dtype = array.buffer.dtype
        self._code += 0, array.offset * dtype.itemsize, TYPES[dtype], *rest

    def _placed(self, numbers: Mapping[Buffer, int]) -> tuple[list[int], int]:
        """The code, and the bytes of scratch. Buffers that are not in use together share bytes."""
        uses: dict[Buffer, range] = {}
        for n, mentions in enumerate(self._mentions):
            for _, buffer in mentions:
                if buffer not in numbers:
                    uses[buffer] = range(uses[buffer].start if buffer in uses else n, n + 1)
        # For each instruction, the ranges of bytes that are taken while it runs.
        taken: list[list[tuple[int, int]]] = [[] for _ in self._mentions]
        starts, end = dict[Buffer, int](), 0
        for buffer in sorted(uses, key=_size, reverse=True):  # Small ones then fill the gaps.
            start = _first_gap(_size(buffer), {span for n in uses[buffer] for span in taken[n]})
            stop = start + _size(buffer)
            for n in uses[buffer]:
                taken[n].append((start, stop))
            starts[buffer], end = start, max(end, stop)
        code = list(self._code)
        for at, buffer in itertools.chain.from_iterable(self._mentions):
            code[at] = numbers.get(buffer, len(numbers))
            code[at + 1] += starts.get(buffer, 0)
        return code, end


def _size(buffer: Buffer) -> int:
    """In bytes, rounded up to whole cache lines."""
    return -(-math.prod(buffer.shape) * buffer.dtype.itemsize // _LINE) * _LINE


def _first_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    """The lowest offset at which so many bytes overlap none of these ranges."""
    start = 0
    for first, stop in sorted(taken):
        if start + size <= first:
            break
        start = max(start, stop)
    return start
