import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, constant, toy, uncached

token = st.integers(0, VOCABULARY - 1)


def search_without_cache(model, variables, prompt, new, beams, eos, penalty):
    """It never stops early, so it also shows that stopping early loses nothing."""
    live, finished = [(0.0, [])], []
    for length in range(1, new + 1):
        candidates = []
        for total, tokens in live:
            logits = uncached(model, variables, prompt + tokens)[-1].astype(np.float64)
            logprobs = logits - np.log(np.exp(logits).sum())
            candidates += [(total + logprob, [*tokens, t]) for t, logprob in enumerate(logprobs)]
        candidates.sort(reverse=True)
        ended = [c for c in candidates[:beams] if c[1][-1] == eos or length == new]
        finished += [(total / length**penalty, tokens) for total, tokens in ended]
        live = [c for c in candidates if c[1][-1] != eos][:beams]
    return sorted(finished, reverse=True)[:beams]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a few tokens fill several blocks, in a ring too."""
    monkeypatch.setattr("flax_cached_attn.decoding.beam_cache._BLOCK", 3)


@pytest.mark.parametrize(
    "fields",
    [{"windows": (3, None)}, {"windows": (None, None), "scanned": True, "cache_dtype": "int8"}],
)
@settings(max_examples=8)
@given(
    prompts=st.lists(st.lists(token, min_size=1, max_size=6), min_size=2, max_size=2),
    eos=token,
    penalty=st.sampled_from([-0.5, 0.0, 1.0, 2.0]),
)
def test_equals_a_search_with_no_cache(fields, prompts, eos, penalty):
    model, variables = toy(**fields)
    options = {"num_beams": 3, "eos_id": eos, "length_penalty": penalty, "pad_id": -1}
    out = fca.beam_search(model, variables, prompts, 20, **options)
    for row, prompt in enumerate(prompts):
        scores, tokens = zip(
            *search_without_cache(model, variables, prompt, 20, 3, eos, penalty), strict=True
        )
        assert np.asarray(out.tokens)[row].tolist() == [t + [-1] * (20 - len(t)) for t in tokens]
        assert np.asarray(out.lengths)[row].tolist() == [len(t) for t in tokens]
        close(np.asarray(out.scores)[row], scores, 1e-3 if model.cache_dtype else 1e-5)


def test_more_beams_than_sequences_and_logits_that_are_not_finite():
    out = fca.beam_search(*constant([[0, 1], [np.nan, 0]]), [[0], [1]], 1, num_beams=3)
    assert out.lengths.tolist() == [[1, 1, 0], [0, 0, 0]] and out.tokens[0, :2, 0].tolist() == [
        1,
        0,
    ]
    assert out.scores[0, 2] == -np.inf and np.isnan(out.scores[1]).all()
    assert out.finish_reason.tolist() == [
        [fca.FinishReason.LENGTH] * 3,
        [fca.FinishReason.NON_FINITE] * 3,
    ]


def test_each_beam_says_how_it_ended():
    def search(prompts):
        return fca.beam_search(*constant([[0, 1], [0, 1]]), prompts, 2, num_beams=3, eos_id=0)

    for out in (search([[0]]), jax.jit(search)(np.array([[0]]))):
        last = out.tokens[0, np.arange(3), out.lengths[0] - 1]
        assert sorted(last.tolist()) == [0, 0, 1]
        assert ((out.finish_reason[0] == fca.FinishReason.EOS) == (last == 0)).all()
