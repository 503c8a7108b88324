from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.sampling.draws import Keys, draw
from flax_cached_attn.sampling.options import SamplingOptions
from flax_cached_attn.sampling.sampler import Sampler
from tests.toys import close, constant, noise, rows, toy

KEY = jax.random.key(0)


def by_sorting(logits, seen, temperature, top_k, top_p, min_p, repetition_penalty):
    """The probabilities, by the definitions and order of transformers."""
    logits = logits.astype(np.float64)
    old = logits[seen]
    logits[seen] = np.where(old < 0, old * repetition_penalty, old / repetition_penalty)
    weights = np.exp((logits - logits.max()) / temperature)
    weights[logits < np.sort(logits)[::-1][min(top_k or len(logits), len(logits)) - 1]] = 0
    order = np.argsort(-logits, kind="stable")
    mass_before = (np.cumsum(weights[order]) - weights[order]) / weights.sum()
    weights[order[1:][mass_before[1:] >= top_p]] = 0
    weights[weights < min_p * weights.max()] = 0
    return weights / weights.sum()


def process_in_xla(sampler, *args):
    return sampler.replace(backend="xla").process(*args)


@jax.jit
def process_as_on_a_gpu(*args):
    with mock.patch("jax.lax.platform_dependent", lambda *args, cuda, default: cuda(*args)):
        return process_in_xla(*args)


@pytest.mark.parametrize(
    "process", [jax.jit(Sampler.process), jax.jit(process_in_xla), process_as_on_a_gpu]
)
@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    tied=st.booleans(),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.integers(0, 45),
    top_p=st.sampled_from([0.0, 0.1237, 0.6543, 0.9321, 1.0]),
    min_p=st.sampled_from([0.0, 0.07, 1.0]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 2.0]),
)
def test_filters_equal_their_definitions(process, seed, tied, **options):
    logits = 2 * noise(40, seed=seed)
    logits = np.round(logits) if tied else logits
    logits[7] = -np.inf
    sampler = Sampler.of(SamplingOptions(key=KEY, **options))
    tokens = np.array([[3, 3, 9, 11]])
    processed = np.asarray(process(sampler, logits[None], tokens, np.array([3]), np.array([0])))[0]
    close(np.exp(processed) / np.exp(processed).sum(), by_sorting(logits, [3, 9], **options))


def test_draws_follow_the_distribution_across_blocks():
    chances, logits = {3: 0.2, 255: 0.1, 256: 0.3, 599: 0.4}, np.full(600, -np.inf, np.float32)
    logits[list(chances)] = np.log(list(chances.values()))
    counts = np.bincount(draw(Keys(KEY), np.tile(logits, (10_000, 1)), "auto"), minlength=600)
    assert counts[list(chances)].sum() == 10_000
    close(counts[list(chances)] / 10_000, list(chances.values()), 0.015)


def test_steps_and_rows_differ_and_a_key_reproduces_them():
    def sampled(key):
        return rows(fca.generate(*constant(np.zeros(16)), [[0], [0]], 32, temperature=1.0, key=key))

    first, second = sampled(KEY)
    assert first != second and len(set(first)) > 8
    assert [first, second] == sampled(jax.random.PRNGKey(0)) != sampled(jax.random.key(1))


@pytest.mark.parametrize(
    "options", [{"key": KEY}, {"temperature": 0, "top_p": 0.9}, {"temperature": 1e-30, "key": KEY}]
)
def test_greedy(options):
    assert rows(fca.generate(*constant([0, 1e30, 1]), [[0]], 3, **options)) == [[1, 1, 1]]


def ban(logits, tokens, lengths, token=0):
    assert tokens.ndim == 2 and lengths.ndim == 1
    return logits.at[:, token].set(-jnp.inf)


@pytest.mark.parametrize(
    "processor",
    [
        lambda logits, tokens=None, lengths=None: ban(logits, tokens, lengths),
        lambda logits, tokens, token=0, lengths=None: ban(logits, tokens, lengths, token),
        lambda logits, *, lengths, tokens: ban(logits, tokens, lengths),
        lambda logits, lengths, tokens: ban(logits, tokens, lengths),
        lambda logits, tokens=(0,): logits.at[:, list(tokens)].set(-jnp.inf),
        lambda scores, input_ids, cur_len: ban(scores, input_ids, cur_len),
        lambda *arguments: ban(*arguments),
    ],
)
def test_a_processor_is_given_what_it_names(processor):
    sampler = Sampler.of(SamplingOptions(), functions=[processor])
    processed = sampler.process(jnp.ones((1, 3)), jnp.ones((1, 4), int), jnp.array([2]), None)
    assert processed.tolist() == [[-np.inf, 1, 1]]


@pytest.mark.parametrize(
    "processor", [lambda input_ids, scores: scores, lambda x, logits, n: logits, lambda a, b: b]
)
def test_a_processor_in_the_order_of_transformers_is_refused(processor):
    with pytest.raises(
        (TypeError, ValueError), match=r"\(logits, tokens, lengths\)`, in that order"
    ):
        fca.generate(*constant([0, 1, 0]), [[0]], 3, processors=[processor])


def test_processors_see_the_tokens_so_far_also_under_speculation():
    def count_up(logits, tokens, lengths):
        return logits + 9 * jax.nn.one_hot(lengths % 3, 5) + 20 * (tokens == -1).all(1)[:, None]

    def ban_two(logits):
        return logits.at[:, 2].set(-jnp.inf)

    options = {"processors": [count_up, ban_two], "pad_id": -1}
    for draft in (None, fca.PromptLookup(3)):
        out = fca.generate(*constant([0, 0, 0, 0, 1]), [[0]], 9, draft=draft, **options)
        assert rows(out) == [[1, 4, 0] * 3]
        close(out.logprobs[0, 1], np.log(np.e / (4 + np.e)))
    assert out.accepted[0] > 0


@settings(max_examples=60)
@given(
    tokens=st.lists(st.integers(0, 3), min_size=1, max_size=12),
    size=st.integers(0, 4),
    generated=st.integers(0, 3),
    bias=st.floats(-2, 2, width=32),
)
def test_bias_and_bans_equal_their_definitions(tokens, size, generated, bias):
    expected = np.array([0, 0, 0, 0, bias, -np.inf if generated < 2 else 0])
    grams = [tokens[i : i + size] for i in range(len(tokens) - size + 1)] if size else []
    for *start, last in grams:
        if start == tokens[len(tokens) - len(start) :]:
            expected[last] = -np.inf
    options = {"no_repeat_ngram_size": size, "logit_bias": {4: bias}}
    sampler = Sampler.of(SamplingOptions(**options, min_new_tokens=2, eos_id=5))
    padded, counts = np.resize(tokens, (1, 16)), np.array([[len(tokens)], [generated]])
    close(jax.jit(Sampler.process)(sampler, jnp.zeros((1, 6)), padded, *counts)[0], expected)


def test_a_key_for_each_prompt_gives_each_its_solo_samples():
    pair, keys = constant(np.zeros(300)), jax.random.split(KEY, 2)
    alone = [rows(fca.generate(*pair, [[0]], 16, key=key, num_samples=2)) for key in keys]
    for given_keys in (keys, list(keys), jax.random.key_data(keys)):
        out = fca.generate(*pair, [[0], [0]], 16, key=given_keys, num_samples=2)
        assert rows(out) == alone[0] + alone[1]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 1.0, -1.0),
        ("temperature", 0.0, np.nan),
        ("top_k", 3, -1),
        ("top_p", 0.5, np.nan),
        ("top_p", 0.5, -0.5),
        ("min_p", 0.1, 2.0),
    ],
)
def test_a_traced_option_that_is_out_of_range_fails_its_row_alone(name, good, bad):
    logits, model = noise(2, 16), constant(np.zeros(16))

    @jax.jit
    def run(values):
        options = {"key": KEY, name: values}
        return fca.sample(logits, **options), fca.generate(*model, [[0], [0]], 3, **options)

    tokens, out = run(np.array([good, bad]))
    assert tokens.tolist() == [fca.sample(logits, key=KEY, **{name: good})[0], -1]
    assert out.finish_reason.tolist() == [fca.FinishReason.LENGTH, fca.FinishReason.NON_FINITE]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("repetition_penalty", 1.5, -1.0), ("min_new_tokens", 2, -1), ("top_p", 0.5, 7.0)],
)
def test_a_traced_option_that_is_out_of_range_fails_a_greedy_row_too(name, good, bad):
    model = toy()

    def run(values):
        return fca.generate(*model, [[1], [1]], 3, temperature=0, **{name: values})

    out = jax.jit(run)(np.array([good, bad]))
    assert out.tokens[0].tolist() == run(good).tokens[0].tolist()
    assert out.finish_reason.tolist() == [fca.FinishReason.LENGTH, fca.FinishReason.NON_FINITE]


def test_a_traced_option_of_score_or_of_beams_that_is_out_of_range_fails():
    model, tokens = constant(np.arange(3.0)), np.array([[1, 2]] * 4)
    score = jax.jit(lambda x: fca.score(*model, tokens, tokens, temperature=x).logprobs)
    assert np.isnan(score(np.array([1, -1, 0, np.inf]))).all(1).tolist() == [False, *[True] * 3]
    search = jax.jit(lambda x: fca.beam_search(*model, [[1]], 3, num_beams=2, length_penalty=x))
    for penalty in (1.0, np.nan, np.inf, -np.inf):
        failed = search(penalty).finish_reason == fca.FinishReason.NON_FINITE
        assert failed.tolist() == [[penalty != 1] * 2]


@pytest.mark.parametrize("offset", [0, 1e4, 1e6, -1e9])
def test_log_probabilities_do_not_depend_on_an_offset_of_all_logits(offset):
    model, each = constant(np.full(17, offset, np.float32)), -np.log(17)
    out = fca.generate(*model, [[1]], 2, top_logprobs=3)
    scores = fca.score(*model, [[1]], [[2, 3]], entropy=True)
    for found in (out.logprobs, out.top_logprobs, scores.logprobs, -scores.entropy):
        close(found, np.full(found.shape, each), 1e-6)


def test_scores_at_a_tiny_temperature_are_those_of_sampling():
    model = constant(np.array([20.0, 20, 0]))
    out = fca.generate(*model, [[1]], 2, temperature=1e-6, key=KEY, logprobs_mode="processed")
    for found in (out, fca.score(*model, [[1]], out.tokens, temperature=1e-6)):
        close(found.logprobs, np.log([[0.5, 0.5]]), 1e-6)


@pytest.mark.parametrize("logits", [[-np.inf] * 3, [0, 0, np.inf], [0, 0, np.nan]])
def test_logits_that_are_no_distribution_score_nan_for_every_token(logits):
    scores = fca.score(*constant(np.array(logits)), [[1]], [[0, 2]], entropy=True)
    assert np.isnan(scores.logprobs).all() and np.isnan(scores.entropy).all()


def test_a_misspelled_option_is_told_its_name():
    with pytest.raises(TypeError, match="Did you mean `temperature`"):
        fca.generate(*toy(), [[1]], 3, temprature=0.5)
    with pytest.raises(TypeError, match="Did you mean `eos_id`"):
        fca.generate(*toy(), [[1]], 3, eos_token_id=2)
    with pytest.raises(TypeError, match="the model goes in `model_kwargs`"):
        fca.generate(*toy(), [[1]], 3, deterministic=True)


def test_sample_works_inside_a_shard_map():
    def draw(logits, keys):
        return fca.sample(logits, key=keys[0], top_p=0.77)

    arguments, split = (noise(3, 17), KEY[None]), jax.sharding.PartitionSpec("rows")
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))):
        tokens = jax.jit(jax.shard_map(draw, in_specs=split, out_specs=split))(*arguments)
    assert tokens.tolist() == draw(*arguments).tolist()
