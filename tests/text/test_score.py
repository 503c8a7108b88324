"""`TextModel.score` against an uncached pass. `tests/peers/test_harness.py` has the harness."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.text import scoring
from tests.text.test_wrap import LETTERS, letters
from tests.toys import close, toy


def uncached(text, context, continuation):
    """The log-probability of each of these ids. Padding lets one program serve all lengths."""
    ids = np.pad(context + continuation, (0, 48 - len(context + continuation)))
    logits = jax.jit(text.model.apply)(text.variables, ids[None])[0]
    logprobs = np.asarray(jax.nn.log_softmax(logits))
    return [logprobs[len(context) + i - 1, token] for i, token in enumerate(continuation)]


words = st.lists(st.sampled_from(["the", "cat", "sat", "é"]), min_size=1, max_size=4).map(" ".join)


@pytest.mark.slow
@settings(max_examples=10)
@given(pairs=st.lists(st.tuples(words, words), min_size=1, max_size=6), group=st.integers(1, 40))
def test_pairs_come_back_in_order_however_they_are_grouped(text, pairs, group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_GROUP_ON_CPU", group)
        scores = text.score([a for a, _ in pairs], [f" {b}" for _, b in pairs], entropy=True)
    assert scores.entropy.shape == scores.logprobs.shape
    for row, (context, continuation) in zip(scores.logprobs, pairs, strict=True):
        first = text.encode(context)
        expected = uncached(text, first, text.encode(f"{context} {continuation}")[len(first) :])
        close(row, np.pad(expected, (0, len(row) - len(expected))), 1e-4)


def test_spaces_an_empty_text_and_one_string_for_all(text):
    scores = text.score(["the", "the ", "the", "", " "], [" cat", "cat", "", " cat", "cat"])
    totals = scores.logprobs.sum(-1)
    cat = text._tokenizer.encode(" cat", framed=False)
    after_bos = sum(uncached(text, [text._tokenizer.id_of("<s>")], cat))
    after_the = sum(uncached(text, text.encode("the"), cat))
    close(totals, [after_the, after_the, 0, after_bos, after_bos], 1e-4)
    close(text.score("the", [" cat", ""]).logprobs.sum(-1), totals[1:3], 1e-4)
    close(text.score(["the", ""], " cat").logprobs.sum(-1), totals[[0, 3]], 1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((["a", "b"], ["c"]), ValueError, "2 contexts and 1 continuations"),
        (([[1, 2]], [[3]]), TypeError, r"score ids, call `fca\.score`"),
        (("a", []), TypeError, "`continuations` must be"),
        (("th", "e"), ValueError, "'e' adds no token"),
        ((["a", "é" * 600], " cat"), fca.CacheOverflowError, r"(?s)has 512.*prompt 1 of"),
    ],
)
def test_bad_input_is_named(text, arguments, error, message):
    with pytest.raises(error, match=message):
        text.score(*arguments)


def test_a_model_of_ones_own():
    text = fca.TextModel.wrap(*toy(), letters())
    expected = fca.score(*toy(), [[0, 1], [5]], [[2, 3], [LETTERS.index("m")]])
    with pytest.raises(ValueError, match="Assign `eos_ids`"):
        text.score("", "m")
    text.eos_ids = [5]
    close(text.score(["ab", ""], ["cd", "m"]).logprobs, expected.logprobs)
