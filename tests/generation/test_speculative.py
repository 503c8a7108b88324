import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.decoding import speculative
from tests.toys import VOCABULARY, Constant, close, constant, feed, greedy, rows, toy, uncached

token = st.integers(0, VOCABULARY - 1)


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({"limit": 28}, "similar"),
        ({"windows": (4, None), "cache_dtype": "int8"}, "lookup"),
        ({"windows": (4, 4), "scanned": True}, "similar"),
    ],
)
@settings(max_examples=15)
@given(st.lists(st.lists(token, min_size=1, max_size=16), min_size=2, max_size=2), token)
def test_greedy_output_and_cache_are_unchanged(fields, source, prompts, eos):
    model, variables = toy(**fields)
    nearby = jax.tree.map(lambda a, b: a + 0.1 * b, variables, toy(1, **fields)[1])
    draft = fca.PromptLookup(3) if source == "lookup" else fca.Draft(model, nearby, 3)
    out = fca.generate(model, variables, prompts, 12, eos_id=eos, draft=draft, return_cache=True)
    expected = [greedy(model, variables, prompt, 12, [eos]) for prompt in prompts]
    assert rows(out) == expected and (np.asarray(out.accepted) <= np.asarray(out.drafted)).all()

    fca.check_cache(out.cache)
    held = [prompt + new for prompt, new in zip(prompts, expected, strict=True)]
    assert fca.cache_lengths(out.cache).tolist() == [len(row) for row in held]
    if len(held[0]) < model.limit:
        logits, _ = feed(model, variables, out.cache, np.array([[1], [1]]))
        tolerance = 1e-2 if model.cache_dtype else 1e-5
        close(np.asarray(logits)[0, 0], uncached(model, variables, [*held[0], 1])[-1], tolerance)


def test_an_equal_draft_is_always_accepted_up_to_the_last_position():
    model, variables = toy(limit=28)
    draft, prompts = fca.Draft(model, variables, 3), [[1] * 16, [2]]
    out = fca.generate(model, variables, prompts, 12, eos_id=None, draft=draft)
    assert rows(out) == [greedy(model, variables, prompt, 12) for prompt in prompts]
    assert out.accepted.tolist() == out.drafted.tolist() == [8, 8]
    streamed = fca.stream(model, variables, prompts, 12, draft=draft)
    assert np.stack(list(streamed), 1).tolist() == rows(out)

    store = fca.PrefixCache(2**20)
    for _ in range(2):
        again = fca.generate(model, variables, prompts, 12, draft=draft, prefix_cache=store)
    assert rows(again) == rows(out) and again.reused.tolist() == [15, 0]
    start = fca.generate(model, variables, [[1] * 9, [4]], 0, return_cache=True).cache
    again = fca.generate(model, variables, [[1] * 7, [2]], 12, draft=draft, cache=start)
    assert rows(again) == [rows(out)[0], greedy(model, variables, [4, 2], 12)]


COUNTING = np.eye(8)[(np.arange(8) + 1) % 8]


def test_output_and_cache_end_at_an_eos_among_the_drafts():
    pair = constant(COUNTING)
    out = fca.generate(*pair, [[0]], 7, eos_id=3, draft=fca.Draft(*pair), return_cache=True)
    assert rows(out) == [[1, 2, 3]] and fca.cache_lengths(out.cache).tolist() == [4]
    assert (out.drafted[0], out.accepted[0]) == (4, 2)


def test_a_draft_that_gives_nan_changes_nothing():
    draft = fca.Draft(*constant(np.full(8, np.nan)))
    out = fca.generate(*constant(COUNTING), [[0]], 7, eos_id=3, draft=draft)
    assert rows(out) == [[1, 2, 3]]


def test_three_wrong_drafts_on_a_ring():
    model, variables = toy(windows=(4,), rewind_slack=3)
    expected = greedy(model, variables, [1, 2, 3, 4, 5, 6], 8)
    never = min(set(range(VOCABULARY)) - set(expected))
    draft = fca.Draft(*constant(np.eye(VOCABULARY)[never]), num_tokens=3)
    out = fca.generate(model, variables, [[1, 2, 3, 4, 5, 6]], 8, draft=draft)
    assert rows(out) == [expected] and out.accepted[0] == 0 < out.drafted[0]


def test_lookup_continues_a_cycle():
    out = fca.generate(*constant(COUNTING), [[*range(8), 0]], 21, draft=fca.PromptLookup(4))
    assert rows(out) == [[(i + 1) % 8 for i in range(21)]] and out.accepted[0] == 16


TARGET = np.array([[0.25, 0.60, 0.15], [0.5, 0.2, 0.3], [0.1, 0.3, 0.6]])
SAMPLES = 20_000


def chi_square(draft, model=None):
    """Of the joint distribution of the first three tokens, with `top_k=2`."""
    variables = constant(np.log(TARGET))[1]
    options = {"top_k": 2, "key": jax.random.key(0), "num_samples": SAMPLES, "draft": draft}
    model = model or Constant()
    tokens = np.asarray(
        fca.generate(model, variables, [[0, 1, 0, 0, 1, 2, 0]], 4, **options).tokens
    )
    kept = np.where(TARGET.min(1, keepdims=True) < TARGET, TARGET, 0)
    kept /= kept.sum(1, keepdims=True)
    expected = SAMPLES * np.einsum("a,ab,bc->abc", kept[0], kept, kept).ravel()
    counts = np.bincount(tokens[:, :3] @ [9, 3, 1], minlength=27)
    after_zero = tokens[tokens[:, 0] == 0, 1]
    assert not counts[expected == 0].any()
    return ((counts - expected) ** 2)[expected > 0] @ (1 / expected[expected > 0]), np.mean(
        after_zero == 0
    )


DRAFTS = {
    "model": lambda: fca.Draft(*constant(np.log([0.40, 0.35, 0.25])), num_tokens=2),
    "lookup": lambda: fca.PromptLookup(2),
}


@pytest.mark.parametrize("source", DRAFTS)
def test_sampled_output_has_the_targets_distribution(source):
    statistic, frequency = chi_square(DRAFTS[source]())
    assert statistic < 24.3  # the 99.9th percentile with 7 degrees of freedom
    assert frequency == pytest.approx(0.294, abs=0.018)


def test_that_test_fails_with_a_broken_rule(monkeypatch):
    class Recompiled(Constant):
        pass

    monkeypatch.setattr(speculative, "accepts", lambda u, target, draft: u * draft < 1.2 * target)
    assert chi_square(DRAFTS["model"](), Recompiled())[0] > 24.3


@pytest.mark.parametrize("size", [5, 9])
def test_a_draft_whose_table_is_padded_to_another_size(size):
    target = constant(np.roll(np.eye(7), 1, axis=1))  # counts modulo 7
    draft = fca.Draft(*constant(np.roll(np.eye(size), 1, axis=1)), num_tokens=2)
    out = fca.generate(*target, [[6], [2]], 12, draft=draft)
    assert rows(out) == [[(first + n) % 7 for n in range(1, 13)] for first in (6, 2)]
    assert (out.accepted > 0).all()


@pytest.mark.parametrize(
    ("target", "draft", "message"),
    [
        ({}, {"vocabulary": 5000}, "vocabulary of 5000"),
        ({}, {"limit": 8}, "the draft model has 8"),
        ({"windows": (4,), "rewind_slack": 3}, {}, "target's ring.*rewind_slack=3"),
    ],
)
def test_models_that_cannot_be_paired(target, draft, message):
    with pytest.raises(ValueError, match=message):
        fca.generate(*toy(**target), [[1]], 9, draft=fca.Draft(*toy(**draft)))
