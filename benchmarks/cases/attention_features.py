"""What a bias and sinks add to a step, and what a backward pass costs beside Flax's."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import flax_cached_attn as fca
from benchmarks.harness import Report, size, speedup

FEATURES, HEADS = size((512, 8), (32, 2))
FLAX = "Flax's layer"


def _noise(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def _alibi(weights: jax.Array, distances: jax.Array) -> jax.Array:
    return -jnp.abs(weights[:, :1]) * distances[None]


def _buckets(weights: jax.Array, distances: jax.Array) -> jax.Array:
    """A learned bias for each of 32 buckets, which widen from distance 16 to 128, as T5's do."""
    far = 16 + (jnp.log2(jnp.maximum(distances, 16) / 16) * (16 / 3)).astype(jnp.int32)
    return weights[:, jnp.where(distances < 16, distances, jnp.minimum(far, 31))]


def bias_and_sinks(report: Report) -> None:
    capacity, steps = size(4096, 64), size(64, 2)
    layer = fca.MultiHeadAttention(HEADS, decode=True)
    variables = jax.jit(layer.init)(jax.random.key(0), jnp.zeros((1, capacity, FEATURES)))
    inputs = variables["params"], _noise(HEADS, 32), _noise(steps, 1, 1, FEATURES)

    def contender(bias: Callable[..., jax.Array] | None) -> Callable[[int], Any]:
        @functools.partial(jax.jit, donate_argnums=0)
        def decode(cache: Any, filled: int, params: Any, weights: Any, tokens: Any) -> Any:
            terms = (
                {"bias": functools.partial(bias, weights), "sinks": weights[:, 1]} if bias else {}
            )

            def step(cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
                held = {"params": params, "cache": cache}
                y, state = layer.apply(held, x, mutable=["cache"], **terms)
                return state["cache"], y

            index = jnp.full_like(cache["cache_index"], filled)
            return lax.scan(step, cache | {"cache_index": index}, tokens)

        cache = jax.tree.map(jnp.copy, variables["cache"])
        cache |= {name: _noise(*cache[name].shape) for name in ("cached_key", "cached_value")}

        def run(filled: int) -> Any:
            nonlocal cache
            cache, outputs = decode(cache, filled, *inputs)
            return cache, outputs

        return run

    plain, biases = "Neither", {"ALiBi and sinks": _alibi, "T5's buckets and sinks": _buckets}
    runs = {plain: contender(None)} | {name: contender(bias) for name, bias in biases.items()}
    for state, filled in {"empty": 0, "half full": capacity // 2, "full": capacity - steps}.items():
        timings = report.race({n: functools.partial(run, filled) for n, run in runs.items()}, 11)
        report.times("A bias and sinks", f"A step, {state}", timings, "µs", per=steps)
        for name in biases:
            ratio = speedup(timings, plain, name)
            report.target(f"A step with {name}, {state}, over one without", ratio, at_most=1.15)


def backward_pass(report: Report) -> None:
    table, ours = "A backward pass", fca.MultiHeadAttention(HEADS, causal=True)
    flaxs = nn.MultiHeadAttention(HEADS)
    layers = {
        "Ours": ours.apply,
        FLAX: lambda variables, x: flaxs.apply(variables, x, mask=nn.make_causal_mask(x[..., 0])),
    }

    def gradient(layer: Callable[..., jax.Array]) -> Any:
        return jax.jit(jax.grad(lambda *args: jnp.square(layer(*args)).mean(), (0, 1)))

    x = _noise(1, size(512, 8), FEATURES)
    variables = jax.jit(flaxs.init)(jax.random.key(0), x)
    runs = {name: functools.partial(gradient(f), variables, x) for name, f in layers.items()}
    timings = report.race(runs, rounds=11)
    report.times(table, "512 tokens", timings, "ms")
    for name, timing in timings.items():
        report.value(table, name, "The first call", timing.first_call or 0.0, "s")
    report.target("A gradient's time, over Flax's", speedup(timings, FLAX, "Ours"), at_most=1.1)

    # These are only compiled, since Flax's may not fit in memory.
    long, gigabytes = jax.ShapeDtypeStruct((1, size(8192, 16), FEATURES), x.dtype), {}
    for name, layer in layers.items():
        program = gradient(layer).lower(variables, long).compile()
        gigabytes[name] = program.memory_analysis().temp_size_in_bytes / 1e9
        report.value(table, name, "Temporaries at 8,192 tokens", gigabytes[name], "GB")
    report.target("A gradient's temporaries at 8,192 tokens, in GB", gigabytes["Ours"], at_most=1)


CASES = (bias_and_sinks, backward_pass)
