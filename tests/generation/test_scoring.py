"""`score`, against one uncached pass over each whole text."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.decoding import sizes
from tests.toys import (
    VOCABULARY,
    Toy,
    close,
    constant,
    greedy,
    ids,
    noise,
    random_variables,
    toy,
    uncached,
)

FIELDS = {"windows": (None, 5)}
token = st.integers(0, VOCABULARY - 1)


def expected(prompt, continuation, pair=None):
    logits = uncached(*pair or toy(**FIELDS), prompt + continuation)[len(prompt) - 1 : -1]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return logprobs[range(len(continuation)), continuation]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(st.lists(token, min_size=1, max_size=9), min_size=2, max_size=2),
    st.lists(st.lists(token, max_size=12), min_size=2, max_size=2),
)
def test_scores_equal_an_uncached_pass(two, continuations):
    prompts = [[*two[0], 1], [*two[1], 2], [*two[0], 1]]
    continuations.append(greedy(*toy(**FIELDS), prompts[2], 12))
    scores = fca.score(*toy(**FIELDS), prompts, continuations)
    for row, (prompt, continuation) in enumerate(zip(prompts, continuations, strict=True)):
        padded = np.pad(expected(prompt, continuation), (0, 12 - len(continuation)))
        close(scores.logprobs[row], padded, 1e-4)
        is_greedy = continuation == greedy(*toy(**FIELDS), prompt, len(continuation))
        assert scores.is_greedy[row] == is_greedy


@pytest.mark.slow
def test_equal_prompts_are_fed_once_and_many_pairs_go_in_slices(monkeypatch):
    monkeypatch.setattr(sizes, "rows_to_score", lambda length: 4)
    passes = []

    class Counting(Toy):
        def __call__(self, tokens):
            jax.debug.callback(lambda: passes.append(tokens.shape))
            return super().__call__(tokens)

    prompts, continuations = [ids(20 + i % 2).tolist() for i in range(8)], ids(8, 3).tolist()
    scores = fca.score(Counting(), toy()[1], prompts, continuations, check_model=False)
    assert passes == [(1, 32), (4, 32)] * 2
    close(
        scores.logprobs,
        [expected(*pair, toy()) for pair in zip(prompts, continuations, strict=True)],
        1e-4,
    )


def along_the_weights(derivative):
    """The derivative of a loss with respect to a factor on all weights."""

    def transform(loss):
        def scaled(factor, variables, *args):
            return loss(jax.tree.map(lambda x: factor * x, variables), *args)

        return functools.partial(derivative(scaled), 1.0)

    return transform


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(jax.value_and_grad, id="grad"),
        pytest.param(along_the_weights(jax.hessian), id="hessian"),
        pytest.param(along_the_weights(lambda f: jax.grad(jax.grad(f))), id="reverse twice"),
        pytest.param(along_the_weights(lambda f: jax.jacfwd(jax.jacfwd(f))), id="forward twice"),
    ],
)
def test_derivatives_equal_those_of_a_full_pass(monkeypatch, transform):
    monkeypatch.setattr(sizes, "chunk_width", lambda *_: 3)
    (model, variables), prompts, following = toy(**FIELDS), ids(2, 7), ids(2, 8, seed=1)
    lengths = {"prompt_lengths": np.array([7, 2]), "continuation_lengths": np.array([8, 4])}

    def full(variables):
        total = 0
        for row, (before, after) in enumerate(zip(*lengths.values(), strict=True)):
            text = np.pad(np.append(prompts[row, :before], following[row, :after]), (0, 15))[:15]
            logits = model.clone(decode=False, backend="reference").apply(variables, text[None])
            logprobs = jax.nn.log_softmax(logits[0])[before - 1 :]
            total += logprobs[np.arange(after), following[row, :after]].sum()
        return total

    def scored(variables, lengths):
        return fca.score(model, variables, prompts, following, **lengths).logprobs.sum()

    ours = jax.jit(transform(scored))(variables, lengths)
    jax.tree.map(lambda x, y: close(x, y, 1e-3), ours, jax.jit(transform(full))(variables))


@pytest.mark.slow
def test_the_backward_pass_holds_neither_all_logits_nor_a_cache_for_each_chunk(monkeypatch):
    monkeypatch.setattr(sizes, "chunk_width", lambda *_: 16)
    model, tokens = Toy(limit=None, vocabulary=4096), ids(1, 8192)
    variables = {"params": jax.eval_shape(model.init, jax.random.key(0), tokens[:, :1])["params"]}

    def loss(variables, tokens):
        return fca.score(model, variables, tokens[:, :1], tokens).logprobs.sum()

    memory = jax.jit(jax.grad(loss)).lower(variables, tokens).compile().memory_analysis()
    logits, caches = 8192 * 4096 * 4, 8192 // 16 * 8192 * 16 * 4
    assert memory.temp_size_in_bytes < min(logits, caches) / 4


@pytest.mark.parametrize("name", ["score", "prefill"])
@pytest.mark.parametrize("held", ["in a field", "in a closure"])
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(jax.grad, id="grad", marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jit(jax.grad(f)), id="jit"),
        pytest.param(lambda f: jax.jit(jax.jacfwd(f)), id="jacfwd", marks=pytest.mark.slow),
    ],
)
def test_a_gradient_reaches_an_array_that_is_not_among_the_variables(
    monkeypatch, name, held, transform
):
    monkeypatch.setattr(sizes, "chunk_width", lambda *_: 3)
    prompts, following, gains = ids(2, 7), ids(2, 5, seed=1), 1 + noise(1, 1, 16) / 4

    def model_with(gains, decode=True):
        class Scaled(nn.Module):
            gains: Any = None

            @nn.compact
            def __call__(self, tokens):
                x = nn.Embed(VOCABULARY, 16)(tokens) * (gains if self.gains is None else self.gains)
                x += fca.SelfAttention(2, decode=decode, causal=True)(x)
                return nn.Dense(VOCABULARY)(x)

        return Scaled(gains if held == "in a field" else None)

    variables = random_variables(model_with(gains), prompts)

    def ours(gains):
        if name == "score":
            return fca.score(model_with(gains), variables, prompts, following).logprobs.sum()
        return fca.prefill(model_with(gains), variables, prompts, max_length=16)[0].sum()

    def full(gains):
        logits = model_with(gains, False).apply(variables, np.hstack([prompts, following]))[:, 6:-1]
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), following[..., None], -1)
        return logprobs.sum() if name == "score" else logits[:, 0].sum()

    close(transform(ours)(gains), jax.jit(jax.grad(full))(gains), 1e-3)


def test_the_gradient_of_a_temperature_beside_forbidden_tokens():
    allowed = jnp.array([0.5, 2.0, -1.0])

    def ours(temperature):
        options = {"temperature": temperature, "entropy": True}
        scores = fca.score(*constant([*allowed, -np.inf]), [[0]], [[1, 2]], **options)
        return (scores.logprobs + scores.entropy).sum()

    def by_hand(temperature):
        logprobs = jax.nn.log_softmax(allowed / temperature)
        return logprobs[1:].sum() - 2 * (jnp.exp(logprobs) * logprobs).sum()

    close(jax.grad(ours)(0.8), jax.grad(by_hand)(0.8))


def test_a_gradient_through_an_int8_cache_is_refused():
    model, variables = toy(cache_dtype=jnp.int8)
    with pytest.raises(ValueError, match="int8 cache"):
        jax.eval_shape(
            jax.grad(lambda v: fca.score(model, v, [[1]], [[2, 3]]).logprobs.sum()), variables
        )


@pytest.mark.parametrize(
    ("continuations", "options", "message"),
    [
        ([[1], [2]], {}, "expected rows of ids, 1 in all"),
        ("text", {}, "lists or an array of ids"),
        ([[13]], {}, "Continuation 0 holds the id 13"),
        (ids(1, 2), {"continuation_lengths": [3]}, "the rows have"),
        ([[1] * 70], {}, "need 70 positions"),
    ],
)
def test_bad_arguments(continuations, options, message):
    with pytest.raises((TypeError, ValueError, fca.CacheOverflowError), match=message):
        fca.score(*toy(), [[1]], continuations, **options)


def test_an_overflow_says_how_many_tokens_can_be_scored():
    model, prompt = toy(limit=16), [1] * 10
    assert np.isfinite(fca.score(*model, [prompt], [[2] * 7]).logprobs).all()
    with pytest.raises(fca.CacheOverflowError, match=r"10 tokens.* 8 new .* 17 .*at most 7 new"):
        fca.score(*model, [prompt], [[2] * 8])
