"""Any history of operations leaves a cache that continues as an uncached pass would."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import flax_cached_attn as fca
from tests.cache import hybrid
from tests.toys import close, feed, ids, toy, uncached

ROWS, WIDTH, SLACK = 2, 7, 4
per_row = lambda values: st.lists(values, min_size=ROWS, max_size=ROWS)  # noqa: E731
rewind, reset, select_rows, insert_rows = map(
    jax.jit, (fca.rewind, fca.reset, fca.select_rows, fca.insert_rows)
)
resize_cache = jax.jit(fca.resize_cache, static_argnums=1)


class History(RuleBasedStateMachine):
    """Each row is modelled as its tokens, and the most that it has ever held."""

    def __init__(self, model, variables):
        super().__init__()
        self.model, self.variables, self.capacity = model, variables, 24
        self.empty = self.cache = fca.init_cache(model, variables, ids(ROWS, 1), max_length=24)
        self.rows = [([], 0)] * ROWS

    @rule(lengths=per_row(st.integers(0, WIDTH)), seed=st.integers(0, 99))
    def append(self, lengths, seed):
        tokens = ids(ROWS, WIDTH, seed=seed)
        lengths = np.minimum(lengths, [self.capacity - len(held) for held, _ in self.rows])
        logits, self.cache = feed(self.model, self.variables, self.cache, tokens, lengths)
        # Rounding to int8 can turn a difference in the last bit into one of a whole step.
        tolerance = 1e-5 if self.model.cache_dtype is None else 1e-2
        for row, (held, most) in enumerate(self.rows):
            now = held + tokens[row, : lengths[row]].tolist()
            expected = uncached(self.model, self.variables, now)[len(held) :]
            close(np.asarray(logits)[row, : lengths[row]], expected, tolerance)
            self.rows[row] = now, max(most, len(now))

    @rule(amounts=per_row(st.integers(0, 9)))
    def rewind(self, amounts):
        for row, (held, most) in enumerate(self.rows):
            least = max(most - SLACK, 0) if any(self.model.windows) else 0
            amounts[row] = min(amounts[row], len(held) - least)
            self.rows[row] = held[: len(held) - amounts[row]], most
        self.cache = rewind(self.cache, np.array(amounts))

    @rule(chosen=per_row(st.booleans()))
    def reset(self, chosen):
        self.cache = reset(self.cache, np.array(chosen))
        self.rows = [([], 0) if flag else row for flag, row in zip(chosen, self.rows, strict=True)]

    @rule(order=per_row(st.integers(0, ROWS - 1)))
    def fork(self, order):
        self.cache = select_rows(self.cache, np.array(order))
        self.rows = [self.rows[row] for row in order]

    @rule(row=st.integers(0, ROWS - 1), length=st.integers(0, WIDTH))
    def insert(self, row, length):
        tokens = ids(ROWS, WIDTH, seed=length)
        _, other = feed(self.model, self.variables, self.empty, tokens, np.full(ROWS, length))
        self.cache = insert_rows(self.cache, np.array([ROWS, row]), other)
        self.rows[row] = tokens[1, :length].tolist(), length

    @rule(capacity=st.sampled_from([24, 31]))
    def resize(self, capacity):
        if all(len(held) <= capacity for held, _ in self.rows):
            self.cache, self.capacity = resize_cache(self.cache, capacity), capacity

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            fca.save_cache(Path(folder, "cache"), self.cache)
            self.cache = fca.load_cache(Path(folder, "cache"))

    @invariant()
    def is_valid(self):
        fca.check_cache(self.cache)
        assert fca.cache_lengths(self.cache).tolist() == [len(held) for held, _ in self.rows]

    def teardown(self):
        self.append([WIDTH] * ROWS, seed=0)


# Every pair of choices occurs. A stack has as many layers as there are rows, so that confusing
# their axes cannot go unseen.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_heads", "windows", "cache_dtype", "scanned"),
    [
        (4, (None, None), None, True),
        (4, (3, None), "int8", False),
        (2, (None,), None, False),
        (2, (3, 3), "int8", True),
        (1, (None, None), "int8", True),
        (1, (3,), None, False),
    ],
)
def test_histories(kv_heads, windows, cache_dtype, scanned):
    pair = toy(kv_heads=kv_heads, windows=windows, cache_dtype=cache_dtype, scanned=scanned)
    run_state_machine_as_test(
        lambda: History(*pair), settings=settings(max_examples=12, stateful_step_count=25)
    )


class HybridHistory(History):
    """Each row is modelled as its tokens, with the seed of its source and its prefix's length."""

    def __init__(self, model):
        RuleBasedStateMachine.__init__(self)
        self.model, self.capacity = model, 24
        self.empty = self.cache = hybrid.empty(model, ROWS, prefix=True)
        self.rows = [([], 0)] * ROWS

    def fed(self, cache, rows, lengths, seed):
        """A row that holds tokens is offered another source, and no prefix, to no effect."""
        tokens, source = ids(ROWS, WIDTH, seed=seed), hybrid.sources(seed, seed + 1)
        prefix = [
            0 if held else min(seed % 6, n) for (held, _), n in zip(rows, lengths, strict=True)
        ]
        logits, cache = hybrid.feed(self.model, cache, tokens, lengths, source, np.array(prefix))
        after = []
        for row, (held, start) in enumerate(rows):
            now = held + tokens[row, : lengths[row]].tolist()
            start = start if held else (seed + row, prefix[row])
            expected = hybrid.oracle(self.model, now, hybrid.sources(start[0])[0], start[1])
            close(np.asarray(logits)[row, : lengths[row]], expected[len(held) :], 1e-4)
            after.append((now, start))
        return cache, after

    @rule(lengths=per_row(st.integers(0, WIDTH)), seed=st.integers(0, 99))
    def append(self, lengths, seed):
        lengths = np.minimum(lengths, [self.capacity - len(held) for held, _ in self.rows])
        self.cache, self.rows = self.fed(self.cache, self.rows, lengths, seed)

    @rule(amounts=per_row(st.integers(0, 9)))
    def rewind(self, amounts):
        """A row that cannot go back so far must be flagged, and is then reset."""
        self.cache, refused = rewind(self.cache, np.array(amounts)), []
        for row, (held, start) in enumerate(self.rows):
            left = len(held) - amounts[row]
            possible = left == 0 or (left > 0 and left >= start[1])
            refused.append(amounts[row] > 0 and (self.model.recurrent or not possible))
            self.rows[row] = held[:left], start
        if any(refused):
            with pytest.raises(fca.CacheError, match="was rewound"):
                fca.check_cache(self.cache)
            self.reset(refused)

    @rule(row=st.integers(0, ROWS - 1), length=st.integers(0, WIDTH))
    def insert(self, row, length):
        other, rows = self.fed(self.empty, [([], 0)] * ROWS, np.full(ROWS, length), length + 3)
        self.cache = insert_rows(self.cache, np.array([ROWS, row]), other)
        self.rows[row] = rows[1]


@pytest.mark.parametrize(
    "model",
    [
        hybrid.Hybrid(),
        pytest.param(hybrid.Hybrid(False, 3, scanned=False), marks=pytest.mark.slow),
    ],
    ids=["recurrent stack", "rings"],
)
def test_histories_with_static_keys_recurrent_state_and_prefixes(model):
    run_state_machine_as_test(
        lambda: HybridHistory(model), settings=settings(max_examples=8, stateful_step_count=25)
    )
