"""Proves that a model's tokens meet only in the cached layers, or says where else they do.

The *reference* is one pass over one sequence that is at least as long as the request. Every trace
that a program is compiled from must give each token what the reference gives it.
"""

from collections.abc import Callable, Hashable

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache import counters
from flax_cached_attn.core.jaxprs import draws_in
from flax_cached_attn.core.ladder import bucket
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model import waiting
from flax_cached_attn.model.protocol import AttentionLog
from flax_cached_attn.proof import numbers
from flax_cached_attn.proof.dataflow import Analysis
from flax_cached_attn.proof.findings import BREACHES, DOUBTS, WAY_OUT, Cause, refusal
from flax_cached_attn.proof.masks import Masks
from flax_cached_attn.proof.numbers import Answer
from flax_cached_attn.proof.probe import Probe
from flax_cached_attn.proof.traces import Subject, Trace, Trial

# A reference has one of these lengths, or a greater power of two.
_LENGTHS = 256, 1024, 4096
# Only an `attention_fn` and a mask over the slots see a cache's capacity.
_SEE_SLOTS = {stand_ins.CUSTOM, stand_ins.SLOT_MASK}


class Proof:
    """Making one raises `ModelContractError` unless one pass over `length` tokens is sound.

    It keeps no weights. A method that may have to trace the model takes a function that gives it.

    Attributes:
        slot_masks: The paths of the layers whose masks are over the slots of the cache.
        renews_keys: Whether the model draws noise for each token, so each call needs new keys.
    """

    def __init__(self, trial: Trial, subject: Callable[[], Subject], length: int) -> None:
        self._trial, self._untraceable = trial, dict[int, str]()
        self._admitted: dict[tuple[tuple[int, int], bool], int | None] = {}
        self._compared: set[Hashable] = set()
        self._masks: dict[int, Masks] = {}
        self.slot_masks: frozenset[str] | None = None
        trace = self._first_trace(subject(), length)
        # A draw that has one shape for one token and for many is a table, and not noise.
        drawn = draws_in(trace.jaxpr)
        self._tables = {x for x in trial.draws if self._for_batch(x, trace.shape[0]) in drawn}
        self._first = first = self._analysis(trace, subject, None)
        self._references = {trace.shape[1]: first}
        slot_masks = first.signals.get(stand_ins.SLOT_MASK, ())
        self.slot_masks = frozenset(site[-1].params["path"] for site in slot_masks)
        self.renews_keys = bool(first.fresh_draws)
        self._probe: Probe | None = None
        self._judge(first, subject, is_reference=True)

    def admit(self, trace: Trace, subject: Callable[[], Subject]) -> int | None:
        """Raises unless a program may run this trace. Returns how many positions it has."""
        analysis = self._analysis(trace, subject, self._first)
        if analysis.limit and analysis.limit < min(self.limit or 0, _LENGTHS[0]):
            raise refusal(Cause.TABLE, self._trial.name, analysis.sites(Cause.TABLE))
        self._judge(analysis, subject)
        return analysis.limit

    def admit_shape(
        self, subject: Callable[[], Subject], shape: tuple[int, int], with_logits_at: bool = False
    ) -> int | None:
        """`admit`, for a program whose own trace the proof cannot read."""
        if (key := (shape, with_logits_at)) not in self._admitted:
            trace = subject().trace(self._trial, shape, self.slot_masks, with_logits_at)
            self._admitted[key] = self.admit(trace, subject)
        return self._admitted[key]

    def masks(self, subject: Callable[[], Subject], length: int) -> Masks | None:
        """Raises unless a pass over `length` tokens is sound, and returns its masks to check.

        The result is `None` if the model builds no mask over its tokens.
        """
        reference = self._reference(subject, length)
        if stand_ins.MASK not in reference.signals:
            return None
        if (time := reference.trace.shape[1]) < length:
            raise TooLong(
                f"{self._trial.name} builds masks, and cannot be called on the request's {length} "
                f"tokens to check them: {self._untraceable[length]}. Ask for fewer. {WAY_OUT}"
            )
        if time not in self._masks:
            with waiting.compiling():
                self._masks[time] = Masks(self._trial.name, reference.trace)
        return self._masks[time]

    @property
    def limit(self) -> int | None:
        """How many positions the model's tables have, if positions index any."""
        return self._first.limit

    @property
    def sees_slots(self) -> bool:
        """Whether a mask or an `attention_fn` of the model depends on how a cache is laid out."""
        return bool(self._first.signals.keys() & _SEE_SLOTS)

    @property
    def masks_read_tokens(self) -> bool:
        """Whether a mask depends on the tokens, so that an answer needs a check of its own."""
        return any(masks.reads_tokens for masks in self._masks.values())

    def _reference(self, subject: Callable[[], Subject], length: int) -> Analysis:
        """One of about `length` tokens, or else the longest that the model has taken."""
        for time, reference in self._references.items():
            if length <= time <= self._lengths_from(length)[0]:
                return reference
        for time in [x for x in self._lengths_from(length) if x >= length]:
            if time not in self._untraceable:
                with waiting.compiling():
                    if trace := self._traced(subject(), (self._first.trace.shape[0], time)):
                        reference = self._analysis(trace, subject, self._first)
                        self._judge(reference, subject, is_reference=True)
                        return self._references.setdefault(time, reference)
        return self._references[max(self._references)]

    def _lengths_from(self, length: int) -> list[int]:
        """Those to try for `length` tokens: one of a few, then less, in case of a block size."""
        limit = max(self._trial.limit or 2**31, length)
        rung = next((rung for rung in _LENGTHS if rung >= length), bucket(length))
        times = [min(rung, limit), min(bucket(length, 2), limit), max(length, 2)]
        return [*dict.fromkeys(times + [2**n for n in range(length.bit_length() - 1, 0, -1)])]

    def _first_trace(self, subject: Subject, length: int) -> Trace:
        """With fewer tokens than slots, so that the shape of a mask shows what it is over."""
        slots, limit = self._trial.slots, self._trial.limit or length
        for time in self._lengths_from(min(length, limit)):
            for batch in dict.fromkeys([1] * self._trial.takes_any_batch + [self._trial.batch]):
                if trace := self._traced(subject, (batch, time - (2 < time == slots))):
                    self._untraceable.pop(trace.shape[1], None)
                    return trace
        return subject.trace(self._trial, (self._trial.batch, min(2, limit)), None)

    def _traced(self, subject: Subject, shape: tuple[int, int]) -> Trace | None:
        try:
            return subject.trace(self._trial, shape, self.slot_masks)
        except Exception as error:  # such as that of `assert time <= block_size`
            if type(error) is CacheError:
                raise ModelContractError(
                    f"{self._trial.name} needs another cache for {shape[1]} tokens than for one. "
                    "A layer's `window` and `chunk_size` must be fixed, and the source of a layer "
                    f"with `static_kv` must not be the tokens. {WAY_OUT} The layer said: {error}"
                ) from error
            self._untraceable[shape[1]] = f"{error!r:.200}"
            return None

    def _for_batch(self, shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
        return tuple(batch if size == self._trial.batch else size for size in shape[:1]) + shape[1:]

    def _analysis(
        self, trace: Trace, subject: Callable[[], Subject], other: Analysis | None
    ) -> Analysis:
        """Raises for a breach that the trace shows by itself."""
        tables = frozenset(self._for_batch(shape, trace.shape[0]) for shape in self._tables)
        analysis = Analysis(trace, not self._trial.takes_any_batch, tables, other)
        if analysis.fresh_draws and analysis.fixed_draws and other is None:
            raise refusal(Cause.TWO_NOISES, self._trial.name, analysis.fixed_draws[:1])
        for cause, site, _ in [x for x in analysis.findings if x.cause in BREACHES][:1]:
            log = AttentionLog()
            subject().trace(self._trial, trace.shape, self.slot_masks, log=log)
            for path in [path for path, keys in log.keys.items() if keys == trace.shape[1] > 1][:1]:
                raise refusal(Cause.FLAX, self._trial.name, [site], layer=counters.place(path))
            raise refusal(cause, self._trial.name, [site])
        return analysis

    def _judge(
        self, analysis: Analysis, subject: Callable[[], Subject], is_reference: bool = False
    ) -> None:
        """Raises unless numbers settle whatever the analysis has left open."""
        is_settled = analysis.code == self._first.code and not analysis.sites(*DOUBTS)
        if is_settled and stand_ins.RECURRENCE not in analysis.signals:
            return
        if self._probe is None:
            # The reference is run for every trace that numbers judge, so it must be a short one.
            short, (batch, time) = self._first, self._first.trace.shape
            if time > _LENGTHS[0]:
                trace = subject().trace(self._trial, (batch, _LENGTHS[0]), self.slot_masks)
                short = self._analysis(trace, subject, self._first)
            self._compare(probe := Probe(short), self._affordable(self._first, subject))
            self._probe = probe
        # The capacity is not a part of this.
        known = analysis.trace.shape, analysis.trace.inputs.logits_at, analysis.code
        sees_slots = analysis.signals.keys() & _SEE_SLOTS
        if analysis is not self._first and (sees_slots or known not in self._compared):
            run = self._affordable(analysis, subject) if is_reference else analysis
            self._compare(self._probe, run)
            self._compared.add(known)

    def _compare(self, reference: Probe, analysis: Analysis) -> None:
        """Raises unless this trace gives the numbers that the reference does."""
        probe = reference if analysis is reference.analysis else Probe(analysis)
        doubts, is_alike = analysis.sites(*DOUBTS), analysis.code == reference.analysis.code
        answer = numbers.tokens_agree(reference, probe) if doubts or not is_alike else Answer.SAME
        partings = analysis.sites(Cause.BRANCH) or reference.analysis.sites(Cause.BRANCH)
        cause, sites = (
            (Cause.UNKNOWN, doubts) if is_alike else (Cause.BRANCH, partings[:1] or doubts)
        )
        if answer is Answer.SAME and stand_ins.RECURRENCE in analysis.signals:
            answer = numbers.recurrences_agree(reference, probe)
            cause, sites = Cause.RECURRENCE, analysis.signals[stand_ins.RECURRENCE]
        elif answer is Answer.IN_OUTPUTS and analysis.trace.inputs.logits_at is not None:
            cause = Cause.SELECTION
        elif custom := analysis.sites(Cause.CUSTOM):
            cause, sites = Cause.CUSTOM, custom[:1]
        if answer is not Answer.SAME:
            first, second = (_described(x.trace.shape) for x in (probe, reference))
            cause = Cause.NOT_FINITE if answer is Answer.NOT_FINITE else cause
            raise refusal(cause, self._trial.name, sites, first=first, second=second)

    def _affordable(self, long: Analysis, subject: Callable[[], Subject]) -> Analysis:
        """A reference that is too large to run gives way to a shorter one that takes its path."""
        short, (batch, time) = long, long.trace.shape
        while short.sites(Cause.LARGE) and (time := time // 2) >= _LENGTHS[0]:
            trace = subject().trace(self._trial, (batch, time), self.slot_masks)
            short = self._analysis(trace, subject, long)
            if short.code != long.code:
                sites = short.sites(Cause.BRANCH)[:1]
                raise refusal(Cause.LARGE, self._trial.name, sites, first=2 * time, second=time)
        return short


def _described(shape: tuple[int, int]) -> str:
    batch, time = shape
    return f"{batch} row{'s' * (batch > 1)} of {time} token{'s' * (time > 1)}"


class TooLong(ModelContractError):
    """The model cannot be traced on so many tokens."""
