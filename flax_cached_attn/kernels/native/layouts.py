"""Where an array's elements lie in a buffer, so that slices and broadcasts need no copy."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
# Rows are not merged beyond this length, so that threads can share them out.
_LONGEST_ROW = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of one dense array. It is that of an input if it `replaces` that."""

    shape: Shape
    dtype: np.dtype[Any]
    replaces: "Buffer | None" = None


class Layout(NamedTuple):
    """Offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype[Any]) -> "Layout":
        """All of a buffer of its own."""
        return cls(Buffer(shape, dtype), 0, shape, _dense(shape))

    @property
    def is_dense(self) -> bool:
        if self.strides == _dense(self.shape):
            return True
        pairs = zip(self.shape, self.strides, _dense(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or ours == dense for size, ours, dense in pairs)

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "Layout":
        own = {axis: step for axis, size, step in zip(axes, *self[2:], strict=True) if size > 1}
        return self._replace(shape=shape, strides=tuple(own.get(i, 0) for i in range(len(shape))))

    def transposed(self, order: Sequence[int]) -> "Layout":
        return Layout(*self[:2], *(tuple(part[i] for i in order) for part in self[2:]))

    def sliced(self, starts: Sequence[int], shape: Shape, steps: Shape | None = None) -> "Layout":
        offset = self.offset + sum(map(int.__mul__, map(int, starts), self.strides))
        strides = tuple(map(int.__mul__, self.strides, map(int, steps or [1] * len(shape))))
        return Layout(self.buffer, offset if all(shape) else 0, shape, strides)

    def part(self, axis: int, start: int, shape: Shape) -> "Layout":
        return self.sliced([start * (i == axis) for i in range(len(shape))], shape)

    def reshaped(self, shape: Shape) -> "Layout | None":
        """`None` if that needs a copy."""
        if self.is_dense:
            return self._replace(shape=shape, strides=_dense(shape))
        runs, strides = _runs(self.shape, [self.strides]), []
        size, (step,) = 1, (0,)
        for wanted in reversed(shape):  # Each new axis must lie within one run.
            if size == 1 < wanted:
                size, (step,) = runs.pop()
            if size % wanted:
                return None
            strides.append(step)
            size, step = size // wanted, step * wanted
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


@functools.lru_cache(maxsize=1024)
def merged(shape: Shape, arrays: tuple[Shape, ...], keeps_last: bool) -> tuple[Shape, list[Shape]]:
    """Given the strides of some arrays, their shape and strides with as few axes as serve."""
    runs = _runs(shape[:-1], arrays) if keeps_last else _runs(shape, arrays, _LONGEST_ROW)
    if keeps_last:
        runs.append((shape[-1], [strides[-1] for strides in arrays]))
    sizes, steps = zip(*runs or [(1, [0] * len(arrays))], strict=True)
    return sizes, list(zip(*steps, strict=True))


def _runs(
    shape: Shape, arrays: Sequence[Shape], longest: float = math.inf
) -> list[tuple[int, list[int]]]:
    """The size and the strides of each run of axes through which all arrays step evenly."""
    runs: list[tuple[int, list[int]]] = []
    for axis in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        steps = [strides[axis] for strides in arrays]
        size, inner = runs[0] if runs else (0, [])
        fits = len(runs) > 1 or size * shape[axis] <= longest
        if fits and steps == [size * step for step in inner]:
            runs[0] = size * shape[axis], inner
        else:
            runs.insert(0, (shape[axis], steps))
    return runs


@functools.lru_cache(maxsize=1024)
def _dense(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
