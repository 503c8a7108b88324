"""Many requests of mixed lengths through an `Engine`, and the scoring of choices."""

import gc
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.checkpoints import SMOL, load, random_prompts
from benchmarks.harness import Prepared, Report, Timing, compilations, size, speedup
from benchmarks.peers import transformers

REQUESTS, ROWS = size((64, 16), (8, 2))
PROMPTS, ANSWERS = size(((16, 400), (8, 200)), ((2, 12), (2, 8)))


def _lengths(bounds: tuple[int, int], seed: int) -> list[int]:
    """Spread evenly on a log scale, so that most are short, and shuffled."""
    lengths = np.geomspace(*bounds, REQUESTS).round().astype(int)
    return np.random.default_rng(seed).permutation(lengths).tolist()


def _prompts(lengths: Sequence[int], seed: int) -> list[list[int]]:
    random = np.random.default_rng(seed)
    return [random.integers(100, 30_000, length).tolist() for length in lengths]


def _serve(engine: Any, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
    """Returns, for each step during which a request waited, the tokens that each row decoded."""
    waiting = {engine.add(p, max_new_tokens=n) for p, n in zip(prompts, limits, strict=True)}
    gained, total = [], 0
    while engine.busy:
        updates = engine.step()
        # A request's first token comes from its prefill, and takes no decode slot.
        counts = [len(update.tokens) - (update.request in waiting) for update in updates]
        waiting -= {update.request for update in updates}
        total += sum(len(update.tokens) for update in updates)
        if waiting and counts:
            gained.append(counts)
    assert total == sum(limits)
    return gained


def workload() -> tuple[list[list[int]], list[int]]:
    """The prompts, and the length of each answer."""
    return _prompts(_lengths(PROMPTS, 0), 0), _lengths(ANSWERS, 1)


def record(report: Report, timings: Mapping[str, Timing]) -> None:
    report.times("Many requests", "All 64", timings, "s")
    report.rates("Many requests", "Answers", timings, tokens=sum(workload()[1]))


def mixed_lengths(report: Report) -> None:
    text, (prompts, limits) = load(SMOL), workload()
    lengths, seeds, steps, compiled = list(map(len, prompts)), itertools.count(), [], []

    def in_an_engine() -> Callable[[], None]:
        capacity = PROMPTS[1] + ANSWERS[1]
        engine = fca.Engine(text.model, text.variables, max_rows=ROWS, max_length=capacity)
        _serve(engine, _prompts(lengths[:4], REQUESTS), [ANSWERS[0]] * 4)

        def run() -> None:
            # Each repeat has new tokens, or the engine would reuse the prompts left in its rows.
            with compilations() as names:
                steps.extend(_serve(engine, _prompts(lengths, next(seeds)), limits))
            compiled.extend(names)

        return run

    def in_one_batch() -> Callable[[], Any]:
        """Under `jit` the shapes are fixed, so every row pays for the longest prompt and answer."""

        def run(variables: Any, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
            options = {"prompt_lengths": lengths, "check_model": False}
            return fca.generate(text.model, variables, tokens, ANSWERS[1], **options).tokens

        padded = [prompt + [0] * (PROMPTS[1] - len(prompt)) for prompt in prompts]
        arguments = (text.variables, jnp.array(padded), jnp.array(lengths))
        program = jax.jit(run).lower(*arguments).compile()
        return lambda: program(*arguments)

    ours, padded = f"Ours, an `Engine` of {ROWS} rows", "Ours, one padded batch"
    # Of the settings that we tried, these were the fastest on a CPU.
    settings = {"max_requests_per_batch": REQUESTS, "max_batch_tokens": 128, "page_size": 32}
    peer = "transformers, continuous batching"
    contenders = {
        ours: Prepared(in_an_engine),
        padded: Prepared(in_one_batch),
        peer: transformers.continuous_batching(SMOL, prompts, limits, num_blocks=512, **settings),
    }
    timings = report.race(contenders, rounds=1)
    record(report, timings)
    useful = sum(map(sum, steps)) / (ROWS * sum(map(max, steps)))
    report.value("Many requests", ours, "Useful decode slots", 100 * useful, "%")
    report.value("Many requests", ours, "Compilations", len(compiled))
    report.target("An engine, over one padded batch", speedup(timings, ours, padded), at_least=2.5)
    report.target(
        "An engine, over transformers' continuous batching",
        speedup(timings, ours, peer),
        at_least=3,
    )
    report.target("Decode slots that do useful work while requests wait", useful, at_least=0.9)
    goal = f"Compilations after an engine's first four requests {', '.join(compiled)}".strip()
    report.target(goal, len(compiled), at_most=0)


def choices(report: Report) -> None:
    """Four continuations of 4 tokens, beside an uncached pass over each whole sequence."""
    text, prompt = load(SMOL), random_prompts(1, size(500, 12))[0].tolist()
    endings, found = _prompts([4] * 4, 1), {}
    whole = jnp.array([prompt + ending for ending in endings])

    @jax.jit
    def full_pass(variables: Any, tokens: jax.Array) -> jax.Array:
        apply = fca.accelerate(lambda variables, tokens: text.model.apply(variables, tokens))
        logprobs = jax.nn.log_softmax(apply(variables, tokens[None])[0, -5:-1])
        return logprobs[jnp.arange(4), tokens[-4:]]

    def scored() -> None:
        scores = fca.score(text.model, text.variables, [prompt] * 4, endings)
        found["`score`"] = np.asarray(scores.logprobs)

    def passes() -> None:
        found["Four full passes"] = np.array([full_pass(text.variables, row) for row in whole])

    contenders = {"`score`": scored, "Four full passes": passes}
    timings = report.race(contenders, rounds=3, seconds=4)
    np.testing.assert_allclose(*found.values(), atol=1e-2)
    report.times("Scoring", "Four choices", timings, "s")
    report.target("Four choices, over four full passes", speedup(timings, *contenders), at_least=3)


def _resident_megabytes() -> float:
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def long_run(report: Report) -> None:
    """Requests of 4 to 16 tokens with answers of 4, through a model of two tiny layers."""
    model, count = llamas.UserLlama(llamas.TINY, jnp.float32), size(1000, 20)
    engine = fca.Engine(model, llamas.random_weights(model), max_rows=16, max_length=32)
    random = np.random.default_rng(0)

    def serve(count: int) -> tuple[float, float]:
        prompts = [random.integers(0, 512, n).tolist() for n in random.integers(4, 17, count)]
        began = time.perf_counter()
        _serve(engine, prompts, [4] * count)
        return (time.perf_counter() - began) / count * 1e3, _resident_megabytes()

    serve(count // 10)
    first, *_, last = [serve(count) for _ in range(10)]
    for row, (each, memory) in {"The first 1,000": first, "The last 1,000": last}.items():
        report.value("10,000 requests", row, "A request", each, "ms")
        report.value("10,000 requests", row, "The process after them", memory, "MB")
    report.target("A request's time, at 10,000 over at 1,000", last[0] / first[0], at_most=1.1)
    report.target("Memory, at 10,000 requests over at 1,000", last[1] / first[1], at_most=1.02)


CASES = (long_run, mixed_lengths, choices)
