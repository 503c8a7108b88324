"""What is known of each value in a trace: on which of the call's tokens its elements depend.

This is a taint analysis. Each token has a label, and an element has the union of the labels of the
tokens that reach it. A label is a token's row and column in binary, followed by the complement of
those bits. So the bitwise union of two different labels has some bit in both halves.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from flax_cached_attn.core.checks import is_key, is_traced
from flax_cached_attn.proof.findings import BREACHES, DOUBTS, Cause, Finding, Site
from flax_cached_attn.proof.indices import Known

# For each axis of an operand, the axis of the result that it becomes; `None` if it is summed over.
Axes = Sequence[int | None]
Labels = Int[np.ndarray, "..."]
_HALF = 32
_MIXED = np.int64(-1)
# A JAX array above this size in the model's code is a weight, whose values are not read.
_WEIGHT = 2**16


@dataclasses.dataclass(eq=False, slots=True)
class Flow:
    """One value. It is never changed, but not frozen, since that would slow the analysis.

    Attributes:
        tokens: Labels that broadcast to the value. `None` for a constant, which is whatever does
            not come from the tokens, and for a value that is lost.
        varies: The axes along which it may differ for another reason than its tokens.
        code: A hash of how an element is computed from its token, whatever the call's shape.
        notes: A bit for each finding on its way.
        value: How to compute it, if it follows from positions and `logits_at` alone.
        origin: Where a constant first had an axis as long as one of the call's.
        is_lost: The trace does not show which of its elements belong to which token.
        is_activation: Weights have entered it, so it is more than a function of ids and positions.
        is_choice: It comes from discrete choices among activations, as a router of experts makes.
            To count or sort those across tokens is often harmless.
        is_rare: One of those choices has an outcome that made-up weights may never reach, such as
            that an activation passes a threshold, so numbers cannot judge its uses.
        is_keyed: It is a constant that comes from a random key among the model's arguments.
    """

    tokens: Labels | None = None
    varies: frozenset[int] = frozenset()
    code: int = 0
    notes: int = 0
    value: Known | None = None
    origin: Site | None = None
    is_lost: bool = False
    is_activation: bool = False
    is_choice: bool = False
    is_rare: bool = False
    is_keyed: bool = False

    def replace(self, **changes: Any) -> "Flow":
        return dataclasses.replace(self, **changes)

    def key(self) -> Any:
        tokens = None if self.tokens is None else (self.tokens.shape, self.tokens.tobytes())
        marks = self.is_lost, self.is_activation, self.is_choice, self.is_rare, self.is_keyed
        return tokens, self.varies, marks, self.notes

    def differs_along(self, axes: Iterable[int]) -> bool:
        """Whether different tokens lie along any of these axes."""
        return self.tokens is not None and any(_differs(self.tokens, axis) for axis in axes)


class Tracker:
    """Derives flows from one another, and keeps what it finds on the way.

    Attributes:
        rows: `[batch]` labels, of what belongs to a row and not to one of its tokens.
        own: `[batch, time]`, each token's label.
        selected: `[batch]` labels, of the tokens that `logits_at` names.
        site: Of the operation at hand.
        operation: What that computes, for the codes of its results. `None` if it only moves data.
        breaches: The bits of the findings that break the contract.
        doubts: The bits of those that only numbers can judge.
        unread: The bit of the cache's contents, and of the work that our layers do on those.
    """

    def __init__(self, shape: tuple[int, int], rows_may_differ: bool) -> None:
        self.batch, self.time = shape
        self._rows_may_differ, self._shift = rows_may_differ, self.time.bit_length()
        rows = np.arange(self.batch, dtype=np.int64) << self._shift
        self.rows = _labels(rows, (1 << self.batch.bit_length()) - 1 << self._shift)
        columns = _labels(np.arange(self.time + 1, dtype=np.int64), (1 << self._shift) - 1)
        self.own, self.selected = self.rows[:, None] | columns[:-1], self.rows | columns[-1]
        self.site: Site = ()
        self.operation: Any = None
        self.breaches = self.doubts = 0
        self._findings: dict[Any, tuple[int, Finding]] = {}
        self.unread = self.note(Cause.CACHE)

    def note(self, cause: Cause, site: Site | None = None, number: int = 0) -> int:
        """The bit of this finding."""
        site = site or self.site
        new = 1 << len(self._findings), Finding(cause, site, number)
        bit = self._findings.setdefault((cause, *map(id, site)), new)[0]
        self.breaches |= bit * (cause in BREACHES)
        self.doubts |= bit * (cause in DOUBTS)
        return bit

    def found(self, bits: int) -> list[Finding]:
        """In the order of the trace."""
        return [finding for bit, finding in self._findings.values() if bit & bits]

    def last_cut(self, notes: int) -> Site | None:
        cuts = [finding.site for finding in self.found(notes) if finding.cause is Cause.CUT]
        return cuts[-1] if cuts else None

    def places(self, labels: Labels) -> tuple[Labels, Labels]:
        """The rows and the columns of the tokens that have these labels, if any do."""
        rows, columns = np.divmod(labels & (1 << _HALF) - 1, 1 << self._shift)
        return rows % self.batch, columns % self.time

    def given(self, aval: Any, labels: Labels | None, name: Any) -> Flow:
        """An input whose first axes have these labels. `name` tells it from the others."""
        labels = None if is_key(aval) else labels  # Any noise is as good as any other.
        first = 0 if labels is None else labels.ndim
        varies = frozenset(axis for axis in range(first, len(aval.shape)) if aval.shape[axis] > 1)
        tokens = None if labels is None else np.expand_dims(labels, (*range(first, aval.ndim),))
        is_activation = labels is not None and is_float(aval)
        return Flow(tokens, varies, hash(name), is_activation=is_activation, is_keyed=is_key(aval))

    def constant(self, value: Any, aval: Any) -> Flow:
        """An array or a number in the model's code."""
        if (
            is_traced(value)
            or is_key(aval)
            or (isinstance(value, jax.Array) and aval.size > _WEIGHT)
        ):
            return self.given(aval, None, id(value))
        array = np.asarray(value)
        distinct = compressed(array) if array.size else array
        varies = frozenset(axis for axis, size in enumerate(distinct.shape) if size > 1)
        code = hash((distinct.squeeze().shape, array.dtype, zlib.crc32(distinct.tobytes())))
        return Flow(None, varies, code, value=Known(lambda _: array))

    def combined(
        self, operands: Sequence[tuple[Flow, Any, Axes]], result: Any, varies: Iterable[int] = ()
    ) -> Flow:
        """The flow of a result whose elements each come from the matching ones of the operands.

        Args:
            operands: The flow, the type and the axes of each.
            result: Its type.
            varies: Its axes along which the operation itself is not the same everywhere.
        """
        notes, along, shape = 0, set(varies), result.shape
        for flow, _, axes in operands:
            notes |= flow.notes
            along.update(axes[axis] for axis in flow.varies)  # type: ignore[misc]
        along = {axis for axis in along if axis is not None and shape[axis] > 1}
        flows = [flow for flow, _, _ in operands]
        with_tokens = [(f, aval, axes) for f, aval, axes in operands if f.tokens is not None]
        if not with_tokens:
            is_long = any(shape[axis] in (self.batch, self.time) for axis in along)
            origin = next((flow.origin for flow in flows if flow.origin), self.site)
            return Flow(
                varies=frozenset(along),
                code=self._code(operands, shape, along, notes),
                notes=notes,
                origin=origin if is_long else None,
                is_lost=any(flow.is_lost for flow in flows),
                is_keyed=any(flow.is_keyed for flow in flows),
            )

        is_rare = any(flow.is_rare for flow in flows)
        is_routed = any(
            (f.is_choice and not f.is_rare) or (f.is_lost and f.notes & self.doubts) for f in flows
        )
        is_activation = any(
            f.is_activation or (f.tokens is None and f.varies and is_float(aval))
            for f, aval, _ in operands
        )
        parts = [_placed(flow.tokens, axes, len(shape)) for flow, _, axes in with_tokens]
        tokens = _union(parts)
        if tokens is not with_tokens[0][0].tokens and _is_mixed(tokens):
            if is_routed:
                return self.lost(operands, result)
            if not any(_is_mixed(flow.tokens) for flow, _, _ in with_tokens):
                cut = None if any(map(_is_mixed, parts)) else self.last_cut(notes)
                cause = Cause.MIXING if is_activation else Cause.STEERING
                notes |= self.note(Cause.THRESHOLD if is_rare else cause, cut)
            tokens = np.full((1,) * len(shape), _MIXED)
        for axis in [axis for axis in along if _differs(tokens, axis)]:
            sources = [f for f, _, axes in operands if axis in (axes[a] for a in f.varies)]
            notes |= self._follows_index(tokens, axis, sources, is_routed)
            along.remove(axis)
        is_choice = all(flow.is_choice for flow, _, _ in with_tokens) or (
            not is_float(result) and any(f.is_activation and is_float(x) for f, x, _ in operands)
        )
        return Flow(
            tokens=tokens,
            varies=frozenset(along),
            code=self._code(operands, shape, along, notes),
            notes=notes,
            is_activation=is_activation,
            is_choice=is_choice,
            is_rare=is_rare and is_choice,
        )

    def lost(self, operands: Sequence[tuple[Any, ...]], result: Any) -> Flow:
        """The flow of a result whose elements may come from anywhere in the operands."""
        notes, has_tokens = 0, any(flow.tokens is not None for flow, *_ in operands)
        is_of_tokens = has_tokens or any(flow.notes & self.doubts for flow, *_ in operands)
        for flow, aval, *_ in operands:
            notes |= flow.notes
            if is_of_tokens and not is_float(aval):  # An index may well count the rows or columns.
                for bit, (cause, site, _) in list(self._findings.values()):
                    if bit & flow.notes and cause in (Cause.POSITION, Cause.ROW):
                        notes = notes & ~bit | self.note(Cause.UNKNOWN, site)
        notes |= self.note(Cause.UNKNOWN) if has_tokens else 0
        whole = self.given(result, None, None)
        summed = [(flow, aval, [None] * len(aval.shape)) for flow, aval, *_ in operands]
        code = self._code(summed, result.shape, set(whole.varies), notes)
        is_keyed = any(flow.is_keyed for flow, *_ in operands)
        return whole.replace(code=code, notes=notes, is_lost=True, is_keyed=is_keyed)

    def _follows_index(
        self, tokens: Labels, axis: int, sources: list[Flow], is_routed: bool
    ) -> int:
        """The finding if these flows vary along an axis on which different tokens lie."""
        line = _placed(tokens, [0 if other == axis else None for other in range(tokens.ndim)], 1)
        columns = line & ~np.bitwise_or.reduce(self.rows)
        is_time = len(set(columns.tolist()) - {0}) > 1
        if self._rows_may_differ and not is_time:
            return 0
        origin = next((flow.origin for flow in sources if flow.origin), None)
        is_whole = len(line) == (self.time if is_time else self.batch)
        if is_routed or not is_whole or all(flow.is_lost for flow in sources):
            return self.note(Cause.UNKNOWN, origin)
        return self.note(Cause.POSITION if is_time else Cause.ROW, origin)

    def _code(
        self, operands: Sequence[tuple[Flow, Any, Axes]], shape: Any, along: set[int], notes: int
    ) -> int:
        """Axes that only hold tokens or copies, and those of size 1, leave no mark on a code.

        After a doubt, numbers must judge the value anyway. Its code then only records which
        operations led to it, so that it is the same for two long calls that take one path.
        """
        if notes & self.doubts:
            kept = (f.code for f, x, _ in operands if is_float(x) or f.tokens is not None)
            return hash((self.operation and self.operation[0], *kept))
        order = {axis: rank for rank, axis in enumerate(sorted(along))}
        layouts = [
            tuple(
                (order.get(target), size)  # type: ignore[arg-type]
                for axis, (target, size) in enumerate(zip(axes, aval.shape, strict=True))
                if size > 1 and (target is None or axis in flow.varies)
            )
            for flow, aval, axes in operands
        ]
        sizes = tuple((rank, shape[axis]) for axis, rank in order.items())
        if self.operation is None and layouts == [sizes]:
            return operands[0][0].code
        return hash((self.operation, sizes, *layouts, *(flow.code for flow, _, _ in operands)))


def notes_of(flows: Iterable[Flow]) -> int:
    return functools.reduce(int.__or__, (flow.notes for flow in flows), 0)


def compressed(array: np.ndarray) -> np.ndarray:
    """With one element on each axis along which the elements repeat."""
    for axis, size in enumerate(array.shape):
        if size > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def is_float(aval: Any) -> bool:
    return _is_inexact(getattr(aval, "dtype", bool))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _labels(numbers: Labels, bits: int) -> Labels:
    return numbers | (~numbers & bits) << _HALF


def _is_mixed(labels: Any) -> bool:
    return bool((labels & labels >> _HALF).any())


def _union(parts: list[Labels]) -> Labels:
    """Labels along different long axes, as in a mask, are mixed, and are too many to hold."""
    if all(part is parts[0] for part in parts):
        return parts[0]
    size = math.prod(np.broadcast_shapes(*(part.shape for part in parts)))
    if size > max(2**20, *(part.size for part in parts)):
        return np.full((1,) * parts[0].ndim, _MIXED)
    return functools.reduce(np.bitwise_or, parts)


def _differs(tokens: Labels, axis: int) -> bool:
    if tokens.shape[axis] == 1:
        return False
    together = np.bitwise_or.reduce(tokens, axis, keepdims=True)
    return bool(((tokens != together) & (tokens != 0)).any())


def _placed(tokens: Any, axes: Axes, rank: int) -> Labels:
    """An operand's labels on the axes of the result."""
    if list(axes) == list(range(rank)):
        return tokens
    summed = tuple(axis for axis, target in enumerate(axes) if target is None)
    kept = [target for target in axes if target is not None]
    tokens = np.asarray(np.bitwise_or.reduce(tokens, summed)) if summed else tokens
    sizes = dict(zip(kept, tokens.shape, strict=True))
    order = sorted(range(len(kept)), key=kept.__getitem__)
    return tokens.transpose(order).reshape([sizes.get(axis, 1) for axis in range(rank)])
