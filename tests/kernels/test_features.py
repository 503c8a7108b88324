"""Random calls with bias, sinks, spans, unstored tokens and shared prompts, against NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_cached_attn.kernels import copies, derivatives, dispatch, native, reference, xla
from flax_cached_attn.kernels.lowering import Target
from tests.kernels.test_conformance import BOTH, KERNELS, Case, build
from tests.toys import close


@st.composite
def cases(draw, times=(1, 3, 20, 70, 210)):
    time, uncached = draw(st.sampled_from(times)), draw(st.booleans())
    window = draw(st.none() | st.integers(1, 90))
    capacity = time if uncached else time + (window or 1) - 1 + draw(st.integers(0, 70))
    offsets = st.integers(0, 0 if uncached else 10**6 if window else capacity - time)
    counts = st.integers(0, time)
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    return Case(
        rows=((draw(offsets), time), (draw(offsets), draw(counts))),
        time=time,
        capacity=capacity,
        heads=(kv_heads * group, kv_heads),
        dims=(8, 5),
        stored=draw(st.sampled_from([None, "int8"])),
        window=window,
        softcap=draw(st.sampled_from([None, 2.0])),
        bias=draw(st.sampled_from([True, True, False])),
        sinks=draw(st.booleans()),
        prefix=draw(st.none() | st.tuples(counts, counts)),
        blocks=draw(counts),
        segments=draw(counts),
        unstored=not uncached and draw(st.booleans()),
        uncached=uncached,
    )


def in_small_blocks(call):
    call = copies.in_one_buffer(call)
    slots = functools.partial(jax.lax.dynamic_slice_in_dim, axis=1)
    return xla._blockwise(call, xla._Plan(8, min(16, call.capacity), call.score_dtype, slots))


@pytest.mark.slow
@settings(max_examples=5)
@given(cases(times=(1, 3, 20)))
def test_the_xla_forms(case):
    call, expected = build(case, stale_value=6e4)
    kernels = (reference.attend, in_small_blocks, KERNELS["xla as on a GPU"][0])
    for output in jax.jit(lambda call: [kernel(call) for kernel in kernels])(call):
        close(output, expected)


@pytest.mark.skipif(bool(native.BACKEND.why_not_on(Target.default())), reason="no CPU kernels")
@settings(max_examples=30)
@given(cases())
def test_the_native_kernel(case):
    call, expected = build(case)
    close(jax.jit(native.attend)(call), expected)


@st.composite
def cases_with_prompts(draw):
    time, copies = draw(st.sampled_from([1, 3, 40])), draw(st.integers(1, 9))
    prompts = draw(st.lists(st.integers(0, 200), min_size=1, max_size=3))
    rows = [
        (length + draw(st.integers(0, 30)), draw(st.integers(0, time)))
        for length in np.repeat(prompts, copies).tolist()
    ]
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    return Case(
        rows=tuple(rows),
        time=time,
        capacity=max(prompts) + 30 + time,
        heads=(kv_heads * group, kv_heads),
        dims=draw(st.sampled_from([(8, 5), (32, 32)])),
        stored=draw(st.sampled_from([None, "bfloat16", "int8"])),
        softcap=draw(st.sampled_from([None, 2.0])),
        bias=draw(st.booleans()),
        sinks=draw(st.booleans()),
        blocks=draw(st.integers(0, time)),
        prompts=tuple(prompts),
    )


@pytest.mark.skipif(bool(native.BACKEND.why_not_on(Target.default())), reason="no CPU kernels")
@settings(max_examples=25)
@given(cases_with_prompts())
def test_the_native_kernel_with_shared_prompts(case):
    call, expected = build(case)
    close(jax.jit(native.attend)(call), expected)


@pytest.mark.parametrize("kernel", ["auto", "reference", "xla", "xla as on a GPU", "derivatives"])
def test_minus_infinity_hides_keys_and_sinks(kernel):
    case = Case(((30, 3), (0, 2)), 3, 40, **BOTH)
    call, _ = build(case, stale_value=0)
    # The first head sees no key and no sink. The others see the last four keys.
    bias = np.where(np.arange(40)[None] < 36, -np.inf, np.zeros((4, 1), np.float32))
    bias[0] = -np.inf
    hidden = dataclasses.replace(call, bias=bias, sinks=np.full(4, -np.inf, np.float32))
    _, expected = build(dataclasses.replace(case, window=4, bias=False, sinks=False))
    expected[:, :, 0] = 0
    attend = derivatives.attend if kernel == "derivatives" else KERNELS[kernel][0]
    close(jax.jit(attend)(hidden), expected)


def test_auto_keeps_the_native_kernel_for_bias_sinks_and_prefixes():
    call, _ = build(Case(((0, 4),), 4, 8, prefix=(2,), **BOTH))
    text = jax.jit(dispatch.attend).lower(call).as_text()
    assert ("fca_attend" in text) == (native.status().automatic and Target.default().is_one_cpu)
