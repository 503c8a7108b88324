"""Peak memory, and the time that the command takes from its start to its end."""

import functools
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, folder, random_prompts
from benchmarks.harness import Report, size, speedup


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


_QUESTION = "What is the capital of France?"
_WITH_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(tokenizer.decode(model.generate(**inputs, do_sample=False, max_new_tokens=200)[0]))
"""


def command(report: Report) -> None:
    ours, theirs = "Ours, a later run", "A transformers script"
    with tempfile.TemporaryDirectory() as programs:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": programs}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def run(*start: str) -> None:
            arguments = [sys.executable, *start, str(folder(SMOL)), _QUESTION]
            subprocess.run(arguments, check=True, capture_output=True, input=b"", env=environment)

        runs = {ours: functools.partial(run, "-m", "flax_cached_attn", "--model")}
        if importlib.util.find_spec("transformers"):
            runs[theirs] = functools.partial(run, "-c", _WITH_TRANSFORMERS)
        timings = report.race(runs, rounds=3, seconds=20)
    report.value(
        "The command", "Ours, the first run", "Start to end", timings[ours].first_call, "s"
    )
    report.times("The command", "Start to end", timings, "s")
    report.target("A later run, over the script", speedup(timings, theirs, ours), at_most=0.5)


CASES = (memory, command)
