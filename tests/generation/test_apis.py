"""Every kind of generation on linen and NNX, from one set of cases, against an uncached pass."""

import inspect
import json

import jax
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.data import make_released
from tests.generation.test_engine import drain
from tests.toys import close, greedy, nnx_toy, rows, toy, uncached

PROMPTS, NEW = [[3], [5, 0, 6]], 8
SCANNED = {"scanned": True, "windows": (5, 5), "limit": None}
slow = pytest.mark.slow


def plain(model, **options):
    return rows(fca.generate(*model, PROMPTS, NEW, **options))


def streamed(model):
    return np.stack(list(fca.stream(*model, PROMPTS, max_new_tokens=NEW)), 1).tolist()


def continued(model):
    first = fca.generate(*model, PROMPTS, 2, return_cache=True)
    cache = fca.rewind(first.cache, 1)
    rest = fca.generate(*model, first.tokens[:, 1:], NEW - 2, cache=cache)
    return np.hstack([first.tokens, rest.tokens]).tolist()


def with_a_prefix_cache(model):
    store = fca.PrefixCache(2**20)
    plain(model, prefix_cache=store)
    out = fca.generate(*model, PROMPTS, NEW, prefix_cache=store)
    assert out.reused.tolist() == [0, 2]
    return rows(out)


def with_a_draft(model):
    return plain(model, draft=fca.Draft(*model, 3))


def one_beam(model):
    return fca.beam_search(*model, PROMPTS, NEW, num_beams=1).tokens[:, 0].tolist()


def through_an_engine(model):
    engine = fca.Engine(*model, max_rows=2, max_length=16)
    requests = [engine.add(prompt, NEW) for prompt in PROMPTS]
    updates = engine.step()
    assert len(updates) == 2 and not drain(engine)  # so they ran side by side
    return [
        update.tokens for request in requests for update in updates if update.request is request
    ]


def under_jit(model):
    *module, weights = model
    prompts, lengths = np.array([[3, 0, 0], [5, 0, 6]]), np.array([1, 3])

    def run(weights, prompts):
        return fca.generate(*module, weights, prompts, NEW, prompt_lengths=lengths)

    return rows((jax.jit if module else nnx.jit)(run)(weights, prompts))


def scored(model):
    tokens = plain(model)
    assert fca.score(*model, PROMPTS, tokens).is_greedy.all()
    return tokens


WAYS = [plain, streamed, continued, with_a_prefix_cache, through_an_engine, scored]
WAYS += [pytest.param(way, marks=slow) for way in (with_a_draft, one_beam, under_jit)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("nnx", {}),
        pytest.param("nnx", SCANNED, marks=slow),
        pytest.param("linen", SCANNED, marks=slow),
    ],
    ids=["nnx", "nnx scanned", "linen scanned"],
)
def test_greedy_tokens(api, fields, way):
    model = (nnx_toy(**fields),) if api == "nnx" else toy(**fields)
    assert way(model) == [greedy(*toy(**fields), prompt, NEW) for prompt in PROMPTS]


def test_the_likeliest_tokens_are_reported():
    out = fca.generate(*toy(), PROMPTS, [3, 2], top_logprobs=4, pad_id=-1)
    for row, (prompt, tokens) in enumerate(zip(PROMPTS, rows(out), strict=True)):
        logprobs = jax.nn.log_softmax(uncached(*toy(), prompt + tokens)[len(prompt) - 1 : -1])
        best = np.argsort(-np.asarray(logprobs))[:, :4]
        assert out.top_tokens[row, : len(tokens)].tolist() == best.tolist()
        close(
            out.top_logprobs[row, : len(tokens)], np.take_along_axis(np.asarray(logprobs), best, 1)
        )
    assert (out.top_tokens[1, 2] == -1).all() and out.top_tokens.shape == (2, 3, 4)


def test_an_nnx_model_takes_no_variables():
    with pytest.raises(TypeError, match="holds its own weights"):
        fca.generate(nnx_toy(), toy()[1], PROMPTS, NEW)


@pytest.mark.parametrize("function", [fca.generate, fca.stream, fca.beam_search, fca.Engine.add])
def test_options_show_in_the_signature_and_the_help(function):
    assert inspect.signature(function).parameters["logit_bias"].default is None
    assert "logit_bias: Numbers to add" in function.__doc__


@slow
def test_seeded_samples_are_those_of_the_first_release():
    expected = json.loads((make_released.HERE / "released.json").read_text())
    assert dict(make_released.results()) == expected
