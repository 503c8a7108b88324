"""However a sequence is split, each real token's output is that of stock Flax with no cache."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests import toys
from tests.layers.apis import Layer, both_apis, feed, nnx_when_slow
from tests.toys import close, ids, noise, toy, uncached

TOTAL, FEATURES = 14, 12


@functools.partial(jax.jit, static_argnums=(2, 3))
def stock(params, x, heads, window):
    def spread(leaf):
        return jnp.repeat(leaf, heads // leaf.shape[-2], axis=-2)

    params = params | {name: jax.tree.map(spread, params[name]) for name in ("key", "value")}
    age = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])
    mask = ((age >= 0) & (age < (window or 10**6)))[None, None]
    return nn.MultiHeadAttention(heads).apply({"params": params}, x, mask=mask)


@functools.cache
def start(layer, mapped):
    """The variables and an empty cache."""
    x = noise(3, TOTAL, FEATURES)
    variables = layer.variables(x)
    empty = functools.partial(layer.empty, variables, max_length=TOTAL)
    return variables, (jax.vmap(empty) if mapped else empty)(x)


@nnx_when_slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "dtype", "transform"),
    [
        (2, 2, None, "float32", "eager"),
        (4, 2, None, "float32", "jit"),
        (3, 1, 4, "float32", "jit"),
        (4, 2, 3, "float32", "vmap"),
        (4, 1, None, "float32", "remat"),
        (2, 1, None, "float16", "jit"),
        (4, 4, 5, "bfloat16", "jit"),
    ],
)
@settings(max_examples=20)
@given(data=st.data())
def test_any_split(api, heads, kv_heads, window, dtype, transform, data):
    fields = {"num_kv_heads": kv_heads, "window": window, "rewind_slack": 1, "dtype": dtype}
    layer = Layer.of(api, num_heads=heads, decode=True, remat=transform == "remat", **fields)
    x = 0.5 * noise(3, TOTAL, FEATURES, seed=data.draw(st.integers(0, 9)))
    variables, cache = start(layer, transform == "vmap")
    expected = np.asarray(stock(variables["params"], x, heads, window))
    step = functools.partial(feed.__wrapped__ if transform == "eager" else feed, layer, variables)
    if transform == "vmap":
        step = jax.vmap(step)

    done = np.zeros(3, np.int32)
    for width in data.draw(st.lists(st.sampled_from([1, 6]), min_size=1, max_size=6)):
        lengths = np.array(
            [data.draw(st.integers(0, min(width, TOTAL - n))) for n in done], np.int32
        )
        chunk = np.full((3, width, FEATURES), np.nan, np.float32)
        for row, (first, n) in enumerate(zip(done, lengths, strict=True)):
            chunk[row, :n] = x[row, first : first + n]
        before = cache
        output, cache = step(cache, chunk, lengths)
        chex.assert_trees_all_equal_shapes_and_dtypes(before, cache)
        output, stored = jax.device_get((output, jax.tree.leaves(cache)))
        assert all(np.isfinite(leaf.astype(float)).all() for leaf in (output, *stored))
        tolerance = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}[dtype]
        for row, (first, n) in enumerate(zip(done, lengths, strict=True)):
            close(output[row, :n], expected[row, first : first + n], tolerance)
        done += lengths


def test_scanned_layers_equal_unrolled_ones():
    scanned, variables = toy(scanned=True, windows=(None, None))
    params = dict(variables["params"])
    stack = params.pop("stack")
    params |= {f"Block_{i}": jax.tree.map(lambda x, i=i: x[i], stack) for i in range(2)}
    tokens = ids(2, 6)
    cache = fca.init_cache(scanned, variables, tokens, max_length=8)
    first, cache = toys.feed(scanned, variables, cache, tokens[:, :3])
    second, cache = toys.feed(scanned, variables, cache, tokens[:, 3:])
    for row in range(2):
        expected = uncached(scanned.clone(scanned=False), {"params": params}, tokens[row])
        close(np.concatenate([first[row], second[row]]), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("window", "chunks"), [(None, (2, 2, 1)), (4, (3, 9, 1))])
def test_chunks(window, chunks, masked):
    layer = Layer.of("linen", num_heads=2, decode=True, window=window, rewind_slack=0)
    x = noise(2, sum(chunks), 4)
    variables = layer.variables(x)
    cache = layer.empty(variables, x, max_length=sum(chunks))
    apply, outputs = jax.jit(layer), []
    for chunk in np.split(x, np.cumsum(chunks)[:-1], axis=1):
        mask = nn.make_causal_mask(chunk[..., 0]) if masked else None
        output, cache = apply(variables, cache, chunk, mask=mask)
        outputs.append(output)
    close(np.concatenate(outputs, 1), stock(variables["params"], x, 2, window))


@both_apis
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_axes(api, batch):
    layer, x = Layer.of(api, num_heads=2, decode=True), noise(*batch, 4, 4)
    variables = layer.variables(x)
    cache = layer.empty(variables, x, max_length=5)
    assert cache["cached_key"].shape == (*batch, 5, 2, 2) and cache["cache_index"].shape == batch
    _, cache = feed(layer, variables, cache, x[..., :2, :])
    output, _ = feed(layer, variables, fca.rewind(cache, 1), x[..., 1:3, :])
    expected = stock(variables["params"], x.reshape(-1, 4, 4), 2, None).reshape(x.shape)
    close(output, expected[..., 1:3, :])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("dtype", "stored"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_cache_is_a_scan_carry(dtype, stored, x64):
    with jax.enable_x64(x64):
        layer = Layer.of("linen", num_heads=2, decode=True, dtype=dtype, cache_dtype=stored)
        x = 0.3 * noise(2, 5, 4)
        variables = layer.variables(x)
        empty = layer.empty(variables, x, max_length=5)
        steps = x.swapaxes(0, 1)[:, :, None]
        cache, outputs = jax.lax.scan(lambda c, x: feed(layer, variables, c, x)[::-1], empty, steps)
        chex.assert_trees_all_equal_shapes_and_dtypes(empty, cache)
        assert cache["cached_key"].dtype == stored and outputs.dtype == dtype
        close(outputs[:, :, 0].swapaxes(0, 1), stock(variables["params"], x, 2, None), 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"window": 3, "rewind_slack": 0}, {"backend": "xla"}])
def test_gradients_equal_flaxs_with_nan_in_padding_and_stale_slots(options):
    layer, x = Layer.of("linen", num_heads=2, decode=True, **options), noise(2, 5, 4)
    params = layer.variables(x)["params"]
    cache = layer.empty({"params": params}, x, max_length=8)
    # XLA's one pass relies on what writing and loading ensure: that stored values are finite.
    stale = {"cached_key": np.nan, "cached_value": 6e4 if "backend" in options else np.nan}
    cache |= {name: cache[name] + number for name, number in stale.items()}

    def ours(params):
        padded = np.concatenate([x[:, :3], np.full((2, 1, 4), np.nan, np.float32)], 1)
        first, later = feed(layer, {"params": params}, cache, padded, 3)
        second, _ = feed(layer, {"params": params}, later, x[:, 3:])
        return jnp.sin(first[:, :3]).sum() + jnp.sin(second).sum()

    def flax(params):
        return jnp.sin(stock(params, x, 2, options.get("window"))).sum()

    def both_directions(loss):
        return jax.jit(lambda p: (jax.grad(loss)(p), jax.jvp(loss, (p,), (p,))))(params)

    jax.tree.map(close, both_directions(ours), both_directions(flax))


def test_no_gradient_flows_from_the_future():
    layer, x = Layer.of("linen", num_heads=2, causal=True, rope=fca.Rotary()), noise(1, 5, 4)
    variables = layer.variables(x)
    gradient = jax.jit(jax.grad(lambda x: layer(variables, None, x, mode="full")[0][0, 2].sum()))(x)
    assert (np.abs(gradient[0]).sum(-1) > 0).tolist() == [True, True, True, False, False]
