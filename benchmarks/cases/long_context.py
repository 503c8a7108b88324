"""SmolLM2-135M's decoding after 4,096 tokens, with each type of cache."""

import functools
import time
from collections.abc import Callable

import jax

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, load, random_prompts
from benchmarks.harness import Prepared, Report, Seconds, Timing, size
from benchmarks.peers import llama_cpp

DEPTH, NEW, REPEATS = size(4096, 64), size(48, 4), size(3, 1)
CAPACITY = DEPTH + 64


def decode(report: Report) -> None:
    """A short call's time is taken from a long one's, to leave out the copying of the cache."""

    def after_prompt(cache_dtype: str) -> Prepared:
        def prepare() -> Callable[[], Seconds]:
            text = load(SMOL)
            model, prompt = text.model.clone(cache_dtype=cache_dtype), random_prompts(1, DEPTH)
            generate = functools.partial(fca.generate, model, text.variables, max_length=CAPACITY)
            cache = generate(prompt, 0, return_cache=True).cache

            def seconds(new: int) -> float:
                began = time.perf_counter()
                jax.block_until_ready(generate([[100]], new, cache=cache))
                return time.perf_counter() - began

            def run() -> Seconds:
                return Seconds(seconds(NEW + 2) - seconds(2))

            seconds(2)
            return run

        return Prepared(prepare)

    kinds = ("float32", "bfloat16", "int8")
    timings = report.race({f"Ours, exact, {k} cache": after_prompt(k) for k in kinds}, REPEATS)
    report.rates("After 4,096 tokens", "Decode", timings, tokens=NEW)
    if llama_cpp.is_installed():
        timing = Timing(llama_cpp.seconds_at_depth(SMOL, "Q8_0", DEPTH, NEW, REPEATS))
        report.rates("After 4,096 tokens", "Decode", {"llama.cpp, Q8_0": timing}, tokens=NEW)


CASES = (decode,)
