"""Loading the C++ kernels: which build may run, and on how many threads."""

import os
import subprocess
import sys

import pytest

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
