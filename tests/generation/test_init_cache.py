"""`init_cache` refuses a model that is certainly wrong, and accuses none that may be sound."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, noise, random_variables

TOKENS = ids(2, 7)


def attend(x, decode=True, **arguments):
    return x + fca.SelfAttention(2, decode=decode, causal=True)(x, **arguments)


def embedded(tokens, positions):
    return nn.Embed(VOCABULARY, 8)(tokens) + nn.Embed(32, 8)(positions)


def steps(tokens):
    return jnp.arange(tokens.shape[1])[None]


class Slip(nn.Module):
    slip: str

    @nn.compact
    def __call__(self, tokens, targets=None, attention_mask=None, rate=0.1, train=False):
        positions = fca.Positions(self.slip != "positions at the default")(tokens)
        x = embedded(tokens, steps(tokens) if self.slip == "arange" else positions)
        if self.slip == "a layer at the default":
            x = attend(x, decode=False)
        if self.slip == "convolution":
            x = nn.Conv(8, (3,), padding="CAUSAL")(x)
        band = nn.make_attention_mask(steps(tokens), steps(tokens), lambda q, k: q - k < 20)
        layer = fca.SelfAttention(2, decode=True)
        x = layer(x, mask=band if self.slip == "band" else None)
        return layer(x) if self.slip == "twice" else x


@pytest.mark.parametrize("time", [1, 7])
@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ("arange", r"index within the call.*test_init_cache.py"),
        ("positions at the default", "Positions .* keeps no cache"),
        ("a layer at the default", "SelfAttention .* keeps no cache"),
        ("convolution", "mixes or moves tokens"),
        ("band", "use the layer's `window`"),
        ("twice", r'nn.scan\(variable_broadcast="params"\)'),
    ],
)
def test_a_certain_mistake_is_refused(slip, words, time):
    model, tokens = Slip(slip), TOKENS[:, :time]
    variables = random_variables(model, TOKENS)
    with pytest.raises(fca.ModelContractError, match=f"(?s){words}.*check_model=False"):
        fca.init_cache(model, variables, tokens, max_length=32)
    cache = fca.init_cache(model, variables, tokens, max_length=32, check_model=False)
    assert fca.cache_lengths(cache).tolist() == [0, 0]


def fed_in_parts(model, variables, state, arguments=lambda done: (), mutable=("cache",)):
    outputs = []
    for first, last in ((0, 4), (4, 5), (5, 7)):
        tokens = TOKENS[:, first:last]
        y, state = model.apply(variables | state, tokens, *arguments(first), mutable=mutable)
        outputs.append(y)
    return np.concatenate(outputs, 1)


class WithOffset(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, tokens, offset=0):
        return attend(embedded(tokens, steps(tokens) + jnp.reshape(offset, (-1, 1))), self.decode)


@pytest.mark.parametrize("example", [(), (0,), (np.zeros(2, int),)], ids=str)
def test_an_offset_that_is_an_argument(example):
    variables = random_variables(WithOffset(), TOKENS)
    cache = fca.init_cache(WithOffset(), variables, TOKENS, *example, max_length=8)
    actual = fed_in_parts(WithOffset(), variables, {"cache": cache}, lambda done: (done,))
    close(actual, WithOffset(False).apply(variables, TOKENS))


class WithState(nn.Module):
    """A counter and a convolution of its own. The convolution starts from ones."""

    decode: bool = True
    collection: str = "cache"

    @nn.compact
    def __call__(self, tokens):
        done, past = 0, jnp.ones((len(tokens), 2, 8))
        if self.decode:
            counter = self.variable(self.collection, "position", jnp.zeros, (), int)
            history = self.variable(self.collection, "history", lambda: past)
            done, past = counter.value, history.value
            counter.value += tokens.shape[1]
        x = jnp.concatenate([past, embedded(tokens, done + steps(tokens))], 1)
        if self.decode:
            history.value = x[:, -2:]
        return attend(nn.Conv(8, (3,), padding="VALID")(x), self.decode)


@pytest.mark.parametrize("collection", ["cache", "state"])
def test_state_of_the_models_own(collection):
    model = WithState(collection=collection)
    variables = random_variables(model, TOKENS)
    cache = fca.init_cache(model, variables, TOKENS, max_length=8)
    actual = fed_in_parts(model, variables, {"cache": cache}, mutable=["cache", collection])
    close(actual, WithState(False).apply(variables, TOKENS))


def test_an_nnx_counter_of_the_models_own():
    class Counting(nnx.Module):
        def __init__(self, decode):
            self.done = nnx.Variable(jnp.int32(0))
            self.attention = fca.nnx.CachedAttention(decode=decode, causal=True)

        def __call__(self, x):
            x = x + jnp.sin(self.done[...] + steps(x))[..., None, None]
            self.done[...] += x.shape[1]
            return self.attention(x, x, x)

    model, x = Counting(True), noise(1, 5, 2, 4)
    nnx.update(model, fca.init_cache(model, x, max_length=8))
    close(jnp.hstack([model(x[:, :3]), model(x[:, 3:])]), Counting(False)(x))


class Translator(nn.Module):
    """Its encoder has positions and attention with no cache, and names no mode."""

    decode: bool = True
    counts: bool = True

    @nn.compact
    def __call__(self, source, tokens):
        encoded = fca.SelfAttention(2)(embedded(source, fca.Positions()(source)))
        positions = fca.Positions(self.decode)(tokens) if self.counts else steps(tokens)
        x = attend(embedded(tokens, positions), self.decode)
        return x + fca.MultiHeadAttention(2, decode=self.decode, static_kv=True)(x, encoded)


@pytest.mark.parametrize(("length", "time"), [(7, 7), (5, 7), (1, 1), (5, 1)])
def test_an_encoder_decoder(length, time):
    source = ids(2, length, seed=1)
    variables = random_variables(Translator(), source, TOKENS)
    state = {
        "cache": fca.init_cache(Translator(), variables, source, TOKENS[:, :time], max_length=8)
    }
    first, state = Translator().apply(variables | state, source, TOKENS[:, :4], mutable=["cache"])
    rest, _ = Translator().apply(variables | state, source, TOKENS[:, 4:], mutable=["cache"])
    close(jnp.hstack([first, rest]), Translator(False).apply(variables, source, TOKENS))


def test_a_source_is_no_excuse_for_positions_that_start_again():
    model, source = Translator(counts=False), ids(2, 7, seed=1)
    with pytest.raises(fca.ModelContractError, match="index within the call"):
        fca.init_cache(model, random_variables(model, source, TOKENS), source, TOKENS, max_length=8)


def test_the_remedy_for_a_layer_that_is_called_twice_works():
    class Block(nn.Module):
        decode: bool

        @nn.compact
        def __call__(self, x, _):
            return attend(x, self.decode), None

    class Looped(nn.Module):
        decode: bool

        @nn.compact
        def __call__(self, tokens):
            rules = {"variable_broadcast": "params", "split_rngs": {"params": False}}
            loop = nn.scan(Block, variable_axes={"cache": 0}, length=3, **rules)
            return loop(self.decode)(nn.Embed(VOCABULARY, 8)(tokens), None)[0]

    variables = random_variables(Looped(False), TOKENS)
    cache = fca.init_cache(Looped(True), variables, TOKENS, max_length=8)
    actual = fed_in_parts(Looped(True), variables, {"cache": cache})
    close(actual, Looped(False).apply(variables, TOKENS), 1e-4)


def test_a_model_is_proved_once():
    traces = []

    def counted(module, tokens):
        traces.append(None)
        return module(tokens)

    model = Slip("none")
    variables = random_variables(model, TOKENS)
    for _ in range(2):
        before = len(traces)
        jax.block_until_ready(
            fca.init_cache(model, variables, TOKENS, max_length=8, method=counted)
        )
    assert before > 1 and len(traces) == before + 1
