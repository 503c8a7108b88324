"""The CUDA kernel beyond the conformance cases: on a GPU if there is one, or else emulated."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.kernels import cuda
from flax_cached_attn.kernels.cuda.plan import Plan
from flax_cached_attn.kernels.lowering import Target
from tests.kernels import emulation
from tests.kernels.test_conformance import CASES, TOLERANCES, Case, build
from tests.toys import VOCABULARY, close, ids, random_variables, rows


def on_a_gpu():
    return cuda.why_not_on(Target.default()) is None


@pytest.fixture(scope="module", params=["GPU", pytest.param("emulated", marks=pytest.mark.slow)])
def is_emulated(request):
    if request.param == "GPU" and not on_a_gpu():
        pytest.skip("needs an NVIDIA GPU")
    return request.param == "emulated"


@pytest.fixture(scope="module")
def run_and_write(is_emulated):
    return emulation.run if is_emulated else jax.jit(cuda.run, static_argnums=0)


@pytest.fixture(scope="module")
def run(run_and_write):
    return lambda plan, call: run_and_write(plan, call)[0]


@st.composite
def cases(draw):
    time = draw(st.sampled_from([1, 1, 3, 9, 40]))
    capacity = draw(st.integers(time, 400))
    window = draw(st.none() | st.integers(1, capacity - time + 1))
    offsets = st.integers(0, 10**6 if window else capacity - time)
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4, 8]))
    sizes = st.sampled_from([16, 32, 48, 64, 80, 128, 256])
    return Case(
        rows=((draw(offsets), time), (draw(offsets), draw(st.integers(0, time)))),
        time=time,
        capacity=capacity,
        heads=(kv_heads * group, kv_heads),
        dims=(draw(sizes), draw(sizes)),
        dtype=draw(st.sampled_from(["bfloat16", "float32", "float16"])),
        stored=draw(st.sampled_from([None, None, "int8", "bfloat16", "float32"])),
        window=window,
        softcap=draw(st.sampled_from([None, 5.0])),
    )


@pytest.mark.parametrize("number", range(4))
def test_any_shape_on_any_number_of_multiprocessors(run, number):
    @seed(number)
    @settings(max_examples=5, derandomize=False)
    @given(cases(), st.sampled_from([1, 132]), st.integers(1, 3))
    def check(case, multiprocessors, splits):
        call, expected = build(case)
        plan = Plan.of(dataclasses.replace(call, precision="highest"), multiprocessors)
        close(run(dataclasses.replace(plan, splits=splits), call), expected, TOLERANCES[case.dtype])

    check()


@pytest.mark.parametrize("number", range(2))
def test_it_writes_the_real_tokens_to_their_slots_and_nothing_else(run_and_write, number):
    @seed(number)
    @settings(max_examples=5, derandomize=False)
    @given(cases(), st.integers(1, 3))
    def check(case, splits):
        call, expected = build(dataclasses.replace(case, unstored=True))
        plan = Plan.of(dataclasses.replace(call, precision="highest"), 132, appends=True)
        output, cache = run_and_write(dataclasses.replace(plan, splits=splits), call)
        close(output, expected, TOLERANCES[case.dtype])
        arrays = map(jax.tree.leaves, (cache, (call.key, call.value), call.unstored))
        for found, before, tokens in zip(*arrays, strict=True):
            written = before.copy()
            for row, (offset, length) in enumerate(case.rows):
                written[row, (offset + np.arange(length)) % case.capacity] = tokens[row, :length]
            assert np.asarray(found).tobytes() == written.tobytes()

    check()


@pytest.mark.parametrize(("time", "stored"), [(1, None), (40, "int8")])
def test_heads_of_512(run, time, stored):
    sizes = {"time": time, "capacity": 600, "heads": (4, 2), "dims": (512, 512)}
    call, expected = build(Case(((530, time), (3, 1)), dtype="bfloat16", stored=stored, **sizes))
    assert cuda.BACKEND.why_not(call) is None
    close(run(Plan.of(call, 132), call), expected, TOLERANCES["bfloat16"])


def test_two_tiles_for_each_warp(run):
    call, expected = build(CASES["half prefill"])
    plan = Plan.of(call, multiprocessors=1)
    assert plan.warp_tiles == 2
    close(run(plan, call), expected, TOLERANCES["bfloat16"])


def test_a_float32_prefill_is_in_tf32_unless_more_is_asked_for(run):
    call, expected = build(CASES["ring chunk"])
    error = np.abs(run(Plan.of(call, 132), call) - expected).max()
    assert TOLERANCES["float32"] < error < TOLERANCES["float16"]  # which has TF32's 11 bits


def test_damaged_counters_harm_no_other_row(run):
    call, expected = build(CASES["half long ring"])
    for offset, length in [(-(2**31), 1), (2**31 - 1, 2**31 - 1), (5, -(2**31))]:
        offsets, lengths = np.int32([call.offsets[0], offset]), np.int32([call.lengths[0], length])
        damaged = dataclasses.replace(call, offsets=offsets, lengths=lengths)
        close(run(Plan.of(call, 132), damaged)[0], expected[0], TOLERANCES["bfloat16"])


def test_every_plan_fits_shared_memory():
    for dtype in ("float32", "bfloat16"):
        for time in (1, 6, 100):
            for size in range(16, 257 if dtype == "float32" else 513, 16):
                call, _ = build(Case(((0, 0),), time, time, dims=(size, size), dtype=dtype))
                plan = Plan.of(call, multiprocessors=1)
                assert plan.threads >= 32 and plan.shared_bytes <= 99 << 10


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"cache_dtype": "bfloat16"}], ids=str)
def test_generation_on_a_gpu_equals_that_with_the_reference_kernel(options):
    if not on_a_gpu():
        pytest.skip("needs an NVIDIA GPU")

    def model(backend):
        fields = {"num_kv_heads": 2, "rope": fca.Rotary(), "backend": backend, **options}
        attention = fca.SelfAttention(4, decode=True, **fields)
        return nn.Sequential(
            [nn.Embed(VOCABULARY, 64), nn.RMSNorm(), attention, nn.Dense(VOCABULARY)]
        )

    ours, reference = model("cuda"), model("reference")
    variables, prompts = random_variables(ours, ids(1, 1)), [ids(50).tolist(), [3]]
    expected = rows(fca.generate(reference, variables, prompts, 24))
    assert rows(fca.generate(ours, variables, prompts, 24)) == expected
    assert rows(fca.generate(ours, variables, prompts, 24, draft=fca.PromptLookup())) == expected


@pytest.mark.parametrize("weights", ["exact", "int8"])
def test_a_scanned_model_on_a_gpu_generates_what_it_does_in_xla(weights):
    if not on_a_gpu():
        pytest.skip("needs an NVIDIA GPU")

    class Block(nn.Module):
        backend: str

        @nn.compact
        def __call__(self, x, _):
            fields = {"decode": True, "rope": fca.Rotary(), "backend": self.backend}
            x += fca.SelfAttention(4, **fields)(nn.RMSNorm()(x))
            return x + nn.Dense(64)(nn.gelu(nn.Dense(192)(nn.RMSNorm()(x)))), None

    class Scanned(nn.Module):
        backend: str

        @nn.compact
        def __call__(self, tokens):
            stack = nn.scan(Block, {"params": 0, "cache": 0}, split_rngs={"params": True}, length=3)
            x, _ = stack(self.backend)(nn.Embed(VOCABULARY, 64)(tokens), None)
            return nn.Dense(VOCABULARY)(nn.RMSNorm()(x))

    variables = random_variables(Scanned("xla"), ids(1, 1))
    variables = variables if weights == "exact" else fca.quantize(variables, weights)
    found, expected = (
        fca.generate(Scanned(backend), variables, [ids(9).tolist(), [3]], 24)
        for backend in ("cuda", "xla")
    )
    assert rows(found) == rows(expected)
    close(found.logprobs, expected.logprobs, 1e-4)
