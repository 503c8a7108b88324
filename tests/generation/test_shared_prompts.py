"""Rows that share the keys of a prompt, and prompts that share a stem, against no cache."""

import queue

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.cache.forked import Forked
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.generation import stems
from tests.cache import hybrid
from tests.generation.test_beam import search_without_cache
from tests.generation.test_scoring import expected
from tests.toys import (
    VOCABULARY,
    Toy,
    close,
    ids,
    nnx_twin,
    random_variables,
    rows,
    started,
    toy,
    uncached,
)

MIXED = {"windows": (None, 5), "limit": None}
STACK = {"windows": (None, None), "limit": None, "scanned": True, "cache_dtype": "int8"}
PROMPTS = [ids(70).tolist(), ids(9, seed=1).tolist(), ids(66, seed=2).tolist()]
SAMPLES = {"num_samples": 5, "temperature": 1.0, "key": jax.random.key(3)}


def is_shared(running):
    return any(isinstance(x, Forked) for x in entries(running.caches[0].cache).values())


def assert_logprobs_are_right(out, pair, prompts=PROMPTS, tolerance=1e-4):
    copies = len(out.tokens) // len(prompts)
    for row, answer in enumerate(rows(out)):
        right = expected(prompts[row // copies], answer, pair)
        close(out.logprobs[row, : len(answer)], right, tolerance)


@pytest.mark.parametrize(
    "fields", [MIXED, STACK, pytest.param(MIXED | {"backend": "xla"}, marks=pytest.mark.slow)]
)
def test_samples_are_those_of_rows_that_share_nothing(fields, monkeypatch):
    pair = toy(**fields)
    assert is_shared(started(*pair, PROMPTS, 12, eos_id=2, **SAMPLES))
    out = fca.generate(*pair, PROMPTS, 12, eos_id=2, **SAMPLES)
    assert_logprobs_are_right(out, pair, tolerance=2e-3 if fields is STACK else 1e-4)
    monkeypatch.setattr(sizes, "sharing_pays", lambda prompt, new: False)
    assert rows(fca.generate(*pair, PROMPTS, 12, eos_id=2, **SAMPLES)) == rows(out)


def test_sixteen_samples_hold_no_more_than_two_rows_do():
    def size(samples):
        running = started(*toy(limit=None), ids(1, 1000), 24, **SAMPLES | {"num_samples": samples})
        return sum(leaf.nbytes for leaf in running.caches[0].arrays)

    assert size(16) <= 2.02 * size(1)


def test_a_returned_cache_and_a_prefix_cache_get_ordinary_rows():
    pair, store = toy(**MIXED), fca.PrefixCache(10**8)
    out = fca.generate(*pair, PROMPTS, 6, return_cache=True, prefix_cache=store, **SAMPLES)
    texts = [PROMPTS[row // 5] + answer for row, answer in enumerate(rows(out))]
    assert jax.tree.structure(out.cache) == jax.tree.structure(
        fca.init_cache(*pair, ids(15, 1), max_length=8)
    )
    logits, _ = fca.step(*pair, np.ones(15, np.int32), cache=out.cache)
    close(logits, [uncached(*pair, [*text, 1])[-1] for text in texts], 1e-4)
    again = fca.generate(*pair, [[*texts[1], 1]], 2, prefix_cache=store)
    assert again.reused[0] >= len(texts[1]) - 1
    assert_logprobs_are_right(again, pair, [[*texts[1], 1]])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["jit", "vmap", "nnx", "lookup", "draft", "growth", "continued"])
def test_other_ways_to_sample(how, monkeypatch):
    pair, prompts, new, options = toy(**MIXED), ids(2, 70), 12, dict(SAMPLES)
    if how in ("lookup", "draft"):
        options["draft"] = fca.PromptLookup() if how == "lookup" else fca.Draft(*toy(1, **MIXED))
    if how == "growth":
        monkeypatch.setattr(sizes, "stage_widths", lambda *_: [128, 256])
        new = 150

    def generate(prompts):
        return fca.generate(*[nnx_twin(*pair)] if how == "nnx" else pair, prompts, new, **options)

    if how == "continued":
        options["cache"] = fca.prefill(*pair, prompts[:, :67], max_length=80)[1]
        out = generate(prompts[:, 67:])
    elif how == "vmap":
        out = jax.vmap(generate)(prompts[:, None])
        out = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), out)
    else:
        out = (jax.jit(generate) if how == "jit" else generate)(prompts)
    assert (out.lengths == new).all()
    assert_logprobs_are_right(out, pair, prompts.tolist())


def test_beams(monkeypatch):
    monkeypatch.setattr("flax_cached_attn.decoding.beam_cache._BLOCK", 3)
    pair = toy(**MIXED)
    out = fca.beam_search(*pair, PROMPTS[:2], 9, num_beams=3)
    for row, prompt in enumerate(PROMPTS[:2]):
        scores, tokens = zip(*search_without_cache(*pair, prompt, 9, 3, None, 1.0), strict=True)
        assert out.tokens[row].tolist() == list(tokens)
        close(out.scores[row], scores)


class LatentWithBias(nn.Module):
    """Its second layer reads the latent keys of the first."""

    decode: bool = True

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 8)(tokens)

        def heads(count):
            return nn.DenseGeneral((count, 8))(jnp.tanh(x))

        def bias(distances):
            return -jnp.array([[0.02], [0.1]]) * distances[None]

        first = fca.CachedAttention(self.decode, causal=True, value_dim=4)
        y, kv = first(heads(2), heads(1), bias=bias, return_kv=True)
        x += y.reshape(x.shape)
        second = fca.CachedAttention(self.decode, causal=True)
        x += second(heads(2), shared_kv=kv, bias=bias).reshape(x.shape)
        return nn.Dense(VOCABULARY)(x)


def test_latent_keys_a_bias_and_a_layer_that_reads_anothers_keys():
    variables = random_variables(LatentWithBias(), ids(1, 2))
    assert is_shared(started(LatentWithBias(), variables, ids(1, 70), 6, **SAMPLES))
    out = fca.generate(LatentWithBias(), variables, ids(1, 70), 6, **SAMPLES)
    texts = np.concatenate([ids(1, 70).repeat(5, 0), out.tokens], axis=1)
    logprobs = jax.nn.log_softmax(jax.jit(LatentWithBias(False).apply)(variables, texts))[:, 69:-1]
    close(out.logprobs, np.take_along_axis(logprobs, out.tokens[..., None], -1)[..., 0], 1e-4)


def test_a_model_that_sees_the_slots_keeps_a_copy_in_each_row():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            layer = fca.SelfAttention(2, decode=True, max_length=128)
            mask = jnp.broadcast_to(jnp.arange(128) % 2 == 0, (len(tokens), 1, 1, 128))
            return nn.Dense(VOCABULARY)(layer(nn.Embed(VOCABULARY, 8)(tokens), mask=mask))

    pair = Masked(), random_variables(Masked(), ids(1, 2))
    assert not is_shared(started(*pair, ids(1, 70), 4, **SAMPLES))


@pytest.mark.parametrize("counts", [(4, 4, 4), (3, 1, 7)])
def test_scores_of_several_answers_to_each_prompt(counts):
    order = np.random.default_rng(0).permutation(np.repeat(range(3), counts))
    prompts = [PROMPTS[number] for number in order]
    answers = [ids(i * 7 % 40, seed=i).tolist() for i in range(len(order))]
    scores = fca.score(*toy(**MIXED), prompts, answers)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        close(scores.logprobs[row, : len(answer)], expected(prompt, answer, toy(**MIXED)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_the_gradient_of_scores_is_that_of_an_uncached_pass(wrap):
    (model, variables), prompts, answers = toy(**MIXED), ids(2, 70), ids(6, 40, seed=1)

    def ours(variables):
        return fca.score(model, variables, prompts, answers, num_samples=3).logprobs.mean()

    def plain(variables):
        texts = np.concatenate([prompts.repeat(3, 0), answers], axis=1)
        logits = model.clone(decode=False, backend="reference").apply(variables, texts)[:, 69:-1]
        return jnp.take_along_axis(jax.nn.log_softmax(logits), answers[..., None], -1).mean()

    found = wrap(jax.grad(ours))(variables), jax.jit(jax.grad(plain))(variables)
    jax.tree.map(lambda actual, right: close(actual, right, 1e-4), *found)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=2, max_size=9))
def test_prompts_start_with_their_stems_and_no_long_start_is_missed(branches):
    texts = [np.repeat(branch, 20).tolist() for branch in branches]
    found = stems.Stems.of(Prompts.of(texts), None, least_saved=0)
    for row, text in enumerate(texts if found else ()):
        length = found.lengths[row]
        source = found.sources[found.numbers[row]]
        assert length < len(text) and text[:length] == texts[source][:length]
        assert length in (0, found.lengths[source])
        more = length + stems.SHORTEST
        others = [x for i, x in enumerate(texts) if i != row and len(x) > more]
        assert len(text) <= more or text[:more] not in [x[:more] for x in others]


class Counting(Toy):
    """Notes how many real tokens each pass is given. No real token here is 0."""

    def __call__(self, tokens):
        jax.debug.callback(lambda tokens: FED.put(int((tokens != 0).sum())), tokens)
        return super().__call__(tokens)


FED = queue.SimpleQueue()  # A list that grew would count as a change of the model.


def tokens_fed(function, *args, **options):
    result = function(Counting(**MIXED), toy(**MIXED)[1], *args, **options)
    jax.effects_barrier()
    return result, sum(FED.get() for _ in range(FED.qsize()))


def words(count, seed):
    return np.maximum(ids(count, seed=seed), 1).tolist()


def test_what_prompts_have_in_common_is_fed_once(monkeypatch):
    monkeypatch.setattr(sizes, "least_saved_by_stems", lambda is_small: 256)
    examples, topics = words(300, 0), [[1, *words(199, 1)], [2, *words(199, 2)]]
    prompts = [examples + topic + [n + 1, 5] for topic in topics for n in range(6)] + [[7, 7]]
    answers = [[3, 4]] * len(prompts)
    scores, fed = tokens_fed(fca.score, prompts, answers)
    assert fed == 300 + 2 * 200 + 13 * 2 + 13
    close(scores.logprobs, [expected(prompt, [3, 4], toy(**MIXED)) for prompt in prompts], 1e-4)

    out, fed = tokens_fed(fca.generate, prompts, 1)
    assert fed == 300 + 2 * 200 + 13 * 2 and not out.reused.any()
    assert_logprobs_are_right(out, toy(**MIXED), prompts)


@pytest.mark.slow
def test_slices_and_calls_keep_a_stem_for_one_another(monkeypatch):
    monkeypatch.setattr(sizes, "rows_to_score", lambda length: 8)
    prompts, answers = [[*words(500, 0), n % 8 + 1, n // 8 + 1] for n in range(16)], [[3]] * 16
    right = [expected(prompt, [3], toy(**MIXED)) for prompt in prompts]
    scores, fed = tokens_fed(fca.score, prompts, answers)
    assert fed < 2 * 500
    close(scores.logprobs, right, 1e-4)
    store = fca.PrefixCache(10**8)
    for most in (1000, 50):
        scores, fed = tokens_fed(fca.score, prompts, answers, prefix_cache=store)
        assert fed < most
        close(scores.logprobs, right, 1e-4)


def test_a_stem_holds_recurrent_state_and_is_shared_only_for_one_source(monkeypatch):
    monkeypatch.setattr(sizes, "least_saved_by_stems", lambda is_small: 1)
    model, sources = hybrid.Hybrid(), hybrid.sources(0, 1, 0, 0, 1)
    prompts = [[*ids(64).tolist(), n] for n in range(5)]
    options = {"row_kwargs": {"source": sources}, "num_samples": 2}
    scores = fca.score(model, hybrid.VARIABLES, prompts, answers := ids(10, 3), **options)
    for row, answer in enumerate(answers):
        right = hybrid.logprobs(model, prompts[row // 2], answer, sources[row // 2])
        close(scores.logprobs[row], right, 1e-3)


def test_continuations_that_are_all_empty_score_nothing():
    scores = fca.score(*toy(), [[1, 2], [3]], [[], []])
    assert scores.logprobs.sum(-1).tolist() == [0, 0] and scores.is_greedy.all()
