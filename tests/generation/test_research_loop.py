"""What a training loop needs: the sampled distribution, entropy, a value head and few programs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import (
    VOCABULARY,
    close,
    compilations,
    constant,
    ids,
    nnx_toy,
    noise,
    random_variables,
    rows,
    toy,
    uncached,
)

KEY, PROMPTS = jax.random.key(1), [[1, 2, 1, 2, 1], [3], [4, 5]]
slow = pytest.mark.slow


class Critic(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, tokens, logits_at=None):
        x = nn.Embed(VOCABULARY, 8)(tokens)
        x += fca.MultiHeadAttention(2, decode=self.decode, causal=True, rope=fca.Rotary())(x)
        aux = {"value": nn.Dense(1)(x)[..., 0], "hidden": x}
        x = x if logits_at is None else jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        return nn.Dense(VOCABULARY)(x), aux


@functools.cache
def critic():
    return Critic(), random_variables(Critic(), ids(1, 2))


def expected(variables, prompt, answer):
    text = np.pad([*prompt, *answer], (0, 16 - len(prompt) - len(answer)))[None]
    outputs = jax.jit(Critic(False).apply)(variables, text)
    return jax.tree.map(lambda x: x[0, len(prompt) - 1 : len(prompt) + len(answer) - 1], outputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"max_rows": 2}, marks=slow),
        pytest.param({"draft": fca.PromptLookup(2)}, marks=slow),
        pytest.param({"jit": True}, marks=slow),
    ],
    ids=["plain", "engine", "draft", "jit"],
)
def test_aux_and_processed_logprobs_are_those_of_an_uncached_pass_and_of_score(options):
    (model, variables), options = critic(), dict(options)
    shared = {"temperature": [0.5, 1.0, 2.0], "num_samples": 2, "has_aux": True}
    transform = jax.jit if options.pop("jit", False) else lambda function: function

    @transform
    def run(variables):
        sampling = {"key": KEY, "logprobs_mode": "processed", **options, **shared}
        out = fca.generate(model, variables, PROMPTS, [6, 6, 3], **sampling)
        scoring = {"continuation_lengths": out.lengths, "entropy": True, **shared}
        return out, fca.score(model, variables, PROMPTS, out.tokens, **scoring)

    out, scores = run(variables)
    jax.tree.map(
        lambda x, y: close(x, y, 1e-4), (out.logprobs, out.aux), (scores.logprobs, scores.aux)
    )
    for row, answer in enumerate(rows(out)):
        logits, aux = expected(variables, PROMPTS[row // 2], answer)
        logprobs, n = jax.nn.log_softmax(logits / shared["temperature"][row // 2]), len(answer)
        close(out.logprobs[row, :n], logprobs[np.arange(n), np.array(answer)], 1e-4)
        close(scores.entropy[row], np.pad(-(np.exp(logprobs) * logprobs).sum(-1), (0, 6 - n)), 1e-4)
        close(out.aux["hidden"][row], np.pad(aux["hidden"], ((0, 6 - n), (0, 0))), 1e-4)


@slow
def test_aux_and_entropy_are_differentiable():
    (model, variables), answers = critic(), [[7, 8, 9], [1], [2, 2]]

    def ours(variables):
        scores = fca.score(model, variables, PROMPTS, answers, has_aux=True, entropy=True)
        return (scores.aux["value"] ** 2).sum() + scores.entropy.sum()

    def theirs(variables):
        outputs = [expected(variables, *pair) for pair in zip(PROMPTS, answers, strict=True)]
        entropies = (-(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum() for x, _ in outputs)
        return sum((aux["value"] ** 2).sum() for _, aux in outputs) + sum(entropies)

    jax.tree.map(
        lambda x, y: close(x, y, 1e-3), jax.grad(ours)(variables), jax.grad(theirs)(variables)
    )


def test_a_pair_without_has_aux_and_the_other_way_round():
    with pytest.raises(fca.ModelContractError, match="has_aux=True"):
        fca.generate(*critic(), PROMPTS, 1)
    with pytest.raises(fca.ModelContractError, match=r"\(logits, aux\)"):
        fca.generate(*toy(), PROMPTS, 1, has_aux=True)


def test_processed_logprobs_are_over_what_the_filters_leave():
    options = {"key": KEY, "top_k": 2, "logprobs_mode": "processed", "top_logprobs": 3}
    out = fca.generate(*constant(np.log([1, 2, 3, 6])), [[0]], 1, **options)
    close(np.exp(out.top_logprobs[0, 0]), [2 / 3, 1 / 3, 0])


def test_presence_and_frequency_penalties_count_only_the_answer():
    logits, answer = np.array([3.0, 2.25, 1.9, 0.2]), []
    for _ in range(9):
        counts = np.bincount(answer, minlength=4) if answer else np.zeros(4)
        answer.append(int((logits - 0.6 * (counts > 0) - 0.4 * counts).argmax()))
    options = {"presence_penalty": 0.6, "frequency_penalty": 0.4}
    assert rows(fca.generate(*constant(logits), [[0, 0, 0, 1]], 9, **options)) == [answer]


@slow
def test_a_loop_on_lists_of_any_number_and_length_stops_compiling_the_model():
    (model, variables), random = toy(limit=None), np.random.default_rng(0)

    def step(number, **options):
        prompts = [ids(n, seed=n).tolist() for n in random.integers(1, 30, number)]
        out = fca.generate(
            model, variables, prompts, int(random.integers(5, 30)), key=KEY, **options
        )
        fca.score(model, variables, prompts, rows(out))
        jax.grad(lambda v: fca.score(model, v, prompts, rows(out)).logprobs.sum())(variables)

    step(8, temperature=0.7)
    with compilations() as names:
        step(5, top_p=0.9, eos_id=3)
        step(7, top_k=4, eos_id=[1, 2], logit_bias={5: -1.0}, presence_penalty=0.5)
        step(2, temperature=2.0, repetition_penalty=1.2)
    assert not [name for name in names if any(x in name for x in ("prefill", "decode", "rate_"))]


def test_a_key_gives_the_same_tokens_in_a_padded_batch_as_under_jit():
    def run(variables):
        return fca.generate(toy()[0], variables, PROMPTS, 9, key=KEY, top_p=0.9, num_samples=2)

    assert rows(run(toy()[1])) == rows(jax.jit(run)(toy()[1]))


class Styled(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, tokens, style, positions):
        x = nn.Embed(VOCABULARY, 8)(tokens) + style[:, None] + nn.Embed(64, 8)(positions)
        return nn.Dense(VOCABULARY)(
            x + fca.MultiHeadAttention(2, decode=self.decode, causal=True)(x)
        )


@slow
def test_an_argument_with_a_batch_axis_and_positions_that_go_on_from_the_given_ones():
    style, prompts = noise(3, 8), np.array([[1, 2], [1, 2], [3, 4]])
    positions = np.array([[5, 6], [5, 6], [0, 20]])
    variables = random_variables(Styled(), prompts, style, positions)
    options = {"model_kwargs": {"style": style}, "prompt_kwargs": {"positions": positions}}
    out = fca.generate(Styled(), variables, prompts, 4, **options)
    positions = np.hstack([positions, positions[:, -1:] + np.arange(1, 5)])
    logits = Styled(False).apply(variables, np.hstack([prompts, out.tokens]), style, positions)
    close(out.logprobs, jax.nn.log_softmax(logits[:, 1:-1]).max(-1), 1e-4)
    close(
        fca.score(Styled(), variables, prompts, out.tokens, **options).logprobs, out.logprobs, 1e-4
    )
    with pytest.raises(ValueError, match="`row_kwargs`"):
        fca.generate(Styled(), variables, prompts, 4, max_rows=2, **options)
    options["row_kwargs"] = options.pop("model_kwargs")
    close(
        fca.generate(Styled(), variables, prompts, 4, max_rows=2, **options).logprobs,
        out.logprobs,
        1e-4,
    )


@slow
def test_padding_does_not_spoil_the_gradient_of_a_step_that_divides_by_a_norm():
    class Normed(nn.Module):
        decode: bool = True

        @nn.compact
        def __call__(self, tokens):
            def step(state, k):
                state = state * (k / jnp.linalg.norm(k, axis=-1, keepdims=True)) + k
                return state, state

            x = nn.Embed(VOCABULARY, 4)(tokens)
            return nn.Dense(VOCABULARY)(fca.Recurrent(self.decode)(step, jnp.ones((len(x), 4)), x))

    variables, answers = random_variables(Normed(), ids(1, 2)), [[1, 2, 3], [4, 5]]

    def theirs(variables):
        logits = [Normed(False).apply(variables, np.array([[6, *x]]))[0, :-1] for x in answers]
        pairs = zip(map(jax.nn.log_softmax, logits), answers, strict=True)
        return sum(x[np.arange(len(y)), np.array(y)].sum() for x, y in pairs)

    ours = jax.grad(lambda v: fca.score(Normed(), v, [[6], [6]], answers).logprobs.sum())(variables)
    jax.tree.map(lambda x, y: close(x, y, 1e-4), ours, jax.grad(theirs)(variables))


@slow
def test_a_pinned_model_is_seen_as_it_is_now():
    model, (linen, variables) = nnx_toy(), toy()
    pinned = fca.nnx.pin(model)
    close(
        fca.score(pinned, [[1]], [[2]]).logprobs[0, 0],
        jax.nn.log_softmax(uncached(linen, variables, [1]))[0, 2],
    )
    nnx.update(model, nnx.state(nnx_toy(seed=1), nnx.Param))
    assert rows(fca.generate(pinned, PROMPTS, 5)) == rows(fca.generate(*toy(1), PROMPTS, 5))
    model.head = nnx.Linear(16, VOCABULARY, rngs=nnx.Rngs(3))
    assert rows(fca.generate(pinned, PROMPTS, 5)) == rows(fca.generate(model, PROMPTS, 5))
    gradient = nnx.grad(lambda m: fca.score(m, [[1]], [[2]]).logprobs.sum())(pinned)
    assert np.abs(gradient["model"]["head"]["bias"][...]).sum() > 0
