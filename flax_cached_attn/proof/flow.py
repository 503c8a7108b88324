"""What is known of each value in a trace: on which of the call's tokens its elements depend."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.core.checks import is_key
from flax_cached_attn.core.jaxprs import extremes
from flax_cached_attn.proof.findings import Cause, Finding, Site

# For each axis of an operand, the axis of the result that it becomes; `None` if it is summed over.
Axes = Sequence[int | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Flow:
    """One value.

    Attributes:
        tokens: Broadcasts to the value, and has a bit for each token that an element depends on.
            `None` for a constant, which is whatever does not come from the tokens.
        varies: The axes along which a constant is not known to repeat.
        origin: Where a constant first had an axis as long as the call.
        is_lost: The trace does not show which of its elements belong to which token.
        is_choice: It comes from discrete choices among floats, as a router of experts makes. To
            count or sort those across tokens is often harmless.
        is_keyed: It is a constant that comes from a random key among the model's arguments.
        breaches: A bit for each finding on its way that breaks the contract.
        doubts: Likewise for those that only numbers can judge.
    """

    tokens: np.ndarray | None = None
    varies: frozenset[int] = frozenset()
    origin: Site | None = None
    is_lost: bool = False
    is_choice: bool = False
    is_keyed: bool = False
    breaches: int = 0
    doubts: int = 0

    def replace(self, **changes: Any) -> "Flow":
        return dataclasses.replace(self, **changes)

    def key(self) -> Any:
        tokens = None if self.tokens is None else (self.tokens.shape, self.tokens.tobytes())
        marks = self.is_lost, self.is_choice, self.is_keyed
        return tokens, self.varies, marks, self.breaches, self.doubts

    def differs_along(self, axes: Iterable[int]) -> bool:
        """Whether different tokens lie along any of these axes."""
        return self.tokens is not None and any(_differs(self.tokens, axis) for axis in axes)


class Tracker:
    """Derives flows from one another, and keeps what it finds on the way.

    Attributes:
        own: `[batch, time]`, each token's bit. Rows share theirs with the next but one.
        site: Of the operation at hand.
        trusted: Whether that is within the function of a `Recurrent`.
        step_draws: The shapes of the random numbers that the model draws in a call of one token.
        fresh_draws: Random draws that give each of a call's tokens a number of its own, so that
            every call needs a new key.
        fixed_draws: The other draws from the model's keys, which every call must repeat.
    """

    def __init__(self, shape: tuple[int, int], known: frozenset[float]) -> None:
        """For tokens of this shape, and a model whose `known` numbers do not follow it."""
        (batch, time), self._known = shape, known
        self.time, self.site, self.trusted = time, (), False  # type: int, Site, bool
        self.own = 1 << (np.arange(batch)[:, None] % 2 * time + np.arange(time, dtype=np.int64))
        self.step_draws: set[tuple[int, ...]] = set()
        self.fresh_draws: list[Site] = []
        self.fixed_draws: list[Site] = []
        self._findings: dict[Any, tuple[int, Finding]] = {}

    def note(self, cause: Cause, site: Site | None = None) -> int:
        """The bit of this finding."""
        if self.trusted:
            return 0
        site = site or self.site
        new = 1 << len(self._findings), Finding(cause, site)
        return self._findings.setdefault((cause, *map(id, site)), new)[0]

    def found(self, bits: int) -> list[Finding]:
        """In the order of the trace."""
        return [finding for bit, finding in self._findings.values() if bit & bits]

    def last_cut(self, doubts: int) -> Site | None:
        cuts = [finding.site for finding in self.found(doubts) if finding.cause is Cause.CUT]
        return cuts[-1] if cuts else None

    def per_token(self, shape: tuple[int, ...]) -> Flow:
        """An input of `[batch, time, ...]`."""
        return Flow(self.own.reshape(self.own.shape + (1,) * (len(shape) - 2)))

    def constant(self, value: Any) -> Flow:
        """A weight or an argument by its type, or an array or a number in the model's code."""
        shape, time = np.shape(value), self.time
        varies = {axis for axis, size in enumerate(shape) if size > 1}
        if time in shape and isinstance(value, np.ndarray):
            varies = {axis for axis in varies if (value != value.take([0], axis)).any()}
        return Flow(varies=frozenset(varies))

    def argument(self, leaf: Any) -> Flow:
        """A weight, or an argument that has no time axis."""
        return self.constant(leaf).replace(is_keyed=is_key(leaf))

    def measured(self, value: Any) -> int:
        """The breach of a constant that the model's code may have worked out from the length."""
        if extremes(value) <= self._known:
            return 0
        is_ours = any(
            e.primitive.name == "by_target" or stand_ins.SCOPE in str(e.source_info.name_stack)
            for e in self.site
        )
        return 0 if is_ours else self.note(Cause.LENGTH)

    def combined(
        self,
        operands: Sequence[tuple[Flow, Any, Axes]],
        result: Any,
        varies: Iterable[int] = (),
    ) -> Flow:
        """The flow of a result whose elements each come from the matching ones of the operands.

        Args:
            operands: The flow, the type and the axes of each.
            result: Its type.
            varies: Its axes along which the operation itself is not the same everywhere.
        """
        flows, rank = [flow for flow, _, _ in operands], len(result.shape)
        with_tokens = [(f, aval, axes) for f, aval, axes in operands if f.tokens is not None]
        is_routed = any(f.is_choice or (f.is_lost and f.doubts) for f in flows)
        breaches, doubts, constant_axes = 0, 0, set(varies)
        for flow, aval, axes in operands:
            own, doubts = flow.breaches, doubts | flow.doubts
            if flow.tokens is None:
                constant_axes.update(axes[axis] for axis in flow.varies if axes[axis] is not None)  # type: ignore[misc]
                if is_routed and own:  # An expert's capacity may happen to be the call's length.
                    own &= ~sum(b for b, f in self._findings.values() if f.cause is Cause.LENGTH)
                elif not is_routed and (None, self.time) in zip(axes, aval.shape, strict=True):
                    own |= self.note(Cause.LENGTH)
            breaches |= own
        if not with_tokens:
            along = frozenset(axis for axis in constant_axes if result.shape[axis] > 1)
            origin = next((flow.origin for flow in flows if flow.origin), None)
            is_long = any(result.shape[axis] == self.time for axis in along)
            is_lost = any(flow.is_lost for flow in flows)
            origin = origin or self.site if is_long else None
            is_keyed = any(flow.is_keyed for flow in flows)
            return Flow(None, along, origin, is_lost, False, is_keyed, breaches, doubts)

        parts = [_placed(flow.tokens, axes, rank) for flow, _, axes in with_tokens]
        tokens = functools.reduce(np.bitwise_or, parts)
        if (tokens & (tokens - 1)).any() and not breaches:
            if is_routed or self.trusted:
                return self.lost(operands, result)
            is_shift = not any((part & (part - 1)).any() for part in parts)
            breaches |= self.note(Cause.MIXING, self.last_cut(doubts) if is_shift else None)
        for flow, _, axes in operands:
            for axis in (axes[axis] for axis in flow.varies if flow.tokens is None):
                if axis is None or not self._is_time(tokens, axis):
                    continue
                if flow.is_lost or is_routed or result.shape[axis] != self.time:
                    doubts |= 0 if flow.doubts else self.note(Cause.UNKNOWN, flow.origin)
                elif not flow.breaches or flow.origin:
                    breaches |= self.note(Cause.POSITION, flow.origin)
        is_choice = all(flow.is_choice for flow, _, _ in with_tokens) or (
            not _is_float(result) and any(_is_float(aval) for _, aval, _ in with_tokens)
        )
        return Flow(tokens, is_choice=is_choice, breaches=breaches, doubts=doubts)

    def lost(self, operands: Sequence[tuple[Any, ...]], result: Any) -> Flow:
        """The flow of a result whose elements may come from anywhere in the operands.

        Indices and predicates may well look across tokens here, and yet leave no mark.
        """
        breaches = doubts = 0
        has_tokens = any(flow.tokens is not None or flow.doubts for flow, *_ in operands)
        for flow, aval, *_ in operands:
            steers = has_tokens and not _is_float(aval) and not self.trusted
            breaches |= 0 if steers else flow.breaches
            doubts |= flow.doubts | (flow.breaches if steers else 0)
        if any(flow.tokens is not None for flow, *_ in operands):
            doubts |= self.note(Cause.UNKNOWN)
        varies = self.constant(result).varies
        is_keyed = any(flow.is_keyed for flow, *_ in operands)
        return Flow(None, varies, None, True, False, is_keyed, breaches, doubts)

    def _is_time(self, tokens: np.ndarray, axis: int) -> bool:
        """Whether tokens at different places in their rows lie along this axis."""
        if tokens.shape[axis] == 1:
            return False
        places = (tokens | tokens >> self.time) & ((1 << self.time) - 1)
        places = _placed(places, [0 if other == axis else None for other in range(tokens.ndim)], 1)
        return len(set(places.tolist()) - {0}) > 1


def compressed(tokens: np.ndarray) -> np.ndarray:
    """With one element on each axis along which they repeat."""
    for axis, size in enumerate(tokens.shape):
        if size > 1 and (tokens == (first := tokens.take([0], axis))).all():
            tokens = first
    return tokens


def _differs(tokens: np.ndarray, axis: int) -> bool:
    if tokens.shape[axis] == 1:
        return False
    together = np.bitwise_or.reduce(tokens, axis, keepdims=True)
    return bool(((tokens != together) & (tokens != 0)).any())


def _placed(tokens: Any, axes: Axes, rank: int) -> np.ndarray:
    """An operand's tokens on the axes of the result."""
    summed = tuple(axis for axis, target in enumerate(axes) if target is None)
    kept = [target for target in axes if target is not None]
    tokens = np.asarray(np.bitwise_or.reduce(tokens, summed)) if summed else tokens
    sizes = dict(zip(kept, tokens.shape, strict=True))
    order = sorted(range(len(kept)), key=kept.__getitem__)
    return tokens.transpose(order).reshape([sizes.get(axis, 1) for axis in range(rank)])


def _is_float(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)
