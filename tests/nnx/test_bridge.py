"""Our layers on the other side of `nnx.bridge`, and encoders that look like decoders."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, noise

PROMPTS = ids(2, 3)


def assert_is_greedy(out, uncached):
    logits = uncached(np.hstack([PROMPTS, out.tokens]))[:, 2:-1]
    close(out.logprobs, jax.nn.log_softmax(logits).max(-1), 1e-4)


def test_a_linen_layer_inside_an_nnx_model():
    class Outer(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(VOCABULARY, 8, rngs=rngs)
            layer = fca.MultiHeadAttention(2, decode=True, causal=True, rope=fca.Rotary())
            self.attention = nnx.bridge.ToNNX(layer, rngs=rngs).lazy_init(noise(2, 3, 8))

        def __call__(self, tokens, mode=None):
            x = self.embed(tokens)
            return self.embed.attend(x + 3 * self.attention(x, mode=mode))

    model = Outer(nnx.Rngs(0))
    assert_is_greedy(fca.generate(model, PROMPTS, 5), lambda text: model(text, "full"))


@pytest.mark.filterwarnings("error")
def test_an_nnx_layer_inside_a_linen_model():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, tokens, mode=None):
            fields = {"decode": True, "causal": True, "max_length": 16, "rope": fca.Rotary()}
            layer = nnx.bridge.to_linen(fca.nnx.MultiHeadAttention, 2, 8, keep_rngs=False, **fields)
            x = nn.Embed(VOCABULARY, 8)(tokens)
            return nn.Dense(VOCABULARY)(x + 3 * layer(x, mode=mode))

    variables = Outer().init(jax.random.key(0), PROMPTS, "full")
    out = fca.generate(
        Outer(), variables, PROMPTS, 5, model_kwargs={"rngs": {"params": jax.random.key(0)}}
    )
    assert_is_greedy(
        out, lambda text: Outer().apply(variables, text, "full", rngs={"params": jax.random.key(0)})
    )


class Bridged(nn.Module):
    decode: bool = True
    makes_its_cache: bool = False

    @nn.compact
    def __call__(self, tokens):
        def build(rngs):
            fields = {"decode": self.decode, "causal": True, "max_length": 16, "rngs": rngs}
            layer = fca.nnx.MultiHeadAttention(2, 8, **fields)
            if self.makes_its_cache:
                layer.init_cache((2, 16, 8))
            return layer

        x = nn.Embed(VOCABULARY, 8)(tokens)
        return nn.Dense(VOCABULARY)(x + 3 * nnx.bridge.to_linen(build, name="layer")(x))


@pytest.mark.filterwarnings("ignore:Found unknown module paths")
@pytest.mark.parametrize("makes_its_cache", [False, True])
def test_steps_and_generation_with_an_nnx_layer_inside_linen(makes_its_cache):
    model, plain = Bridged(makes_its_cache=makes_its_cache), Bridged(decode=False)
    variables, state = {"params": plain.init(jax.random.key(0), PROMPTS)["params"]}, {}
    expected = plain.apply(variables, PROMPTS)
    step = jax.jit(lambda state, x: model.apply(variables | state, x, mutable=["cache"]))
    for column in range(3):
        logits, state = step(state, PROMPTS[:, column, None])
        close(logits[:, 0], expected[:, column], 1e-4)
    out = fca.generate(model, variables, PROMPTS, 4)
    assert_is_greedy(out, lambda text: plain.apply(variables, text))


class Translator(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, 8, rngs=rngs)
        self.encoder, self.cross = (
            fca.nnx.MultiHeadAttention(2, 8, decode=True, rngs=rngs) for _ in range(2)
        )
        self.decoder = fca.nnx.MultiHeadAttention(2, 8, decode=True, causal=True, rngs=rngs)

    def __call__(self, tokens, source):
        x = self.embed(tokens)
        return self.embed.attend(x + self.cross(x + self.decoder(x), self.encoder(source)))


@pytest.mark.parametrize("length", [1, 3])
def test_an_encoder_gets_no_cache_though_its_source_is_as_long_as_the_tokens(length):
    model, source = Translator(nnx.Rngs(0)), noise(2, length, 8)
    assert list(fca.init_cache(model, PROMPTS, source=source, max_length=8)) == ["decoder"]
    out = fca.generate(model, PROMPTS, 4, row_kwargs={"source": source})
    assert_is_greedy(out, lambda text: nnx.view(model, decode=False)(text, source))
