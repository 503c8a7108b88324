"""Proves that a model's tokens meet only in the cached layers, or says where else they do."""

import dataclasses
from typing import Any

import jax
import numpy as np

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache import counters
from flax_cached_attn.core.jaxprs import draws_in, equations, numbers_in
from flax_cached_attn.errors import Breach, ModelContractError
from flax_cached_attn.proof import numbers
from flax_cached_attn.proof.dataflow import follow
from flax_cached_attn.proof.findings import EITHER, WAY_OUT, Cause, Finding, places
from flax_cached_attn.proof.flow import Flow, Tracker
from flax_cached_attn.proof.lengths import Lengths
from flax_cached_attn.proof.masks import Masks
from flax_cached_attn.proof.selection import check_selection
from flax_cached_attn.proof.traces import Subject, Trace

# Two rows of the longest have a bit for each token in an int64.
_TIMES, _SHORT_TIMES = (13, 17, 19, 23, 29), (7, 5, 3, 2)
# Noise is not among these: in a loop of the user's own, each call can have another key.
_BREACHES = {
    Cause.POSITION: Breach.POSITIONS,
    Cause.LENGTH: Breach.POSITIONS,
    Cause.MIXING: Breach.MIXING,
}
_NOT_FINITE = "no weights that were tried give finite outputs, so that cannot be checked"


class Proof:
    """Making one raises `ModelContractError` unless the model is sound in short calls.

    Attributes:
        lengths: Checks longer calls, as requests need them.
        masks: What each request has left to check of those.
        builds_masks: Whether the model gives a layer a mask over the call's own tokens.
        drops_masks: Whether all of its self-attention's masks are such, and so can be left out.
        renews_keys: Whether the model draws noise for each token, so each call needs new keys.
    """

    def __init__(self, subject: Subject) -> None:
        trace = _first_trace(subject)
        self.renews_keys = _judge(subject, trace)
        _judge_recurrences(subject.name, trace)
        if subject.takes_logits_at:
            check_selection(subject, trace)
        self.lengths = Lengths(subject, trace)
        markers = [(e.primitive, e.params.get("path")) for e in equations(trace.jaxpr)]
        over_slots = {path for marker, path in markers if marker is stand_ins.SLOT_MASK}
        self.builds_masks = any(marker is stand_ins.MASK for marker, _ in markers)
        self.drops_masks = self.builds_masks and not over_slots
        self.masks = Masks(len(trace.inputs.positions), over_slots)


def _first_trace(subject: Subject, other_than: int = 0) -> Trace:
    """Of two rows and an unusual length, unless the model has one batch size or a small block.

    The analysis does not need the length to be unusual, but then has fewer doubts.
    """
    errors = []
    sizes = {size for leaf in jax.tree.leaves(subject.types[:2]) for size in leaf.shape}
    sizes |= {number + offset for number in subject.numbers for offset in (-1, 0, 1)}
    usable = [t for t in _TIMES + _SHORT_TIMES if other_than != t <= (subject.limit or t)]
    times = [t for t in usable if t not in sizes][:1] + [t for t in usable if t in _SHORT_TIMES]
    for time in dict.fromkeys(times or [1]):
        for batch in dict.fromkeys([2, len(subject.types.tokens)]):
            try:
                return subject.trace(batch, time)
            except Exception as error:
                errors.append(error)
    raise errors[0]


def _judge(subject: Subject, trace: Trace, is_repeated: bool = False) -> bool:
    """Raises for a breach. Returns whether the model draws noise for each token."""
    name, time = subject.name, trace.inputs.positions.shape[1]
    tracker = Tracker(trace.inputs.positions.shape, subject.numbers)
    if draws_in(trace.jaxpr):
        tracker.step_draws = draws_in(subject.trace(len(trace.inputs.positions), 1).jaxpr)
    breaches, doubts = _findings(trace, tracker)
    if tracker.fresh_draws and tracker.fixed_draws:
        breaches.append(Finding(Cause.TWO_NOISES, tracker.fixed_draws[0]))
    certain = [finding for finding in breaches if finding.cause is not Cause.LENGTH]
    if breaches and not certain and not is_repeated and time > 2:
        # A number that is there at another length too does not follow the length.
        subject = dataclasses.replace(subject, numbers=numbers_in(trace.jaxpr))
        return _judge(subject, _first_trace(subject, other_than=time), is_repeated=True)
    for cause, site in (certain or breaches)[:1]:
        message = cause.value.format(name=name, place=places([site]))
        for path in [path for path, keys in trace.log.keys.items() if keys == time][:1]:
            message = (
                f"The attention layer{counters.place(path)} is Flax's own and keeps no cache, "
                f"so at {places([site])} it sees only the tokens of one call. Import it from "
                "flax_cached_attn, and build it with `decode=True`."
            )
        raise ModelContractError(f"{message} {WAY_OUT}", _BREACHES.get(cause))
    if doubts and not (agrees := numbers.agrees(trace)):
        if agrees is not None and (sites := [x.site for x in doubts if x.cause is Cause.CUSTOM]):
            message = Cause.CUSTOM.value.format(name=name, place=places(sites[:1]))
            raise ModelContractError(f"{message} {WAY_OUT}", EITHER)
        result = (
            _NOT_FINITE
            if agrees is None
            else "a token's output then depends on its index in the call or on the other "
            "tokens there. Give experts no capacity that drops tokens, take positions from "
            "`Positions`, and put what else looks across tokens in `Recurrent`"
        )
        raise ModelContractError(
            f"{name} rearranges or counts the call's tokens at "
            f"{places(finding.site for finding in doubts)}, and {result}. {WAY_OUT}",
            None if agrees is None else EITHER,
        )
    return bool(tracker.fresh_draws)


def _judge_recurrences(name: str, trace: Trace) -> None:
    sites = [
        (equation,) for equation in equations(trace.jaxpr) if equation.primitive is stand_ins.LEAVE
    ]
    if sites and not (agrees := numbers.recurrences_agree(trace)):
        message = Cause.RECURRENCE.value.format(name=name, place=places(sites))
        if agrees is None:
            message = f"{name} has a recurrence at {places(sites)}, and {_NOT_FINITE}."
        raise ModelContractError(f"{message} {WAY_OUT}", None if agrees is None else EITHER)


def _findings(trace: Trace, tracker: Tracker) -> tuple[list[Finding], list[Finding]]:
    """The breaches and the doubts that reach the model's output."""
    types = trace.inputs
    flows: list[Any] = [tracker.argument(leaf) for leaf in jax.tree.leaves(types[:2])]
    flows += [tracker.per_token(leaf.shape) for leaf in jax.tree.leaves(types[2:5])]
    # A model may work out its positions from the lengths that it reads in the cache.
    from_cache = Flow(is_lost=True, doubts=tracker.note(Cause.UNKNOWN))
    flows += [from_cache] * len(jax.tree.leaves(types.cache))
    output = follow(tracker, trace.jaxpr, flows)[0]
    breaches, aval = output.breaches, trace.jaxpr.out_avals[0]
    tracker.site = tuple(trace.jaxpr.eqns[-1:])
    own = tracker.per_token(aval.shape)
    if (
        not breaches
        and output.tokens is not None
        and np.any(output.tokens & ~np.asarray(own.tokens))
    ):
        breaches = tracker.note(Cause.MIXING, tracker.last_cut(output.doubts))
    elif output.tokens is None:  # What does not come from the tokens may yet follow their index.
        output = tracker.combined([(f, aval, range(aval.ndim)) for f in (output, own)], aval)
        breaches = output.breaches
    return tracker.found(breaches), tracker.found(output.doubts)
