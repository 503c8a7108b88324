"""What a model hands to a layer is proved too: an `attention_fn`, a `bias`, and its fields."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids


def turned(x, positions=None):
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    return x * jnp.cos(positions)[..., None, None]


def rotating(query, key, value, mask=None):
    return nn.dot_product_attention(turned(query), turned(key), value, mask=mask)


def by_slot(query, key, value, mask=None):
    """ALiBi as BLOOM has it, which is right where a key's slot is its position."""
    bias = 0.3 * jnp.arange(key.shape[1])[None, None, None]
    return nn.dot_product_attention(query, key, value, bias, mask)


def with_a_mask_of_its_own(query, key, value, mask=None):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def causal_when_long(query, key, value, mask=None):
    """As for a flash kernel, which takes no mask."""
    if 4 < query.shape[1] < 200:
        return with_a_mask_of_its_own(query, key, value)
    return nn.dot_product_attention(query, key, value, mask=mask)


def after_an_encoder(layer, x, at):
    source = jnp.broadcast_to(jnp.eye(3, 8), (len(x), 3, 8))
    encoded = layer(causal=False)(source, mode="full", bias=slopes)
    return layer()(x) + layer(static_kv=True, causal=False)(x, encoded)


def reading_the_keys(layer, x, at):
    y = (own := layer())(x)
    cache = own.variables.get("cache", {})
    return y + sum(leaf.mean() for leaf in cache.values() if leaf.ndim == 4)


def with_no_mask(query, key, value, mask=None):
    return nn.dot_product_attention(query, key, value)


def through_a_sigmoid(query, key, value, mask=None):
    weights = nn.sigmoid(jnp.einsum("bqhd,bkhd->bhqk", query, key)) * mask
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


def told_the_positions(layer, x, at):
    def attend(query, key, value, mask=None):
        return nn.dot_product_attention(turned(query, at), turned(key), value, mask=mask)

    return layer(attention_fn=attend)(x)


def sharing(layer, x, at):
    y, kv = layer()(x, return_kv=True)
    return layer(attention_fn=by_slot)(y, shared_kv=kv)


def over_a_source(layer, x, at):
    source = jnp.broadcast_to(jnp.eye(3, 8), (len(x), 3, 8))
    return layer(attention_fn=rotating, static_kv=True, causal=False)(x, source)


def slopes(distances):
    return -jnp.array([[1.0], [0.5]]) * distances[None]


SOUND = {
    "a bias by slot": lambda layer, x, at: layer(attention_fn=by_slot)(x),
    "a sigmoid on a ring": lambda layer, x, at: layer(attention_fn=through_a_sigmoid, window=4)(x),
    "told the positions": told_the_positions,
    "shared keys": sharing,
    "an encoder with a bias": after_an_encoder,
    "a bias that hides": lambda layer, x, at: layer(scale=1 / jnp.sqrt(4.0))(
        x, bias=lambda d: jnp.where(d[None] > 5, -jnp.inf, slopes(d))
    ),
}
UNSOUND = {
    "rotation": lambda layer, x, at: layer(attention_fn=rotating)(x),
    "rotation over a source": over_a_source,
    "its own mask": lambda layer, x, at: layer(attention_fn=with_a_mask_of_its_own)(x),
    "its own mask in a prefill": lambda layer, x, at: layer(attention_fn=causal_when_long)(x),
    "a source that is the tokens": lambda layer, x, at: (
        layer()(x) + layer(static_kv=True, causal=False)(x, x[:, :1])
    ),
    "no mask": lambda layer, x, at: layer(attention_fn=with_no_mask)(x),
    "a bias by slot on a ring": lambda layer, x, at: layer(attention_fn=by_slot, window=4)(x),
    "a bias across distances": lambda layer, x, at: layer()(x, bias=lambda d: slopes(d) / d.max()),
    "a scale from the length": lambda layer, x, at: layer(scale=np.log(x.shape[1] + 1))(x),
    "a base from the length": lambda layer, x, at: layer(rope=fca.Rotary(99.0 * x.shape[1]))(x),
    "tokens in reverse": lambda layer, x, at: layer()(x[:, ::-1])[:, ::-1],
}


class Model(nn.Module):
    case: str
    decode: bool

    @nn.compact
    def __call__(self, tokens):
        def layer(causal=True, **fields):
            return fca.MultiHeadAttention(2, decode=self.decode, causal=causal, **fields)

        x, at = nn.Embed(VOCABULARY, 8)(tokens), fca.Positions(self.decode)(tokens)
        case = (SOUND | UNSOUND).get(self.case, reading_the_keys)
        return nn.Dense(VOCABULARY)(x + case(layer, x, at))


@pytest.mark.parametrize("case", UNSOUND)
def test_what_a_cache_would_break_is_refused_with_its_line(case):
    variables = jax.jit(Model(case, False).init)(jax.random.key(0), ids(1, 4))
    with pytest.raises(fca.ModelContractError, match=r"test_layers.py:\d+"):
        fca.generate(Model(case, True), variables, ids(1, 4), 2)


@pytest.mark.slow
@pytest.mark.parametrize("case", SOUND)
def test_the_rest_equals_the_uncached_pass(case):
    prompts = ids(2, 9)
    variables = jax.jit(Model(case, False).init)(jax.random.key(0), prompts)
    out = fca.generate(Model(case, True), variables, prompts, 4)
    logits = jax.jit(Model(case, False).apply)(variables, np.hstack([prompts, out.tokens]))
    close(out.logprobs, jax.nn.log_softmax(logits[:, 8:-1]).max(-1), 1e-4)


def test_an_attention_fn_is_proved_in_nnx_too():
    def model(function):
        def attend(query, key, value, mask=None, **options):
            return function(query, key, value, mask)

        rngs = nnx.Rngs(0)
        layer = fca.nnx.MultiHeadAttention(2, 8, decode=True, attention_fn=attend, rngs=rngs)
        return nnx.Sequential(nnx.Embed(VOCABULARY, 8, rngs=rngs), layer)

    assert fca.generate(model(by_slot), [[1, 2]], 1).lengths.tolist() == [1]
    with pytest.raises(fca.ModelContractError, match="index within the call"):
        fca.generate(model(rotating), [[1, 2]], 1)


def test_a_model_may_not_read_the_keys_in_its_cache():
    variables = jax.jit(Model("reads", False).init)(jax.random.key(0), ids(1, 4))
    with pytest.raises(fca.ModelContractError, match="what its cache holds"):
        fca.generate(Model("reads", True), variables, ids(1, 4), 2)
