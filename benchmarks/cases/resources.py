"""Peak memory, and the time that the command takes from its start to its end."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, folder, random_prompts
from benchmarks.harness import Report, size


def _peak() -> int:
    """In bytes. Linux's `ru_maxrss` would include the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(report: Report) -> None:
    """It reads the peak of the whole process, so it must be its part's first case."""
    load, path, tokens = fca.models.load, folder(SMOL), size(4000, 16)
    jax.block_until_ready(jnp.zeros(1))  # so that JAX's own start is not counted as loading
    before = _peak()
    model, variables = load(path)
    loading = _peak() - before
    jax.block_until_ready(fca.generate(model, variables, random_prompts(1, tokens), 16))
    config, weights = model.config, sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
    cache = (tokens + 16) * 2 * config.layers * config.kv_heads * config.head_dim * 4
    for row, amount in {
        "The weights": weights,
        "Added by loading them, at the peak": loading,
        "The cache of a 4,000-token prompt": cache,
        "The whole process with that prompt, at the peak": _peak(),
    }.items():
        report.value("Memory", row, "Memory", amount / 1e9, "GB")
    report.target("Memory added by loading, over the weights", loading / weights, at_most=1.5)
    spare = (_peak() - weights - 2 * cache) / 1e9
    report.target("GB at the peak beyond the weights and twice the cache", spare, at_most=1)


def command(report: Report) -> None:
    arguments = [sys.executable, "-m", "flax_cached_attn", "--model", str(folder(SMOL))]
    with tempfile.TemporaryDirectory() as programs:
        for row, goal in (("The first run", 15), ("The next, with its programs stored", 5)):
            began = time.perf_counter()
            subprocess.run(
                [*arguments, "What is the capital of France?"],
                check=True,
                capture_output=True,
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": programs},
            )
            seconds = time.perf_counter() - began
            report.value("The command", row, "Start to end", seconds, "s")
            report.target(f"The command's seconds: {row.lower()}", seconds, at_most=goal)


CASES = (memory, command)
