"""`prefill` and `step`, against passes that use no cache."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.agents import PARAMS, Kind, agree, alone, history, part
from tests.cache import hybrid
from tests.toys import (
    VOCABULARY,
    close,
    compilations,
    greedy,
    ids,
    nnx_toy,
    random_variables,
    toy,
    uncached,
)

KINDS = [
    Kind(),
    Kind(window=3, recurrent=True, scanned=True),
    Kind("nnx", cache_dtype=jnp.int8, scanned=True),
    Kind("nnx", window=4, recurrent=True),
    pytest.param(Kind(window=3, cache_dtype=jnp.int8), marks=pytest.mark.slow),
    pytest.param(Kind("nnx", recurrent=True, scanned=True), marks=pytest.mark.slow),
]
ROWS, WIDTH, STEPS = 3, 7, 3
runs = st.lists(
    st.integers(1, WIDTH).flatmap(lambda n: st.tuples(st.integers(0, WIDTH - n), st.just(n))),
    min_size=ROWS,
    max_size=ROWS,
)


def padded(rows, runs, done):
    """Each row's next inputs in the columns of its run, between NaN; and the mask."""
    starts, lengths = np.array(runs).T[..., None]
    steps = np.arange(WIDTH) - starts
    mask = (steps >= 0) & (steps < lengths)
    inputs = part(rows, np.arange(ROWS)[:, None], done[:, None] + steps.clip(0))
    inputs["observation"][~mask] = np.nan
    return inputs, mask


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("way", ["on the host", "under vmap"])
def test_any_split_equals_one_uncached_pass(kind, way):
    model = kind.model()

    def loop(first, first_mask, second, second_mask, later):
        last, cache = fca.prefill(*model, first, attention_mask=first_mask, max_length=20)
        every, cache = fca.prefill(
            *model, second, attention_mask=second_mask, cache=cache, all_outputs=True
        )
        if way == "on the host":
            stepped = []
            for t in range(STEPS):
                outputs, cache = fca.step(*model, part(later, slice(None), t), cache=cache)
                stepped.append(outputs)
            return last, every, jax.tree.map(lambda *x: np.stack(x, 1), *stepped)

        def step(cache, inputs):
            return fca.step(*model, inputs, cache=cache)[::-1]

        swapped = lambda tree: jax.tree.map(lambda x: x.swapaxes(0, 1), tree)  # noqa: E731
        return last, every, swapped(jax.lax.scan(step, cache, swapped(later))[1])

    if way == "under vmap":
        batched = loop
        loop = jax.jit(jax.vmap(lambda *row: part(batched(*part(row, None)), 0)))

    @settings(max_examples=8)
    @given(runs, runs, st.integers(0, 99))
    def check(first, second, seed):
        rows = history(ROWS, 2 * WIDTH + STEPS, seed=seed)
        middle, end = np.cumsum([[n for _, n in first], [n for _, n in second]], 0)
        arguments = *padded(rows, first, 0 * middle), *padded(rows, second, middle)
        later = part(rows, np.arange(ROWS)[:, None], end[:, None] + np.arange(STEPS))
        last, every, stepped = jax.device_get(loop(*arguments, later))
        for row, mask in enumerate(arguments[3]):
            expected = jax.device_get(alone(kind, part(rows, row)))
            agree(part(last, row), part(expected, middle[row] - 1), kind)
            agree(part(every, row, mask), part(expected, slice(middle[row], end[row])), kind)
            agree(part(stepped, row), part(expected, slice(end[row], end[row] + STEPS)), kind)
            assert not every["logits"][row, ~mask].any()

    check()


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[1], KINDS[3]], ids=str)
def test_gradients_through_the_end_of_an_episode_equal_the_uncached_ones(kind):
    rows, weights = history(2, 12), np.arange(1.0, 9.0)[None]
    episodes = np.array([[0] * 7 + [1] * 2 + [2] * 3, [0] * 12])
    ends = [(0, 0, 7), (0, 7, 9), (0, 9, 12), (1, 0, 12)]

    def expected(params):
        values = [alone(kind, part(rows, r, slice(a, b)), params)["value"] for r, a, b in ends]
        return (jnp.concatenate(values).reshape(2, 12)[:, 4:] * weights).sum()

    def memory(params):
        return fca.prefill(*kind.model(params), part(rows, slice(None), slice(4)), max_length=12)[1]

    def replayed(params):
        later = part(rows | {"episode": episodes}, slice(None), slice(4, None))
        outputs, _ = fca.prefill(*kind.model(params), later, cache=memory(params), all_outputs=True)
        return (outputs["value"] * weights).sum()

    def stepped(params):
        def step(cache, inputs):
            inputs, starts = inputs
            outputs, cache = fca.step(*kind.model(params), inputs, cache=fca.reset(cache, starts))
            return cache, outputs["value"]

        later = part(rows, slice(None), slice(4, None)), np.diff(episodes)[:, 3:] != 0
        later = jax.tree.map(lambda x: x.swapaxes(0, 1), later)
        return (jax.lax.scan(step, memory(params), later)[1].T * weights).sum()

    wanted = jax.jit(jax.value_and_grad(expected))(PARAMS)
    for loss in (replayed, stepped):
        jax.tree.map(
            lambda x, y: close(x, y, 2e-4), jax.jit(jax.value_and_grad(loss))(PARAMS), wanted
        )


def test_our_padding_of_features_spoils_no_gradient():
    rows = [part(history(9, seed=n), slice(n)) for n in (5, 2)]

    def loss(params):
        return fca.prefill(*Kind().model(params), rows, max_length=8)[0]["value"].sum()

    def expected(params):
        return sum(alone(Kind(), row, params)["value"][-1] for row in rows)

    agree(jax.grad(loss)(PARAMS), jax.grad(expected)(PARAMS))


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_the_loop_gives_the_tokens_of_generate_and_an_ordinary_cache(api):
    model, variables = toy(scanned=True, windows=(None, None))
    given = (model, variables) if api == "linen" else (nnx_toy(scanned=True, windows=(None, None)),)
    prompts, tokens = [[5, 0, 6], [7]], []
    logits, cache = fca.prefill(*given, prompts, max_length=16)
    for _ in range(4):
        tokens.append(fca.sample(logits))
        logits, cache = fca.step(*given, tokens[-1], cache=cache)
    expected = [greedy(model, variables, prompt, 7) for prompt in prompts]
    assert np.transpose(tokens).tolist() == [row[:4] for row in expected]
    out = fca.generate(*given, tokens[-1][:, None], 3, cache=fca.rewind(cache, 1))
    assert out.tokens.tolist() == [row[4:] for row in expected]


@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["host", "jit"])
@pytest.mark.parametrize("all_outputs", [False, True])
def test_a_long_prompt_goes_in_chunks(under, all_outputs):
    model, variables = toy(limit=None)
    tokens, lengths = ids(2, 300), np.array([300, 37])
    options = {"max_length": 300, "all_outputs": all_outputs}
    logits, cache = under(
        lambda x, n: fca.prefill(model, variables, x, prompt_lengths=n, **options)
    )(tokens, lengths)
    assert fca.cache_lengths(cache).tolist() == [300, 37]
    for row, n in enumerate(lengths):
        expected = uncached(model, variables, tokens[row, :n])
        close(
            logits[row, :n] if all_outputs else logits[row],
            expected if all_outputs else expected[-1],
            2e-4,
        )


def test_few_widths_of_prompt_compile():
    model, variables = toy(limit=None, kv_heads=1)
    with compilations() as names:
        for length in (1, 2, 15, 17, 33, 100, 256, 257, 500):
            _, cache = fca.prefill(model, variables, ids(1, length), max_length=512)
            fca.step(model, variables, ids(1), cache=cache)
    assert 1 <= names.count("jit(prefill)") <= 3 and names.count("jit(step)") == 1


def test_a_step_uses_up_its_cache_and_a_prefill_does_not():
    model, variables = toy()
    _, first = fca.prefill(model, variables, [[1, 2]], max_length=8)
    _, second = fca.prefill(model, variables, [[3]], cache=first)
    fca.step(model, variables, [5, 6], cache=fca.select_rows(first, [0, 0]))
    logits, _ = fca.step(model, variables, [4], cache=first)
    close(logits[0], uncached(model, variables, [1, 2, 4])[-1])
    assert fca.cache_lengths(second).tolist() == [3]
    for use in (
        lambda: fca.step(model, variables, [4], cache=first),
        lambda: fca.prefill(model, variables, [[4]], cache=first),
        lambda: model.apply(variables | {"cache": first}, ids(1, 1), mutable=["cache"]),
        lambda: fca.rewind(first, 1),
    ):
        with pytest.raises(fca.CacheError, match="memory has been reused"):
            use()


def test_a_full_cache_raises_and_is_not_lost():
    model, variables = toy()
    _, cache = fca.prefill(model, variables, [[1, 2, 3], [4]], max_length=3)
    with pytest.raises(fca.CacheOverflowError, match="Row 0 needs a capacity of 4"):
        fca.step(model, variables, [5, 5], cache=cache)
    with pytest.raises(fca.CacheOverflowError):
        fca.prefill(model, variables, [[5], [5]], cache=cache)
    logits, _ = jax.jit(lambda c: fca.step(model, variables, ids(2), cache=c))(cache)
    assert np.isnan(logits).all(-1).tolist() == [True, False]
    _, cache = fca.step(model, variables, [5, 5], cache=fca.with_lengths(cache, [0, 1]))
    logits, _ = fca.step(model, variables, [6, 6], cache=fca.resize_cache(cache, 8))
    close(logits, [uncached(model, variables, row)[-1] for row in ([1, 2, 3, 6], [4, 5, 6])])


@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_a_row_with_nothing_new_is_left_as_it_is(under):
    model, variables = toy()
    _, cache = fca.prefill(model, variables, [[1, 2], [3]], max_length=8)
    more = under(
        lambda n: fca.prefill(model, variables, np.full((2, 2), 4), prompt_lengths=n, cache=cache)
    )
    logits, cache = more(np.array([0, 2]))
    assert np.isnan(logits).all(-1).tolist() == [True, False]
    logits, _ = fca.step(model, variables, [5, 5], cache=cache)
    close(logits, [uncached(model, variables, row)[-1] for row in ([1, 2, 5], [3, 4, 4, 5])])


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("attention_mask", [[0, -1e9], [1, 1]]), ("prompt_lengths", [3, 2])]
)
def test_bad_padding_raises_or_is_flagged(name, value, continues):
    model, variables = toy()
    cache = fca.init_cache(model, variables, ids(2, 1), max_length=8) if continues else None

    def prefill(value):
        return fca.prefill(model, variables, ids(2, 2), cache=cache, max_length=8, **{name: value})

    with pytest.raises(ValueError, match=name):
        prefill(np.array(value))
    logits, flagged = jax.jit(prefill)(np.array(value))
    assert jax.jit(fca.sample)(logits)[0] == -1 and np.isfinite(logits[1]).all()
    with pytest.raises(fca.CacheError, match="Row 0"):
        fca.check_cache(flagged)


def test_segments_must_reach_every_layer():
    model = Custom(lambda x, tokens: attend(attend(x, segment_ids=tokens // 5)))
    with pytest.raises(fca.ModelContractError, match="is given `segment_ids`, unlike"):
        fca.prefill(model, random_variables(model, ids(1, 2)), [[1, 7]], max_length=8)


def test_a_row_takes_its_source_in_a_prefill():
    model, source = hybrid.Hybrid(), {"row_kwargs": {"source": hybrid.sources(0)}}
    with pytest.raises(fca.CacheError, match="Start the row with `prefill`"):
        fca.step(model, hybrid.VARIABLES, [1], cache=hybrid.empty(model, 1), **source)
    _, cache = fca.prefill(model, hybrid.VARIABLES, [[1, 2]], max_length=8, **source)
    logits, _ = fca.step(model, hybrid.VARIABLES, [3], cache=cache, **source)
    close(logits[0], hybrid.oracle(model, [1, 2, 3], hybrid.sources(0)[0])[-1], 1e-4)


def test_a_failed_draw_is_flagged():
    model, variables = toy()
    logits, cache = fca.prefill(model, variables, [[1, 2, 3], [4]], max_length=8)
    token = jax.jit(fca.sample)(logits.at[1, 0].set(jnp.nan))
    logits, cache = fca.step(model, variables, token, cache=cache)
    assert np.isnan(logits).all(-1).tolist() == [False, True]
    with pytest.raises(fca.CacheError, match=r"Row 1 .* token id"):
        fca.check_cache(cache)


def test_a_step_flags_layers_that_disagree():
    model, variables = toy()
    _, cache = fca.prefill(model, variables, [[1, 2, 3], [4, 5]], max_length=8)
    cache["Positions_0"] = fca.rewind(cache["Positions_0"], [0, 1])
    logits, _ = fca.step(model, variables, [1, 1], cache=cache)
    assert np.isnan(logits).all(-1).tolist() == [False, True]


class Custom(nn.Module):
    """`body(x, tokens, **kwargs)` between an embedding, which sums any codebooks, and a head."""

    body: object

    @nn.compact
    def __call__(self, tokens, **kwargs):
        x = nn.Embed(VOCABULARY, 8)(tokens).reshape(*tokens.shape[:2], -1, 8).sum(2)
        logits = nn.DenseGeneral((*tokens.shape[2:], VOCABULARY))(self.body(x, tokens, **kwargs))
        return logits, None


def attend(x, tokens=None, scale=None, **arguments):
    x = x if scale is None else x * scale.reshape(len(x), -1, 1)
    return x + fca.SelfAttention(2, decode=True, rope=fca.Rotary())(x, **arguments)


def whole(model, variables, tokens, **kwargs):
    cache = fca.init_cache(model, variables, tokens, max_length=16, check_model=False, **kwargs)
    return model.apply(variables | {"cache": cache}, tokens, mutable=["cache"], **kwargs)[0][0]


def test_codebooks_of_any_lengths_go_round_the_loop():
    codes, model = ids(2, 5, 3), Custom(attend)
    variables = random_variables(model, codes)
    outputs, cache = fca.prefill(
        model, variables, [codes[0, :4].tolist(), codes[1, :2]], max_length=8
    )
    expected = whole(model, variables, codes)
    close(outputs[0], expected[[0, 1], [3, 1]])
    assert fca.sample(outputs).tolist() == outputs[0].argmax(-1).tolist()
    (logits, _), _ = fca.step(model, variables, np.stack([codes[0, 4], [0, -1, 0]]), cache=cache)
    close(logits[0], expected[0, 4])
    assert np.isnan(logits[1]).all()


def test_the_models_arguments_reach_both_calls():
    tokens, model, scale = ids(2, 4), Custom(attend), np.linspace(1, 2, 8, dtype="f4").reshape(2, 4)
    variables = random_variables(model, tokens)
    for name, first, later, every in [
        ("prompt_kwargs", scale[:, :3], scale[:, 3:], scale),
        ("row_kwargs", scale[:, 0], scale[:, 0], scale[:, 0]),
    ]:
        _, cache = fca.prefill(
            model, variables, tokens[:, :3], max_length=4, **{name: {"scale": first}}
        )
        (logits, _), _ = fca.step(
            model, variables, tokens[:, 3], cache=cache, **{name: {"scale": later}}
        )
        close(logits, whole(model, variables, tokens, scale=every)[:, 3])


def with_arange(x, tokens):
    return attend(x + jnp.sin(jnp.arange(x.shape[1]))[None, :, None])


def with_a_band(x, tokens):
    steps = jnp.arange(x.shape[1])[None]
    return attend(x, mask=nn.make_attention_mask(steps, steps, lambda q, k: q - k < 9))


def with_a_band_and_padding(x, tokens):
    steps = jnp.arange(x.shape[1])[None]
    band = nn.make_attention_mask(steps, steps, lambda q, k: q - k < 9)
    return attend(x, mask=band * (tokens != 1)[:, None, None])


def with_documents(x, tokens):
    documents = jnp.cumsum(tokens == 1, axis=1)
    return attend(x, mask=nn.make_attention_mask(documents, documents, jnp.equal))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (with_arange, "index within the call"),
        (with_a_band, "window"),
        (with_a_band_and_padding, "position 9"),
        (with_documents, "relates"),
    ],
)
def test_both_prove_the_model_for_all_that_the_cache_can_hold(body, words):
    model, tokens = Custom(body), np.array([[2, 3]])
    variables = random_variables(model, tokens)
    with pytest.raises(fca.ModelContractError, match=words):
        fca.prefill(model, variables, tokens, max_length=16)
    _, cache = fca.prefill(model, variables, tokens, max_length=16, check_model=False)
    with pytest.raises(fca.ModelContractError, match=words):
        fca.step(model, variables, [4], cache=cache)
    _, cache = fca.step(model, variables, [4], cache=cache, check_model=False)
    assert fca.cache_lengths(cache).tolist() == [3]


def test_a_mask_of_padding_is_right_until_it_hides_a_token():
    model = Custom(lambda x, tokens: attend(x, mask=nn.make_attention_mask(tokens > 0, tokens > 0)))
    variables = random_variables(model, ids(1, 2))
    _, cache = fca.prefill(model, variables, [[2, 3], [4]], max_length=16)
    (logits, _), cache = fca.step(model, variables, [5, 0], cache=cache)
    close(logits[0], whole(model, variables, np.array([[2, 3, 5]]))[0, -1])
    assert np.isnan(logits[1]).all()
    with pytest.raises(fca.CacheError, match=r"Row 1 .*`mask` hid"):
        fca.check_cache(cache)


def test_a_traced_cache_is_not_checked_beyond_its_capacity():
    def with_a_block_size(x, tokens):
        assert tokens.shape[1] <= 8
        return attend(x, mask=nn.make_causal_mask(tokens))

    model, tokens = Custom(with_a_block_size), ids(1, 5)
    variables = random_variables(model, tokens)
    _, cache = fca.prefill(model, variables, tokens[:, :2], max_length=8)
    (logits, _), _ = jax.jit(lambda c: fca.prefill(model, variables, tokens[:, 2:], cache=c))(cache)
    close(logits, whole(model, variables, tokens)[:, -1])


def test_a_mask_may_come_from_a_flag_among_the_inputs():
    class Flagged(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return attend(inputs["x"], mask=inputs["is_real"][:, None, None])

    inputs = {
        "x": history(1, 3)["observation"][..., :2].repeat(4, -1),
        "is_real": np.ones((1, 3), bool),
    }
    variables = random_variables(Flagged(), inputs)
    _, cache = fca.prefill(Flagged(), variables, part(inputs, slice(None), slice(2)), max_length=16)
    y, _ = fca.step(Flagged(), variables, part(inputs, slice(None), 2), cache=cache)
    close(y, fca.prefill(Flagged(), variables, inputs, max_length=16)[0])


def test_the_proof_takes_outputs_that_are_not_logits():
    class Critic(nn.Module):
        """It has few ids and wide outputs, of which it selects only the second."""

        @nn.compact
        def __call__(self, tokens, logits_at=None):
            x = attend(nn.Embed(3, 64)(tokens))
            x = fca.Recurrent(True)(lambda state, x: (state + x, state), x[:, 0] * 0, x)
            last = x if logits_at is None else jnp.take_along_axis(x, logits_at[:, None, None], 1)
            return {"hidden": x, "value": last.sum(-1)}

    variables = random_variables(Critic(), ids(1, 2) % 3)
    last, _ = fca.prefill(Critic(), variables, [[1, 2, 0], [2, 1]], max_length=4)
    every, _ = fca.prefill(Critic(), variables, [[1, 2, 0], [2, 1]], max_length=4, all_outputs=True)
    agree(last, part(every, np.arange(2), np.array([2, 1])))


def test_generation_refuses_segments_that_its_steps_would_not_see():
    model = Custom(lambda x, tokens: attend(x, segment_ids=tokens // 5))
    with pytest.raises(fca.ModelContractError, match="segment_ids"):
        fca.generate(model, random_variables(model, ids(1, 2)), [[1, 2]], 2)


def test_a_pair_with_none_needs_no_option_and_beams_take_aux():
    model, prompts = Custom(attend), [[1, 2, 3]]
    variables = random_variables(model, ids(1, 2))
    plain = fca.beam_search(model, variables, prompts, 3, method=lambda m, x: m(x)[0])
    with_aux = {"method": lambda m, x: (m(x)[0], {"ids": x}), "has_aux": True}
    for options in ({}, with_aux):
        assert (
            fca.beam_search(model, variables, prompts, 3, **options).tokens.tolist()
            == plain.tokens.tolist()
        )
        fca.testing.assert_cache_consistent(model, variables, ids(2, 4), **options)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        ([[1, 2]], {"max_length": None}, fca.CacheError, "needs `max_length`"),
        ([[1, 2, 3]], {"max_length": 2}, fca.CacheOverflowError, "`max_length=3`"),
        ([[1], []], {}, ValueError, "Prompt 1 is empty"),
        ([[1, -100]], {}, ValueError, "id -100"),
        ([1, 2], {}, ValueError, "list of token lists"),
        ("text", {}, TypeError, "TextModel"),
        (np.array([1, 2]), {}, ValueError, r"\[batch, time, ...\]"),
        ({"a": np.ones((1, 2)), "b": np.ones((1, 3))}, {}, ValueError, "agree"),
        ([[1]], {"temperature": 1}, TypeError, "temperature"),
    ],
)
def test_bad_prompts_are_named(inputs, options, error, words):
    with pytest.raises(error, match=words):
        fca.prefill(*toy(), inputs, **{"max_length": 8} | options)


def test_bad_steps_are_named_and_leave_the_cache():
    model, variables = toy()
    _, cache = fca.prefill(model, variables, [[1, 2], [3]], max_length=8)
    for inputs, error, words in [
        (3, ValueError, "one position of each row"),
        (ids(2, 1), ValueError, "no axis of time"),
        ([1, 2, 3], fca.CacheError, "batch shape"),
    ]:
        with pytest.raises(error, match=words):
            fca.step(model, variables, inputs, cache=cache)
    with pytest.raises(fca.CacheError, match="does not fit the model"):
        fca.step(*toy(windows=(None, None)), [1, 2], cache=cache)
    with pytest.raises(fca.CacheError, match="with_lengths"):
        fca.prefill(model, variables, ids(2, 2), cache=fca.with_lengths(cache, [2, 1]))
    with pytest.raises(TypeError, match="cache"):
        fca.step(model, variables, [1, 2], cache=None)
    assert fca.cache_lengths(cache).tolist() == [2, 1]


def test_an_nnx_model_is_left_as_it_was():
    model = nnx_toy()
    _, cache = fca.prefill(model, [[1, 2]], max_length=8)
    _, cache = nnx.jit(lambda model, cache: fca.step(model, ids(1), cache=cache))(model, cache)
    assert fca.cache_lengths(cache).tolist() == [3] and not nnx.state(model, nnx.Cache)
