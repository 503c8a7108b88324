"""The matmul on AMX: on the processor's own unit if it has one, and else on an emulated one."""

import ctypes
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_cached_attn.kernels.native import library
from flax_cached_attn.kernels.native.matmul import matmul
from tests.kernels.test_native_matmul import stored
from tests.toys import close, noise

CPU = Path("/proc/cpuinfo")
HAS_UNIT = library.status().instruction_set == "amx"
FLAGS = CPU.read_text().split() if CPU.exists() else []
CAN_EMULATE = (
    library.status().instruction_set == "avx512"
    and "avx512_bf16" in FLAGS
    and "amx_tile" not in FLAGS
)
pytestmark = pytest.mark.skipif(
    not (HAS_UNIT or CAN_EMULATE) or jax.default_backend() != "cpu",
    reason="needs Linux, and AMX or AVX-512 with bfloat16",
)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("amx") / "amx.so",
        Path(__file__).parent / "emulated_amx.c",
    )
    flags = ["-O2", "-mfma", "-fno-math-errno", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-o", path, "-lm"], check=True)
    return ctypes.CDLL(path)


@pytest.fixture(autouse=True)
def unit(emulator):
    if HAS_UNIT:
        yield
        return
    kernels, before = library._open("avx512"), emulator.products_so_far()
    emulator.start(), kernels.fca_use_amx(True)
    yield
    kernels.fca_use_amx(False), emulator.stop()
    assert emulator.products_so_far() > before


def product(x, weights, **options):
    options |= {"groups": 1, "columns": weights.shape[1], "transposed": False}
    return np.asarray(matmul(x[None], weights, None, **options))[0]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("kind", ["rounded", "bfloat16", "int8"])
def test_against_numpy(kind, narrow):
    """One group of rows and several bands, one step and several blocks, and sides that misfit."""
    random = np.random.default_rng(0)
    shapes = [
        (33, 32, 64),
        (64, 608, 128),
        (290, 64, 128),
        (47, 288, 192),
        (40, 48, 64),
        (40, 32, 96),
    ]
    for rows, depth, columns in shapes:
        x = noise(rows, depth) / depth**0.5
        if narrow and kind == "int8":
            x = random.integers(-32767, 32768, x.shape).astype(np.float32) * 2**-26
        elif narrow:
            x = x.astype(jnp.bfloat16).astype(np.float32)
        elif kind == "int8":
            x /= 100
        weights, values = stored(kind, depth, columns)
        close(product(x, weights, rounded=kind == "rounded", narrow=narrow), x @ values)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
def test_exact_inputs_keep_every_bit_and_what_is_not_finite(dtype):
    x = noise(40, 64) * np.float32(10) ** np.linspace(-25, 35, 40, dtype=np.float32)[:, None]
    x[0, :2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    np.testing.assert_array_equal(product(x, np.eye(64).astype(dtype)), x)
    x = np.ones((40, 64), np.float32)
    x[:4, 17] = np.array([0x7F800000, 0xFF800000, 0x7FC00000, 0x7F800001], np.uint32).view(x.dtype)
    expected = [np.inf, -np.inf, np.nan, np.nan, 64]
    np.testing.assert_array_equal(product(x, np.ones((64, 64), dtype))[:5, 3], expected)


def test_inputs_of_8_bit_weights_keep_16_bits():
    x = noise(40, 64)
    y = product(x, np.eye(64, dtype=np.int8), narrow=True)
    assert (np.abs(y - x) <= np.abs(x) * 2**-16).all()


def test_a_row_has_the_same_bits_wherever_it_is_and_however_often():
    weights, x = stored("bfloat16", 96, 64)[0], noise(70, 96)
    whole, random = product(x, weights), np.random.default_rng(0)
    for chosen in (random.permutation(70), random.integers(0, 3, 70)):
        np.testing.assert_array_equal(product(x[chosen], weights), whole[chosen])
