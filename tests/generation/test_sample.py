"""`sample`, against `generate` and against the distribution that its options define."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import compilations, constant, noise

KEY = jax.random.key(3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7},
        {"top_k": 3},
        {"top_p": 0.6, "temperature": [2.0, 0.0] * 8},
        {"min_p": 0.2},
    ],
    ids=str,
)
def test_a_key_gives_the_first_token_of_generate(options):
    logits = noise(11)
    expected = fca.generate(*constant(logits), [[0]] * 16, 1, key=KEY, **options).tokens[:, 0]
    assert fca.sample(np.tile(logits, (16, 1)), key=KEY, **options).tolist() == expected.tolist()


def test_codebooks_are_drawn_apart_from_the_filtered_distribution():
    logits = np.broadcast_to(np.log(np.float32([0.5, 0.3, 0.15, 0.05])), (2000, 2, 4))
    tokens = np.asarray(fca.sample(logits, key=KEY, top_k=2))
    pairs = np.bincount(4 * tokens[:, 0] + tokens[:, 1], minlength=16).reshape(4, 4) / 2000
    np.testing.assert_allclose(pairs, np.outer(*[[0.625, 0.375, 0, 0]] * 2), atol=0.04)


def test_options_may_be_traced_and_rows_mapped():
    logits, keys = noise(5, 9), jax.random.split(KEY, 5)
    draw = jax.jit(jax.vmap(lambda x, key: fca.sample(x, key=key, temperature=x[0] ** 2)))
    expected = [
        fca.sample(x, key=k, temperature=x[0] ** 2) for x, k in zip(logits, keys, strict=True)
    ]
    assert draw(logits, keys).tolist() == [int(token) for token in expected]


def test_another_value_compiles_nothing():
    logits = jnp.asarray(noise(2, 9), jnp.bfloat16)
    fca.sample(logits, key=KEY, temperature=0.5, top_p=0.9)
    with compilations() as names:
        fca.sample(logits, key=KEY, temperature=0.6, top_p=0.8)
    assert not names


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("options", [{}, {"key": KEY, "top_k": 1}])
def test_logits_that_give_no_token(row, options):
    logits = np.float32([[-np.inf, 1], row])
    with pytest.raises(FloatingPointError, match=r"rows \[1\]"):
        fca.sample(logits, **options)
    assert jax.jit(lambda x: fca.sample(x, **options))(logits).tolist() == [1, -1]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="needs a `key`"):
        fca.sample(noise(2, 3), temperature=1.0)
    with pytest.raises(ValueError, match="`top_p` must be between"):
        fca.sample(noise(2, 3), key=KEY, top_p=90)
    for logits in (np.ones((2, 3), int), (noise(2, 3), noise(2)), {"logits": noise(2, 3)}):
        with pytest.raises(TypeError, match="one array of floats"):
            fca.sample(logits)
