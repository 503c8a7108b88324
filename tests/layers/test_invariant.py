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
from tests.toys import close, feed, ids, noise, random_variables, toy, uncached

TOTAL, FEATURES = 14, 12


class Nested(nn.Module):
    layer: nn.Module

    @nn.compact
    def __call__(self, x):
        return nn.remat(lambda layer, x: layer(x))(self.layer, x)


@functools.partial(jax.jit, static_argnums=(2, 3))
def stock(params, x, heads, window):
    def spread(leaf):
        return jnp.repeat(leaf, heads // leaf.shape[-2], axis=-2)

    params = params | {name: jax.tree.map(spread, params[name]) for name in ("key", "value")}
    age = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])
    mask = ((age >= 0) & (age < (window or 10**6)))[None, None]
    return nn.MultiHeadAttention(heads).apply({"params": params}, x, mask=mask)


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
def test_any_split(heads, kv_heads, window, dtype, transform, data):
    layer = fca.MultiHeadAttention(
        heads, num_kv_heads=kv_heads, window=window, rewind_slack=1, dtype=dtype, decode=True
    )
    x = 0.5 * noise(3, TOTAL, FEATURES, seed=data.draw(st.integers(0, 9)))
    variables = random_variables(layer, x)
    expected = np.asarray(stock(variables["params"], x, heads, window))
    if transform == "remat":
        layer, variables = Nested(layer), {"params": {"layer": variables["params"]}}

    cache = fca.init_cache(layer, variables, x, max_length=TOTAL)
    step = functools.partial(feed.__wrapped__ if transform == "eager" else feed, layer, variables)
    if transform == "vmap":
        cache = jax.vmap(lambda row: fca.init_cache(layer, variables, row, max_length=TOTAL))(x)
        step = jax.vmap(step)

    done = np.zeros(3, np.int32)
    for width in data.draw(st.lists(st.sampled_from([1, 6]), min_size=1, max_size=6)):
        lengths = np.array(
            [data.draw(st.integers(0, min(width, TOTAL - n))) for n in done], np.int32
        )
        chunk = np.full((3, width, FEATURES), np.nan, np.float32)
        for row, (start, n) in enumerate(zip(done, lengths, strict=True)):
            chunk[row, :n] = x[row, start : start + n]
        before = cache
        output, cache = step(cache, chunk, lengths)
        chex.assert_trees_all_equal_shapes_and_dtypes(before, cache)
        output, stored = jax.device_get((output, jax.tree.leaves(cache)))
        assert all(np.isfinite(leaf.astype(float)).all() for leaf in (output, *stored))
        tolerance = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}[dtype]
        for row, (start, n) in enumerate(zip(done, lengths, strict=True)):
            close(output[row, :n], expected[row, start : start + n], tolerance)
        done += lengths


def test_scanned_layers_equal_unrolled_ones():
    scanned, variables = toy(scanned=True, windows=(None, None))
    params = dict(variables["params"])
    stack = params.pop("stack")
    params |= {f"Block_{i}": jax.tree.map(lambda x, i=i: x[i], stack) for i in range(2)}
    tokens = ids(2, 6)
    cache = fca.init_cache(scanned, variables, tokens, max_length=8)
    first, cache = feed(scanned, variables, cache, tokens[:, :3])
    second, cache = feed(scanned, variables, cache, tokens[:, 3:])
    for row in range(2):
        expected = uncached(scanned.clone(scanned=False), {"params": params}, tokens[row])
        close(np.concatenate([first[row], second[row]]), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("window", "chunks"), [(None, (2, 2, 1)), (4, (3, 9, 1))])
def test_chunks(window, chunks, masked):
    layer = fca.MultiHeadAttention(2, decode=True, window=window, rewind_slack=0)
    x = noise(2, sum(chunks), 4)
    variables = random_variables(layer, x)
    state = {"cache": fca.init_cache(layer, variables, x, max_length=sum(chunks))}
    apply, outputs = jax.jit(functools.partial(layer.apply, mutable=["cache"])), []
    for chunk in np.split(x, np.cumsum(chunks)[:-1], axis=1):
        mask = nn.make_causal_mask(chunk[..., 0]) if masked else None
        output, state = apply(variables | state, chunk, mask=mask)
        outputs.append(output)
    close(np.concatenate(outputs, 1), stock(variables["params"], x, 2, window))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_axes(batch):
    layer, x = fca.MultiHeadAttention(2, decode=True), noise(*batch, 4, 4)
    variables = random_variables(layer, x)
    cache = fca.init_cache(layer, variables, x, max_length=5)
    assert cache["cached_key"].shape == (*batch, 5, 2, 2) and cache["cache_index"].shape == batch
    _, cache = feed(layer, variables, cache, x[..., :2, :])
    output, _ = feed(layer, variables, fca.rewind(cache, 1), x[..., 1:3, :])
    expected = stock(variables["params"], x.reshape(-1, 4, 4), 2, None).reshape(x.shape)
    close(output, expected[..., 1:3, :])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("dtype", "stored"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_cache_is_a_scan_carry(dtype, stored, x64):
    with jax.enable_x64(x64):
        layer = fca.MultiHeadAttention(2, decode=True, dtype=dtype, cache_dtype=stored)
        x = 0.3 * noise(2, 5, 4)
        variables = random_variables(layer, x)
        empty = fca.init_cache(layer, variables, x, max_length=5)
        steps = x.swapaxes(0, 1)[:, :, None]
        cache, outputs = jax.lax.scan(lambda c, x: feed(layer, variables, c, x)[::-1], empty, steps)
        chex.assert_trees_all_equal_shapes_and_dtypes(empty, cache)
        assert cache["cached_key"].dtype == stored and outputs.dtype == dtype
        close(outputs[:, :, 0].swapaxes(0, 1), stock(variables["params"], x, 2, None), 3e-2)


@pytest.mark.parametrize("options", [{}, {"window": 3, "rewind_slack": 0}, {"backend": "xla"}])
def test_gradients_equal_flaxs_with_nan_in_padding_and_stale_slots(options):
    layer, x = fca.MultiHeadAttention(2, decode=True, **options), noise(2, 5, 4)
    params = random_variables(layer, x)["params"]
    cache = fca.init_cache(layer, {"params": params}, x, max_length=8)
    cache = {k: v + np.nan if k.startswith("cached") else v for k, v in cache.items()}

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
    layer, x = fca.MultiHeadAttention(2, causal=True, rope=fca.Rotary()), noise(1, 5, 4)
    variables = random_variables(layer, x)
    gradient = jax.jit(jax.grad(lambda x: layer.apply(variables, x)[0, 2].sum()))(x)
    assert (np.abs(gradient[0]).sum(-1) > 0).tolist() == [True, True, True, False, False]
