"""A kernel that has never run on a kind of processor must match XLA before `"auto"` takes it."""

import dataclasses
import platform
from functools import partial

import jax
import pytest

from flax_cached_attn.kernels import dispatch, native
from flax_cached_attn.kernels.cuda import trial
from flax_cached_attn.kernels.native import library
from flax_cached_attn.kernels.native import trial as native_trial
from tests.kernels import emulation
from tests.kernels.test_conformance import CASES, TOLERANCES, Case, build
from tests.toys import close

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="stands in for other devices")
emulated = pytest.mark.skipif(not emulation.IS_POSSIBLE, reason="needs the GPU emulator")
pytestmark = on_a_cpu


def attended(case):
    """Checks what `"auto"` gives, and returns whether it launched the kernel."""
    call, expected = build(case, stale_value=0)
    lowered = jax.jit(lambda call: dispatch.attend(call)).lower(call)
    close(lowered.compile()(call), expected, TOLERANCES[case.dtype])
    return "callback" in lowered.as_text()


def with_source(old, new):
    def launch(source, *arguments, **options):
        assert old in source
        return emulation.launch(source.replace(old, new), *arguments, **options)

    return launch


def refused_by_the_driver(source, name, output, *arguments, updated, **sizes):
    types = [output, *map(jax.typeof, arguments[:updated])]
    return jax.ffi.ffi_call("a kernel that cannot be launched", types)(*arguments)


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["8.0", "8.9", "12.0"])
def test_a_sound_kernel_is_taken(capability):
    with emulation.a_gpu(capability=capability):
        assert attended(CASES["half draft"])
        assert dispatch.describe_automatic().startswith("cuda, because")


@emulated
def test_each_variant_is_tried_once():
    case = Case(((20, 1), (3, 1)), 1, 40, dtype="bfloat16")
    with emulation.a_gpu():
        assert attended(case)
        assert attended(dataclasses.replace(case, rows=((7, 1),), capacity=50))
        assert trial._failure.cache_info().misses == 1
        assert attended(dataclasses.replace(case, softcap=9.0))
        assert trial._failure.cache_info().misses == 2


FAULTS = {
    "a wrong scale": ("x *= SCALE * LOG2_E", "x *= SCALE"),
    "no wait for copies": ("wait_for_copies<STAGES - 2>();", ""),
    "one key too few": ("-held) : -held;", "-held) : 1 - held;"),
    "a wrong merge": ("peak + log2f(weight)", "peak"),
}


@emulated
@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=[pytest.mark.slow] * bool(i)) for i, name in enumerate(FAULTS)],
)
def test_a_kernel_that_gives_wrong_numbers_leaves_the_call_to_xla(fault):
    with emulation.a_gpu(with_source(*FAULTS[fault])), pytest.warns(match="XLA runs in place"):
        assert not attended(CASES["half draft"])
        described = dispatch.describe_automatic()
    assert described.startswith("xla, because the CUDA kernel") and "differed from XLA" in described


@emulated
def test_a_kernel_that_writes_to_the_wrong_slot_is_not_taken():
    faulty = with_source("(first_slot + token) % CAPACITY", "(first_slot + token + 1) % CAPACITY")
    with emulation.a_gpu(faulty), pytest.warns(match="XLA runs in place"):
        assert "differed from XLA" in dispatch.describe_automatic()


def test_a_kernel_that_cannot_launch_leaves_the_call_to_xla():
    with emulation.a_gpu(refused_by_the_driver), pytest.warns(match="could not be run"):
        assert not attended(CASES["half draft"])
        described = dispatch.describe_automatic()
    assert described.startswith("xla, because") and "cannot be launched" in described


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [({"capability": "7.5"}, "compute capability 8"), ({"is_shared": True}, "share a mesh")],
)
def test_where_no_trial_is_made(gpu, reason):
    with emulation.a_gpu(refused_by_the_driver, **gpu):
        assert not attended(CASES["half draft"])
        assert reason in dispatch.describe_automatic()
        assert trial._failure.cache_info().misses == 0


def test_heads_that_spill_registers_stay_with_xla():
    with emulation.a_gpu(refused_by_the_driver):
        assert not attended(CASES["widest heads"])
        assert trial._failure.cache_info().misses == 0


@pytest.fixture
def described_on_arm(monkeypatch):
    """What `--info` says if the loaded build, whichever it is, were that for NEON."""
    if native.status().instruction_set is None:
        pytest.skip("needs the CPU kernels")

    def describe():
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
        # A new function, for JAX would reuse its trace of the kernels that another test replaced.
        monkeypatch.setattr(native_trial, "_all_kernels", partial(native_trial._all_kernels))
        status = library.Status("baseline", library._why_not_baseline())
        monkeypatch.setattr(native, "status", lambda: status)
        return dispatch.describe_automatic()

    return describe


def test_a_sound_build_is_taken_on_arm(described_on_arm):
    assert described_on_arm().startswith("native (baseline)")
    assert native.is_allowed("auto")


@pytest.mark.parametrize(
    ("module", "kernel"),
    [(native, "attend"), (native_trial.matmul, "matmul"), (native_trial.copies, "take")],
)
def test_a_build_with_one_wrong_kernel_is_not(described_on_arm, monkeypatch, module, kernel):
    sound = getattr(module, kernel)
    monkeypatch.setattr(module, kernel, lambda *args, **kwargs: 1.01 * sound(*args, **kwargs))
    with pytest.warns(match="XLA runs in place"):
        assert described_on_arm().startswith("xla, because the NEON kernels differed from XLA")
    assert not native.is_allowed("auto")
    assert not attended(CASES["decode"])


def test_a_build_that_cannot_launch_is_not(described_on_arm, monkeypatch):
    def absent(call):
        return jax.ffi.ffi_call("an absent kernel", jax.typeof(call.query))(call.query)

    monkeypatch.setattr(native, "attend", absent)
    with pytest.warns(match="XLA runs in place"):
        assert described_on_arm().startswith("xla, because the NEON kernels could not be run")
    assert not attended(CASES["decode"])


def test_processes_on_arm_all_choose_xla(described_on_arm, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert "share a mesh" in described_on_arm()
