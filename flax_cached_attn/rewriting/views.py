"""An array that is described and not built: part of a stored one, seen in another type or order."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.kernels.copies import layer_of


class Deferred(abc.ABC):
    """An array that is built only if an operation has no better way to read it."""

    @abc.abstractmethod
    def built(self) -> Array: ...


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class View(Deferred):
    """One layer of `data`, scaled, converted and then transposed.

    Attributes:
        data: The array as it is stored.
        layer: Which of the layers that lie end to end in `data`. `None`: it holds only this one.
        stored_shape: The layer's shape, with its axes in the order of memory.
        order: The permutation that gives the view's own axes.
        scales: If `data` holds 8-bit codes, their factors, which broadcast to `stored_shape`.
        rounded: A narrower type that the values have passed through.
        origin: Marks the layer that a scan handed to its body, and whatever is made from that.
    """

    data: Array
    layer: Int[Array, ""] | None = None
    stored_shape: tuple[int, ...]
    order: tuple[int, ...]
    scales: tuple[Array, ...] = ()
    rounded: Any = None
    dtype: Any
    origin: object = None

    @classmethod
    def of(cls, data: Array) -> "View":
        data = jnp.asarray(data)
        order = tuple(range(data.ndim))
        return cls(data=data, stored_shape=data.shape, order=order, dtype=data.dtype)

    def replace(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.order)

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(sorted(self.order))

    @property
    def is_plain_layer(self) -> bool:
        """Whether it is a layer of a stack just as it is stored, as a cache's keys are."""
        return (
            self.layer is not None
            and self.data.shape[self.data.ndim - len(self.order) :] == self.stored_shape
            and self.dtype == self.data.dtype
            and not (self.is_transposed or self.scales or self.rounded is not None)
        )

    def is_update_of(self, old: "View") -> bool:
        """Whether `data` is the stack that `old` is a layer of, changed in that layer at most."""
        return (
            self.origin is old.origin
            and self.layer is old.layer
            and (self.shape, self.dtype) == (old.shape, old.dtype)
            and self.is_plain_layer
            and old.is_plain_layer
        )

    def built(self) -> Array:
        values = self.decoded(layer_of(self.data, self.layer, self.stored_shape), self.scales)
        return lax.transpose(values, self.order) if self.is_transposed else values

    def decoded(self, stored: Array, scales: Sequence[Array]) -> Array:
        """The values of some stored elements, given their scales."""
        for scale in scales:
            stored = stored.astype(scale.dtype) * scale
        return (stored if self.rounded is None else stored.astype(self.rounded)).astype(self.dtype)

    def converted(self, dtype: Any) -> "View | None":
        """`None` if that would round it a second time."""
        exact = jnp.float32 if self.scales else self.data.dtype
        held = exact if self.rounded is None else self.rounded
        if dtype in (held, jnp.float32):
            return self.replace(dtype=dtype)
        # Beside the error of 8 bits, a rounding on the way does not count.
        is_first = self.rounded is None or self.scales
        return self.replace(dtype=dtype, rounded=dtype) if is_first else None

    def transposed(self, permutation: Sequence[int]) -> "View":
        return self.replace(order=tuple(self.order[axis] for axis in permutation))

    def reshaped(self, shape: tuple[int, ...]) -> "View | None":
        """`None` if that would move elements."""
        if self.is_transposed:  # It may still merge axes that are neighbours in memory too.
            pairs = itertools.groupby(enumerate(self.order), lambda pair: pair[1] - pair[0])
            runs = [[axis for _, axis in run] for _, run in pairs]
            if shape != tuple(math.prod(self.stored_shape[axis] for axis in run) for run in runs):
                return None
            order = [sorted(runs).index(run) for run in runs]
            stored = tuple(size for _, size in sorted(zip(order, shape, strict=True)))
            merged = self.replace(order=tuple(sorted(self.order))).reshaped(stored)
            return merged and merged.transposed(order)
        scales = tuple(_reshaped_scale(scale, self.stored_shape, shape) for scale in self.scales)
        return self.replace(stored_shape=shape, order=tuple(range(len(shape))), scales=scales)

    def rearranged(self) -> "View":
        """The same values from a copy that has its axes in order, and still the stored type."""
        data = layer_of(self.data, self.layer, self.stored_shape).transpose(self.order)
        scales = tuple(scale.transpose(self.order) for scale in self.scales)
        return View.of(data).replace(scales=scales, rounded=self.rounded, dtype=self.dtype)

    def position(self, index: Array) -> Array:
        """Counts slices of the first stored axis from the start of `data`."""
        return index if self.layer is None else self.layer * self.stored_shape[0] + index

    def at(self, index: Array, position: Array) -> "View":
        """A slice of the first axis, which must be stored first, given its `position` too."""
        scales = tuple(
            layer_of(scale, index if len(scale) > 1 else None, scale.shape[1:])
            for scale in self.scales
        )
        order = tuple(axis - 1 for axis in self.order[1:])
        return self.replace(
            layer=position, stored_shape=self.stored_shape[1:], order=order, scales=scales
        )


def built(value: Any) -> Any:
    return value.built() if isinstance(value, Deferred) else value


def _reshaped_scale(scale: Array, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
    """A scale for the new shape, which is constant along as many axes as it can be."""
    old_ends, new_ends = (list(itertools.accumulate(s, int.__mul__)) for s in (old, new))
    # Between two places where both shapes end an axis, axes are merged or split together.
    cuts = sorted({*old_ends} & {*new_ends})
    old_runs, new_runs = (
        [sum(cut < end for cut in cuts) for end in ends] for ends in (old_ends, new_ends)
    )
    varying = {run for run, size in zip(old_runs, scale.shape, strict=True) if size > 1}

    def kept(shape: tuple[int, ...], runs: list[int]) -> list[int]:
        return [size if run in varying else 1 for size, run in zip(shape, runs, strict=True)]

    return jnp.broadcast_to(scale, kept(old, old_runs)).reshape(kept(new, new_runs))
