"""Cross-attention whose keys and values are projected once for a row."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.model.protocol import PassFlags, adapt
from tests.layers import oracle
from tests.layers.apis import Layer, both_apis
from tests.layers.test_features import FEATURES, HEADS, ROWS, built, counts, expected_of, slow
from tests.toys import close, noise

SOURCE = 5


@pytest.mark.parametrize(
    ("api", "features"),
    [
        ("linen", "sinks softcap"),
        ("nnx", "bias int8"),
        slow("nnx", "xla"),
        slow("linen", "bias sinks softcap weights"),
    ],
)
@settings(max_examples=8)
@given(data=st.data())
def test_any_split_with_rows_that_start_again_on_another_source(api, features, data):
    params, call, _ = built(api, features, decode=True, static_kv=True)
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    cache, held = empty_cache(api, features), [[] for _ in range(ROWS)]
    sources, shown = np.zeros((ROWS, SOURCE, FEATURES)), np.ones((ROWS, SOURCE), bool)
    for width in data.draw(st.lists(st.sampled_from([1, 4]), min_size=2, max_size=5)):
        # A row that holds tokens must ignore the source that it is given now.
        given_now = random.standard_normal(sources.shape, np.float32)
        dropped = np.int32([random.choice([0, 0, min(1, len(row)), len(row)]) for row in held])
        cache = fca.rewind(cache, dropped)
        for row, tokens in enumerate(held):
            del tokens[len(tokens) - dropped[row] :]
            if not tokens:
                sources[row], shown[row] = given_now[row], np.arange(SOURCE) <= random.integers(5)
        x = random.standard_normal((ROWS, width, FEATURES), np.float32)
        lengths = counts(data, width)
        output, cache = call(
            cache, x, inputs_k=given_now, mask=shown[:, None, None], lengths=lengths
        )
        for row, n in enumerate(lengths):
            held[row] += list(x[row, :n])
            if n:
                options = {"source": sources[row], "mask": shown[row], "causal": False}
                expected = expected_of(features, params, np.array(held[row]), **options)
                close(output[row, :n], expected[-n:], 2e-3 if "int8" in features else 2e-5)
    assert fca.cache_lengths(cache).tolist() == list(map(len, held))


@functools.cache
def empty_cache(api, features):
    params = built(api, features, decode=True, static_kv=True)[0]
    dtype = jnp.int8 if "int8" in features else None
    fields = {"num_heads": HEADS, "num_kv_heads": 2, "cache_dtype": dtype}
    layer = Layer.of(api, decode=True, static_kv=True, **fields)
    x = noise(ROWS, SOURCE, FEATURES)
    return layer.empty({"params": params}, x[:, :1], x, max_length=None)


@pytest.mark.slow
def test_a_mask_for_each_head_and_query_gives_what_no_cache_does():
    layer = Layer.of("nnx", "CachedAttention", static_kv=True)
    query, key, value = noise(2, 3, 4, 2), noise(2, SOURCE, 2, 2), noise(2, SOURCE, 2, 6)
    mask = noise(2, 4, 3, SOURCE) > 0
    mask[1, :, 1] = False

    @jax.jit
    def outputs():
        plain = layer({}, None, query, key, value, mask=mask, lengths=[3, 3])[0]
        cached, cache = layer({}, None, query, key, value, mask=mask, mode="prefill")
        return plain, cached, layer({}, cache, query, mask=mask, mode="prefill")[0]

    expected = nn.dot_product_attention(query, key.repeat(2, 2), value.repeat(2, 2), mask=mask)
    for output in outputs():
        close(output, expected)


@both_apis
def test_the_projection_runs_only_when_a_row_starts(api):
    runs = []

    def product(x, kernel, *args, **kwargs):
        if x.shape[1] == SOURCE:
            jax.debug.callback(lambda _: runs.append(1), x)
        return jax.lax.dot_general(x, kernel, *args, **kwargs)

    layer = Layer.of(api, num_heads=2, decode=True, static_kv=True, qkv_dot_general=product)
    x, source = noise(2, 1, 4), noise(2, SOURCE, 4)
    variables = layer.variables(x, source)
    cache, step = layer.empty(variables, x, source, max_length=None), jax.jit(layer)
    totals = []
    for starts in ([False, False], [False, False], [False, True], [False, False]):
        _, cache = step(variables, fca.reset(cache, starts), x, source)
        jax.effects_barrier()
        totals.append(len(runs))
    assert totals == [2, 2, 4, 4]

    model = (layer.linen, variables) if api == "linen" else (layer.module(variables), None)
    adapted, flags = adapt(*model), PassFlags(continues=True)
    plain = adapted.import_cache(cache)
    program = jax.make_jaxpr(lambda s: adapted.apply(plain, (x, s), {}, flags))(source)
    assert "cond" not in str(program) and "callback" not in str(program)


@pytest.mark.parametrize("dtype", [None, jnp.int8])
@pytest.mark.slow
def test_gradients_reach_the_source(dtype):
    layer = Layer.of("linen", "CachedAttention", decode=True, static_kv=True, cache_dtype=dtype)
    query, source = noise(1, 2, 2, 4), noise(1, SOURCE, 2, 4, seed=1)
    empty = layer.empty({}, query, source, source, max_length=None)

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(mode, cache):
        return jax.grad(lambda s: layer({}, cache, query, s, s, mode=mode)[0].sum())(source)

    close(gradient(None, empty), gradient("full", None), 2e-2 if dtype else 1e-5)


@both_apis
def test_a_missing_source_and_one_of_another_length(api):
    layer = Layer.of(api, "CachedAttention", decode=True, static_kv=True)
    x, source = noise(2, 1, 2, 4), noise(2, SOURCE, 2, 4)
    cache = layer.empty({}, x, source, source, max_length=None)
    with pytest.raises(fca.CacheError, match="source in each row's first call"):
        layer({}, cache, x)
    with pytest.raises(fca.CacheError, match=f"has 3 tokens, .* made for {SOURCE}"):
        layer({}, cache, x, source[:, :3], source[:, :3])
    with pytest.raises(ValueError, match="keys and values are missing"):
        layer({}, None, x, mode="full")
    with pytest.raises(ValueError, match="broadcasts to"):
        layer({}, cache, x, source, source, mask=np.ones(3))

    _, cache = layer({}, cache, x, source, source, lengths=[1, 0])
    output, cache = jax.jit(layer)({}, cache, x)
    close(output[0], oracle.attention(x[0], source[0], source[0], causal=False))
    assert np.isnan(output[1]).all()
    with pytest.raises(fca.CacheError, match="Row 1 was not given the source"):
        fca.check_cache(cache)
