"""A model's own state in the cache, on both APIs, against loops in NumPy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.layers.apis import Layer, both_apis
from tests.toys import close, noise

ROWS, FEATURES = 3, 2
INITIAL = {"sum": noise(ROWS, FEATURES, seed=1), "last": noise(ROWS, FEATURES, seed=2)}


def step(state, x):
    total = 0.5 * state["sum"] + x
    return {"sum": total, "last": x}, total * state["last"]


def in_parallel(state, x, lengths):
    steps = jnp.arange(x.shape[1])
    decay = jnp.tril(0.5 ** (steps[:, None] - steps[None]))
    totals = jnp.einsum("ts,bsf->btf", decay, x)
    totals += 0.5 ** (steps + 1)[None, :, None] * state["sum"][:, None]
    shifted = jnp.concatenate([state["last"][:, None], x[:, :-1]], 1)
    last = jnp.arange(ROWS), lengths - 1
    return {"sum": totals[last], "last": x[last]}, totals * shifted


def expected_of(row, tokens):
    state, outputs = {name: leaf[row] for name, leaf in INITIAL.items()}, []
    for x in tokens:
        state, y = step(state, x)
        outputs.append(y)
    return np.reshape(outputs, (-1, FEATURES))


@functools.cache
def built(api, method):
    layer, function = Layer.of(api, "Recurrent", decode=True), FUNCTIONS[method]
    call = jax.jit(lambda cache, x: layer({}, cache, function, INITIAL, x, method=method))
    x = noise(ROWS, 1, FEATURES)
    return call, layer.empty({}, function, INITIAL, x, method=method, max_length=None)


FUNCTIONS = {"__call__": step, "parallel": in_parallel}


@both_apis
@pytest.mark.parametrize("method", FUNCTIONS)
@settings(max_examples=10)
@given(seed=st.integers(0, 99), widths=st.lists(st.sampled_from([1, 4]), min_size=2, max_size=6))
def test_any_split_with_resets(api, method, seed, widths):
    (call, cache), random = built(api, method), np.random.default_rng(seed)
    held = [[] for _ in range(ROWS)]
    for width in widths:
        starts, lengths = random.random(ROWS) < 0.2, random.integers(0, width + 1, ROWS)
        x = random.standard_normal((ROWS, width, FEATURES), np.float32)
        x[np.arange(width) >= lengths[:, None]] = np.nan
        output, cache = call(fca.with_lengths(fca.reset(cache, starts), lengths), x)
        for row, n in enumerate(lengths):
            held[row] = ([] if starts[row] else held[row]) + list(x[row, :n])
            close(output[row, :n], expected_of(row, held[row])[len(held[row]) - n :])
    assert fca.cache_lengths(cache).tolist() == list(map(len, held))


@both_apis
def test_state_starts_again_with_each_segment_and_takes_gradients(api):
    layer, x = Layer.of(api, "Recurrent"), noise(ROWS, 5, FEATURES)
    segment_ids = np.array([[0, 0, 1, 1, 1]] * ROWS)

    def outputs(x):
        return layer({}, None, step, INITIAL, x, segment_ids=segment_ids)[0]

    for row, output in enumerate(jax.jit(outputs)(x)):
        close(output, np.concatenate([expected_of(row, part) for part in np.split(x[row], [2])]))
    gradient = jax.jit(jax.grad(lambda x: outputs(x)[0, 3].sum()))(x)
    assert gradient[0].any(-1).tolist() == [False, False, True, True, False]


@pytest.mark.slow
def test_a_linen_cell_makes_its_parameters_in_a_step():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            cell, initial = (
                nn.SimpleCell(3, recurrent_kernel_init=nn.initializers.ones, name="cell"),
                jnp.zeros((len(x), 3)),
            )
            return fca.Recurrent(decode=True)(cell, initial, x)

    x = noise(2, 4, FEATURES)
    output, variables = jax.jit(Model().init_with_output)(jax.random.key(0), x)
    close(
        output,
        jax.jit(nn.RNN(nn.SimpleCell(3, recurrent_kernel_init=nn.initializers.ones)).apply)(
            {"params": variables["params"]}, x
        ),
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(variables["cache"]))


@both_apis
@pytest.mark.parametrize(
    ("function", "initial", "message"),
    [
        (step, jax.tree.map(lambda leaf: leaf[0], INITIAL), "a batch of 3"),
        (lambda state, x: x, INITIAL, r"return `\(state, y\)`"),
        (lambda state, x: (x, x), INITIAL, "a state like `initial`"),
        (lambda state, x: (x, x), np.zeros((ROWS, FEATURES), int), "a state like `initial`"),
        (lambda state, x: (state, x[0]), INITIAL, "a row for each row"),
    ],
)
def test_bad_arguments(api, function, initial, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Layer.of(api, "Recurrent")({}, None, function, initial, noise(ROWS, 1, FEATURES))


@both_apis
def test_a_missing_cache_another_state_and_traced_lengths_out_of_range(api):
    layer, x = Layer.of(api, "Recurrent", decode=True), noise(ROWS, 1, FEATURES)
    call, cache = built(api, "__call__")
    assert fca.cache_lengths(layer({}, None, step, INITIAL, x)[1]).tolist() == [1] * ROWS
    with pytest.raises(fca.CacheError, match="does not fit"):
        layer({}, cache, lambda state, x: (state, x), INITIAL["sum"], x)
    output, cache = call(fca.with_lengths(cache, [1, 2, 1]), x)
    assert np.isnan(output).all((1, 2)).tolist() == [False, True, False]
