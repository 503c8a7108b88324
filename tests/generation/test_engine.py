"""Many requests through a few rows. The oracle is each request's own run, or an uncached pass."""

import functools
import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import flax_cached_attn as fca
from flax_cached_attn.generation.batch import with_batch
from tests.cache import hybrid
from tests.toys import (
    VOCABULARY,
    Toy,
    close,
    compilations,
    constant,
    greedy,
    ids,
    noise,
    random_variables,
    rows,
    toy,
    uncached,
)

ROTARY = {"limit": None, "windows": (None, 6)}
token = st.integers(0, VOCABULARY - 1)


def drain(engine, answers=None):
    """By request: its tokens, their log-probabilities and why it ended."""
    answers = {} if answers is None else answers
    while engine.busy:
        record(engine.step(), answers)
    return answers


def record(updates, answers):
    for update in updates:
        tokens, logprobs, reason = answers.get(update.request, ([], [], None))
        assert reason is None and (update.tokens or update.finish_reason is not None)
        new = tokens + update.tokens, logprobs + update.logprobs, update.finish_reason
        answers[update.request] = new


def solo(pair, prompt, new, seed=0, eos=(), draft=None, **numbers):
    """One program of `generate` serves every request, since all options are always given."""
    neutral = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    options = neutral | {"min_new_tokens": 0, "no_repeat_ngram_size": 0} | numbers
    options |= {"key": jax.random.key(seed), "draft": draft}
    out = fca.generate(*pair, [prompt], new, **options)
    tokens = rows(out)[0]
    end = next((i + 1 for i, t in enumerate(tokens) if t in eos), None)
    reason = fca.FinishReason.LENGTH if end is None else fca.FinishReason.EOS
    return tokens[:end], np.asarray(out.logprobs)[0, : len(tokens[:end])], reason


class Arrivals(RuleBasedStateMachine):
    """Whatever comes and goes, each request equals its solo run."""

    setups = (({"max_rows": 3}, ROTARY), ({"max_rows": 1}, ROTARY))

    @initialize(number=st.integers(0, 1), stores=st.booleans())
    def build(self, number, stores):
        options, fields = self.setups[number]
        self.pair, self.draft = toy(**fields), options.get("draft")
        store = fca.PrefixCache(2**20) if stores else None
        self.engine = fca.Engine(*self.pair, max_length=48, prefix_cache=store, **options)
        self.expected, self.answers, self.cancelled, self.texts = {}, {}, {}, [[]]

    @rule(
        data=st.data(),
        rest=st.lists(token, min_size=1, max_size=6),
        new=st.sampled_from([20, 0, 1, 5, 11]),
        seed=st.integers(0, 9),
        eos=st.lists(token, max_size=2),
        numbers=st.fixed_dictionaries(
            {"temperature": st.sampled_from([0, 0.7, 2])},
            optional={
                "top_k": st.integers(2, 5),
                "top_p": st.just(0.8),
                "repetition_penalty": st.just(1.5),
                "no_repeat_ngram_size": st.just(3),
            },
        ),
    )
    def add(self, data, rest, new, seed, eos, numbers):
        earlier = data.draw(st.sampled_from(self.texts))
        prompt = earlier[: data.draw(st.integers(0, 10))] + rest
        request = self.engine.add(prompt, new, key=jax.random.key(seed), eos_id=eos, **numbers)
        self.expected[request] = solo(self.pair, prompt, new, seed, eos, self.draft, **numbers)
        self.texts.append(prompt + self.expected[request][0])

    @rule()
    def step(self):
        record(self.engine.step(), self.answers)

    @precondition(lambda self: self.expected)
    @rule(data=st.data())
    def cancel(self, data):
        request = list(self.expected)[data.draw(st.integers(0, len(self.expected) - 1))]
        self.engine.cancel(request)
        self.cancelled[request] = self.answers.get(request)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        drain(self.engine, self.answers)
        for request, (tokens, logprobs, reason) in self.expected.items():
            got, scores, why = self.answers.get(request, ([], [], None))
            if request in self.cancelled:
                assert self.answers.get(request) == self.cancelled[request]
                assert got == tokens[: len(got)]
            else:
                assert (got, why) == (tokens, reason)
            close(scores, logprobs[: len(got)], 1e-4)


class ArrivalsWithDrafts(Arrivals):
    setups = (
        ({"max_rows": 2, "draft": fca.PromptLookup(3)}, ROTARY | {"cache_dtype": jnp.int8}),
        ({"max_rows": 3, "draft": fca.Draft(*toy(1), 3, min_confidence=0.5)}, {}),
    )


TestArrivals = Arrivals.TestCase
TestArrivalsWithDrafts = pytest.mark.slow(ArrivalsWithDrafts.TestCase)
TestArrivals.settings = TestArrivalsWithDrafts.settings = settings(
    max_examples=25, stateful_step_count=16
)


def rotary_engine(**options):
    return fca.Engine(*toy(**ROTARY), **{"max_rows": 3, "max_length": 48} | options)


@pytest.mark.slow
def test_max_rows_gives_what_one_batch_gives():
    prompts = [ids(n, seed=n).tolist() for n in (5, 1, 9, 3)]
    options = {
        "key": jax.random.key(3),
        "temperature": [1, 0, 2, 1],
        "num_samples": 2,
        "pad_id": -1,
    }
    options |= {"eos_id": [[1], [], [2, 3], [4]], "top_logprobs": 2, "max_length": 48}
    whole = fca.generate(*toy(**ROTARY), prompts, [9, 4, 12, 0], **options)
    parts = fca.generate(*toy(**ROTARY), prompts, [9, 4, 12, 0], max_rows=3, **options)
    assert rows(whole)[0] != rows(whole)[1] and whole.lengths[-1] == 0
    for name in ("tokens", "lengths", "finish_reason", "logprobs", "top_tokens", "top_logprobs"):
        close(getattr(parts, name), getattr(whole, name), 1e-4)


def test_nothing_compiles_after_the_first_requests():
    engine = rotary_engine()
    engine.add([1, 2], 20), engine.add([1, 3], 2, temperature=1, key=jax.random.key(0))
    drain(engine)
    key = jax.random.key(1)
    with compilations() as names:
        for engine in (engine, rotary_engine()):  # noqa: B020
            engine.add([4] * 30, 9, eos_id=[1, 2, 3], min_new_tokens=4, logit_bias={3: -1.0})
            engine.add([5], 7, key=key, top_p=0.5, min_p=0.1, top_k=3, no_repeat_ngram_size=2)
            assert len(drain(engine)) == 2
    assert not [name for name in names if name in ("jit(prefill)", "jit(decode)")]


@pytest.mark.slow
def test_a_long_prompt_goes_in_while_others_decode_and_is_then_shared():
    model, variables = toy(limit=None)
    engine, long = fca.Engine(model, variables, max_rows=3, max_length=640), ids(600).tolist()
    first, answers = engine.add([3], 100), {}
    record(engine.step(), answers)
    second, third = engine.add([*long, 1], 4), engine.add([*long, 2], 4)
    updates = engine.step()
    assert [update.request for update in updates] == [first]
    record(updates, answers)
    drain(engine, answers)
    assert (second.reused, third.reused) == (0, 600)
    for request, prompt in ((first, [3]), (second, [*long, 1]), (third, [*long, 2])):
        assert answers[request][0][:4] == greedy(model, variables, prompt, 4)


@pytest.mark.slow
def test_a_request_that_fails_or_does_not_fit_harms_no_other():
    table = np.eye(4, dtype=np.float32)[[0, 2, 3, 3]]
    table[3, 0] = np.nan
    engine = fca.Engine(*constant(table), max_rows=2, max_length=16)
    good, bad = engine.add([0], 12), engine.add([1], 12)
    for prompt, new, options, message in [
        ([0] * 10, 7, {}, "need 17 cache slots"),
        ([], 1, {}, "is empty"),
        ([[1]], 1, {}, "one list of token ids"),
        ([4], 1, {}, "id 4, outside"),
        ([1], 1, {"top_k": 2}, "needs a `key`"),
        ([1], 1, {"logit_bias": {9: 1}}, "ids are 0 to 3"),
        ([1], 1, {"num_samples": 2}, "num_samples"),
    ]:
        with pytest.raises((TypeError, ValueError, fca.CacheOverflowError), match=message):
            engine.add(prompt, new, **options)
    after = engine.add([0], 3)
    answers = drain(engine)
    assert answers[bad][::2] == ([2, 3], fca.FinishReason.NON_FINITE)
    assert (answers[good][0], answers[after][0]) == ([0] * 12, [0] * 3)


def test_each_request_has_the_weights_of_when_it_was_added():
    model, variables = toy(**ROTARY)
    newer, current = toy(1, **ROTARY)[1], dict(variables)
    engine = fca.Engine(model, current, max_rows=3, max_length=48)
    old, answers = engine.add([5, 6], 20), {}
    record(engine.step(), answers)
    current["params"] = newer["params"]
    new = engine.add([5, 6], 20)
    drain(engine, answers)
    assert answers[old][0] == greedy(model, variables, [5, 6], 20) != answers[new][0]
    assert answers[new][0] == greedy(model, newer, [5, 6], 20)


def test_ended_requests_are_not_kept():
    engine = rotary_engine()
    handles = [weakref.ref(engine.add([n % 5, 1], 2)) for n in range(20)]
    drain(engine)
    gc.collect()
    assert not any(handle() for handle in handles)


class Conditioned(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, tokens, style, image, positions):
        x = nn.Embed(VOCABULARY, 8)(tokens) + nn.Embed(512, 8)(positions) + style[:, None] + image
        attention = fca.MultiHeadAttention(2, decode=self.decode, causal=True)
        return nn.Dense(VOCABULARY)(x + attention(x))


@functools.cache
def conditioned():
    example = ids(1, 1), noise(1, 8), noise(1, 1, 8), ids(1, 1)
    return Conditioned(), random_variables(Conditioned(), *example)


def conditioned_greedy(prompt, style, image, new):
    tokens, apply = list(prompt), jax.jit(Conditioned(False).apply)
    image = np.pad(image[: len(prompt)], ((0, 256 - len(prompt)), (0, 0)))[None]
    for _ in range(new):
        padded = np.pad(tokens, (0, 256 - len(tokens)))[None]
        logits = apply(conditioned()[1], padded, style[None], image, np.arange(256)[None])
        tokens.append(int(logits[0, len(tokens) - 1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [None, 2])
def test_arguments_follow_their_rows_and_tokens_through_a_ragged_prefill(max_rows):
    lengths = np.array([200, 3, 70, 3])
    prompts, styles, images = np.tile(ids(200), (4, 1)), noise(4, 8), noise(4, 200, 8)
    mask = np.arange(200)[None] >= 200 - lengths[:, None]
    options = {"row_kwargs": {"style": styles}, "prompt_kwargs": {"image": images}}
    out = fca.generate(
        *conditioned(), prompts, 5, attention_mask=mask, max_rows=max_rows, **options
    )
    for row, n in enumerate(lengths):
        expected = conditioned_greedy(prompts[row, -n:], styles[row], images[row, -n:], 5)
        assert rows(out)[row] == expected


def test_a_ragged_batch_is_not_padded_to_its_longest_prompt():
    passes = []

    class Counting(Toy):
        def __call__(self, tokens):
            jax.debug.callback(lambda: passes.append(tokens.size))
            return super().__call__(tokens)

    prompts, variables = [ids(n).tolist() for n in (500, *[20] * 7)], toy(limit=None)[1]
    out = fca.generate(Counting(limit=None), variables, prompts, 1, check_model=False)
    assert rows(out) == [greedy(*toy(limit=None), prompt, 1) for prompt in prompts]
    assert 640 <= sum(passes) < 1.6 * 640


class Pattern:
    """Even ids are free. After one that is a multiple of 4, the ids 1, 3 and 5 must follow."""

    def __init__(self):
        self.tokens, self.asked = [], 0

    is_complete = property(lambda self: self.tokens.count(4) == 3)

    def following(self, tokens):
        last = tokens[-1] if tokens else 2
        return [1, 3, 5] if last % 4 == 0 else {1: [3, 5], 3: [5]}.get(last, [])

    def forced(self):
        self.asked += 1
        return self.following(self.tokens)

    def masks(self, proposed):
        found = []
        for count in range(len(proposed) + 1):
            allowed = self.following(self.tokens + list(proposed[:count]))[:1] or range(0, 13, 2)
            found.append([sum(1 << token for token in allowed)])
            if count < len(proposed) and proposed[count] not in allowed:
                break
        return np.array(found, np.uint32)

    def advance(self, tokens):
        self.tokens += tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "draft",
    [None, pytest.param(fca.Draft(*toy(1, **ROTARY), 3), marks=pytest.mark.slow)],
    ids=["plain", "draft"],
)
def test_a_constraint_is_obeyed_and_what_it_forces_takes_one_pass(draft):
    engine, pattern = rotary_engine(draft=draft), Pattern()
    options = engine._options.replace(logit_bias={4: 20.0})
    batch = with_batch(lambda batch: batch, *toy(**ROTARY), [[7]], 30, options, is_queued=True)
    bound = engine._scheduler.add(batch, pattern)
    free = engine.add([7], 30)
    answers, tokens, oracle = drain(engine), [7], Pattern()
    while len(tokens) <= 30 and not oracle.is_complete:
        logits = uncached(*toy(**ROTARY), tokens)[-1] + 20.0 * (np.arange(13) == 4)
        allowed = (oracle.masks(())[0, 0] >> np.arange(13)) & 1
        tokens.append(int(np.where(allowed, logits, -np.inf).argmax()))
        oracle.advance(tokens[-1:])
    assert answers[bound][::2] == (tokens[1:], fca.FinishReason.STOP)
    assert answers[free][0] == greedy(*toy(**ROTARY), [7], 30)
    assert pattern.asked <= len(tokens) - 1 - 6


@pytest.mark.slow
def test_recurrent_state_sources_and_prefixes_follow_their_requests():
    model, sources = hybrid.Hybrid(), hybrid.sources(0, 1)
    engine = fca.Engine(model, hybrid.VARIABLES, max_rows=2, max_length=24)

    def run(*cases):
        options = [{"row_kwargs": {"source": sources[s]}, "prefix_lengths": n} for _, s, n in cases]
        requests = [engine.add(c[0], 4, **own) for c, own in zip(cases, options, strict=True)]
        answers = drain(engine)
        for request, (prompt, source, prefix) in zip(requests, cases, strict=True):
            tokens, logprobs, _ = answers[request]
            close(
                logprobs, hybrid.logprobs(model, prompt, tokens, sources[source], prefix or 0), 1e-4
            )
        return [request.reused for request in requests], answers[requests[-1]][0]

    _, answer = run(([1, 2, 3], 0, None), ([1, 2, 3, 4], 0, 3), ([1, 2], 1, None))
    next_turn = [1, 2, *answer, 7]
    assert run((next_turn, 1, None), (next_turn, 0, None))[0] == [5, 0]
