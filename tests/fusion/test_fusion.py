"""A fused program gives what its operations give one at a time."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_cached_attn as fca
from flax_cached_attn.kernels.copies import write
from flax_cached_attn.kernels.native.layouts import Layout
from flax_cached_attn.kernels.native.program import Expression, Program
from tests.rewriting.test_rewriting import needs_kernels, stepper
from tests.toys import close, ids, noise, toy

pytestmark = needs_kernels


def native_calls(function, *args):
    return re.findall(r"custom_call @(fca_\w+)", jax.jit(function).lower(*args).as_text())


def halves(x, order):
    return jnp.concatenate(jnp.split(x, [x.shape[-1] // 2], -1)[::order], -1)


# Each gives an array of the shape of `x` and `y`. The near misses are operations that XLA keeps.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - 2 * y[:1],
    lambda x, y: x * y[..., :1],
    lambda x, y: x / (1 + y**2),
    lambda x, y: jnp.maximum(x, y) + jnp.minimum(-x, 0.5),
    lambda x, y: jax.nn.silu(x) * y,
    lambda x, y: jax.nn.gelu(x),
    lambda x, y: x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 0.1),
    lambda x, y: jnp.sqrt(abs(x) + 1),
    lambda x, y: jnp.where((x <= 9) & (y >= -9) | (y <= -9), x, y),
    lambda x, y: halves(x * y, -1),
    lambda x, y: (x + y).swapaxes(0, 2).reshape(x.shape),
    lambda x, y: (x * 2).reshape(x.shape[::-1]).T + y,
    lambda x, y: x + y[..., ::2].sum(-1)[..., None] / 8,
    lambda x, y: jnp.concatenate([x[:1] * y[:1], y[1:]]),
    lambda x, y: jnp.tile(x[..., 1:2, :] * 2, (1, x.shape[1], 1)) if x.shape[1] > 1 else x,
    lambda x, y: x + y.sum(1, keepdims=True) / 4,
    lambda x, y: x + y.sum((1, 2))[:, None, None] / 64,
    lambda x, y: jax.nn.gelu(x, approximate=False),
    lambda x, y: jnp.tanh(x) ** 4 + jnp.sin(y),
    lambda x, y: x[::-1] + lax.reshape(y, y.shape, (2, 1, 0)),
    lambda x, y: x + (y * 0).astype(jnp.int32),
]


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 5)) for n in range(30)]
)
def test_any_program(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 2, 5]), rng.choice([1, 3, 16]), rng.choice([9, 16, 40, 300])
    plan = [(rng.choice([*STEPS, *[None] * 4]), rng.random(), rng.random()) for _ in range(14)]

    def function(weights, x):
        values = [x, x @ weights]
        for step, *picks in plan:
            x, y = (values[-1 - int(pick**3 * len(values))] for pick in picks)
            values.append(step(x, y) if step else jnp.tanh(x) @ weights)
        return values[-1], values[-2] @ weights, values[-7][..., 1:]

    weights, x = noise(shape[-1], shape[-1]) / shape[-1] ** 0.5, noise(*shape, seed=1)
    assert "fca_run" in native_calls(fca.accelerate(function), weights, x)
    actual, expected = (jax.jit(f)(weights, x) for f in (fca.accelerate(function), function))
    jax.tree.map(lambda *pair: close(*pair, 1e-4), actual, expected)


EXTREMES = np.float32([0, -0.0, 1, -1, 1e-30, 3e38, -3e38, 90, -90, np.inf, -np.inf, np.nan, 0.3])
EXACT = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum]
EXACT += [lambda x, y: jnp.where(x <= y, abs(x), -y), lambda x, y: x >= y]
SMOOTH = [jnp.sqrt, lax.rsqrt, jnp.tanh, jax.nn.sigmoid, jnp.square]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_operation_on_extreme_values(dtype):
    def results(x, y):
        x, y = x.astype(dtype), y.astype(dtype)
        return [f(x, y) for f in EXACT] + [f(x) for f in SMOOTH]

    def after_a_kernel(table, rows, y):
        return results(jnp.take(table, rows, axis=0, mode="clip"), y)

    x, y = np.meshgrid(EXTREMES, EXTREMES)
    arguments = x, np.arange(len(x)), y
    assert native_calls(fca.accelerate(after_a_kernel), *arguments) == ["fca_run"]
    actual = jax.jit(fca.accelerate(after_a_kernel))(*arguments)
    for n, (ours, theirs) in enumerate(
        zip(actual, results(*map(jnp.asarray, (x, y))), strict=True)
    ):
        assert ours.dtype == theirs.dtype
        tolerance = 0 if n < len(EXACT) else 4 * float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), tolerance, 1e-37)


@pytest.mark.parametrize("then", ["nothing", "reads the old", "writes twice", "has a part"])
def test_a_write_in_place_harms_no_other_reader(then):
    def function(weights, old, x):
        put = lambda to, at: write(to, x @ weights, jnp.array(at), jnp.array([1, 1]), wrap=False)  # noqa: E731
        new = put(old[:2] if then == "has a part" else old, [1, 2])
        return {"reads the old": new * old, "writes twice": put(new, [0, 0])}.get(
            then, new
        ) @ weights

    weights, old, x = noise(8, 8), jnp.asarray(noise(2, 4, 8)), noise(2, 1, 8)
    if then == "has a part":
        function, old = (
            (lambda w, old, x, f=function: f(w, old[:2], x)),
            jnp.asarray(noise(3, 4, 8)),
        )
    before = np.array(old)
    close(jax.jit(fca.accelerate(function))(weights, old, x), function(weights, old, x), 1e-4)
    np.testing.assert_array_equal(old, before)


def test_a_step_of_a_whole_model_is_one_native_call():
    model, variables = toy()
    cache = fca.init_cache(model, variables, ids(2, 1), max_length=8)
    assert native_calls(fca.accelerate(stepper(model)), variables, cache, ids(2, 1)) == ["fca_run"]


@pytest.mark.parametrize("change", [{"offset": 1}, {"strides": (2,)}, {"strides": (-1,)}])
def test_a_program_that_reaches_outside_its_buffers_is_refused(change):
    def function(x):
        program, (old, new) = Program(), (Layout.new(x.shape, x.dtype) for _ in range(2))
        program.evaluate(Expression.of(old._replace(**change)), new)
        return program.run({old.buffer: x}, [new.buffer])[new.buffer]

    with pytest.raises(Exception, match="does not fit its buffers"):
        jax.block_until_ready(jax.jit(function)(noise(20)))
