"""SmolLM2-135M on many rows: samples of one prompt, large batches, a long prefill, and scores."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import flax_cached_attn as fca
from benchmarks.cases.libraries import BFLOAT16, BOTH, EXACT
from benchmarks.checkpoints import SMOL, generating, load, random_prompts
from benchmarks.harness import Contender, Report, Seconds, size, speedup
from benchmarks.peers import openvino, transformers

TABLE, SCORES = "Many rows", "Scores"
SAMPLES, PROMPT, STEPS = 16, size(1000, 70), size(32, 2)
SAMPLING = {"num_samples": SAMPLES, "temperature": 1.0, "key": jax.random.key(0)}
_OPTIONS = {
    EXACT: {},
    BFLOAT16: {"dtype": "bfloat16"},
    BOTH: {"dtype": "bfloat16", "weights": "int8"},
}


def _ours(make: Callable[[fca.TextModel], Contender]) -> dict[str, Contender]:
    return {name: make(load(SMOL, **options)) for name, options in _OPTIONS.items()}


def _steps_after(text: fca.TextModel, prompt: np.ndarray) -> Callable[[], Seconds]:
    """The time from a stream's first token to its last, which leaves out the prefill."""

    def run() -> Seconds:
        stream = fca.stream(text.model, text.variables, prompt, STEPS + 1, **SAMPLING)
        next(stream)
        began = time.perf_counter()
        assert len(list(stream)) == STEPS
        return Seconds(time.perf_counter() - began)

    return run


def samples(report: Report) -> None:
    prompt, short = random_prompts(1, PROMPT), "After 8 tokens"
    contenders = _ours(functools.partial(_steps_after, prompt=prompt))
    contenders[short] = _steps_after(load(SMOL, dtype="bfloat16"), random_prompts(1, 8))
    peers = openvino.sampling(SMOL, prompt, SAMPLES, STEPS)
    timings = report.race(contenders | peers, rounds=5, seconds=12)
    cost = timings[BFLOAT16].median / timings.pop(short).median
    report.rates(TABLE, "16 samples after 1,000 tokens", timings, tokens=SAMPLES * STEPS)
    ratio = speedup(timings, BFLOAT16, "OpenVINO, float16")
    report.target("16 samples: bfloat16, over OpenVINO", ratio, at_least=1.8)
    report.target("16 samples: a step after 1,000 tokens, over one after 8", cost, at_most=1.35)

    def cache_bytes(samples: int) -> int:
        text, options = load(SMOL), SAMPLING | {"num_samples": samples}
        stream = fca.stream(text.model, text.variables, prompt, STEPS + 1, **options)
        next(stream)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(stream._rows.caches))

    ratio = cache_bytes(SAMPLES) / cache_bytes(1)
    report.target("16 samples: the cache's bytes, over one row's", ratio, at_most=2)


def _generating(report: Report, column: str, prompts: np.ndarray, new: int) -> None:
    contenders = _ours(lambda text: generating(text, prompts, new))
    timings = report.race(contenders | openvino.contenders(SMOL, prompts, new), 3, seconds=20)
    report.rates(TABLE, column, timings, tokens=prompts.size if new == 1 else len(prompts) * new)
    ratio = speedup(timings, BFLOAT16, "OpenVINO, float16")
    report.target(f"{column}: bfloat16, over OpenVINO", ratio, at_least=1.1)


def large_batch(report: Report) -> None:
    _generating(report, "Decode, batch 64", random_prompts(64, 4), size(32, 2))


def long_prefill(report: Report) -> None:
    _generating(report, "Prefill, 4,000 tokens", random_prompts(1, size(4000, 70)), 1)


def _scoring(prompts: Any, continuations: Any) -> Callable[[fca.TextModel], Contender]:
    return lambda text: lambda: fca.score(text.model, text.variables, prompts, continuations)


def pairs(report: Report) -> None:
    before, after = size(128, 8), size(64, 4)
    texts = random_prompts(8, before + after)
    contenders = _ours(_scoring(texts[:, :before], texts[:, before:]))
    peers = {
        f"transformers, {dtype}": transformers.scoring(SMOL, texts, after, dtype)
        for dtype in ("float32", "bfloat16")
    }
    timings = report.race(contenders | peers)
    report.times(SCORES, "8 pairs of 128 and 64 tokens", timings, "s")
    ratio = speedup(timings, BFLOAT16, *peers)
    report.target("8 pairs: bfloat16, over transformers in its faster type", ratio, at_least=1.5)


def choices(report: Report) -> None:
    """Six questions with four choices each, behind the same examples."""
    random = np.random.default_rng(0)

    def words(count: int) -> list[int]:
        return random.integers(100, 30_000, count).tolist()

    examples, questions = words(size(400, 80)), [words(24 + n) for n in range(6)]
    prompts = [examples + question for question in questions for _ in range(4)]
    answers = [words(3 + n % 5) for n in range(len(prompts))]
    distinct = random_prompts(1, sum(map(len, (examples, *questions, *answers))))
    prefill = {"A prefill": generating(load(SMOL, dtype="bfloat16"), distinct, 1)}
    timings = report.race(_ours(_scoring(prompts, answers)) | prefill)
    ratio = timings[BFLOAT16].median / timings.pop("A prefill").median
    report.times(SCORES, "24 choices behind 400 shared tokens", timings, "s")
    report.target("24 choices, over a prefill of the distinct tokens", ratio, at_most=1.5)


CASES = (samples, large_batch, long_prefill, pairs, choices)
