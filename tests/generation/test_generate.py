import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.decoding import loop, sizes
from tests.toys import (
    VOCABULARY,
    Toy,
    close,
    compilations,
    constant,
    feed,
    greedy,
    ids,
    rows,
    started,
    toy,
    uncached,
)

PROMPTS = [[3], [5, 0, 6]]
token = st.integers(0, VOCABULARY - 1)


@settings(max_examples=25)
@given(st.lists(st.lists(token, min_size=1, max_size=16), min_size=2, max_size=2), token, token)
def test_greedy_rows_equal_their_uncached_solo_runs(prompts, eos, other_eos):
    model, variables = toy()
    out = fca.generate(model, variables, prompts, 8, eos_id=[eos, other_eos], pad_id=-7)
    for row, prompt in enumerate(prompts):
        expected = greedy(model, variables, prompt, 8, (eos, other_eos))
        padding = 8 - len(expected)
        assert np.asarray(out.tokens)[row].tolist() == expected + [-7] * padding
        assert np.asarray(out.lengths)[row] == len(expected)
        assert np.asarray(out.finish_reason)[row] == (expected[-1] in (eos, other_eos))
        logits = uncached(model, variables, prompt + expected)[len(prompt) - 1 : -1]
        logprobs = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[
            range(len(expected)), expected
        ]
        close(np.asarray(out.logprobs)[row], np.pad(logprobs, (0, padding)))


@pytest.mark.parametrize("traced", [False, True])
def test_padding_on_either_side(traced):
    model, variables = toy()

    def run(prompts, padding):
        return fca.generate(model, variables, prompts, 8, **padding)

    run = jax.jit(run) if traced else run
    expected = [greedy(model, variables, prompt, 8) for prompt in PROMPTS]
    left = np.array([[99, -1, 3], [5, 0, 6]]), {"attention_mask": np.array([[0, 0, 1], [1, 1, 1]])}
    right = np.array([[3, 99, -1], [5, 0, 6]]), {"prompt_lengths": np.array([1, 3])}
    assert rows(run(*left)) == rows(run(*right)) == expected
    if traced:
        out = run(right[0], {"prompt_lengths": np.array([2, 3])})
        assert out.finish_reason[0] == fca.FinishReason.NON_FINITE and rows(out) == [
            [],
            expected[1],
        ]


def test_pad_and_eos_may_be_zero_and_in_the_prompt():
    model, variables = toy()
    expected = greedy(model, variables, [5, 0, 6], 1)
    out = fca.generate(model, variables, [[5, 0, 6]] * 2, 8, eos_id=[0, expected[0]])
    assert rows(out)[0] == expected
    out = fca.generate(*constant([1, 0, 0, 0, 0, 0, 0]), [[5, 0, 6]], 3, eos_id=0, pad_id=0)
    assert (out.lengths[0], out.finish_reason[0]) == (1, fca.FinishReason.EOS)


def test_no_gradient_flows_through_it():
    model, variables = toy()

    def loss(variables):
        out = fca.generate(model, variables, ids(2, 3), 2)
        return out.logprobs.sum() + variables["params"]["Dense_0"]["bias"].sum()

    gradient = jax.jit(jax.grad(loss))(variables)
    assert sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(gradient)) == VOCABULARY


@pytest.mark.parametrize(("name", "field"), [("generate", "logprobs"), ("beam_search", "scores")])
def test_no_gradient_flows_to_what_a_method_closes_over(name, field):
    def loss(scale):
        options = {"method": lambda model, tokens: scale * model(tokens)}
        return scale + getattr(getattr(fca, name)(*toy(), ids(2, 3), 2, **options), field).sum()

    assert jax.jit(jax.grad(loss))(2.0) == 1


@pytest.mark.slow
@pytest.mark.parametrize("staged", [False, True])
def test_long_prompts_in_chunks_and_capacity_in_stages(staged, monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: staged)
    monkeypatch.setattr(sizes, "cost_follows_length", lambda backend: not staged)
    monkeypatch.setattr(sizes, "_LEAST_STAGE", 256)
    monkeypatch.setattr(sizes, "_GROWTH", 2)
    model, variables = toy(limit=None)
    prompts = [ids(508)[: 250 if staged else 508].tolist(), [4]]
    expected = [greedy(model, variables, prompt, 12) for prompt in prompts]
    assert rows(fca.generate(model, variables, prompts, 12)) == expected
    assert np.stack(list(fca.stream(model, variables, prompts, 12)), 1).tolist() == expected
    if staged:
        assert (
            rows(fca.generate(model, variables, prompts, 12, draft=fca.PromptLookup())) == expected
        )
        assert rows(jax.jit(lambda: fca.generate(model, variables, prompts, 12))()) == expected


@pytest.mark.parametrize(
    ("prompt", "new", "widths"),
    [
        (16, 128, [256]),
        (16, 2100, [1024, 4096]),
        (1024, 2100, [4096]),
        (16, 8000, [512, 2048, 8192]),
    ],
)
def test_an_accelerator_compiles_few_loops(prompt, new, widths, monkeypatch):
    monkeypatch.setattr(sizes, "cost_follows_length", lambda backend: False)
    assert sizes.stage_widths(prompt, prompt + new) == widths


@pytest.mark.parametrize(("head_dim", "widths"), [(16, [4096]), (8, [1024, 4096])])
def test_an_h100_grows_the_cache_only_for_layers_that_its_kernel_cannot_serve(
    head_dim, widths, monkeypatch
):
    monkeypatch.setattr(sizes, "cost_follows_length", lambda backend: backend != "xla")
    attention = fca.SelfAttention(2, decode=True, rope=fca.Rotary())
    model = nn.Sequential([nn.Embed(VOCABULARY, 2 * head_dim), attention, nn.Dense(VOCABULARY)])
    variables = model.init(jax.random.key(0), ids(1, 1))
    assert fca.stream(model, variables, [[1]], 2100)._rows.widths == widths


def test_prompts_up_to_2048_need_few_shapes_and_little_padding(monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: False)
    shapes = set()
    for length in range(1, 2049):
        shapes.add((sizes.bucket(length), chunk := sizes.chunk_width(length)))
        assert length <= 64 or -length % chunk < length
    assert len(shapes) <= 6


@pytest.mark.slow
def test_a_cache_is_continued_and_stays_usable():
    model, variables = toy()
    first = fca.generate(model, variables, PROMPTS, 8, return_cache=True, eos_id=[1, 2])
    held = [prompt + new for prompt, new in zip(PROMPTS, rows(first), strict=True)]
    assert fca.cache_lengths(first.cache).tolist() == [len(row) for row in held]
    small = fca.resize_cache(first.cache, 11)
    for cache in (first.cache, first.cache, small):
        out = fca.generate(model, variables, PROMPTS[::-1], 8, cache=cache, return_cache=True)
        before = [old + new for old, new in zip(held, PROMPTS[::-1], strict=True)]
        assert rows(out) == [greedy(model, variables, row, 8) for row in before]
    logits, _ = feed(model, variables, out.cache, np.array([[7], [7]]))
    close(logits[0, 0], uncached(model, variables, before[0] + rows(out)[0] + [7])[-1])
    traced = jax.jit(lambda cache: fca.generate(model, variables, PROMPTS[::-1], 8, cache=cache))
    assert rows(traced(small)) == rows(out)


@pytest.mark.slow
def test_samples_are_forked_from_one_prefill():
    model, variables = toy()
    options = {"num_samples": 2, "key": jax.random.key(0), "temperature": [0, 5.0]}
    out = rows(fca.generate(model, variables, PROMPTS, 8, **options))
    assert out[0] == out[1] == greedy(model, variables, PROMPTS[0], 8) and out[2] != out[3]


@pytest.mark.slow
def test_one_compilation_for_like_requests():
    _, variables = toy()
    options = {"key": jax.random.key(0), "top_p": 0.9}
    for length in (5, 9):  # Up to eight tokens have a narrower prefill.
        fca.generate(Toy(windows=[None]), variables, [[1] * length], 3, temperature=0.7, **options)
    with compilations() as names:
        for length, temperature in ((6, 0.7), (7, 1.3), (16, 0)):
            model = Toy(windows=[None])  # equal, new, and not even hashable
            fca.generate(model, variables, [[1] * length], 3, temperature=temperature, **options)
        assert names == []
        jax.jit(lambda x: x)(1)
        assert len(names) == 1


@pytest.mark.slow
def test_the_loop_takes_weights_as_arguments_and_copies_no_cache():
    model, variables = toy(limit=None, windows=(None, None))
    run = started(model, variables, PROMPTS, 4000, draft=fca.PromptLookup())
    traced = loop.decode.trace(run.inputs, run.caches, run.state, *np.ones(3, np.int32))
    assert all(np.size(constant) < 16 for constant in traced.jaxpr.consts)
    keys = run.caches[0].cache["Block_0"]["MultiHeadAttention_0"]["cached_key"]
    shape = f"f32[{','.join(map(str, keys.shape))}]"
    lines = [line for line in traced.lower().compile().as_text().splitlines() if shape in line]
    assert lines and not [line for line in lines if " copy(" in line]


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"limit": 8}, {"limit": None, "max_length": 8}])
def test_the_models_limit(fields):
    model, variables = toy(**fields)
    with pytest.raises(fca.CacheOverflowError, match=r"need 10 .* has 8") as raised:
        fca.generate(model, variables, [[1] * 6], 4)
    assert raised.value.needed == 10
    out = fca.generate(model, variables, [[1] * 6], 2, return_cache=True)
    assert rows(out) == [greedy(model, variables, [1] * 6, 2)]
    fca.check_cache(out.cache)


@pytest.mark.slow
def test_bucket_padding_never_breaks_a_block_size():
    class Strict(Toy):
        def __call__(self, tokens):
            assert tokens.shape[1] <= 7
            return super().__call__(tokens)

    model, variables = toy()
    tight = toy(limit=7)[1]
    out = fca.generate(Strict(limit=7), tight, [[3]], 3, draft=fca.PromptLookup(20))
    assert rows(out) == [greedy(*toy(limit=7), [3], 3)]
    assert rows(fca.generate(Strict(), variables, PROMPTS, 3))[1] == greedy(
        model, variables, PROMPTS[1], 3
    )


def test_a_row_with_nan_ends_alone():
    table = np.eye(4, dtype=np.float32)[[0, 2, 3, 3]]
    table[3, 0] = np.nan
    out = fca.generate(*constant(table), [[0], [1]], 4)
    assert rows(out) == [[0] * 4, [2, 3]]
    assert out.finish_reason.tolist() == [fca.FinishReason.LENGTH, fca.FinishReason.NON_FINITE]
    with pytest.raises(FloatingPointError, match=r"rows \[1\]"):
        list(fca.stream(*constant(table), [[0], [1]], 4))


def test_a_closed_stream_has_a_result_with_a_whole_cache():
    model, variables = toy()
    tokens = fca.stream(model, variables, PROMPTS, 8, return_cache=True)
    seen = np.stack([next(tokens), next(tokens)], 1)
    tokens.close()
    out = tokens.result
    assert (out.tokens[:, :2] == seen).all() and out.lengths.max() < 8
    assert (fca.cache_lengths(out.cache) == out.lengths + np.array([1, 3])).all()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        ([], {}, "non-empty list"),
        ([1, 2], {}, "list of token lists"),
        ("hello", {}, "TextModel"),
        ([[1.5]], {}, "integers"),
        ([[VOCABULARY]], {}, "id 13, outside"),
        ([[2**40]], {}, "int32"),
        (np.array([[1, -1]]), {}, "id -1, outside"),
        (np.array([[1, 2]]), {"prompt_lengths": [3]}, "2 wide"),
        ([[1]], {"temprature": 1}, "temprature"),
        ([[1]], {"top_p": 0.5}, "needs a `key`"),
        ([[1]], {"top_p": 1.5}, "between 0 and 1"),
        ([[1]], {"temperature": float("nan")}, "0 or more"),
        ([[1]], {"temperature": 1, "key": 0}, "JAX key"),
        ([[1]], {"eos_id": 99}, "ids are 0 to 12"),
        ([[1], [2]], {"eos_id": [[4], [5], [6]]}, "one for each prompt"),
        ([[1]], {"num_samples": 10**6}, "the limit is 262,144"),
        ([[1, 2]], {"max_length": 3}, "need 4 cache slots"),
        ([[1]], {"row_kwargs": {"extra": jnp.ones(3)}}, "one row for each"),
        ([[1]], {"draft": nn.Dense(1)}, "`Draft` or a `PromptLookup`"),
    ],
)
@pytest.mark.parametrize("function", [fca.generate, fca.stream])
def test_bad_arguments(function, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*toy(), prompts, 2, **options)


def test_another_models_cache_is_refused():
    cache = fca.init_cache(*toy(), ids(1, 1), max_length=8)
    with pytest.raises(fca.CacheError, match=r"does not fit the model \(at 'Block_1"):
        fca.generate(*toy(windows=(None, None)), [[1]], 2, cache=cache)
    with pytest.raises(fca.CacheError, match="select_rows"):
        fca.generate(*toy(), PROMPTS, 2, cache=cache)


@pytest.mark.slow
def test_with_x64():
    model, variables = toy(windows=(None, 4))
    expected = [greedy(model, variables, prompt, 4) for prompt in PROMPTS]
    with jax.enable_x64():
        sampling = {"top_k": 1, "top_p": 0.9, "repetition_penalty": 1, "key": jax.random.key(0)}
        for draft in (fca.Draft(model, variables), fca.PromptLookup()):
            out = fca.generate(model, variables, PROMPTS, 4, draft=draft, **sampling)
            assert rows(out) == expected
        beams = fca.beam_search(model, variables, PROMPTS, 4, num_beams=1)
        assert beams.tokens[:, 0].tolist() == expected


@pytest.mark.filterwarnings("error:Some donated buffers")
def test_under_vmap_over_weights():
    model, weights = toy()[0], [toy(seed)[1] for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    tokens = jax.vmap(lambda variables: fca.generate(model, variables, [[3]], 4).tokens[0])(stacked)
    assert tokens.tolist() == [greedy(model, variables, [3], 4) for variables in weights]
