"""`generate` tells of a port that is wrong, once, and leaves a valid model alone."""

import warnings
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, compilations, ids, random_variables

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Port(nn.Module):
    slip: str = ""
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(VOCABULARY, 8, dtype=self.dtype)(tokens), None
        steps = jnp.arange(tokens.shape[1])
        match self.slip:
            case "arange":
                x += nn.Embed(32, 8, dtype=self.dtype)(steps[None])
            case "first row's positions":
                x += nn.Embed(32, 8)(fca.Positions(True)(tokens)[:1])
            case "flax layer":
                x += nn.MultiHeadAttention(2, name="left")(x, mask=nn.make_causal_mask(tokens))
            case "flax cross-attention":
                x += nn.MultiHeadAttention(2)(x, jnp.ones((len(x), 1, 8)))
            case "band":
                mask = (steps[:, None] - steps[None] < 8)[None, None]
            case "state":
                last = self.variable("shift", "last", jnp.zeros, (len(x), 1, 8))
                joined = jnp.concatenate([last.value, x], axis=1)
                if self.is_mutable_collection("shift") and not self.is_initializing():
                    last.value = x[:, -1:]
                x += joined[:, :-1]
            case "dropout":
                x = nn.Dropout(0.5, deterministic=False)(x)
        x += fca.MultiHeadAttention(2, decode=True, dtype=self.dtype)(x, mask=mask)
        return nn.Dense(VOCABULARY, dtype=self.dtype)(x)


def port(slip, **fields):
    """A model that no other test has shown to `generate`."""
    model = type("Port", (Port,), {})(slip, **fields)
    variables = random_variables(model, ids(2, 2))
    return model, variables | ({"shift": {"last": jnp.zeros((2, 1, 8))}} if slip == "state" else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "dtype", "cause"),
    [
        ("arange", jnp.float32, r"jnp\.arange\(time\)"),
        ("arange", jnp.bfloat16, r"jnp\.arange\(time\)"),
        ("band", jnp.float32, "mask of the model's own.*`window`"),
        ("first row's positions", jnp.float32, "one row's position"),
    ],
)
def test_a_slip_is_named_once_with_no_further_compilation(slip, dtype, cause):
    pair = port(slip, dtype=dtype)
    unchecked = fca.generate(*pair, [[1], [2]], 1, check_model=False)
    with compilations() as names, pytest.warns(UserWarning, match=cause) as caught:
        checked = fca.generate(*pair, [[1], [2]], 1)
    assert names == [] and [warning.filename for warning in caught] == [__file__]
    close(checked.logprobs, unchecked.logprobs, 0)
    fca.generate(*pair, [[1], [2]], 1)


def test_streams_and_beams_check_too():
    with pytest.warns(UserWarning, match="arange"):
        next(fca.stream(*port("arange"), [[1], [2]], 1))
    with pytest.raises(fca.ModelContractError, match="Flax's own"):
        fca.beam_search(*port("flax layer"), [[1], [2]], 1)


def test_a_layer_of_flaxs_is_an_error_at_every_call_and_under_jit():
    model, variables = port("flax layer")

    def run(variables):
        return fca.generate(model, variables, [[1]], 1)

    for function in (jax.jit(run), run):
        with pytest.raises(fca.ModelContractError, match=r"'left'\) is Flax's own"):
            function(variables)


@pytest.mark.slow
def test_state_in_another_collection_is_an_error_whose_advice_works():
    model, variables = port("state")
    with pytest.warns(UserWarning, match="shift/last"):
        jax.eval_shape(lambda v: fca.generate(model, v, [[1], [2]], 1), variables)
    for _ in range(2):
        with pytest.raises(fca.ModelContractError, match=r"mutable=\['cache', 'shift'\]"):
            fca.generate(model, variables, [[1], [2]], 1)

    tokens = ids(2, 2)
    step = jax.jit(lambda state, x: model.apply(variables | state, x, mutable=["cache", "shift"]))
    empty = {"cache": fca.init_cache(model, variables, tokens, max_length=2)}
    _, state = step(empty, tokens[:, :1])
    close(step(state, tokens[:, 1:])[0], step(empty, tokens)[0][:, 1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "cause"), [("band", "mask of the model's own"), ("flax layer", "is Flax's own")]
)
def test_the_consistency_check_names_it_from_four_tokens(slip, cause):
    with pytest.raises(AssertionError, match=cause):
        fca.testing.assert_cache_consistent(*port(slip), ids(2, 4))


class Layer(nn.Module):
    dtype: Any
    cache_dtype: Any
    window: int | None

    @nn.compact
    def __call__(self, x, _):
        options = {"dtype": self.dtype, "cache_dtype": self.cache_dtype, "window": self.window}
        attention = fca.MultiHeadAttention(2, decode=True, rope=fca.Rotary(), **options)
        return x + attention(nn.RMSNorm(dtype=self.dtype)(x)), None


class Deep(nn.Module):
    layers: int
    fields: tuple

    @nn.compact
    def __call__(self, tokens):
        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        x = nn.Embed(VOCABULARY, 16, dtype=self.fields[0])(tokens)
        x, _ = nn.scan(Layer, length=self.layers, **axes)(*self.fields)(x, None)
        return nn.Dense(VOCABULARY, dtype=self.fields[0])(x)


@pytest.mark.parametrize(
    "fields",
    [
        (48, jnp.bfloat16, None, 5),
        (2, jnp.bfloat16, "int8", None),
        (48, jnp.float32, "int8", 5),
    ],
)
@pytest.mark.slow
def test_a_valid_model_is_not_accused(fields):
    model = Deep(fields[0], fields[1:])
    with jax.default_matmul_precision("default"), warnings.catch_warnings(record=True) as caught:
        out = fca.generate(model, random_variables(model, ids(1, 2)), [[1], [2]], 1)
    assert not caught and out.lengths.tolist() == [1, 1]


@pytest.mark.parametrize("slip", ["flax cross-attention", "dropout"])
def test_nor_is_one_that_only_looks_suspicious(slip):
    options = {"model_kwargs": {"rngs": {"dropout": jax.random.key(0)}}}
    assert fca.generate(*port(slip), [[1], [2]], 1, **options).lengths.tolist() == [1, 1]


class Counting(nn.Module):
    """Keeps its position as Flax's lm1b example does, or counts every token."""

    in_step: bool
    remat: bool

    @nn.compact
    def __call__(self, x):
        counts = self.has_variable("cache", "cache_index")
        index = self.variable("cache", "cache_index", lambda: jnp.array(0, jnp.uint32))
        if counts:
            index.value += x.shape[1] if self.in_step else 1
        layer = nn.remat(fca.SelfAttention) if self.remat else fca.SelfAttention
        return layer(1, decode=True)(x)


@pytest.mark.parametrize("how", ["eager", "jit", "remat"])
@pytest.mark.parametrize("in_step", [False, True])
def test_a_models_own_counter_must_count_every_token(in_step, how):
    model, x = Counting(in_step, how == "remat"), jnp.ones((1, 4, 2))
    variables = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 8, 2)))

    def apply(variables):
        return model.apply(variables, x, mutable=["cache"])[1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            variables |= (jax.jit(apply) if how == "jit" else apply)(variables)
    assert any("own counter 'cache_index'" in str(w.message) for w in caught) != in_step
