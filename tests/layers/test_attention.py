"""Modes, allocation, overflow, storage and errors."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import close, feed, ids, noise, toy


class Core(nn.Module):
    """`CachedAttention` with one input for all three."""

    max_length: int | None = None
    cache_dtype: object = None
    backend: str = "auto"

    @nn.compact
    def __call__(self, x, **kwargs):
        fields = {name: getattr(self, name) for name in ("max_length", "cache_dtype", "backend")}
        return fca.CachedAttention(decode=True, name="core", **fields)(x, x, x, **kwargs)


X = noise(2, 8, 2, 4)
EXPECTED = nn.dot_product_attention(X, X, X, mask=np.tril(np.ones((1, 1, 8, 8), bool)))


def holding(tokens, capacity, layer=None):
    layer = layer or Core()
    return feed(layer, {}, fca.init_cache(layer, {}, X, max_length=capacity), X, np.array(tokens))[
        1
    ]


def test_overflow_raises_with_concrete_values():
    with pytest.raises(fca.CacheOverflowError, match="Row 0 needs a capacity of 5") as raised:
        Core().apply({"cache": holding([3, 1], 4)}, X[:, :2], mutable=["cache"])
    assert raised.value.needed == 5


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_traced_overflow_fails_one_row_until_it_is_reset(backend):
    layer = Core(backend=backend)
    before = holding([3, 1], 4, layer)
    output, cache = feed(layer, {}, before, np.stack([X[0, 3:5], X[1, 1:3]]))
    assert np.isnan(output[0]).all()
    close(output[1], EXPECTED[1, 1:3])
    np.testing.assert_array_equal(cache["core"]["cached_key"][0], before["core"]["cached_key"][0])
    with pytest.raises(fca.CacheOverflowError, match="capacity of 5"):
        fca.check_cache(cache)

    output, cache = feed(layer, {}, fca.rewind(cache, 2), X[:, 1:3])
    assert np.isnan(output[0]).all()
    output, cache = feed(layer, {}, fca.reset(cache, True), X[:, :2])
    close(output, EXPECTED[:, :2])
    fca.check_cache(cache)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_padding_may_reach_past_the_capacity(backend):
    layer = Core(backend=backend)
    output, cache = feed(layer, {}, holding([5, 5], 8, layer), np.roll(X, -5, 1), np.array([2, 2]))
    close(output[:, :2], EXPECTED[:, 5:7])
    close(cache["core"]["cached_key"], X * (np.arange(8) < 7)[:, None, None])


def test_a_traced_length_out_of_range_is_flagged():
    output, cache = feed(Core(), {}, holding([1, 1], 8), X, np.array([-1, 9]))
    assert np.isnan(output).all()
    with pytest.raises(fca.CacheError, match="out of range"):
        fca.check_cache(cache)


def test_allocation():
    def allocated(layer, **kwargs):
        output, state = jax.jit(lambda: layer.apply({}, X, mutable=["cache"], **kwargs))()
        close(output, EXPECTED)
        return state["cache"]["core"]["cached_key"].shape[1], int(
            fca.cache_lengths(state["cache"])[0]
        )

    assert allocated(Core(max_length=9)) == (9, 8)
    for mode in (None, "prefill"):
        with pytest.raises(fca.CacheError, match="max_length"):
            allocated(Core(), mode=mode)
    empty = fca.init_cache(Core(max_length=9), {}, X, max_length=3)
    assert empty["core"]["cached_key"].shape[1] == 3


def test_pending_lengths_last_one_call():
    _, cache = feed(Core(), {}, holding([2, 0], 8), X[:, :2])
    assert fca.cache_lengths(cache).tolist() == [4, 2]


def test_heads_pair_in_groups():
    query, key = np.ones((1, 1, 4, 2)), np.ones((1, 1, 2, 2))
    value = np.arange(2.0).reshape(1, 1, 2, 1)
    for causal in (False, True):
        output = fca.CachedAttention(causal=causal).apply({}, query, key, value)
        assert output.ravel().tolist() == [0, 0, 1, 1]


def test_a_mask_over_new_tokens_hides_only_those_and_lasts_one_call():
    mask = np.array([[True, False], [False, True]])[None, None]
    apply = jax.jit(
        lambda cache: Core().apply({"cache": cache}, X[:, 2:4], mask=mask, mutable=True)
    )
    output, state = apply(holding([2, 2], 8))
    seen = np.array([[1, 1, 1, 0], [1, 1, 0, 1]], bool)[None, None]
    close(output, nn.dot_product_attention(X[:, 2:4], X[:, :4], X[:, :4], mask=seen))
    close(feed(Core(), {}, state["cache"], X[:, 4:6])[0], EXPECTED[:, 4:6])


def test_int8_is_within_its_bound_and_passes_gradients_straight_through():
    layer, x = Core(cache_dtype=jnp.int8), X.copy()
    x[:, 3] = 0
    cache, outputs = fca.init_cache(layer, {}, x, max_length=8), []
    whole = feed(layer, {}, cache, x)[0]
    for chunk in np.split(x, [3, 5], axis=1):
        output, cache = feed(layer, {}, cache, chunk)
        outputs.append(output)
    close(np.concatenate(outputs, 1), whole)
    stored = cache["core"]["cached_key"] * cache["core"]["key_scale"][..., None]
    assert (np.abs(stored - x) <= np.abs(x).max(-1, keepdims=True) / 254 + 1e-7).all()

    causal = np.tril(np.ones((1, 1, 8, 8), bool))
    ours = jax.grad(lambda x: jnp.sin(feed(layer, {}, fca.reset(cache, True), x)[0]).sum())

    def straight(x):
        rounded = x + jax.lax.stop_gradient(stored - x)
        return jnp.sin(nn.dot_product_attention(x, rounded, rounded, mask=causal)).sum()

    close(jax.jit(ours)(x), jax.jit(jax.grad(straight))(x))


def temporaries(layer, time, capacity, batch):
    x = jax.ShapeDtypeStruct((batch, time, 2, 32), jnp.float32)
    cache = jax.eval_shape(lambda: fca.init_cache(layer, {}, x, max_length=capacity))

    def steps(cache, x):
        return jax.lax.fori_loop(0, 3, lambda _, c: feed(layer, {}, *c)[::-1], (cache, x))

    memory = jax.jit(steps, donate_argnums=0).lower(cache, x).compile().memory_analysis()
    keys = cache["core"]["cached_key"]
    return memory.temp_size_in_bytes, keys.size * keys.dtype.itemsize


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="for the CPU's kernels")
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_step_neither_copies_nor_converts_the_cache(backend, dtype, batch):
    used, keys = temporaries(Core(cache_dtype=dtype, backend=backend), 1, 2**15, batch)
    assert used < keys / 4


def test_a_long_prefill_holds_no_score_matrix():
    used, _ = temporaries(Core(backend="xla"), 4096, 8192, 1)
    assert used < 4096 * 8192


@pytest.mark.parametrize(
    ("fields", "kwargs", "message"),
    [
        ({}, {"mode": "decode"}, "takes one token"),
        ({}, {"mode": "append"}, "Unknown mode"),
        ({}, {"lengths": [9, 1]}, "between 0 and 8"),
        ({}, {"lengths": [1, 2, 3]}, "one value per row"),
        ({}, {"lengths": [1.0, 2.0]}, "must hold integers"),
        ({}, {"mask": np.ones((2, 1, 8, 5))}, "new tokens, 8 or the capacity, 9"),
        ({"window": 4}, {"mask": np.ones((2, 1, 8, 20))}, "new tokens, 8."),
        ({"window": 0}, {}, "`window` must be at least 1"),
        ({"backend": "flash"}, {}, "Unknown backend"),
        ({"backend": "cudnn"}, {}, "only bfloat16 or only float16"),
        ({"cache_dtype": jnp.int16}, {}, "float type or int8"),
        ({"rope": True}, {}, "must be a `Rotary"),
        ({}, {"mutable": False}, "mutable=['cache']"),
    ],
)
def test_bad_arguments(fields, kwargs, message):
    layer = fca.CachedAttention(decode=True, max_length=9, **fields)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        layer.apply({}, X, X, X, **{"mutable": ["cache"]} | kwargs)


@pytest.mark.parametrize(
    ("layer", "x"),
    [(Core(), X[:1]), (Core(), X[..., :2]), (Core(), X[:, :, :1]), (Core(cache_dtype=jnp.int8), X)],
)
def test_a_cache_that_does_not_fit_is_refused(layer, x):
    with pytest.raises(fca.CacheError, match="does not fit"):
        layer.apply({"cache": holding([0, 0], 8)}, x, mutable=["cache"])


def test_an_attention_fn_that_ignores_masks_is_refused():
    layer = fca.MultiHeadAttention(1, causal=True, attention_fn=lambda query, key, value: value)
    with pytest.raises(ValueError, match="takes no `mask`"):
        jax.eval_shape(layer.init, jax.random.key(0), X)


def test_a_scale_that_is_traced():
    def attend(scale):
        return fca.CachedAttention(causal=True, scale=scale).apply({}, X, X, X)

    close(jax.jit(attend)(0.5), EXPECTED)


def test_no_tracer_is_kept():
    x = noise(1, 2, 3, 5)
    with jax.checking_leaks():
        output, _ = feed(Core(max_length=3), {}, fca.init_cache(Core(), {}, x, max_length=3), x)
    close(output[:, 0], x[:, 0])


def test_an_8_bit_float_cache():
    layer = Core(cache_dtype=jnp.float8_e4m3fn)
    stored = X.astype(jnp.float8_e4m3fn).astype(np.float32)
    output, _ = feed(layer, {}, fca.init_cache(layer, {}, X, max_length=200), X)
    close(output, nn.dot_product_attention(X, stored, stored, mask=np.tri(8)[None, None]))


@pytest.mark.slow
def test_a_cache_that_lacks_a_layer_is_refused():
    tokens = ids(1, 2)
    _, cache = feed(*toy(), fca.init_cache(*toy(), tokens, max_length=8), tokens)
    deeper, variables = toy(windows=(None, None))
    with pytest.raises(fca.CacheError, match="nothing for this layer"):
        deeper.apply(variables | {"cache": cache}, tokens, mutable=["cache"])
    with pytest.raises(fca.CacheError, match=r"Block_1.* needs a cache"):
        feed(deeper, variables, cache, tokens)
    logits, cache = feed(deeper.clone(max_length=8), variables, cache, tokens)
    assert np.isnan(logits).all()
    with pytest.raises(fca.CacheError, match="nothing for one of"):
        fca.check_cache(cache)
