import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import close, feed, ids, noise


@pytest.mark.parametrize("x", [ids(2, 3), noise(2, 3, 5)], ids=["ids", "features"])
def test_positions_follow_each_row(x):
    layer = fca.Positions(decode=True, limit=5)
    _, cache = feed(layer, {}, fca.init_cache(layer, {}, x, max_length=9), x, np.array([3, 1]))
    positions, after = feed(layer, {}, cache, x, np.array([2, 3]))
    assert positions.tolist() == [[3, 4, 4], [1, 2, 3]]
    fca.check_cache(after)

    with pytest.raises(fca.CacheOverflowError, match="needs 6 positions"):
        layer.apply({"cache": cache}, x, mutable=["cache"])
    positions, after = feed(layer, {}, cache, x)
    assert positions.tolist() == [[5, 5, 5], [1, 2, 3]]
    with pytest.raises(fca.CacheOverflowError):
        fca.check_cache(after)


def test_positions_with_no_cache():
    assert fca.Positions().apply({}, ids(1, 3)).tolist() == [[0, 1, 2]]
    with pytest.raises(fca.CacheOverflowError):
        jax.jit(fca.Positions(limit=2).apply)({}, ids(1, 3))
    layer = fca.Positions(decode=True)
    _, state = layer.apply({}, ids(1, 3), mutable=["cache"])
    assert fca.cache_lengths(state["cache"]).tolist() == [3]


@pytest.mark.parametrize("dims", [None, 4])
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_rotary_is_a_complex_product(pairing, dims):
    x, positions, turned = noise(1, 3, 2, 8), np.array([[0, 1, 7]]), dims or 8
    pairs = (
        np.arange(turned).reshape(2, -1)
        if pairing == "halves"
        else np.arange(turned).reshape(-1, 2).T
    )
    angles = positions[..., None, None] / 2 * 100.0 ** (-np.arange(0, turned, 2) / turned)
    product = (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * np.exp(1j * angles)
    expected = x.copy()
    expected[..., pairs[0]], expected[..., pairs[1]] = product.real, product.imag
    rope = fca.Rotary(100, pairing=pairing, dims=dims, scaling=2.0)
    close(jax.jit(rope)(x, positions), expected)


def test_rotary_angles_are_float32_for_bfloat16_inputs():
    x, rope = noise(1, 1, 2, 16).astype(jnp.bfloat16), jax.jit(fca.Rotary())
    turned = rope(x, np.array([[4095]]))
    assert turned.dtype == jnp.bfloat16
    close(turned, rope(x.astype(np.float32), np.array([[4095]])), 2**-8)
