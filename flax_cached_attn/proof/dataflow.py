"""Follows the tokens through a jaxpr, into its functions, branches and loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.core.jaxprs import called, scan_counts
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.proof.findings import Cause
from flax_cached_attn.proof.flow import Flow, Tracker
from flax_cached_attn.proof.operations import RULES, Operation


def follow(tracker: Tracker, closed: Any, inputs: Sequence[Flow]) -> list[Flow]:
    """The flows of a jaxpr's results."""
    jaxpr, outer = getattr(closed, "jaxpr", closed), tracker.site
    flows = dict(zip(jaxpr.invars, inputs, strict=True))
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

    def flow_of(variable: Any) -> Flow:
        if not isinstance(variable, Literal) and variable in flows:
            return flows[variable]
        value = variable.val if isinstance(variable, Literal) else constants[variable]
        is_read = tracker.time in variable.aval.shape and not is_traced(value)
        flow = tracker.constant(np.asarray(value) if is_read else variable.aval)
        return flow.replace(breaches=tracker.measured(value))

    for equation in jaxpr.eqns:
        tracker.site = (*outer, equation)
        results = _results(equation, Operation(tracker, equation, [*map(flow_of, equation.invars)]))
        flows.update(zip(equation.outvars, results, strict=True))
    tracker.site = outer
    return [*map(flow_of, jaxpr.outvars)]


def _results(equation: Any, op: Operation) -> list[Flow]:
    primitive, tracker = equation.primitive, op.tracker
    if primitive is stand_ins.ENTER:
        tracker.trusted = True
        return [Flow()]  # A recurrence may read its own entry of the cache.
    if primitive is stand_ins.LEAVE:
        tracker.trusted = False
        return [Flow(breaches=op.flows[0].breaches, doubts=op.flows[0].doubts)]
    if primitive is stand_ins.POSITIONS and op.results[0].shape[-2:] == tracker.own.shape:
        return [Flow(tracker.own.reshape((1,) * (op.results[0].ndim - 2) + tracker.own.shape))]
    if primitive is stand_ins.CUSTOM:
        return [op.flows[0].replace(doubts=op.flows[0].doubts | tracker.note(Cause.CUSTOM))]
    if (inner := called(equation)) is not None:
        return follow(tracker, inner, op.flows)
    if primitive.name == "scan":
        return _scan(op, *scan_counts(equation))
    if all(0 in getattr(aval, "shape", [0]) for aval in op.results):
        return [Flow()] * len(op.results)
    return (_CONTROL.get(primitive.name) or RULES.get(primitive.name) or Operation.lost)(op)


def _either(op: Operation, flows: Sequence[Flow], aval: Any) -> Flow:
    return op.tracker.combined([(flow, aval, range(aval.ndim)) for flow in flows], aval)


def _steered(op: Operation, predicate: Flow, aval: Any, results: list[Flow]) -> list[Flow]:
    """A branch or a number of rounds that the tokens choose may only be a short cut."""
    choice = op.tracker.lost([(predicate, aval)], aval)
    return [
        flow.replace(breaches=flow.breaches | choice.breaches, doubts=flow.doubts | choice.doubts)
        for flow in results
    ]


def _settled(
    op: Operation, body: Callable[[list[Flow]], list[Flow]], carry: list[Flow]
) -> list[Flow]:
    """A loop's results, after as many rounds as change what is known of its carry."""
    seen = []
    while (known := [flow.key() for flow in carry]) not in seen:
        seen.append(known)
        results = body(carry)
        carry = [_either(op, both, aval) for *both, aval in zip(carry, results, op.results)]  # noqa: B905
    return carry + results[len(carry) :]


def _scan(op: Operation, fixed: int, carried: int) -> list[Flow]:
    tracker, body, end = op.tracker, op.params["jaxpr"], fixed + carried

    def step(number: int, carry: list[Flow]) -> list[Flow]:
        slices = []
        for operand, aval in list(enumerate(body.in_avals))[end:]:
            flow = op.picked({0: np.array([number])}, operand)
            one = jax.ShapeDtypeStruct((1, *aval.shape), aval.dtype)
            slices.append(tracker.combined([(flow, one, [None, *range(aval.ndim)])], aval))
        return follow(tracker, body, op.flows[:fixed] + carry + slices)

    carry = op.flows[fixed:end]
    if any(flow.differs_along([0]) for flow in op.flows[end:]):
        # Two rounds show whether one token reaches the next.
        results = step(1, step(0, carry)[:carried])
        return [tracker.lost([both], both[1]) for both in zip(results, op.results, strict=True)]
    results = _settled(op, functools.partial(step, 0), carry)
    stacks = zip(results[carried:], body.out_avals[carried:], op.results[carried:], strict=True)
    return results[:carried] + [
        tracker.combined([(flow, aval, range(1, stack.ndim))], stack, [0])
        for flow, aval, stack in stacks
    ]


def _while(op: Operation) -> list[Flow]:
    first, end = op.params["cond_nconsts"], len(op.flows) - len(op.results)
    body, condition = op.params["body_jaxpr"], op.params["cond_jaxpr"]
    fixed = op.flows[first:end]
    carry = _settled(op, lambda carry: follow(op.tracker, body, fixed + carry), op.flows[end:])
    (predicate,) = follow(op.tracker, condition, op.flows[:first] + carry)
    return _steered(op, predicate, condition.out_avals[0], carry)


def _cond(op: Operation) -> list[Flow]:
    branches = [follow(op.tracker, branch, op.flows[1:]) for branch in op.params["branches"]]
    results = [_either(op, flows, aval) for *flows, aval in zip(*branches, op.results, strict=True)]
    return _steered(op, op.flows[0], op.operands[0], results)


def _kernel(op: Operation) -> list[Flow]:
    """One of this package's kernels computes what its portable form does."""
    return follow(op.tracker, _portable(op.params["choose"], tuple(op.operands)), op.flows)


@functools.lru_cache(maxsize=64)
def _portable(choose: Any, operands: tuple[Any, ...]) -> Any:
    return jax.make_jaxpr(choose(Target("accelerator")))(*operands)


_CONTROL = {"while": _while, "cond": _cond, "by_target": _kernel}
