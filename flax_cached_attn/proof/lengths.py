"""Checks that a model computes the same for one token, and for many, as in its proved trace.

A trace shows only the branch that Python took for its length. So the model is traced at other
lengths too. Those that have the same outline need no more; numbers judge the rest.
"""

from collections.abc import Callable

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model import waiting
from flax_cached_attn.proof import numbers
from flax_cached_attn.proof.findings import EITHER, WAY_OUT, Cause, places
from flax_cached_attn.proof.outline import Outline
from flax_cached_attn.proof.traces import Subject, Trace

_MOST_LOGITS = 2**28


class Lengths:
    """The lengths at which one model is known to be sound. Making one checks a single token."""

    def __init__(self, subject: Subject, proved: Trace) -> None:
        self._shape = batch, time = proved.inputs.positions.shape
        self._reached, self._sound = time, {Outline(proved).codes}
        # A mask over the slots looks like one over the tokens in a call of as many.
        masks = (e for e in equations(proved.jaxpr) if e.primitive is stand_ins.SLOT_MASK)
        self._slots = {e.invars[0].aval.shape[-1] for e in masks}
        step = subject.trace(batch, 1)
        if Outline(step, whole=True).codes != Outline(proved, whole=True).codes:
            _judge(subject.name, proved, step)

    def check(self, subject: Callable[[], Subject], length: int) -> None:
        """Raises if calls of up to `length` tokens differ. Most checks do not need `subject`."""
        if length <= self._reached:
            return
        model = subject()
        with waiting.compiling():
            for time in model.lengths_from(length):
                try:
                    trace = model.trace(self._shape[0], time - (time in self._slots))
                except Exception:  # such as that of `assert time <= block_size`
                    continue
                self._admit(model, trace)
                length = time
                break
        self._reached = length

    def _admit(self, subject: Subject, trace: Trace) -> None:
        if (code := Outline(trace).codes) in self._sound:
            return
        (batch, time), proved = trace.inputs.positions.shape, subject.trace(*self._shape)
        most = max(_MOST_LOGITS // (batch * trace.vocabulary), self._shape[1])
        shorter = subject.trace(batch, most) if time > most else trace
        if time > most and Outline(shorter).codes != code:
            raise ModelContractError(
                f"{subject.name} takes another branch for {time} tokens than for {most}, near "
                f"{_parting(shorter, trace)}, and that is too long to check. With a cache, a "
                f"call's length is not the sequence's, so let nothing depend on it. {WAY_OUT}"
            )
        _judge(subject.name, proved, shorter)
        self._sound.add(code)


def _judge(name: str, proved: Trace, other: Trace) -> None:
    if numbers.lengths_agree(proved, other) is False:
        first, second = sorted(trace.inputs.positions.shape[1] for trace in (proved, other))
        place = _parting(proved, other)
        message = Cause.BRANCH.value.format(name=name, first=first, second=second, place=place)
        raise ModelContractError(f"{message} {WAY_OUT}", EITHER)


def _parting(first: Trace, second: Trace) -> str:
    """The first line of each trace whose result the other lacks."""
    one, other = Outline(first, whole=True), Outline(second, whole=True)
    return places([one.first_beyond(other), other.first_beyond(one)])
