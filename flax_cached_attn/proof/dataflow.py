"""Follows the tokens through a trace, into its functions, branches, loops and stand-ins."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.entry import Entry
from flax_cached_attn.cache.leaves import map_entries
from flax_cached_attn.core.jaxprs import DRAWS, scan_counts
from flax_cached_attn.proof import indices, rare_values
from flax_cached_attn.proof.findings import Cause, Site, key_of
from flax_cached_attn.proof.flow import Flow, Tracker, is_float, notes_of
from flax_cached_attn.proof.indices import Example, Known
from flax_cached_attn.proof.operations import RULES, Operation, described
from flax_cached_attn.proof.running import body_of, is_ours
from flax_cached_attn.proof.traces import Trace

_POSITIONS = hash("positions")
_COMPARING = rare_values.COMPARISONS | {"is_finite"}
_BOUNDING = {"min", "max", "clamp", "rem", "div"}
# The most elements that an array may have in a trace that is run only for the proof.
_LARGE = 2**27


class Analysis:
    """What one trace shows.

    Attributes:
        findings: Those that reach a layer or an output, in the order of the trace.
        code: Two traces with no doubts and one code compute the same for a token.
        signals: For each of the signals of `stand_ins`, where it was met.
        offsets: For each sum that is the tokens' positions plus a number, that number.
        choices: For each comparison of activations, which token each of its results belongs to.
        numbers: The integers with which the model compares ids or positions.
        named_ids: The integers that the model tests for equality or marks in a constant table, even
            in a recurrence. A separator's id is among them.
        fresh_draws: Random draws that give each of a call's tokens a number of its own, so that
            every call needs a new key.
        fixed_draws: The other draws from the model's keys, which every call must repeat.
    """

    def __init__(
        self,
        trace: Trace,
        rows_may_differ: bool,
        tables: frozenset[tuple[int, ...]],
        other: "Analysis | None" = None,
    ) -> None:
        """Follows the tokens through the trace.

        Args:
            trace: Of one call.
            rows_may_differ: Whether the model may treat each row of the batch in its own way.
            tables: The shapes of the random draws that do not grow with the call.
            other: A value that this other trace does not compute is noted as a `BRANCH`.
        """
        self.trace, self._tables = trace, tables
        self.tracker = tracker = Tracker(trace.shape, rows_may_differ)
        self.signals: dict[Any, list[Site]] = {}
        self.offsets: dict[tuple[int, ...], int] = {}
        self.choices: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self.numbers: set[int] = set()
        self.named_ids: set[int] = set()
        self.fresh_draws: list[Site] = []
        self.fixed_draws: list[Site] = []
        self._codes: set[int] = set()
        self._other: set[int] | None = other._codes if other else None
        self._inputs_of_layers: list[Flow] = []

        outputs = self._follow(trace.jaxpr, self._inputs())[: len(trace.outputs)]
        checked = [*map(self._checked, outputs, trace.outputs), *self._inputs_of_layers]
        self.findings = tracker.found(notes_of(checked))
        self.code = (*(f.code for f in outputs), frozenset(f.code for f in self._inputs_of_layers))

    def sites(self, *causes: Cause) -> list[Site]:
        return [finding.site for finding in self.findings if finding.cause in causes]

    @property
    def limit(self) -> int | None:
        """The first position that is past the end of a table."""
        return min((x.number for x in self.findings if x.cause is Cause.TABLE), default=None)

    def _inputs(self) -> list[Flow]:
        tracker, types = self.tracker, self.trace.inputs

        def given(field: str, labels: Any) -> list[Flow]:
            leaves = enumerate(jax.tree.leaves(getattr(types, field)))
            return [tracker.given(leaf, labels, (field, number)) for number, leaf in leaves]

        def readable(path: str, entry: Entry) -> Entry:
            """A model may read the lengths, each of which is the position of a first token."""
            shape = entry.index.shape
            first = tracker.own[:, 0].reshape((1,) * (len(shape) - 1) + (-1,))
            held = Known(lambda x: np.broadcast_to(x.held, shape), frozenset(["held"]))
            return jax.tree.map(lambda _: Flow(notes=tracker.unread), entry).replace(
                index=Flow(first, code=_POSITIONS, value=held),
                fault=Flow(value=Known(lambda _: np.zeros(shape, int))),
            )

        flows = given("shared", None) + given("rows", tracker.rows)
        flows += given("tokens", tracker.own) + given("extras", tracker.own)
        flows += [self._positions(types.positions.shape)]
        flows += jax.tree.leaves(map_entries(readable, types.cache))
        at = Known(lambda example: example.at, frozenset(["at"]))
        return flows + [flow.replace(value=at) for flow in given("logits_at", tracker.rows)]

    def _positions(self, shape: tuple[int, ...], offset: int = 0) -> Flow:
        own, steps = self.tracker.own, np.arange(self.tracker.time) + offset
        if shape[-2:] != own.shape:
            cause = Cause.MIXING if self.trace.inputs.logits_at is None else Cause.SELECTION
            return Flow(notes=self.tracker.note(cause))
        known = Known(
            lambda x: np.broadcast_to(x.held[:, None] + steps, shape), frozenset(["held"])
        )
        labels = own.reshape((1,) * (len(shape) - 2) + own.shape)
        return Flow(labels, code=_POSITIONS + offset, value=known)

    def _checked(self, flow: Flow, aval: Any) -> Flow:
        """A `[batch, time, ...]` value, with a finding unless each token has its own place."""
        tracker, selects = self.tracker, aval.shape[1] != self.tracker.time
        tracker.site = tuple(self.trace.jaxpr.eqns[-1:])
        labels = tracker.selected[:, None] if selects else tracker.own
        if flow.notes & tracker.breaches or flow.tokens is None:
            both = flow, tracker.given(aval, labels, None)
            return tracker.combined([(x, aval, range(aval.ndim)) for x in both], aval)
        if not (flow.tokens & ~np.expand_dims(labels, (*range(2, aval.ndim),))).any():
            return flow
        cause = Cause.SELECTION if selects else Cause.MIXING
        return flow.replace(notes=flow.notes | tracker.note(cause, tracker.last_cut(flow.notes)))

    def _follow(self, closed: Any, inputs: Sequence[Flow]) -> list[Flow]:
        """The flows of a jaxpr's results."""
        jaxpr, tracker = getattr(closed, "jaxpr", closed), self.tracker
        flows, outer = dict(zip(jaxpr.invars, inputs, strict=True)), tracker.site
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            flows[variable] = tracker.constant(value, variable.aval)

        def flow_of(v: Any) -> Flow:
            return tracker.constant(v.val, v.aval) if isinstance(v, Literal) else flows[v]

        for equation in jaxpr.eqns:
            tracker.site = (*outer, equation)
            op = Operation(tracker, equation, [*map(flow_of, equation.invars)])
            flows.update(zip(equation.outvars, self._results(equation, op), strict=True))
        tracker.site = outer
        return [*map(flow_of, jaxpr.outvars)]

    def _results(self, equation: Any, op: Operation) -> list[Flow]:
        name, is_unread = equation.primitive.name, notes_of(op.flows) & self.tracker.unread
        if name in ("while", "cond", "scan"):
            return getattr(self, f"_{name}")(op)
        if not (is_unread and is_ours(equation)) and (inner := body_of(equation)) is not None:
            return self._follow(inner, op.flows)
        if equation.primitive in stand_ins.SIGNALS:
            self.signals.setdefault(equation.primitive, []).append(self.tracker.site)
            return [self._signal(equation.primitive, op)]
        if all(0 in getattr(aval, "shape", [0]) for aval in op.results):
            return [Flow()] * len(op.results)
        if name in ("eq", "ne"):
            self.named_ids.update(rare_values.small_integers(op))
        elif name == "gather":
            self.named_ids.update(rare_values.marked_in_table(op))
        if name == "shard_map":  # It may hold layers, which read the cache. Numbers will judge it.
            op.flows = [f.replace(notes=f.notes & ~self.tracker.unread) for f in op.flows]
        elif is_unread:
            return [self._noted(Flow(notes=notes_of(op.flows)), aval) for aval in op.results]
        return [*map(self._noted, self._computed(equation, op), op.results)]

    def _computed(self, equation: Any, op: Operation) -> list[Flow]:
        name, tracker, values = equation.primitive.name, self.tracker, [x.value for x in op.flows]
        tracker.operation, value = described(equation), indices.derived(equation, values)
        if name in DRAWS:
            return self._random(op)
        is_sum = name == "add" and all(aval.ndim for aval in op.operands)
        if is_sum and value and (offset := self._offset(value, op.results[0].shape)) is not None:
            self.offsets[key_of(tracker.site)] = offset
            return [self._positions(op.results[0].shape, offset)]
        follows_at = name != "gather" and not value and any(x and "at" in x.reads for x in values)
        results = op.lost() if follows_at else RULES.get(name, Operation.lost)(op)
        if (labels := results[0].tokens) is not None and name in _COMPARING | _BOUNDING:
            if not results[0].is_activation:
                self.numbers.update(rare_values.small_integers(op))
            elif (
                name in _COMPARING and is_float(op.operands[0]) and labels.size == tracker.own.size
            ):
                self.choices[key_of(tracker.site)] = tracker.places(labels)
        is_choice = any(x.is_choice for x in results)
        if is_choice and rare_values.has_rare_outcomes(op, name, self.trace.vocabulary):
            results = [x.replace(is_rare=x.is_choice) for x in results]
        return [x.replace(value=value) for x in results] if value or results[0].value else results

    def _noted(self, flow: Flow, aval: Any) -> Flow:
        tracker, notes = self.tracker, 0
        is_of_tokens = flow.tokens is not None or flow.notes & (tracker.doubts | tracker.unread)
        if is_of_tokens and aval.size > _LARGE and aval.shape[-1] != self.trace.vocabulary:
            notes |= tracker.note(Cause.LARGE)
        if flow.tokens is not None:
            self._codes.add(flow.code)
            if self._other is not None and flow.code not in self._other:
                notes |= tracker.note(Cause.BRANCH)
        return flow.replace(notes=flow.notes | notes) if notes else flow

    def _offset(self, value: Known, shape: tuple[int, ...]) -> int | None:
        """The number by which an array exceeds the tokens' positions, if it is always the same."""
        if value.reads != {"held"} or shape[-2:] != self.tracker.own.shape:
            return None
        rows, found = np.arange(self.tracker.batch), set()
        for held in (0 * rows, 1 + rows, 100_003 - rows):
            positions = held[:, None] + np.arange(self.tracker.time)
            found.update(np.unique(value.compute(Example(held, held)) - positions).tolist())
        return found.pop() if len(found) == 1 else None

    def _signal(self, signal: Any, op: Operation) -> Flow:
        tracker, (flow,), (aval,) = self.tracker, op.flows, op.operands
        if signal is stand_ins.POSITIONS:
            return self._positions(aval.shape)
        if signal in (stand_ins.LAST, stand_ins.DISTANCES):
            return Flow(code=hash(signal.name))
        if signal is stand_ins.CUSTOM:
            return flow.replace(notes=flow.notes | tracker.note(Cause.CUSTOM))
        if signal is stand_ins.INPUTS:
            rows = jax.ShapeDtypeStruct(aval.shape[:-1], aval.dtype)
            own = self._positions(rows.shape), rows, range(rows.ndim)
            flow = tracker.combined([(flow, aval, range(aval.ndim)), own], aval)
            self._inputs_of_layers.append(flow)
        elif signal is stand_ins.SOURCE:  # It is read once, so it may depend only on its row.
            labels = 0 if flow.tokens is None else flow.tokens
            is_foreign = np.any(labels & ~tracker.rows[:, None, None])
            notes = flow.notes | (tracker.note(Cause.MIXING) if is_foreign else 0)
            self._inputs_of_layers.append(Flow(notes=notes))
        elif signal is stand_ins.RECURRENCE:  # It may mix tokens, and numbers will judge how.
            large = [x for x in tracker.found(flow.notes) if x.cause is Cause.LARGE]
            self._inputs_of_layers += [Flow(notes=tracker.note(*x)) for x in large]
        return flow

    def _random(self, op: Operation) -> list[Flow]:
        """Noise is alike wherever a token is, provided that no two tokens are given the same."""
        (key, *_), tracker, bits = op.flows, self.tracker, op.results[-1]
        notes, varies = key.notes & tracker.breaches, frozenset[int]()
        if key.tokens is not None or key.notes & tracker.doubts:  # It follows tokens or positions.
            self.fixed_draws += [tracker.site] * key.is_keyed
        elif bits.shape in self._tables:  # Each row may have its own.
            self.fixed_draws += [tracker.site] * key.is_keyed
            rows = {0} if bits.shape[:1] == (tracker.batch,) else set()
            varies = tracker.given(bits, None, None).varies - rows
        elif key.is_keyed:
            self.fresh_draws.append(tracker.site)
        else:
            notes |= tracker.note(Cause.NOISE)
        return [Flow(notes=notes)] * (len(op.results) - 1) + [Flow(None, varies, notes=notes)]

    def _either(self, flows: Sequence[Flow], aval: Any, choice: Any = ()) -> Flow:
        """One of several values. `choice` has the operand that chooses, if there is one."""
        operands = [*choice, *((flow, aval, range(aval.ndim)) for flow in flows)]
        if (notes := notes_of(flow for flow, _, _ in operands)) & self.tracker.unread:
            return Flow(notes=notes)
        self.tracker.operation = ("either",)
        return self.tracker.combined(operands, aval)

    def _settled(
        self, op: Operation, body: Callable[[list[Flow]], list[Flow]], first: list[Flow]
    ) -> list[Flow]:
        """A loop's results, after as many rounds as change what is known of its carry."""
        seen, carry = [], first
        while (known := [flow.key() for flow in carry]) not in seen:
            seen.append(known)
            results = body([x.replace(code=n + 1, value=None) for n, x in enumerate(carry)])
            pairs = zip(carry, results, op.results, strict=False)
            carry = [self._either(both, aval) for *both, aval in pairs]
        loop = op.params.get("length"), op.params.get("reverse"), *(x.code for x in first + results)
        results = carry + results[len(carry) :]
        return [flow.replace(code=hash((loop, number))) for number, flow in enumerate(results)]

    def _scan(self, op: Operation) -> list[Flow]:
        (fixed, carried), tracker = scan_counts(self.tracker.site[-1]), self.tracker
        body, end = op.params["jaxpr"], fixed + carried

        def step(number: int, carry: list[Flow]) -> list[Flow]:
            slices, tracker.operation = [], None
            for operand, aval in list(enumerate(body.in_avals))[end:]:
                flow = op.picked({0: np.array([number])}, operand)
                one = jax.ShapeDtypeStruct((1, *aval.shape), aval.dtype)
                slices.append(tracker.combined([(flow, one, [None, *range(aval.ndim)])], aval))
            return self._follow(body, op.flows[:fixed] + carry + slices)

        carry = op.flows[fixed:end]
        if any(flow.differs_along([0]) for flow in op.flows[end:]):
            # Two rounds show whether one token reaches the next.
            results = step(1, step(0, carry)[:carried])
            tracker.operation = ("scan",)
            return [tracker.lost([both], both[1]) for both in zip(results, op.results, strict=True)]
        results = self._settled(op, functools.partial(step, 0), carry)
        stacks = zip(results[carried:], body.out_avals[carried:], op.results[carried:], strict=True)
        tracker.operation = ("scan",)
        return results[:carried] + [
            tracker.combined([(flow, aval, range(1, stack.ndim))], stack, [0])
            for flow, aval, stack in stacks
        ]

    def _while(self, op: Operation) -> list[Flow]:
        first, end = op.params["cond_nconsts"], len(op.flows) - len(op.results)
        body, condition = op.params["body_jaxpr"], op.params["cond_jaxpr"]
        fixed, aval = op.flows[first:end], condition.out_avals[0]
        carry = self._settled(op, lambda carry: self._follow(body, fixed + carry), op.flows[end:])
        choice = [(self._follow(condition, op.flows[:first] + carry)[0], aval, range(aval.ndim))]
        return [
            self._either([x], result, choice) for x, result in zip(carry, op.results, strict=True)
        ]

    def _cond(self, op: Operation) -> list[Flow]:
        branches = [self._follow(branch, op.flows[1:]) for branch in op.params["branches"]]
        choice = [(op.flows[0], op.operands[0], ())]
        return [
            self._either(x, aval, choice) for *x, aval in zip(*branches, op.results, strict=True)
        ]
