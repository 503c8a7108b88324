"""Loading the C++ kernels: which build may run, and on how many threads."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from flax_cached_attn.kernels import dispatch, native
from flax_cached_attn.kernels.native import library
from flax_cached_attn.kernels.native.cores import usable_cores

needs_kernels = pytest.mark.skipif(not library.status().automatic, reason="needs the CPU kernels")
V1 = "3:memory:/a\n2:cpu,cpuacct:/docker/b\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {}, 32),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 32),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 32),
    ],
)
def test_a_containers_quota_limits_the_cores(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@needs_kernels
@pytest.mark.slow
def test_an_oversized_pool_does_not_split_a_matmul_further():
    """The bits of a sum show over how many threads it was split."""
    program = """
import numpy as np
from flax_cached_attn.kernels.matmul import matmul
weights = np.random.default_rng(0).normal(size=(4096, 1024)).astype(np.float32)
print(np.asarray(matmul(weights[:4].reshape(1, -1), weights)).tobytes().hex())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PJRT_NPROC": str(threads)}
        )
        for threads in (usable_cores(), 16 * usable_cores())
    )
    assert first == second


@needs_kernels
def test_kernels_from_a_later_jaxlib_are_not_loaded(monkeypatch):
    monkeypatch.setattr(library, "_ffi_version", lambda: (0, 0))
    status = library.status.__wrapped__()
    assert status.instruction_set is None and "later jaxlib" in status.reason


SETUP = Path(__file__).parents[2] / "setup.py"
COMPILER = """#!/bin/sh
for argument; do
  if [ "$argument" = "$UNKNOWN" ]; then
    echo "In file included from handlers.cc:" >&2
    echo "cc: error: unknown option $argument" >&2
    exit 1
  fi
  [ "$previous" = -o ] && output=$argument
  previous=$argument
done
: > "$output"
"""
on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or jax.default_backend() != "cpu", reason="needs an x86-64 CPU"
)


@pytest.fixture
def described(monkeypatch):
    """What `--info` says of the builds in a folder."""

    def describe(folder, switch=""):
        monkeypatch.setattr(library, "_FOLDER", folder)
        monkeypatch.setattr(native, "status", library.status.__wrapped__)
        monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
        monkeypatch.setenv(library.SWITCH, switch)
        return dispatch.describe_automatic().splitlines()

    return describe


@on_x86
@pytest.mark.skipif(not SETUP.exists(), reason="needs the source tree")
@pytest.mark.parametrize("option", ["--inplace", "--build-lib=."])
def test_a_build_that_fails_leaves_its_cause(option, tmp_path, described):
    pytest.importorskip("setuptools")
    (folder := tmp_path / "flax_cached_attn/kernels/native").mkdir(parents=True)
    (folder / "src").mkdir()
    (folder / "src/handlers.cc").touch()
    (compiler := tmp_path / "compiler").write_text(COMPILER)
    compiler.chmod(0o755)

    def build(program, unknown="none"):
        tools = dict.fromkeys(("CC", "CXX", "LDSHARED", "LDCXXSHARED"), str(program))
        environment = os.environ | tools | {"UNKNOWN": unknown, "FLAX_CACHED_ATTN_BUILD": ""}
        command = [sys.executable, SETUP, "build_ext", "--force", option]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return described(folder)

    first, *missing = build(tmp_path / "absent")
    assert "were not built" in first and ["absent" in line for line in missing] == [True] * 3
    assert build(compiler)[1:] == [] and not list(folder.glob("*.failed"))
    (line,) = build(compiler, unknown="-mavx512f")[1:]
    assert "the avx512 build is missing" in line and "(cc: error: unknown option -mavx512f)" in line


@on_x86
@needs_kernels
@pytest.mark.parametrize(
    ("absent", "switch", "verdict"),
    [
        (["avx512"], "", "native (avx2)"),
        (["avx2"], "avx2", "xla, because FLAX_CACHED_ATTN_NATIVE asks for the avx2 build, which"),
        (["avx2", "avx512"], "", "xla, because the baseline build is slower"),
        (["baseline"], "", "xla, because the baseline build, which finds out"),
    ],
)
def test_missing_builds_are_named(absent, switch, verdict, tmp_path, described):
    for name in {"baseline", "avx2", "avx512"} - set(absent):
        (tmp_path / library._path(name).name).symlink_to(library._path(name))
    first, *missing = described(tmp_path, switch)
    assert first.startswith(verdict)
    assert [line.partition(" build is missing")[0] for line in missing] == [
        f"the {name}" for name in absent
    ]
