"""The C++ matmul and write, for every stored type and from within a stack."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.native.copies import write
from flax_cached_attn.kernels.native.matmul import matmul
from tests.toys import close, noise

pytestmark = pytest.mark.skipif(
    not native.status().automatic or jax.default_backend() != "cpu", reason="needs the CPU kernels"
)
EXTREMES = [-(2**31), -1, 3, 2**31 - 1]


def stored(kind, *shape):
    """Weights as the kernel is given them, and the values that it should read."""
    values = noise(*shape, seed=1)
    if kind == "int8":
        codes = np.random.default_rng(1).integers(-128, 128, shape, np.int8)
        return codes, codes.astype(float)
    exact = values if kind == "float32" else values.astype(jnp.bfloat16)
    return values if kind == "rounded" else exact, exact.astype(float)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["float32", "rounded", "bfloat16", "int8"])
def test_native_matmul_for_every_height_of_tile(kind, transposed):
    """Sides that fill no vector, tile or block, and enough work for two threads."""
    sides = [(293, 229), (64, 128), (1, 1), (7, 1100), (801, 35)]
    cases = [(rows, *sides[rows % 5]) for rows in (*range(1, 10), 13, 24, 31, 33, 70, 134)]
    xs = [noise(1, rows, depth) / depth**0.5 for rows, depth, _ in cases]
    pairs = [stored(kind, depth, columns) for _, depth, columns in cases]

    @jax.jit
    def run(xs, matrices):
        options = {"groups": 1, "transposed": transposed, "rounded": kind == "rounded"}
        return [
            matmul(x, w, None, columns=w.size // x.shape[2], **options)
            for x, w in zip(xs, matrices, strict=True)
        ]

    results = run(xs, [w.T.copy() if transposed else w for w, _ in pairs])
    for result, x, (_, values) in zip(results, xs, pairs, strict=True):
        size = 100 if kind == "int8" else 1
        close(np.asarray(result) / size, x.astype(float) @ values / size)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["float32", "rounded", "bfloat16", "int8"])
def test_native_matmul_on_inputs_that_16_bits_hold_loses_nothing(kind, transposed):
    """The last two sizes are those that the 16-bit kernels leave to the others."""
    sides = [(32, 64), (1120, 192), (1568, 64), (96, 1088), (64, 70), (49, 64)]
    random = np.random.default_rng(0)
    options = {"groups": 1, "transposed": transposed, "rounded": kind == "rounded", "narrow": True}
    for i, rows in enumerate((*range(1, 10), 13, 24, 31, 33, 70, 134, 270, 40, 50)):
        depth, columns = sides[i % len(sides)]
        x = (noise(1, rows, depth) / depth**0.5).astype(jnp.bfloat16).astype(np.float32)
        if kind == "int8":
            x = random.integers(-32767, 32768, x.shape).astype(np.float32)
            x[..., 0] = 32767
            x *= np.float32(2) ** random.integers(-30, -26, (1, rows, 1), np.int8)
        weights, values = stored(kind, depth, columns)
        weights = weights.T.copy() if transposed else weights
        for given in (x,) if kind == "int8" else (x, x.astype(jnp.bfloat16)):
            close(
                matmul(given, weights, None, columns=columns, **options), x.astype(float) @ values
            )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [33, 41, 70, 134])
@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (128, 448), (576, 320), (1600, 192)])
def test_native_matmul_keeps_8_bits_of_each_group_of_many_rows(depth, columns, rows, transposed):
    """Each group of 64 inputs has its own size. Without AVX-512 VNNI, a row keeps 16 bits."""
    random = np.random.default_rng(rows)
    codes = random.integers(-127, 128, (rows, depth // 64, 64))
    codes[..., [5, 37]] = random.choice([-127, 127], (*codes.shape[:2], 2))
    units = 2.0 ** random.integers(-14, -9, (rows, depth // 64, 1))
    x, (weights, values) = (codes * units).reshape(rows, depth), stored("int8", depth, columns)
    weights = weights.T.copy() if transposed else weights
    options = {"groups": 1, "columns": columns, "transposed": transposed, "narrow": True}
    actual = matmul(x[None].astype(np.float32), weights, None, rounded=True, **options)[0]
    # Eight bits hold these inputs exactly. Sixteen bits of a row's peak err by up to half a unit.
    bound = np.abs(x).max(-1, keepdims=True) / 32767 / 2 * np.abs(values).sum(0)
    assert (np.abs(actual - x @ values) <= bound).all()


def test_native_8_bit_inputs_round_to_the_nearest_and_keep_what_is_not_finite():
    x = noise(1, 40, 128) * np.resize(np.float32([1, 1e-20, 1e30, 0]), (40, 1))
    x[0, 37:, 77] = [np.nan, np.inf, -np.inf]
    options = {"groups": 1, "columns": 128, "transposed": False, "narrow": True}
    y = matmul(x, np.eye(128, dtype=np.int8), None, rounded=True, **options)[0]
    half_a_unit = np.abs(x[0, :37]).reshape(37, 2, 64).max(-1).repeat(64, -1) / 127 / 2
    assert (np.abs(y[:37] - x[0, :37]) <= 1.001 * half_a_unit).all()
    assert not np.isfinite(y[37:]).any()


@pytest.mark.parametrize(
    ("rows", "columns", "rounded"), [(32, 64, True), (70, 512, True), (70, 64, False)]
)
def test_native_few_rows_output_layers_and_float32_models_keep_16_bits(rows, columns, rounded):
    x, weights = noise(1, rows, 64), np.eye(64, columns, dtype=np.int8)
    y = matmul(
        x, weights, None, groups=1, columns=columns, transposed=False, narrow=True, rounded=rounded
    )
    assert (np.abs(y[..., :64] - x) <= np.abs(x).max(-1, keepdims=True) / 32767).all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 40])
def test_native_integer_sums_do_not_overflow(rows, transposed):
    for depth in (512, 4096, 8192, 8224):
        x = np.arange(1, rows + 1, dtype=np.float32)[None, :, None].repeat(depth, 2)
        weights = np.full((depth, 64), -128, np.int8)
        actual = matmul(x, weights, None, groups=1, columns=64, transposed=transposed, narrow=True)
        close(actual, x.astype(float) @ weights)


@pytest.mark.parametrize("transposed", [False, True])
def test_native_integers_keep_16_bits_of_each_row_and_what_is_not_finite(transposed):
    x = noise(1, 7, 64) * np.array([1, 1e-20, 1e30, 0, 1, 1, 1], np.float32)[:, None]
    x[0, 4:, 17] = [np.nan, np.inf, -np.inf]
    identity = np.eye(64, dtype=np.int8)
    y = matmul(x, identity, None, groups=1, columns=64, transposed=transposed, narrow=True)[0]
    half_a_unit = np.abs(x[0, :4]).max(-1, keepdims=True) / 32767 / 2
    assert (np.abs(y[:4] - x[0, :4]) <= 1.02 * half_a_unit).all()  # with float32's own rounding
    assert not np.isfinite(y[4:]).any()


@pytest.mark.parametrize("narrow", [False, True])
def test_native_matmul_gives_a_row_the_same_bits_beside_any_neighbours(narrow):
    depth, columns = (320, 512) if narrow else (300, 500)
    weights, x = stored("int8", depth, columns)[0], noise(1, 8, depth)
    options = {"groups": 1, "columns": columns, "narrow": narrow}
    run = functools.partial(matmul, weights=weights, layer=None, **options)
    others = x.copy()
    others[0, 1:] = np.array([np.nan, np.inf, 1e30, 0, 1, 2, 3])[:, None]
    for transposed in (False, True):
        first, second = (run(rows, transposed=transposed)[0, 0] for rows in (x, others))
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [3, 16, 32, 40, 70, 300])
@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
@pytest.mark.parametrize(("depth", "columns"), [(300, 203), (320, 256)])
def test_native_matmul_gives_repeated_rows_the_bits_that_they_get_among_others(
    depth, columns, kind, rows, transposed
):
    weights, x = stored(kind, depth, columns)[0], noise(1, rows, depth)
    x[0, 1::2, :-1] = x[0, 0, :-1]  # rows that differ only at their end
    options = {"groups": 1, "columns": columns, "transposed": transposed, "narrow": True}
    run = functools.partial(matmul, layer=None, rounded=True, **options)
    whole, random = np.asarray(run(x, weights)), np.random.default_rng(rows)
    padded = [np.minimum(np.arange(rows), real) for real in (0, 1, rows - 2)]
    for chosen in (*padded, *(random.integers(0, n, rows) for n in (2, rows))):
        np.testing.assert_array_equal(run(x[:, chosen], weights), whole[:, chosen])


def test_native_rounding_is_to_the_nearest_even_and_keeps_what_is_not_finite():
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 0x7F800001]
    weights = np.array(bits * 10, np.uint32).view(np.float32)[None]
    x = np.ones((1, 1, 1), np.float32)
    expected = [1, 1 + 2**-6, 1 + 2**-7, np.inf, -np.inf, np.nan, np.nan] * 10
    for transposed in (False, True):
        actual = matmul(x, weights, None, groups=1, columns=70, transposed=transposed, rounded=True)
        np.testing.assert_array_equal(actual[0, 0], expected)


def test_native_matmul_reads_one_layer_of_groups_and_stays_within_the_stack():
    weights, values = stored("bfloat16", 3, 4, 20, 33)
    x = noise(2, 5, 20)
    run = jax.jit(functools.partial(matmul, groups=4, columns=33, transposed=False))
    for layer in (0, 1, 2, *EXTREMES):
        expected = x.repeat(2, axis=0) @ values[np.clip(layer, 0, 2)]
        close(run(x, weights, np.int32(layer)), expected, 1e-4)
    with pytest.raises(Exception, match="do not fit together"):
        run(noise(3, 5, 20), weights, np.int32(0)).block_until_ready()


def test_native_write_changes_one_layer_and_stays_within_the_stack():
    stack, tokens = noise(3, 1, 2, 5, 4), noise(2, 2, 4, seed=1)
    offsets, lengths = np.array([4, 1], np.int32), np.array([2, 1], np.int32)
    for layer in (0, 1, *EXTREMES):
        expected = stack.copy()
        expected[np.clip(layer, 0, 2), 0, [0, 0, 1], [4, 0, 1]] = tokens[[0, 0, 1], [0, 1, 0]]
        actual = jax.jit(write)(stack, tokens, offsets, lengths, np.int32(layer))
        np.testing.assert_array_equal(actual, expected)
