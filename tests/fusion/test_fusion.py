"""A fused program gives what XLA gives, in about the memory that XLA takes."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_cached_attn as fca
from flax_cached_attn.fusion.rules import Kind, kind_of
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.copies import write
from flax_cached_attn.kernels.native.layouts import Layout
from flax_cached_attn.kernels.native.program import Expression, Program
from tests.rewriting.test_rewriting import needs_kernels, stepper
from tests.toys import close, ids, noise, toy

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def as_many_rows_in_every_build(monkeypatch):
    monkeypatch.setattr(native, "most_rows", lambda *_: 256)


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


def with_many_axes(x, y):
    twos = [2 for n in range(1, 12) if x.size % 2**n == 0]
    return (x * y).reshape(*twos, *[1] * 4, -1).T.reshape(x.shape)


STEPS += [with_many_axes, lambda x, y: lax.optimization_barrier(x + y) * 2]
# Each passes through an array that XLA never builds, and that is many times as large as `x`.
BROADCASTS = [
    lambda x, y: jnp.linalg.norm(x[..., None] - y[:1, :1, None] + 1, axis=-1) / 16,
    lambda x, y: (x[..., None] * y[..., None, :]).mean(-2),
    lambda x, y: ((x[..., None] + y[:1, :1, None]) * x[..., None]).max(-1) / 4,
    lambda x, y: x + jnp.tanh(x[..., None] - y[:1, :1, None])[..., 3],
    lambda x, y: (jnp.stack([x] * 12, -1) * jnp.linspace(0, 1, 12)[None, None, None]).mean(-1),
    lambda x, y: jnp.concatenate([x, y] * 8, -1).reshape(*x.shape, 16).mean(-1),
]
# Each is as exact on zeros, infinities and NaN as on any other number.
ON_ANY_NUMBER = [
    lambda x, y: x + y,
    lambda x, y: x * y[..., :1],
    lambda x, y: 1 / x,
    lambda x, y: jnp.maximum(x, -x) * jnp.minimum(y, -y),
    lambda x, y: jnp.tanh(x) / y,
    lambda x, y: jnp.sqrt(x) * (x >= 0),
    lambda x, y: (y <= 0).astype(x.dtype) / jnp.sqrt(x),
    lambda x, y: jnp.where(x <= y, -x, lax.rsqrt(abs(y))),
    lambda x, y: jnp.exp(jnp.clip(x, 90, 100)) / jnp.exp(jnp.clip(y, 90, 100)),
    lambda x, y: halves(jax.nn.relu(x) - y, -1),
]
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n > 5)) for n in range(30)]


def random_program(rng, steps, kernel):
    """A function of `(weights, x)`, in which `kernel(weights, x)` comes between random steps."""
    choices = [*steps, *[None] * (len(steps) // 5)]
    plan = [(rng.choice(choices), rng.random(), rng.random()) for _ in range(14)]

    def function(weights, x):
        values = [x, kernel(weights, x)]
        for step, *picks in plan:
            x, y = (values[-1 - int(pick**3 * len(values))] for pick in picks)
            values.append(step(x, y) if step else kernel(weights, jnp.tanh(x)))
        return values[-1], kernel(weights, values[-2]), values[-7][..., 1:]

    return function


def matmul(weights, x):
    return x @ weights


def looked_up(table):
    """The table, as the result of a kernel that changes no bit of it."""
    return jnp.take(table, np.arange(len(table)), axis=0, mode="clip")


def fused_and_plain(function, *args):
    assert "fca_run" in native_calls(fca.accelerate(function), *args)
    return [jax.jit(f)(*args) for f in (fca.accelerate(function), function)]


def agree(actual, expected, tolerance=1e-4):
    """For each element. A zero must have the same sign."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    same_sign = (actual != 0) | (expected != 0) | (np.signbit(actual) == np.signbit(expected))
    return np.isclose(actual, expected, tolerance, 1e-36, equal_nan=True) & same_sign


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("seed", SEEDS)
def test_any_program(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 2, 5]), rng.choice([1, 3, 16]), rng.choice([9, 16, 40, 300])
    function = random_program(rng, STEPS + BROADCASTS, matmul)
    weights, x = noise(shape[-1], shape[-1]) / shape[-1] ** 0.5, noise(*shape, seed=1)
    jax.tree.map(lambda *pair: close(*pair, 1e-4), *fused_and_plain(function, weights, x))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_program_on_zeros_and_numbers_that_are_not_finite(seed):
    numbers = np.float32([0, -0.0, 1, -1, 0.25, -4, np.inf, -np.inf, np.nan])
    table, x = np.random.default_rng(seed).choice(numbers, (2, 4, 8, 20))
    kernel = lambda table, x: jnp.where(x <= 0.5, x, looked_up(table))  # noqa: E731
    function = random_program(random.Random(seed), ON_ANY_NUMBER, kernel)
    for actual, expected in zip(*fused_and_plain(function, table, x), strict=True):
        assert agree(actual, expected).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_program_takes_about_the_memory_that_it_takes_in_xla(seed):
    """The steps run in another order, so a few more or fewer activations are held at once.

    A broadcast that is written out takes the bytes of 12 to 128 activations.
    """
    rng = random.Random(seed)
    function = random_program(rng, rng.sample(STEPS, 8) + BROADCASTS, matmul)
    weights, x = noise(128, 128), noise(4, 64, 128)
    fused, plain = (temporary_bytes(f, weights, x) for f in (fca.accelerate(function), function))
    assert fused <= plain + 6 * x.nbytes


@pytest.mark.parametrize("then", [lambda x, w: x.sum(-1), lambda x, w: x[:, 0] @ w])
def test_one_rows_distances_to_a_table_are_not_written_out(then):
    def function(weights, x):
        return then(
            jnp.square((x @ weights["dense"])[:, None] - weights["table"][None]), weights["dense"]
        )

    weights, x = {"dense": noise(64, 64), "table": noise(4096, 64)}, noise(1, 64)
    fused, plain = (temporary_bytes(f, weights, x) for f in (fca.accelerate(function), function))
    assert fused <= plain + weights["table"].nbytes // 16


def test_arrays_of_different_sizes_share_their_memory():
    def function(weights, x):
        for matrix in weights:
            x = jnp.tanh(x @ matrix)
        return x

    weights, x = [noise(64 + n, 65 + n) for n in range(12)], noise(512, 64)
    assert temporary_bytes(fca.accelerate(function), weights, x) <= 4 * x.nbytes


@pytest.mark.parametrize("length", [300, 2**14, 2**20])
def test_a_long_sum_loses_no_precision(length):
    def function(weights):
        table = looked_up(weights["table"])
        return (table.sum(-1, keepdims=True) * table[:, :8]) @ weights["identity"]

    weights = {"table": np.full((2, length), 0.1, np.float32), "identity": np.eye(8, dtype="f")}
    assert native_calls(fca.accelerate(function), weights) == ["fca_run"]
    np.testing.assert_allclose(jax.jit(fca.accelerate(function))(weights), length / 100, 1e-6)


UNARY = {
    "abs": abs,
    "square": jnp.square,
    "product with itself": lambda x: x * x,
    "sqrt": jnp.sqrt,
    "power": lambda x: x**0.5,
    "rsqrt": lax.rsqrt,
    "reciprocal": lambda x: 1 / x,
    "exp": jnp.exp,
    "log": jnp.log,
    "sigmoid": jax.nn.sigmoid,
    "mask": lambda x: (x >= 0).astype(x.dtype),
    "larger": lambda x: x * 1e20,
    "smaller": lambda x: x / 1e20,
}


@pytest.mark.parametrize("inner", UNARY)
def test_what_xla_simplifies_is_finite_wherever_it_is_in_xla(inner):
    """Each result is XLA's, or else that of one operation at a time."""
    f = UNARY[inner]
    programs = [lambda x, y, g=g: g(f(x)) for g in UNARY.values()]
    for g in (jnp.multiply, jnp.divide):
        programs += [lambda x, y, g=g: g(f(x), y), lambda x, y, g=g: g(x, f(y))]
        programs += [lambda x, y, g=g: g(f(x), f(y)), lambda x, y, g=g: f(g(x, y))]

    def function(tables):
        return [run(*map(looked_up, pair)) for run, pair in zip(programs, tables, strict=True)]

    numbers = np.float32([0, -0.0, 1, -1, 1e-30, 1e30, 100, 101, -100, np.inf, -np.inf, np.nan])
    pair = [*map(jnp.asarray, np.meshgrid(numbers, numbers))]
    results = fused_and_plain(function, [pair] * len(programs))
    for program, ours, xlas in zip(programs, *results, strict=True):
        as_written = agree(ours, program(*pair)) & (np.isfinite(ours) | ~np.isfinite(xlas))
        assert (agree(ours, xlas) | as_written).all()


def test_a_barrier_keeps_xla_from_simplifying():
    def rounded(table):
        return lax.optimization_barrier(looked_up(table) + 2.0**23) - 2.0**23

    table = np.full((2, 8), 2.75, np.float32)
    np.testing.assert_array_equal(jax.jit(fca.accelerate(rounded))(table), np.full((2, 8), 3))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bool_, jnp.bfloat16])
def test_a_product_in_another_type(dtype):
    def function(table):
        return 2 * lax.mul(looked_up(table), looked_up(table), out_dtype=dtype).astype(float)

    np.testing.assert_array_equal(*fused_and_plain(function, np.full((2, 16), 1.51, np.float32)))


def test_a_parameter_that_is_not_known_leaves_the_operation_to_xla():
    def function(x):
        return jnp.tanh(x).T + 1, jnp.concatenate([x, x]).sum(-1) ** 2

    for equation in jax.make_jaxpr(function)(noise(2, 3)).eqns:
        assert kind_of(equation) is not Kind.OTHER
        assert kind_of(equation.replace(params=equation.params | {"new": 1})) is Kind.OTHER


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
        assert agree(np.float32(ours), np.float32(theirs), tolerance).all()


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
