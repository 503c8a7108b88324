"""Noise that a model draws for each token is new in every call, and other noise stays the same."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close

KEY, NEW = jax.random.key(1), 6


class Noisy(nn.Module):
    """Returns what `draw(module, shape, positions)` gives, beside its logits."""

    draw: Callable

    @nn.compact
    def __call__(self, tokens, positions=None):
        x = nn.Embed(VOCABULARY, 32)(tokens)
        x += fca.MultiHeadAttention(2, decode=True)(x)
        noise = jnp.broadcast_to(self.draw(self, x.shape, positions), x.shape)
        return nn.Dense(VOCABULARY)(x + noise), noise


def noise_of(draw, key=KEY, **options):
    variables = Noisy(lambda *_: 0.0).init(KEY, jnp.ones((1, 2), int))
    options |= {"has_aux": True, "model_kwargs": {"rngs": {"noise": key}}}
    return np.asarray(fca.generate(Noisy(draw), variables, [[1, 2]], NEW, **options).aux[0])


def for_each_token(module, shape, positions):
    return nn.Dropout(0.5, deterministic=False, rng_collection="noise")(jnp.ones(shape))


def for_each_row(module, shape, positions):
    return jax.random.normal(module.make_rng("noise"), (1, 1, shape[-1]))


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(1)], ids=["typed", "raw"])
def test_each_token_gets_noise_of_its_own(key):
    noise = noise_of(for_each_token, key)
    assert len(np.unique(noise, axis=0)) == NEW
    np.testing.assert_array_equal(noise, noise_of(for_each_token))
    assert (noise != noise_of(for_each_token, jax.random.key(2))).any()


@pytest.mark.parametrize("flat", [(-1, 32), (-1,)])
def test_noise_for_tokens_that_have_been_flattened(flat):
    def draw(module, shape, positions):
        return for_each_token(module, np.empty(shape).reshape(flat).shape, positions).reshape(shape)

    assert len(np.unique(noise_of(draw), axis=0)) == NEW


def test_a_table_of_noise_is_read_like_any_other_table():
    def table(module):
        return jax.random.normal(module.make_rng("noise"), (13 * 64, 32))

    assert len(np.unique(noise_of(lambda module, _, at: table(module)[at]), axis=0)) == NEW
    with pytest.raises(fca.ModelContractError, match="index within the call"):
        noise_of(lambda module, shape, _: table(module)[None, : shape[1]])


def test_noise_for_a_whole_sequence_stays_the_same():
    assert len(np.unique(noise_of(for_each_row), axis=0)) == 1


def test_noise_that_follows_the_positions_is_left_as_it_is():
    def at(position):
        return jax.random.normal(jax.random.fold_in(KEY, position), (32,))

    noise = noise_of(lambda module, shape, positions: jax.vmap(jax.vmap(at))(positions))
    close(noise, jax.vmap(at)(jnp.arange(1, 1 + NEW)))


@pytest.mark.parametrize(
    "draw",
    [
        lambda module, shape, positions: jax.random.normal(jax.random.key(0), shape),
        lambda *given: for_each_token(*given) + for_each_row(*given),
    ],
    ids=["a key in the code", "both kinds"],
)
def test_noise_that_cannot_be_renewed_is_refused(draw):
    with pytest.raises(fca.ModelContractError, match=r"random numbers.*test_noise\.py"):
        noise_of(draw)


def test_the_noise_of_a_rows_own_key_does_not_depend_on_other_rows():
    def method(model, tokens, keys):
        logits, _ = model(tokens)
        return logits, jax.vmap(lambda key: jax.random.normal(key, tokens.shape[1:]))(keys)

    model, keys = Noisy(lambda *_: 0.0), {"keys": jax.random.split(KEY)}
    variables = model.init(KEY, jnp.ones((1, 2), int))
    first, second = (
        fca.generate(
            model, variables, [[1, 2], other], NEW, has_aux=True, method=method, row_kwargs=keys
        ).aux[0]
        for other in ([3], [3, 4, 5])
    )
    assert first.tolist() == second.tolist() and len(np.unique(first)) == NEW


def test_an_nnx_models_own_stream():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.rngs = nnx.Embed(VOCABULARY, 8, rngs=rngs), rngs
            self.attention = fca.nnx.MultiHeadAttention(2, 8, decode=True, rngs=rngs)

        def __call__(self, tokens):
            x = self.attention(self.embed(tokens))
            noise = jax.random.normal(self.rngs(), x.shape)
            return self.embed.attend(x + noise), noise

    out = fca.generate(Model(nnx.Rngs(0)), [[1, 2]], NEW, has_aux=True)
    assert len(np.unique(out.aux[0], axis=0)) == NEW
