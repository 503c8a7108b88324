"""A model gives what one uncached pass does, or is refused. No sound one is refused."""

import concurrent.futures
import inspect
import multiprocessing

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.proof import pieces
from tests.toys import VOCABULARY, close, compilations, ids, random_variables, toy

PROMPTS = ids(2, 5)


def generated(names, width, api, jit, run=True):
    weights = pieces.weights_for(names, width)
    if api == "linen":
        model, transform = (pieces.Linen(names), {"params": {"all": weights}}), jax.jit
    else:
        model, transform = (pieces.NNX(names, weights),), nnx.jit

    def function(last):
        return fca.generate(*model[:-1], last, PROMPTS, 4)

    if not run:
        return jax.eval_shape(function, model[-1])
    return (transform(function) if jit else function)(model[-1])


def verdict(*model):
    try:
        generated(*model, run=False)
    except fca.ModelContractError as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def another_process():
    """Python hashes strings in another way there."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONHASHSEED", "random")
            assert pool.submit(hash, "positions").result() != hash("positions")
        yield pool


@pytest.mark.parametrize("name", pieces.UNSOUND)
def test_an_unsound_piece_is_refused_at_every_call_with_its_line(name):
    for jit in (False, False, True):
        with pytest.raises(fca.ModelContractError, match=r"tests/proof/pieces.py:\d+") as raised:
            generated(("mlp", name), 8, "linen", jit)
    if name == "arange":
        line = inspect.getsourcelines(pieces.steps)[1] + 1
        assert f"pieces.py:{line}" in str(raised.value) and "`Positions`" in str(raised.value)


@pytest.mark.parametrize("width", [16, 48])
def test_no_sound_piece_is_refused_though_its_width_is_the_length_of_a_trace(width):
    assert generated(tuple(pieces.SOUND), width, "linen", True, run=False).tokens.shape == (2, 4)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    sound=st.lists(st.sampled_from(list(pieces.SOUND)), min_size=1, max_size=3),
    unsound=st.none() | st.sampled_from(list(pieces.UNSOUND)),
    place=st.integers(0, 3),
    width=st.sampled_from([4, 8, 13, 16]),
    api=st.sampled_from(["linen", "nnx"]),
    jit=st.booleans(),
)
def test_a_model_equals_its_uncached_pass_or_is_refused(
    another_process, sound, unsound, place, width, api, jit
):
    names = (*sound[:place], *filter(None, [unsound]), *sound[place:])
    elsewhere = another_process.submit(verdict, names, width, api, True)
    assert verdict(names, width, api, True) == elsewhere.result()
    if unsound:
        with pytest.raises(fca.ModelContractError):
            generated(names, width, api, jit)
        return
    out = generated(names, width, api, jit)
    variables = {"params": {"all": pieces.weights_for(names, width)}}
    logits = jax.jit(pieces.Linen(names, False).apply)(variables, np.hstack([PROMPTS, out.tokens]))
    logprobs = jax.nn.log_softmax(logits[:, 4:-1])
    close(out.logprobs, np.take_along_axis(logprobs, out.tokens[..., None], -1)[..., 0], 1e-3)
    close(out.logprobs, logprobs.max(-1), 1e-3)


def test_experts_may_close_over_a_weight_that_the_caller_traces():
    def model(w):
        layers = nn.Embed(VOCABULARY, 8), fca.SelfAttention(2, decode=True), nn.Dense(VOCABULARY)
        return nn.Sequential([layers[0], lambda x: pieces.experts(x, w), *layers[1:]])

    w = pieces.weights_for(["mlp"], 8)["pieces"][0]
    variables = model(w).init(jax.random.key(0), PROMPTS)

    def logprobs(w):
        return fca.generate(model(w), variables, PROMPTS, 3).logprobs

    close(jax.jit(logprobs)(w), logprobs(w))


def test_a_loop_that_made_up_weights_never_end_does_not_hang_the_proof():
    class Looping(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            rates = self.param("rates", nn.initializers.ones, (1, 1, 8))
            x = pieces.experts(nn.Embed(VOCABULARY, 8)(tokens), jnp.eye(8))
            _, done = jax.lax.while_loop(
                lambda state: state[0].min() < 2,
                lambda state: (state[0] + rates, state[0]),
                (0 * rates, 0 * rates),
            )
            x = fca.SelfAttention(2, decode=True)(x + jnp.tanh(done))
            return nn.Dense(VOCABULARY)(x)

    variables = Looping().init(jax.random.key(0), PROMPTS)
    checked, unchecked = (
        fca.generate(Looping(), variables, PROMPTS, 2, check_model=x).logprobs
        for x in (True, False)
    )
    close(checked, unchecked)


class Port(nn.Module):
    slip: str = ""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 8)(tokens)
        match self.slip:
            case "arange":
                x += nn.Embed(32, 8)(jnp.arange(tokens.shape[1])[None])
            case "flax layer":
                x += nn.MultiHeadAttention(2, name="left")(x, mask=nn.make_causal_mask(tokens))
            case "flax cross-attention":
                x += nn.MultiHeadAttention(2)(x, jnp.ones((len(x), 1, 8)))
            case "state":
                last = self.variable("shift", "last", jnp.zeros, (len(x), 1, 8))
                joined = jnp.concatenate([last.value, x], axis=1)
                if self.is_mutable_collection("shift") and not self.is_initializing():
                    last.value = x[:, -1:]
                x += joined[:, :-1]
            case "dropout":
                x = nn.Dropout(0.5, deterministic=False)(x)
        x += fca.MultiHeadAttention(2, decode=True)(x)
        logits = nn.Dense(VOCABULARY)(x)
        return (logits, x.cumsum(1)) if self.slip == "in aux" else logits


def port(slip):
    variables = random_variables(Port(slip), ids(2, 2))
    state = {"shift": {"last": jnp.zeros((2, 1, 8))}} if slip == "state" else {}
    return Port(slip), variables | state


@pytest.mark.parametrize(
    "call",
    [
        lambda *pair: fca.stream(*pair, [[1]], 1),
        lambda *pair: fca.beam_search(*pair, [[1]], 1),
        lambda *pair: fca.score(*pair, [[1]], [[2]]),
        lambda *pair: fca.generate(*pair, [[1], [2]], 1, max_rows=1),
        lambda *pair: fca.Engine(*pair, max_rows=1, max_length=8).add([1], 1),
        lambda *pair: fca.generate(*toy(), [[1]], 2, draft=fca.Draft(*pair)),
    ],
)
def test_every_way_in_refuses_before_anything_compiles(call):
    pair, _ = port("arange"), toy()
    with compilations() as names, pytest.raises(fca.ModelContractError, match="index within"):
        call(*pair)
    assert names == []


def test_check_model_false_is_the_way_out():
    assert fca.generate(*port("arange"), [[1]], 1, check_model=False).lengths.tolist() == [1]


def test_aux_is_held_to_the_contract():
    with pytest.raises(fca.ModelContractError, match="mixes or moves"):
        fca.generate(*port("in aux"), [[1]], 1, has_aux=True)


def test_a_layer_of_flaxs_is_named():
    with pytest.raises(fca.ModelContractError, match=r"'left'\) is Flax's own"):
        fca.generate(*port("flax layer"), [[1]], 1)
    with pytest.raises(AssertionError, match="is Flax's own"):
        fca.testing.assert_cache_consistent(*port("flax layer"), ids(2, 4))


@pytest.mark.slow
def test_state_in_another_collection_is_an_error_whose_advice_works():
    model, variables = port("state")
    with pytest.raises(fca.ModelContractError, match=r"mutable=\['cache', 'shift'\]"):
        fca.generate(model, variables, [[1], [2]], 1)

    tokens = ids(2, 2)
    step = jax.jit(lambda state, x: model.apply(variables | state, x, mutable=["cache", "shift"]))
    empty = {"cache": fca.init_cache(model, variables, tokens, max_length=2)}
    _, state = step(empty, tokens[:, :1])
    close(step(state, tokens[:, 1:])[0], step(empty, tokens)[0][:, 1:])


@pytest.mark.parametrize("slip", ["flax cross-attention", "dropout"])
def test_a_model_that_only_looks_suspicious_is_not_accused(slip):
    options = {"model_kwargs": {"rngs": {"dropout": jax.random.key(0)}}}
    assert fca.generate(*port(slip), [[1], [2]], 1, **options).lengths.tolist() == [1, 1]


def test_a_first_call_traces_the_model_four_times_and_a_second_not_at_all():
    lengths = []

    class Counted(Port):
        def __call__(self, tokens):
            lengths.append(tokens.shape[1])
            return super().__call__(tokens)

    for prompts in ([[1]], [[2, 3]]):
        fca.generate(Counted(), port("")[1], prompts, 2)
    assert sorted(lengths) == [1, 1, 8, 256]  # the trial pass, the step, the prefill, the reference


class Counting(nn.Module):
    """Keeps its position as Flax's lm1b example does, or counts every token."""

    step: str
    after: bool
    remat: bool

    @nn.compact
    def __call__(self, x):
        counts = self.has_variable("cache", "cache_index")
        index = self.variable("cache", "cache_index", lambda: jnp.array(0, jnp.uint32))
        step = counts * (x.shape[1] if self.step == "time" else 1)
        index.value += 0 if self.after else step
        layer = nn.remat(fca.SelfAttention) if self.remat else fca.SelfAttention
        y = layer(1, decode=True)(x)
        index.value += step if self.after else 0
        return y


@pytest.mark.parametrize("how", ["eager", "jit", "remat"])
@pytest.mark.parametrize(("step", "after"), [("one", False), ("one", True), ("time", False)])
def test_a_models_own_counter_must_count_every_token(step, after, how):
    model, x = Counting(step, after, how == "remat"), jnp.ones((1, 5, 2))
    variables = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 16, 2)))

    def apply(variables, x):
        return model.apply(variables, x, mutable=["cache"])[1]

    apply = jax.jit(apply) if how == "jit" else apply
    for _ in range(2):
        variables |= apply(variables, x[:, :1])
        if step == "time":
            variables |= apply(variables, x)
        else:
            with pytest.raises(fca.ModelContractError, match="own counter 'cache_index'"):
                apply(variables, x)
    assert variables["cache"]["cache_index"] == (12 if step == "time" else 2)
