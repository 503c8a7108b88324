"""What the cache does with numbers that are not finite, or that its type cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import close, noise


def attend(layer, cache, query, key, value, lengths=None):
    def apply(cache, *arrays):
        return layer.apply({"cache": cache}, *arrays, lengths=lengths, mutable=["cache"])

    cache = cache or fca.init_cache(layer, {}, query, key, value, max_length=8)
    output, state = jax.jit(apply)(cache, query, key, value)
    return np.asarray(output), state["cache"]


@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize(
    ("dtype", "number"), [("float16", 7e4), ("float8_e4m3fn", 500), ("float8_e5m2", -7e4)]
)
def test_a_number_too_large_for_the_cache_is_a_fault_of_its_row(dtype, number, part):
    layer = fca.CachedAttention(decode=True, cache_dtype=jnp.dtype(dtype))
    arrays = np.ones((3, 3, 2, 1, 4), np.float32)
    arrays[0] = -1
    arrays[part, 1:, 1, 0, 0] = number  # in the last row, that token is padding
    output, cache = attend(layer, None, *arrays, lengths=np.array([2, 2, 1]))
    assert np.isnan(output[1]).all()
    close(output[[0, 2], 0], np.ones((2, 1, 4)))
    with pytest.raises(fca.CacheError, match=f"Row 1 had a key or value too large for a {dtype}"):
        fca.check_cache(cache)
    fca.check_cache(fca.reset(cache, np.array([False, True, False])))


@pytest.mark.parametrize("cache_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(("part", "number"), [(1, np.inf), (2, np.inf), (2, np.nan)])
def test_a_token_that_is_not_finite_gives_nan_until_it_is_rewound(cache_dtype, part, number):
    layer = fca.CachedAttention(decode=True, cache_dtype=cache_dtype)
    clean = noise(3, 1, 3, 2, 16)
    clean[0] = -np.abs(clean[0])  # so that an infinite key would be a weight of zero
    spoilt = clean.copy()
    spoilt[part, 0, 2, :, 0] = number
    output, cache = attend(layer, None, *spoilt)
    assert np.isnan(output[0, 2]).all()
    assert np.isfinite(np.asarray(cache["cached_value"], np.float32)).all()
    again, _ = attend(layer, fca.rewind(cache, 2), *clean[:, :, 1:2])
    close(again, attend(layer, None, *clean)[0][:, 1:2])


def test_devices_that_share_a_row_agree_on_its_fault():
    layer, x = fca.CachedAttention(True, 4, cache_dtype="float16"), jnp.ones((1, 1, 1, 4))
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "heads"), jax.P()

    @jax.shard_map(mesh=mesh, in_specs=jax.P(None, None, "heads"), out_specs=whole)
    def fault(x):
        return layer.apply({}, x, 1e5 * x, x, mutable=["cache"])[1]["cache"]["cache_fault"]

    assert jax.jit(fault)(x).tolist() != [0]


@pytest.mark.slow
def test_a_file_with_values_that_are_not_finite_is_migrated(tmp_path):
    layer, x = fca.CachedAttention(decode=True), noise(3, 1, 3, 2, 4)
    expected, cache = attend(layer, None, *x)
    old = cache | {"cached_value": cache["cached_value"].at[0, 2:, 1, 0].set(jnp.nan)}
    fca.save_cache(tmp_path / "old", old)
    loaded = fca.load_cache(tmp_path / "old")
    assert np.isfinite(loaded["cached_value"]).all()
    output, _ = attend(layer, loaded, *x[:, :, :1])
    assert np.isnan(output[0, 0, 1]).all()
    close(attend(layer, fca.rewind(loaded, 2), *x[:, :, 1:2])[0], expected[:, 1:2])
