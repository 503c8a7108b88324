"""Judges by numbers what the analysis leaves open, such as experts that sort their tokens.

With stand-ins for its layers, a sound model's output for a token depends on that token alone, and
its recurrences give the same however a sequence is split. Each question here runs one trace at its
own shape, and expects what the `reference`, a pass over one sequence, gives.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.checks import is_key
from flax_cached_attn.proof.probe import Call, Probe, Seen, rows_of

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


class Tokens(NamedTuple):
    """Arrays that start with `[rows, count]`."""

    ids: np.ndarray
    extras: list[np.ndarray]
    positions: np.ndarray

    def chosen(self, columns: Int[np.ndarray, "rows time"]) -> "Tokens":
        """The rows repeat if there are too few."""
        rows = np.arange(len(columns))[:, None] % len(self.ids)
        return jax.tree.map(lambda x: x[rows, columns], self)


def tokens_agree(reference: Probe, probe: Probe) -> Answer:
    """Whether a few tokens give the same wherever they are in a call, and whatever else is there.

    The first call holds one token many times, which all go to one expert and so find its capacity.
    The second holds two others, of which one is extreme. The rest hold all the tokens, shuffled.
    """
    texts, random = _Texts(reference, probe), np.random.default_rng(0)
    size = min(_POOL + 3 * len(texts.numbers), reference.time)
    shape = texts.shape_for(probe)
    count = -(-size // probe.time)
    columns = np.arange(reference.time) % size
    calls = [np.zeros(shape, int), random.integers(1, 3, shape) % size]
    calls += [*(random.permutation(count * shape[0] * shape[1]) % size).reshape(count, *shape)]
    rows = np.arange(shape[0])[:, None] % texts.kinds

    def answer(pool: Tokens, gain: float) -> Answer:
        whole = pool.chosen(np.broadcast_to(columns, texts.shape_for(reference)))
        expected, layers, outputs = texts.call(reference, whole, gain), [], []
        for number, chosen in enumerate(calls):
            at, is_extreme = random.integers(0, probe.time, shape[0]), (chosen == 2) & (number == 1)
            seen = texts.call(probe, pool.chosen(chosen), gain, at=at, is_extreme=is_extreme)
            # An extreme token may overflow, and a one-hot dispatch then gives the others NaN too.
            if is_extreme.any() and _has_nan(seen, ~is_extreme):
                continue
            layers.append((expected.inputs[rows, chosen][~is_extreme], seen.inputs[~is_extreme]))
            if stand_ins.SOURCE in probe.analysis.signals:
                layers.append((expected.source[rows[:, 0]], seen.source))
            for every, got in zip(expected.outputs, seen.outputs, strict=True):
                places = np.s_[:] if got.shape[1] == probe.time else (np.c_[: len(at)], at[:, None])
                counts = ~is_extreme[places]
                outputs.append((every[rows, chosen[places]][counts], got[counts]))
        if not all(_is_finite(x) for x, _ in layers + outputs):
            return Answer.NOT_FINITE
        if not all(_is_close(*pair, _tolerance(reference, probe)) for pair in layers):
            return Answer.IN_LAYERS
        is_same = all(_is_close(*pair, _tolerance(reference, probe)) for pair in outputs)
        return Answer.SAME if is_same else Answer.IN_OUTPUTS

    return _first_finite(answer(pool, gain) for pool in texts.pools(size) for gain in _GAINS)


def recurrences_agree(reference: Probe, probe: Probe) -> Answer:
    """Whether they give the same if the trace takes turns with the reference on one sequence.

    The trace's first call is padded, its second is full, and the reference goes on from each.
    """
    texts = _Texts(reference, probe)

    def first_difference(gain: float, most: int) -> Answer:
        own = min(probe.time, most)
        between = min(reference.time, 5)
        turns = [(probe, -(-own // 3)), (reference, between), (probe, own), (reference, between)]
        found = (answer(x, turns, gain, most) for x in texts.sequences(sum(n for _, n in turns)))
        return next((x for x in found if x is not Answer.SAME), Answer.SAME)

    def answer(text: Tokens, turns: list[tuple[Probe, int]], gain: float, most: int) -> Answer:
        size, ends = min(reference.time, most), np.cumsum([count for _, count in turns])
        passes = [(reference, min(size, ends[-1] - first)) for first in range(0, ends[-1], size)]
        expected = np.concatenate(texts.fed(text, passes, gain), 1)
        got = texts.fed(text, turns, gain)
        if not all(np.isfinite(x).all() for x in (expected, *got)):
            return Answer.NOT_FINITE
        # Many scans add up logarithms, and so lose precision in proportion to their length.
        tolerance = _tolerance(reference, probe) * max(min(probe.time, most) / 256, 1)
        for part, end in zip(got, ends, strict=True):
            wanted = rows_of(expected, np.arange(len(part)))[:, end - part.shape[1] : end]
            if not _is_close(wanted, part, tolerance):
                return Answer.IN_LAYERS
        return Answer.SAME

    # A long product of made-up gates may underflow where that of real gates, near 1, does not.
    longest = max(probe.time, reference.time)
    return _first_finite(first_difference(gain, most) for most in (longest, 8) for gain in _GAINS)


class _Texts:
    """Made-up inputs for two traces of one model.

    Attributes:
        kinds: How many different rows there are. Row `i` of a call is of kind `i % kinds`.
        numbers: Ids and positions that the model treats apart.
    """

    def __init__(self, reference: Probe, probe: Probe) -> None:
        self._types, self._random = reference.trace.inputs, np.random.default_rng(0)
        self._vocabulary = reference.trace.vocabulary
        analyses = (reference.analysis, probe.analysis)
        self.kinds = max(reference.batch, min(probe.batch, 2))
        self.numbers = sorted({n for x in analyses for n in x.numbers if 1 < n < 2**24})[-8:]
        self._named_ids = sorted({n for x in analyses for n in x.named_ids if n >= 0})[:8]
        self._rows = [self._drawn(x, (self.kinds,)) for x in jax.tree.leaves(self._types.rows)]
        self._empty, limits = reference.empty_states(), [x.limit for x in analyses]
        for analysis in analyses:  # These see the slots, and so cannot see past the last.
            if analysis.signals.keys() & {stand_ins.CUSTOM, stand_ins.SLOT_MASK}:
                limits += [x.limit for x in entries(analysis.trace.inputs.cache).values()]
        self._limit = min(filter(None, limits), default=2**30)

    def shape_for(self, probe: Probe) -> tuple[int, int]:
        """Of the fewest of its calls that have a row of each kind."""
        return -(-self.kinds // probe.batch) * probe.batch, probe.time

    def sequence(self, length: int) -> Tokens:
        shape = self.kinds, length
        ids = self._drawn(self._types.tokens, shape, self._vocabulary)
        extras = [self._drawn(x, shape) for x in jax.tree.leaves(self._types.extras)]
        return Tokens(
            ids, extras, np.broadcast_to(np.arange(length).clip(0, self._limit - 1), shape)
        )

    def sequences(self, length: int) -> Iterator[Tokens]:
        """A random sequence, and then two for each id that the model names, such as a separator.

        The two hold that id at the even and at the odd positions, so the id meets every split.
        """
        yield (text := self.sequence(length))
        is_even = np.arange(length) % 2 == 0
        for number in self._named_ids if text.ids.ndim == 2 else ():
            for places in (is_even, ~is_even):
                yield text._replace(ids=np.where(places, np.int32(number), text.ids))

    def pools(self, size: int) -> Iterator[Tokens]:
        """Unrelated tokens, among which are those that the model treats apart.

        A model may give NaN for an id or a position that it lacks, so each pool is more cautious.
        """
        tokens, latest = self.sequence(size), min(self._limit, _LATEST)
        special = np.r_[1, 0, [n + step for step in (0, 1, -1) for n in self.numbers]].astype(int)
        others = self._random.integers(0, latest, size) >> np.arange(size) % 6
        positions = np.r_[special, latest - 1, others][:size].clip(0, self._limit - 1)
        if tokens.ids.ndim == 2:
            tokens.ids[:, ::-1][:, : min(len(special), size - 1)] = special[: size - 1]
        positions = np.broadcast_to(positions, (self.kinds, size))
        yield tokens._replace(positions=positions)
        if tokens.ids.dtype.kind in "iu":
            yield Tokens(tokens.ids % self._vocabulary, tokens.extras, positions % latest)
            yield Tokens(tokens.ids % 2, tokens.extras, positions % 2)

    def call(self, probe: Probe, tokens: Tokens, gain: float, **given: Any) -> Seen:
        """`given` may have the `at`, `length`, `states` and `is_extreme` of the call."""
        call = Call(
            rows=self._rows,
            tokens=tokens.ids,
            extras=tokens.extras,
            positions=tokens.positions.astype(np.int32),
            at=np.array(given.get("at", [0]), np.int32),
            lengths=np.array([given.get("length", probe.time)], np.int32),
            states=given.get("states", self._empty),
            is_extreme=given.get("is_extreme", np.zeros((1, probe.time), bool)),
        )
        return probe(rows_of(call, np.arange(len(tokens.ids))), gain)

    def fed(
        self, text: Tokens, calls: list[tuple[Probe, int]], gain: float
    ) -> list[Float[np.ndarray, "rows count digest"]]:
        """What the recurrences give, if each of these probes is fed so many of the next tokens."""
        first, states, digests = 0, self._empty, []
        for probe, count in calls:
            shape = self.shape_for(probe)
            tokens = text.chosen(
                np.broadcast_to(first + np.arange(probe.time).clip(0, count - 1), shape)
            )
            seen = self.call(probe, tokens, gain, length=count, states=states)
            # The next call goes on from the last row of each kind.
            last = (shape[0] // self.kinds - 1) * self.kinds + np.arange(self.kinds)
            first, states = first + count, rows_of(seen.states, last)
            digests.append(seen.recurrence[:, :count])
        return digests

    def _drawn(self, aval: Any, leading: tuple[int, ...], below: int = 2) -> np.ndarray:
        shape = (*leading, *aval.shape[len(leading) :])
        if is_key(aval):
            return np.zeros(leading)
        if jnp.issubdtype(aval.dtype, jnp.inexact):
            return self._random.normal(size=shape).astype(jnp.result_type(aval.dtype, jnp.float32))
        return self._random.integers(0, below, shape).astype(aval.dtype)


def _first_finite(answers: Iterable[Answer]) -> Answer:
    return next((x for x in answers if x is not Answer.NOT_FINITE), Answer.NOT_FINITE)


def _tolerance(*probes: Probe) -> float:
    return _COARSE_TOLERANCE if any(probe.rounds for probe in probes) else _TOLERANCE


def _has_nan(seen: Seen, tokens: Bool[np.ndarray, "rows time"]) -> bool:
    """Whether a layer's input or an output is NaN for any of these tokens."""
    return any((np.isnan(x).any(-1) & tokens).any() for x in (seen.inputs, *seen.outputs))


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
