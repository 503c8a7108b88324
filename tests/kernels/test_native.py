import dataclasses
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.cache import allocation
from flax_cached_attn.kernels import copies, dispatch, native
from flax_cached_attn.kernels.call import Stored
from flax_cached_attn.kernels.matmul import matmul
from flax_cached_attn.kernels.native import copies as native_copies
from flax_cached_attn.kernels.native import matmul as native_matmul
from tests.kernels.test_conformance import CASES, build
from tests.models.folders import CHECKPOINTS
from tests.toys import close, noise, toy

pytestmark = pytest.mark.skipif(
    not native.status().automatic or jax.default_backend() != "cpu", reason="needs the CPU kernels"
)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 577, 331),
        (5, 130, 1100),
        (16, 33, 7),
        (17, 1100, 83),
        (31, 150, 70),
        (35, 1100, 83),
        (301, 70, 200),
    ],
)
def test_matmul(shape, dtype, transposed, monkeypatch):
    monkeypatch.setattr(native, "most_rows", lambda *_: 1000)
    rows, depth, columns = shape
    x, weights = noise(rows, depth), (noise(depth, columns, seed=1) / depth**0.5).astype(dtype)
    stored = weights.T if transposed else weights
    assert "fca_matmul" in matmul.lower(x, stored, transposed=transposed).as_text()
    close(matmul(x, stored, transposed=transposed), x.astype(float) @ weights.astype(float))


@pytest.mark.parametrize(
    ("stored", "dtype"), [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]
)
@pytest.mark.parametrize("rows", [19, 20])
def test_xla_multiplies_more_rows_than_the_limit(rows, stored, dtype, monkeypatch):
    monkeypatch.setattr(native, "most_rows", lambda *_: 19)
    x, weights = noise(rows, 71).astype(dtype), (noise(71, 90, seed=1) / 9).astype(stored)
    assert ("fca_matmul" in matmul.lower(x, weights).as_text()) == (rows == 19)
    expected = x.astype(float) @ weights.astype(float)
    close(matmul(x, weights), expected, 1e-5 if dtype == "float32" else 1e-2)


def test_auto_is_native_except_where_that_cannot_run():
    call, expected = build(CASES["decode"], stale_value=6e4)
    attend = jax.jit(dispatch.attend)
    assert "fca_attend" in attend.lower(call).as_text()
    exported = jax.export.export(attend)(call)
    assert "fca_attend" not in exported.mlir_module()
    close(exported.call(call), expected)
    close(jax.jit(jax.vmap(attend))(jax.tree.map(lambda x: x[None], call))[0], expected)


@pytest.mark.parametrize(
    "name", ["decode", "long prefill", "ring chunk", "int8 decode", "blocks", "unstored"]
)
def test_damaged_counters_stay_in_bounds(name):
    """Meant for AddressSanitizer; without it, only a wild read shows."""
    call, expected = build(CASES[name])
    attend, extremes = jax.jit(native.attend), [-(2**31), -1, call.capacity, 2**31 - 1]
    write = jax.jit(native_copies.write)
    tokens = np.zeros_like(call.key.data[:, :3])
    for offset in extremes:
        for length in [*extremes, 1]:
            offsets, lengths = call.offsets.copy(), call.lengths.copy()
            offsets[-1], lengths[-1] = offset, length
            close(
                attend(dataclasses.replace(call, offsets=offsets, lengths=lengths))[0], expected[0]
            )
            if call.ahead is not None:
                ahead, behind = call.ahead.copy(), np.full_like(call.ahead, 10**6)
                ahead[-1, ::2] = behind[-1, ::3] = length
                damaged = dataclasses.replace(call, offsets=offsets, ahead=ahead, behind=behind)
                close(attend(damaged)[0], expected[0])
            written = write(call.key.data, tokens, offsets, lengths * (np.arange(len(lengths)) > 0))
            np.testing.assert_array_equal(written[0], call.key.data[0])
    table = noise(5, 3)
    close(jax.jit(copies.take)(table, np.array(extremes, np.int32)), table[[0, 0, 4, 4]])


def test_shapes_are_checked():
    call, _ = build(CASES["int8 decode"])
    for wrong in (
        {"value": Stored(call.value.data[:, 1:], call.value.scale)},
        {"key": Stored(call.key.data, call.key.scale[:, 1:])},
        {"lengths": call.lengths[1:]},
        {"ahead": call.lengths[1:, None]},
        {"behind": call.lengths[1:, None]},
        {"unstored": (call.key, call.value)},
        {"bias": noise(4, call.capacity - 1)},
        {"sinks": noise(3)},
    ):
        with pytest.raises(Exception, match=r"do not fit (together|the queries)"):
            jax.jit(native.attend)(dataclasses.replace(call, **wrong)).block_until_ready()
    call, _ = build(CASES["int8 drafts"])
    for wrong in (
        {"lengths": call.prompts.lengths[1:]},
        {"value": jax.tree.map(lambda x: x[:, :, 1:], call.prompts.value)},
        {"key": Stored(call.prompts.key.data)},
    ):
        misfit = dataclasses.replace(call, prompts=dataclasses.replace(call.prompts, **wrong))
        with pytest.raises(Exception, match="prompts do not fit"):
            jax.jit(native.attend)(misfit).block_until_ready()
    with pytest.raises(Exception, match="do not fit together"):
        native_matmul.matmul(
            noise(1, 2, 3), noise(4, 5), None, groups=1, columns=5, transposed=False
        ).block_until_ready()


def test_many_python_threads():
    attend = jax.jit(functools.partial(dispatch.attend, backend="native"))
    calls = [build(CASES[name]) for name in ("long prefill", "int8 decode", "decode")]
    weights = noise(400, 500) / 20

    def work(number):
        call, expected = calls[number % 3]
        x = noise(3, 400, seed=number)
        close(attend(call), expected)
        close(matmul(x, weights), x.astype(float) @ weights)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(120)))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_one_core():
    program = """
import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np
from flax_cached_attn.kernels.matmul import matmul
x = np.ones((600, 600), np.float32)
print(sum(float(matmul(x[:4], x)[0, 0]) for _ in range(50)))
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert run.stdout.strip() == "30000.0", run.stderr


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
@pytest.mark.parametrize(
    "function",
    [
        fca.generate,
        fca.beam_search,
        lambda *args: fca.generate(*args, top_k=5, top_p=0.9, key=jax.random.key(0)),
        lambda model, variables, prompts, _: fca.score(model, variables, prompts, [[3, 4]]),
    ],
    ids=["generate", "beam_search", "sampled", "score"],
)
def test_a_loaded_model_makes_native_calls_only_if_its_backend_allows(backend, function):
    model, variables = fca.models.load(CHECKPOINTS / "opt-350m", backend=backend)
    text = jax.jit(lambda: function(model, variables, [[1, 2]], 3)).lower().as_text()
    assert ("@fca_" in text) == (backend == "auto")


def test_native_zeros_clear_memory_that_was_in_use():
    """The allocator reuses the memory of the ones. Arrays start and end within a page."""
    types = [jax.ShapeDtypeStruct((size,), np.int8) for size in (0, 3, 4097, 1_000_003)]
    for _ in range(3):
        dirty = [jnp.ones(x.shape, x.dtype).block_until_ready() for x in types * 2]
        del dirty
        for zeros in jax.jit(lambda: native_copies.zeros(types))():
            assert not np.asarray(zeros).any()


def test_a_large_empty_cache_gives_the_same_tokens(monkeypatch):
    (model, variables), prompts = toy(), [[1, 2, 3] * 5, [4]]
    expected = fca.generate(model, variables, prompts, 5, return_cache=True)
    jax.clear_caches()
    monkeypatch.setattr(allocation, "_LEAST_LAZY_BYTES", 0)
    with mock.patch.object(native_copies, "zeros", wraps=native_copies.zeros) as zeros:
        actual = fca.generate(model, variables, prompts, 5, return_cache=True)
    assert zeros.called
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
