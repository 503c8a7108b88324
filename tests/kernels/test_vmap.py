"""Under `jax.vmap` the fast kernels still run, and give what a loop over the mapped axis gives."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_cached_attn as fca
from flax_cached_attn.kernels import copies, dispatch
from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.matmul import matmul
from tests.devices import hlo
from tests.rewriting.test_experts import USES
from tests.rewriting.test_rewriting import needs_kernels
from tests.toys import close, ids, noise, random_variables, toy

pytestmark = needs_kernels
CALLS = 3
both_paths = pytest.mark.parametrize(
    "wrap", [lambda function: function, fca.accelerate], ids=["apply", "accelerate"]
)


def stacked(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def looped(function, axes, *args):
    """What `jax.vmap(function, axes)(*args)` means."""

    def part(i, axis, tree):
        return tree if axis is None else jax.tree.map(lambda x: np.take(x, i, axis), tree)

    function = jax.jit(function)
    return stacked([function(*map(functools.partial(part, i), axes, args)) for i in range(CALLS)])


def run(function, *args):
    """The result, the native kernels that the lowered program calls, and its text."""
    lowered = jax.jit(function).lower(*args)
    text = lowered.as_text()
    return lowered.compile()(*args), set(re.findall(r"@fca_(\w+)", text)), text


def all_close(actual, expected, tolerance=1e-5):
    jax.tree.map(functools.partial(close, tolerance=tolerance), actual, expected)


def arguments(axes, make):
    """Arguments that are mapped along these axes. `make(seed)` gives those of one call."""
    each = list(zip(*map(make, range(CALLS)), strict=True))
    return [x[0] if axis is None else stacked(x, axis) for x, axis in zip(each, axes, strict=True)]


def attention(backend, query, cache, lengths, mask, bias, sinks):
    key, value = map(Stored, cache)
    call = Call(query=query, key=key, value=value, offsets=3 * lengths, lengths=lengths)
    terms = {"mask": mask, "bias": bias, "sinks": sinks}
    return dispatch.attend(Call(**vars(call) | terms), backend)


def attention_arguments(seed):
    query, lengths = noise(2, 2, 4, 8, seed=seed), np.int32([seed, 2])
    cache = tuple(noise(2, 2, 9, 2, 8, seed=seed + 10))
    mask = noise(2, 1, 1, 9, seed=seed) < 1
    return query, cache, lengths, mask, noise(4, 9, seed=seed), noise(4, seed=seed)


@pytest.mark.parametrize(
    ("backend", "axes", "is_folded"),
    [
        ("auto", (0, 0, 0, 0, None, None), True),
        ("auto", (2, 4, None, 1, None, None), True),
        ("auto", (None, 0, 1, None, None, None), True),
        ("native", (0, 1, 0, 0, None, None), True),
        ("xla", (0, 0, 0, None, None, None), True),
        ("auto", (0, None, 0, 0, None, None), False),
        ("auto", (0, 0, 0, 0, 0, None), False),
        ("auto", (0, 0, 0, 0, None, 1), False),
        ("native", (0, None, 0, 0, 0, 0), False),
    ],
)
def test_attention(backend, axes, is_folded):
    args = arguments(axes, attention_arguments)
    actual, kernels, text = run(jax.vmap(functools.partial(attention, backend), axes), *args)
    close(actual, looped(functools.partial(attention, "reference"), axes, *args))
    assert (f"tensor<{2 * CALLS}x9x2x8xf32>" in text) == is_folded
    assert ("attend" in kernels) == (backend == "native" or (backend == "auto" and is_folded))


@pytest.mark.parametrize("axes", [(0, 0, 0), (2, 1, None), (None, 0, 0), (0, None, 1)])
def test_a_write_to_a_ring(axes):
    def make(seed):
        return noise(2, 5, 4, seed=seed), noise(2, 3, 4, seed=seed + 10), np.int32([seed, 3])

    def write(backend, buffer, tokens, lengths):
        return copies.write(buffer, tokens, 3 * lengths, lengths, wrap=True, backend=backend)

    args = arguments(axes, make)
    actual, kernels, _ = run(jax.vmap(functools.partial(write, "auto"), axes), *args)
    np.testing.assert_array_equal(actual, looped(functools.partial(write, "xla"), axes, *args))
    assert kernels == {"write"}


@pytest.mark.parametrize("axes", [(None, 1), (0, 0), (2, None)])
def test_lookups_and_matmuls(axes):
    def ours(table, inputs):
        x, rows = inputs
        return copies.take(table, rows), matmul(x, table), matmul(x, table.T, transposed=True)

    def plain(table, inputs):
        x, rows = inputs
        return table[rows.clip(0, 8)], x @ table, x @ table

    def make(seed):
        return noise(9, 16, seed=seed), (noise(2, 9, seed=seed), np.int32([[-1, seed, 12]]))

    args = arguments(axes, make)
    actual, kernels, text = run(jax.vmap(ours, axes), *args)
    all_close(actual, looped(plain, axes, *args))
    assert kernels == {"take", "matmul"} and "dot_general" not in text


@pytest.mark.parametrize("name", ["ragged", "down and summed"])
@pytest.mark.parametrize("axes", [(None, 0), (0, 0)])
def test_experts(name, axes):
    args = arguments(axes, lambda seed: (noise(4, 64, 64, seed=seed) / 8, noise(2, 3, 64) + seed))
    actual, kernels, text = run(jax.vmap(fca.accelerate(USES[name]), axes), *args)
    close(actual, looped(USES[name], axes, *args), 1e-4)
    assert kernels == {"run"} and "dot_general" not in text


def rollout(model, wrap=lambda function: function):
    """A padded prompt and then single tokens, which gives the logits and the rows' lengths."""

    @wrap
    def feed(variables, cache, tokens):
        logits, state = model.apply(variables | {"cache": cache}, tokens, mutable=["cache"])
        return state["cache"], logits

    def function(variables, tokens, lengths):
        cache = fca.init_cache(model, variables, tokens, max_length=12)
        cache, _ = feed(variables, fca.with_lengths(cache, lengths), tokens)
        cache, logits = lax.scan(functools.partial(feed, variables), cache, tokens.T[..., None])
        return logits, fca.cache_lengths(cache)

    return function


MODELS = {
    "rings": {"windows": (None, 2), "rewind_slack": 1, "limit": None},
    "int8 stack": {"windows": (None, None), "scanned": True, "cache_dtype": "int8"},
    "bfloat16 stack of rings": {"windows": (3, 3, 3), "scanned": True, "cache_dtype": "bfloat16"},
}


@both_paths
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("rings", (None, 0, 0)),
        ("int8 stack", (None, 2, None)),
        ("bfloat16 stack of rings", (None, 0, 0)),
        pytest.param("rings", (0, None, None), marks=pytest.mark.slow),
        pytest.param("rings", (None, None, 1), marks=pytest.mark.slow),
        pytest.param("int8 stack", (0, 0, 0), marks=pytest.mark.slow),
    ],
)
def test_a_model(name, axes, wrap):
    def make(seed):
        return toy(seed, **MODELS[name])[1], ids(2, 5, seed=seed), np.int32([5, seed + 1])

    model, args = toy(**MODELS[name])[0], arguments(axes, make)
    actual, kernels, text = run(jax.vmap(rollout(model, wrap), axes), *args)
    all_close(actual, looped(rollout(model.clone(backend="reference")), axes, *args), 1e-4)
    assert kernels >= ({"run"} if wrap is fca.accelerate else {"attend", "write", "matmul"})
    assert "stablehlo.exponential" not in text  # which XLA's attention would need


@both_paths
def test_nested_maps_of_a_layer_with_no_batch_axis(wrap):
    layer = fca.MultiHeadAttention(2, decode=True, max_length=6)
    x = noise(2, CALLS, 4, 16)
    members = [random_variables(layer, x[0, 0], seed=seed) for seed in range(CALLS)]
    apply = wrap(lambda variables, x: layer.apply(variables, x, mutable=["cache"])[0])
    nested = jax.jit(jax.vmap(jax.vmap(jax.jit(apply)), (None, 0), 1))
    actual, kernels, text = run(nested, stacked(members), x)
    plain = layer.clone(decode=False, causal=True, backend="reference")
    close(actual, looped(plain.apply, (0, 1), stacked(members), x), 1e-4)
    assert kernels and "dot_general" not in text


@both_paths
def test_gradients(wrap):
    model, variables = toy(windows=(2,))
    tokens, lengths = ids(CALLS, 2, 3), np.int32([3, 1])

    def of_one(model, wrap, variables, tokens):
        return jnp.sin(rollout(model, wrap)(variables, tokens, lengths)[0]).mean()

    def of_all(variables):
        return jax.vmap(functools.partial(of_one, model, wrap, variables))(tokens).sum()

    plain = functools.partial(of_one, model.clone(backend="reference"), lambda function: function)
    each = looped(jax.grad(plain), (None, 0), variables, tokens)
    all_close(jax.jit(jax.grad(of_all))(variables), jax.tree.map(lambda x: x.sum(0), each), 1e-4)


def test_what_the_mapped_calls_share_stays_shared():
    function = fca.accelerate(lambda weights, x, count: (x @ weights, count + 1))
    mapped = jax.vmap(function, (None, 0, None), (0, None))
    y, count = jax.jit(mapped)(noise(8, 8), noise(CALLS, 8), 1)
    close(y, noise(CALLS, 8) @ noise(8, 8))
    assert count == 2


@pytest.mark.parametrize(
    ("wrap", "fields", "batch"),
    [
        (lambda function: function, {}, 1),
        (lambda function: function, {"cache_dtype": "bfloat16"}, 2),
        (fca.accelerate, {"cache_dtype": "int8"}, 1),
        (fca.accelerate, {"scanned": True, "windows": (None, None)}, 1),
        (fca.accelerate, {"scanned": True, "windows": (None, None), "cache_dtype": "bfloat16"}, 2),
    ],
)
def test_a_loop_updates_the_cache_in_place(wrap, fields, batch):
    (model, variables), capacity = toy(limit=None, **fields), 1000
    apply = wrap(functools.partial(model.apply, mutable=["cache"]))

    def step(state, tokens):
        return apply(variables | state, tokens)[::-1]

    cache = fca.init_cache(model, variables, ids(batch, 1), max_length=capacity)
    loop = jax.jit(functools.partial(lax.scan, jax.vmap(step)))
    program = loop.lower(stacked([{"cache": cache}] * CALLS), ids(4, CALLS, batch, 1)).compile()
    (outer,) = [i for i in hlo.parse(program.as_text()) if i.opcode == "while"]
    large = [
        kernel
        for kernel in hlo.kernels([outer])
        if any(math.prod(shape) >= CALLS * capacity for _, shape in kernel.results)
    ]
    assert large and {kernel.opcode for kernel in large} == {"custom-call"}, large
