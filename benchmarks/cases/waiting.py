"""How long a person waits for the compiler and for the host, on a tiny model in Flax's layers.

The unit of compiling is one plain `jax.jit` of the model's uncached pass.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.harness import Report, Seconds, compilations, size, speedup

CONFIG = dataclasses.replace(
    llamas.TINY, layers=size(16, 2), features=32, embedding_features=32, mlp_features=64, head_dim=8
)
KEY = jax.random.key(0)
OPTIONS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.7, "key": KEY},
    {"top_p": 0.9, "key": KEY},
    {"eos_id": 2},
    {"top_k": 40, "repetition_penalty": 1.1, "eos_id": [2, 3], "key": KEY},
]
# The batch, the longest prompt and the new tokens of each call.
CALLS = [(1, 10, 20), (1, 25, 40), (2, 14, 20), (3, 40, 30), (1, 110, 60), (4, 20, 20)]
CALLS += [(5, 70, 50), (2, 33, 25), (7, 12, 40), (6, 90, 30), (1, 55, 20), (3, 18, 60)]


def _model(**fields: Any) -> Any:
    return llamas.UserLlama(CONFIG, jnp.float32, **fields)


def _prompts(batch: int, longest: int) -> list[list[int]]:
    return [[5] * max(longest - 3 * row, 1) for row in range(batch)]


def _seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def _unit(variables: Any) -> float:
    def once() -> float:
        uncached = _model(options=(("decode", False), ("causal", True)))
        return _seconds(
            lambda: jax.jit(lambda *x: uncached.apply(*x))(variables, np.ones((1, 10), int))
        )

    return float(np.median([once() for _ in range(3)]))


def notebook(report: Report) -> None:
    """It times first calls, so it must be its part's first case."""
    model = _model()
    variables = jax.block_until_ready(llamas.random_weights(model))
    unit = _unit(variables)
    times = [
        _seconds(
            functools.partial(fca.generate, model, variables, _prompts(*shape), new, **options)
        )
        for (*shape, new), options in zip(CALLS, itertools.cycle(OPTIONS))
    ]
    for row, seconds, goal in (
        ("The first `generate`", times[0], 4.5),
        ("Twelve calls", sum(times), 15),
    ):
        report.value("Waiting", row, "Time", seconds, "s")
        report.value("Waiting", row, "Over one plain `jit`", seconds / unit)
        report.target(f"{row}, over one plain jit", seconds / unit, at_most=goal)

    fca.score(model, variables, [[n, 1] for n in range(8)], [[1, 2, 3]] * 8)
    with compilations() as names:
        for batch in (5, 6, 7):
            fca.generate(model, variables, _prompts(batch, 30), 9, min_p=0.1, eos_id=7, key=KEY)
            fca.score(model, variables, [[n, 1] for n in range(batch)], [[1, 2]] * batch)
    programs = "jit(prefill)", "jit(short_prompts)", "jit(decode)", "jit(rate_chunk)"
    of_the_model = [name for name in names if name in programs]
    report.target("Compilations of the model for 5 to 7 rows after 8", len(of_the_model), at_most=0)


def traces(report: Report) -> None:
    """How often a first `generate` calls the model's own code."""
    linen, module = _model(), llamas.random_nnx_llama(CONFIG, jnp.float32, False, jnp.float32)
    for name, model in (("linen", (linen, llamas.random_weights(linen))), ("NNX", (module,))):
        numbers = itertools.count()

        def counted(module: Any, tokens: Any, logits_at: Any, numbers: Any = numbers) -> Any:
            next(numbers)
            return module(tokens, logits_at)

        fca.generate(*model, _prompts(1, 10), 20, method=counted)
        report.target(f"Traces of a {name} model in a first call", next(numbers), at_most=4)


def proof(report: Report) -> None:
    """A model's first check, beside one trace of it; and what is left of that in a warm call."""
    variables, numbers = llamas.random_weights(_model()), itertools.count(1000)

    def first(**options: Any) -> Callable[[], Any]:
        # A stream checks its model when it is made, and computes nothing until it is read.
        return lambda: (
            fca.stream(
                _model(options=(("max_length", next(numbers)),)), variables, [[5]], 20, **options
            )
            and None
        )

    timings = report.race({"With": first(), "Without": first(check_model=False)}, rounds=3)
    added = timings["With"].median - timings["Without"].median
    report.value("Waiting", "Of the first, the proof", "Time", added, "s")
    report.target("The proof, over the trial trace", added / timings["Without"].median, at_most=1)
    call = functools.partial(fca.generate, _model(), variables, [[5] * 4], 2)
    timings = report.race({"With": call, "Without": functools.partial(call, check_model=False)}, 31)
    report.target(
        "A warm call with the proof, over one without",
        speedup(timings, "Without", "With"),
        at_most=1.05,
    )


def _repeated(function: Callable[[], Any]) -> Callable[[], Seconds]:
    """Calls come one after another, as in a user's loop."""
    return lambda: Seconds(np.median([_seconds(function) for _ in range(size(15, 1))]))


def host(report: Report) -> None:
    model, prompt = _model(), np.ones((1, 4), np.int32)
    variables = llamas.random_weights(model)
    module = llamas.random_nnx_llama(CONFIG, jnp.float32, False, jnp.float32)
    pinned = fca.nnx.pin(module)
    jitted = jax.jit(lambda variables, prompt: fca.generate(model, variables, prompt, 2))
    engines = {x: fca.Engine(x, max_rows=2, max_length=64) for x in (module, pinned)}

    def add(model: Any) -> None:
        engines[model].cancel(engines[model].add([5], 2))

    contenders = {
        "Under your `jit`": lambda: jitted(variables, prompt),
        "linen": lambda: fca.generate(model, variables, prompt, 2),
        "NNX, pinned": lambda: fca.generate(pinned, prompt, 2),
        "NNX": lambda: fca.generate(module, prompt, 2),
    }
    others = {"split": lambda: nnx.split(module) and None, "add": functools.partial(add, pinned)}
    others["add, not pinned"] = functools.partial(add, module)
    timings = report.race({name: _repeated(f) for name, f in (contenders | others).items()})
    report.times("A warm call", "2 tokens", {name: timings[name] for name in contenders}, "ms")
    adding = {"NNX, pinned": timings["add"], "NNX": timings["add, not pinned"]}
    report.times("A warm call", "`Engine.add`", adding, "ms")
    for name in ("linen", "NNX, pinned"):
        ratio = speedup(timings, "Under your `jit`", name)
        report.target(f"A warm call for {name}, over one under jit", ratio, at_most=2.2)
    added = (timings["NNX"].median - timings["linen"].median) / timings["split"].median
    report.target("What NNX adds to it, over one nnx.split", added, at_most=1.5)
    report.target("Engine.add for a pinned model, in ms", 1e3 * timings["add"].median, at_most=6.2)


CASES = (notebook, traces, proof, host)
