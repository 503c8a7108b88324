"""Compiles attention alone for a T4 and an H100, with no device, as `compile_for_gpu.py` does."""

import importlib.util
import math
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored, bias_distances
from flax_cached_attn.kernels.cuda import launch
from flax_cached_attn.kernels.cuda.plan import Plan
from flax_cached_attn.kernels.lowering import Target
from tests.devices import absent_gpus, hlo

SLOTS, HEADS, DIM = 8192, 8, 64


def compiled(gpu, function, *shapes):
    sharding = jax.NamedSharding(jax.sharding.Mesh([absent_gpus.device(gpu)], "gpu"), jax.P())
    arguments = (jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes)
    return jax.jit(function).lower(*arguments).compile()


def attend(query, key, value, offsets, slopes, **options):
    batch, time = query.shape[:2]
    distances = bias_distances(time, SLOTS, options.get("window"), sees_ahead=False)
    arrays = {"query": query, "key": Stored(key), "value": Stored(value), "offsets": offsets}
    extras = {"bias": -slopes[:, None] * distances[None], "sinks": slopes}
    return dispatch.attend(Call(lengths=jnp.full(batch, time), **arrays, **extras, **options))


@pytest.mark.parametrize(("gpu", "dtype"), [("T4", "float16"), ("H100", "bfloat16")])
@pytest.mark.parametrize(("time", "window"), [(1, None), (5, SLOTS - 16)])
def test_a_step_with_bias_and_sinks_copies_no_cache_and_has_no_loop(gpu, dtype, time, window):
    cache = (8, SLOTS, HEADS, DIM), dtype
    shapes = ((8, time, 4 * HEADS, DIM), dtype), cache, cache, ((8,), "int32"), ((32,), "float32")
    program = hlo.parse(compiled(gpu, lambda *a: attend(*a, window=window), *shapes).as_text())
    assert not hlo.control_flow(program)
    sizes = [math.prod(shape) for k in hlo.kernels(program) for _, shape in k.results]
    assert max(sizes) < math.prod(cache[0])


@pytest.mark.parametrize(
    ("dtype", "stored", "size", "time", "options"),
    [
        *[("bfloat16", "int8", size, 1, {}) for size in (16, 64, 80, 128, 256, 512)],
        ("bfloat16", "int8", 128, 512, {}),
        ("bfloat16", "bfloat16", 64, 2048, {"window": 100}),
        ("bfloat16", "bfloat16", 512, 512, {}),
        ("bfloat16", "bfloat16", 128, 1, {"appends": True}),
        ("bfloat16", "int8", 128, 5, {"appends": True, "window": 100}),
        ("float32", "float32", 64, 1, {"appends": True}),
        ("float32", "float32", 64, 16, {"appends": True}),
        ("float32", "float32", 64, 512, {"precision": "highest"}),
        ("float16", "float16", 128, 5, {"softcap": 30.0}),
        ("float16", "int8", 128, 1, {}),
        ("float32", "bfloat16", 96, 1, {}),
        ("float32", "float32", 128, 512, {}),
    ],
)
def test_the_cuda_kernel_assembles(dtype, stored, size, time, options, tmp_path):
    """XLA passes the PTX on unread, and it is the driver that would refuse it."""
    rows = jax.ShapeDtypeStruct((1,), "int32")
    cache = Stored(jax.ShapeDtypeStruct((1, SLOTS, HEADS, size), stored))
    query = jax.ShapeDtypeStruct((1, time, 4 * HEADS, size), dtype)
    if appends := (options := dict(options)).pop("appends", False):
        options["unstored"] = (Stored(jax.ShapeDtypeStruct((1, time, HEADS, size), stored)),) * 2
    call = Call(query=query, key=cache, value=cache, offsets=rows, lengths=rows, **options)
    plan = Plan.of(call, 132, appends)
    (source := tmp_path / "kernel.ptx").write_text(launch.ptx(plan.source()))
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas = next(path for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    for architecture in ("sm_80", "sm_90"):
        command = [ptxas, "-v", f"-arch={architecture}", source, "-o", tmp_path / "kernel"]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        assert plan.may_spill or " 0 bytes spill stores" in report, report


def test_a_backward_pass_holds_few_scores(monkeypatch):
    gpu, dtype = "H100", "bfloat16"
    monkeypatch.setattr(Target, "default", lambda: Target("cuda", True, absent_gpus.device(gpu)))

    def loss(query, key, value, slopes):
        output = attend(query, key, value, jnp.zeros(1, jnp.int32), slopes, uncached=True)
        return jnp.square(output).sum()

    shapes = *[((1, SLOTS, HEADS, DIM), dtype)] * 3, ((HEADS,), "float32")
    program = compiled(gpu, jax.grad(loss, (0, 1, 2, 3)), *shapes)
    temporaries = program.memory_analysis().temp_size_in_bytes
    print(f"temporaries {temporaries / 1e6:.0f} MB")
    loops = hlo.control_flow(hlo.parse(program.as_text()))
    assert all("known_trip_count" in loop.text for loop in loops)
    assert temporaries < 1e9
