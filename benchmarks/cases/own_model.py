"""A model of SmolLM2-135M's shapes as a user would write it, beside the bundled decoder."""

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.checkpoints import random_prompts
from benchmarks.harness import Report, Seconds, on_cpu, size, speedup
from flax_cached_attn.models.decoder import Decoder

TABLE, BUNDLED = "Your own model", "The bundled decoder"
CONFIG = size(llamas.SMOL_135M, dataclasses.replace(llamas.TINY, vocabulary=30_000))
NEW = size(40, 4)
STACKS = {"unrolled": False, "scanned": True}


def _models() -> dict[str, tuple[Any, ...]]:
    """The first arguments of `generate` for each. All have random bfloat16 weights."""
    dtype = jnp.dtype(jnp.float32 if on_cpu() else jnp.bfloat16)
    linen = {BUNDLED: Decoder(CONFIG, dtype)}
    linen |= {f"linen, {name}": llamas.UserLlama(CONFIG, dtype, s) for name, s in STACKS.items()}
    models = {name: (m, llamas.random_weights(m, jnp.bfloat16)) for name, m in linen.items()}
    for name, scanned in STACKS.items():
        models[f"NNX, {name}"] = (llamas.random_nnx_llama(CONFIG, dtype, scanned, jnp.bfloat16),)
    return models


def decode(report: Report) -> None:
    """A token's time is a long call's less a short one's; the short call is reported too."""
    models, prompt = jax.block_until_ready(_models()), random_prompts(1, 4)
    short_calls: dict[tuple[str, int], list[float]] = {}

    def call(name: str, new: int, capacity: int) -> float:
        began = time.perf_counter()
        jax.block_until_ready(fca.generate(*models[name], prompt, new, max_length=capacity))
        return time.perf_counter() - began

    def token(name: str, capacity: int) -> Seconds:
        short = call(name, 2, capacity)
        short_calls.setdefault((name, capacity), []).append(short)
        return Seconds((call(name, 2 + NEW, capacity) - short) / NEW)

    # What a process does only once must not be charged to the first contender.
    capacities = size((128, 4096), (32, 64))
    small = dataclasses.replace(llamas.TINY, layers=1, vocabulary=CONFIG.vocabulary)
    tiny = llamas.UserLlama(small, jnp.float32)
    fca.generate(tiny, llamas.random_weights(tiny), prompt, 2, max_length=capacities[0])

    for capacity in capacities:
        contenders = {name: functools.partial(token, name, capacity) for name in models}
        timings = report.race(contenders, rounds=4, seconds=4)
        report.times(TABLE, f"A token, capacity {capacity:,}", timings, "ms")
        for name in list(models)[1:]:
            goal = f"A token at capacity {capacity:,}: {name}, over the bundled decoder"
            report.target(goal, speedup(timings, BUNDLED, name), at_most=1.25)
        for stack in STACKS:
            ratio = speedup(timings, f"linen, {stack}", f"NNX, {stack}")
            goal = f"A token at capacity {capacity:,}: NNX over linen, {stack}"
            report.target(goal, ratio, at_most=1.1)

    for name in models:
        first, *later = short_calls[name, capacities[0]]
        report.value(TABLE, name, "A call for 2 tokens", [1e3 * s for s in later], "ms")
        report.value(TABLE, name, "The first such call", first, "s")
        if name != BUNDLED:
            goal = f"The first call: {name}, over the bundled decoder"
            report.target(goal, first / short_calls[BUNDLED, capacities[0]][0], at_most=1.5)


def early_end(report: Report) -> None:
    """A short answer, for which a long one's cache is made."""
    model = llamas.UserLlama(CONFIG, jnp.float32)
    variables, prompt = llamas.random_weights(model, jnp.bfloat16), random_prompts(1, 4)
    options = {"eos_id": 7, "logit_bias": {7: 1e4}, "min_new_tokens": NEW}
    runs = {
        f"`max_new_tokens={new}`": functools.partial(
            fca.generate, model, variables, prompt, new, **options
        )
        for new in (NEW + 1, size(4000, 300))
    }
    timings = report.race(runs, rounds=7)
    report.times("An early EOS", "A token", timings, "ms", per=NEW + 1)
    report.target("An early EOS, over a short limit", speedup(timings, *runs), at_most=1.1)


CASES = (decode, early_end)
