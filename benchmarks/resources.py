"""Compilations, peak memory and the command's start, each measured in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import flax_cached_attn as fca
from benchmarks.harness import SMOL, Row
from benchmarks.models import prompts_of


def _compilations() -> Any:
    attention = fca.MultiHeadAttention(2, decode=True, rope=fca.Rotary())
    model = nn.Sequential([nn.Embed(50, 16), attention, nn.Dense(50)])
    variables = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
    counts: Counter[str] = Counter()

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        counts[fun_name] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    capacities = set()
    for length in range(1, 2049):
        cache = fca.generate(model, variables, [[1] * length], 2, return_cache=True).cache
        capacities.add(max(leaf.size for leaf in jax.tree.leaves(cache)))
    return counts["jit(_prefill)"], counts["jit(decode)"], len(capacities)


def _peak() -> int:
    """In bytes. Linux's `ru_maxrss` would include the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _memory() -> Any:
    load, _ = fca.models.load, jnp.zeros(1)
    import huggingface_hub  # noqa: F401 (so that its own size is not counted as loading)

    before = _peak()
    model, variables = load(SMOL)
    loading = _peak() - before
    jax.block_until_ready(fca.generate(model, variables, prompts_of(1, 8000), 16))
    config = model.config
    cache = 8016 * 2 * config.layers * config.kv_heads * config.head_dim * model.dtype.itemsize
    return sum(leaf.nbytes for leaf in jax.tree.leaves(variables)), cache, loading, _peak()


def _alone(function: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.resources", function]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _within(work: str, value: float, bound: float, unit: str, name: str = "bound") -> Row:
    ours, against = f"{value:.3g} {unit}".strip(), f"{name}: {bound:.3g} {unit}".strip()
    return Row(work=work, ours=ours, against=against, ratio=value / bound, at_most=1)


def suite() -> Iterator[Row]:
    prefills, loops, capacities = _alone("_compilations")
    yield _within("Prompts of 1 to 2,048 tokens, prefills compiled", prefills, 8, "")
    yield _within(
        "Prompts of 1 to 2,048 tokens, loops compiled", loops, capacities, "", "capacities"
    )

    weights, cache, loading, peak = (size / 1e9 for size in _alone("_memory"))
    yield _within(
        "Loading SmolLM2, memory added at the peak", loading, 1.5 * weights, "GB", "1.5 x weights"
    )
    bound, name = weights + 2 * cache + 1, "weights + 2 x cache + 1 GB"
    yield _within("SmolLM2, 8,000-token prompt, peak memory", peak, bound, "GB", name)

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "flax_cached_attn", "What is the capital of France?"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        for name, bound in (("first", 15), ("next", 5)):
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, env=environment)
            yield _within(f"The command, whole {name} run", time.perf_counter() - began, bound, "s")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
