"""Judges by numbers what the analysis leaves open, such as experts that sort their tokens.

With stand-ins for its layers, a sound model's output for a token depends on that token alone, and
its recurrences give the same however a sequence is split. Each question here runs one trace at its
own shape, and expects what the `reference`, a pass over one sequence, gives.
"""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.checks import is_key
from flax_cached_attn.proof.probe import Call, Probe, Seen

# The difference that counts, as a fraction of a token's outputs. The second is for a trace with an
# operation that cannot run in float32.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
# Factors for the weights, of which the first that gives finite outputs is used.
_GAINS = 1.0, 0.3, 0.03
# At later positions, two ways to compute one rotation differ by more than the tolerance.
_LATEST = 2048
_POOL = 16


class Answer(enum.Enum):
    """Whether a trace gives what the reference does, and otherwise where it does not."""

    SAME = enum.auto()
    IN_LAYERS = enum.auto()
    IN_OUTPUTS = enum.auto()
    NOT_FINITE = enum.auto()


def tokens_agree(reference: Probe, probe: Probe) -> Answer:
    """Whether a few tokens give the same wherever they are in a call, and whatever else is there.

    A call that holds one token many times sends all of them to one expert, and finds its capacity.
    """
    texts = _Texts(reference, probe)
    pool = texts.pool(min(_POOL + 3 * len(texts.numbers), reference.time))
    size, random = pool[1].shape[1], np.random.default_rng(0)
    whole = _select(pool, np.arange(reference.time)[None] % size)
    rows, shape = np.arange(texts.rows) % texts.kinds, (texts.rows, probe.time)
    selects = probe.trace.inputs.logits_at is not None
    has_source = stand_ins.SOURCE in probe.analysis.signals

    calls = [np.zeros(shape, int), random.integers(1, 3, shape) % size]
    count = -(-size // probe.time)
    calls += [*(random.permutation(count * np.prod(shape)) % size).reshape(count, *shape)]

    def answer(gain: float) -> Answer:
        expected, layers, outputs = texts.call(reference, whole, gain), [], []
        for number, chosen in enumerate(calls):
            at = random.integers(0, probe.time, texts.rows)
            seen = texts.call(probe, _select(pool, chosen), gain, at=at, is_forced=number == 1)
            layers.append((expected.inputs[rows[:, None], chosen], seen.inputs))
            layers += [(expected.source[rows], seen.source)] * has_source
            for every, got in zip(expected.outputs, seen.outputs, strict=True):
                is_selected = selects and got.shape[1] == 1
                wanted = np.take_along_axis(chosen, at[:, None], 1) if is_selected else chosen
                outputs.append((every[rows[:, None], wanted], got))
        if not all(_is_finite(x) for x, _ in layers + outputs):
            return Answer.NOT_FINITE
        if not all(_is_close(*pair, _tolerance(reference, probe)) for pair in layers):
            return Answer.IN_LAYERS
        is_same = all(_is_close(*pair, _tolerance(reference, probe)) for pair in outputs)
        return Answer.SAME if is_same else Answer.IN_OUTPUTS

    return _first_finite(answer(gain) for gain in _GAINS)


def recurrences_agree(reference: Probe, probe: Probe) -> Answer:
    """Whether they give the same if the trace takes turns with the reference on one sequence.

    The trace's first call is padded, its second is full, and the reference goes on from each.
    """
    texts = _Texts(reference, probe)

    def answer(gain: float, most: int) -> Answer:
        own, between = min(probe.time, most), min(reference.time, 5)
        turns = [(probe, -(-own // 3)), (reference, between), (probe, own), (reference, between)]
        length = sum(count for _, count in turns)
        text = texts.sequence(length)
        size = min(reference.time, most)
        passes = [(reference, min(size, length - first)) for first in range(0, length, size)]
        expected, got = (texts.fed(text, calls, gain) for calls in (passes, turns))
        if not all(np.isfinite(x).all() for x in (*expected, *got)):
            return Answer.NOT_FINITE
        every, ends = np.concatenate(expected, 1), np.cumsum([count for _, count in turns])
        # Sums of logarithms, by which many scans work, lose precision in proportion to their length.
        tolerance = _tolerance(reference, probe) * max(own / 256, 1)
        for part, end in zip(got, ends, strict=True):
            wanted = every[np.arange(len(part)) % texts.kinds, end - part.shape[1] : end]
            if not _is_close(wanted, part, tolerance):
                return Answer.IN_LAYERS
        return Answer.SAME

    # A product of made-up gates may underflow where the real ones, which are near 1, do not.
    trials = [(gain, most) for most in (max(probe.time, reference.time), 8) for gain in _GAINS]
    return _first_finite(answer(*trial) for trial in trials)


# For each kind of row: the ids and the other arguments of some tokens, and their positions.
Tokens = tuple[tuple[Any, list[np.ndarray]], Int[np.ndarray, "kinds count"]]


class _Texts:
    """Made-up inputs for two traces of one model.

    Attributes:
        kinds: How many different rows there are. Row `i` of a call is of kind `i % kinds`.
        rows: Those of a call of the second trace.
        numbers: Ids and positions that the model treats apart.
    """

    def __init__(self, reference: Probe, probe: Probe) -> None:
        self._types, self._random = reference.trace.inputs, np.random.default_rng(0)
        self._vocabulary = reference.trace.vocabulary
        self.kinds = max(reference.batch, min(probe.batch, 2))
        self.rows = -(-self.kinds // probe.batch) * probe.batch
        analyses = reference.analysis, probe.analysis
        self.numbers = sorted({n for x in analyses for n in x.numbers if n > 1})[-8:]
        self._arguments = [self._drawn(x, (self.kinds,)) for x in jax.tree.leaves(self._types.rows)]
        limits = [x.limit for x in analyses]
        for analysis in analyses:  # These see the slots, and so cannot see past the last.
            if analysis.signals.keys() & {stand_ins.CUSTOM, stand_ins.SLOT_MASK}:
                limits += [x.limit for x in entries(analysis.trace.inputs.cache).values()]
        self._limit = min(filter(None, limits), default=2**30)

    def pool(self, size: int) -> Tokens:
        (ids, extras), _ = self.sequence(size)
        near = np.array([n + step for step in (0, 1, -1) for n in self.numbers], int)
        positions = np.r_[1, 0, min(self._limit, _LATEST) - 1, near]
        rest = self._random.integers(0, min(self._limit, _LATEST), size) >> np.arange(size) % 6
        positions = np.r_[positions, rest][:size].clip(0, self._limit - 1)
        if ids.dtype.kind in "iu" and ids.ndim == 2:
            special = np.r_[0, 1, near][: size - 1]
            ids[:, size - len(special) :] = special
        return (ids, extras), np.tile(positions.astype(np.int32), (self.kinds, 1))

    def sequence(self, length: int) -> Tokens:
        shape = self.kinds, length
        ids = self._drawn(self._types.tokens, shape, self._vocabulary)
        extras = [self._drawn(x, shape) for x in jax.tree.leaves(self._types.extras)]
        positions = np.arange(length, dtype=np.int32).clip(0, self._limit - 1)
        return (ids, extras), np.tile(positions, (self.kinds, 1))

    def call(
        self, probe: Probe, tokens: Tokens, gain: float, is_forced: bool = False, **given: Any
    ) -> Seen:
        rows = len(tokens[1])
        arguments = [x[np.arange(rows) % self.kinds] for x in self._arguments]
        numbers = {"at": np.zeros(rows), "lengths": np.full(rows, probe.time)} | given
        states = numbers.pop("states", None)
        numbers = {name: value.astype(np.int32) for name, value in numbers.items()}
        return probe(Call(arguments, *tokens, states=states, **numbers), gain, is_forced)

    def fed(
        self, text: Tokens, calls: list[tuple[Probe, int]], gain: float
    ) -> list[Float[np.ndarray, "rows count digest"]]:
        """What the recurrences give, if each of these probes is fed so many of the next tokens."""
        first, states, digests = 0, None, []
        for probe, count in calls:
            rows = self.rows if probe.batch > self.kinds else self.kinds
            columns = np.tile(first + np.arange(probe.time).clip(0, count - 1), (rows, 1))
            lengths = np.full(rows, count)
            seen = self.call(
                probe,
                _select(text, columns),
                gain,
                lengths=lengths,
                states=states and jax.tree.map(lambda x: x[np.arange(rows) % self.kinds], states),
            )
            # The last rows of each kind are the ones that the next call goes on from.
            last = np.arange(rows)[-self.kinds :][
                np.argsort(np.arange(rows)[-self.kinds :] % self.kinds)
            ]
            first, states = first + count, jax.tree.map(lambda x: x[last], seen.states)  # noqa: B023
            digests.append(seen.recurrence[:, :count])
        return digests

    def _drawn(self, aval: Any, leading: tuple[int, ...], below: int = 2) -> np.ndarray:
        shape = (*leading, *aval.shape[len(leading) :])
        if is_key(aval):
            return np.zeros(leading)
        if jnp.issubdtype(aval.dtype, jnp.inexact):
            return self._random.normal(size=shape).astype(jnp.result_type(aval.dtype, jnp.float32))
        return self._random.integers(0, below, shape).astype(aval.dtype)


def _select(tokens: Tokens, columns: Int[np.ndarray, "#rows time"]) -> Tokens:
    """These of each kind's tokens, for as many rows as there are kinds or rows of `columns`."""
    kinds = len(tokens[1])
    rows = np.arange(max(kinds, len(columns)))[:, None] % kinds
    return jax.tree.map(lambda x: x[rows, columns], tokens)


def _first_finite(answers: Any) -> Answer:
    return next((x for x in answers if x is not Answer.NOT_FINITE), Answer.NOT_FINITE)


def _tolerance(*probes: Probe) -> float:
    return _COARSE_TOLERANCE if any(probe.rounds for probe in probes) else _TOLERANCE


def _is_finite(values: Float[np.ndarray, "... features"]) -> bool:
    """A logit of minus infinity only bans a token."""
    return not np.isnan(values).any() and bool(np.isfinite(values).any(-1).all())


def _is_close(expected: np.ndarray, got: np.ndarray, tolerance: float) -> bool:
    """A huge number, such as a logit that bans a token, says nothing of the size of the others."""
    sizes = np.abs(expected)
    typical = np.where(sizes < 1e4 * (1 + sizes.min(-1, keepdims=True)), sizes, 0).mean(-1)
    with np.errstate(invalid="ignore"):
        is_near = np.abs(got - expected) <= tolerance * (sizes + typical[..., None])
    return bool(((got == expected) | (is_near & np.isfinite(expected))).all())
