"""One layer of 768 features and 12 heads, beside Flax's."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import flax_cached_attn as fca
from benchmarks import limits
from benchmarks.harness import Report, on_cpu, size, speedup

FEATURES, HEADS = size((768, 12), (128, 2))
FLAX, IN_XLA = "Flax's layer", 'Ours, `backend="xla"`'
BACKENDS = {"Ours": "auto", IN_XLA: "xla"}


def _noise(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def _start(layer: nn.Module, capacity: int) -> tuple[Any, Any]:
    """Random weights, and an empty cache of `capacity` slots."""
    variables = jax.jit(layer.init)(jax.random.key(0), jnp.zeros((1, capacity, FEATURES)))
    return variables["params"], variables["cache"]


def _whole(layer: nn.Module, params: Any, cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    y, state = layer.apply({"params": params, "cache": cache}, x, mutable=["cache"])
    return state["cache"], y


def _by_token(layer: nn.Module, params: Any, cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    return lax.scan(functools.partial(_whole, layer, params), cache, x.swapaxes(0, 1)[:, :, None])


def _carrying(function: Callable[..., tuple[Any, Any]], cache: Any, *args: Any) -> Callable:
    """Calls `function(cache, *args, *more)` with the cache that it last returned, donated."""
    compiled, held = jax.jit(function, donate_argnums=0), [cache]

    def run(*more: Any) -> Any:
        held[0], output = compiled(held[0], *args, *more)
        return held[0], output

    return run


def _feeder(
    feed: Callable[..., Any], layer: nn.Module, capacity: int, time: int
) -> Callable[[int], Any]:
    """A function that feeds `time` tokens to a cache that holds as many as its argument says."""

    def run(cache: Any, params: Any, x: jax.Array, filled: int) -> tuple[Any, jax.Array]:
        index = jnp.full_like(cache["cache_index"], filled)
        return feed(layer, params, cache | {"cache_index": index}, x)

    params, cache = _start(layer, capacity)
    cache |= {name: _noise(*cache[name].shape) for name in ("cached_key", "cached_value")}
    return _carrying(run, cache, params, _noise(1, time, FEATURES))


def against_flax(report: Report) -> None:
    """Flax's layer takes one token at a time, so it prefills in a compiled loop."""
    table, capacity, prompt, steps = "One layer", size(8192, 256), size(512, 8), size(32, 2)
    layers = {n: fca.MultiHeadAttention(HEADS, decode=True, backend=b) for n, b in BACKENDS.items()}
    layers[FLAX] = nn.MultiHeadAttention(HEADS, decode=True)

    def race(feeders: dict[str, Callable[[int], Any]], filled: int) -> dict[str, Any]:
        runs = {name: functools.partial(feeder, filled) for name, feeder in feeders.items()}
        return report.race(runs, rounds=7, seconds=2)

    feeds = {name: _by_token if name == FLAX else _whole for name in layers}
    timings = race({n: _feeder(feeds[n], layers[n], 2 * prompt, prompt) for n in layers}, 0)
    report.times(table, "Prefill, 512 tokens", timings, "ms")
    report.target("A layer's prefill, over Flax's", speedup(timings, "Ours", FLAX), at_least=15)

    feeders = {name: _feeder(_by_token, layer, capacity, steps) for name, layer in layers.items()}
    for state, filled in {"empty": 0, "half full": capacity // 2, "full": capacity - steps}.items():
        timings = race(feeders, filled)
        report.times(table, f"A step, {state}", timings, "µs", per=steps)
        ratio, goal = speedup(timings, "Ours", FLAX), 1 if filled else 25
        report.target(f"A layer's step, {state}, over Flax's", ratio, at_least=goal)
        ratio = speedup(timings, IN_XLA, FLAX)
        report.target(f"A layer's step in XLA, {state}, over Flax's", ratio, at_least=1.2)


def window(report: Report) -> None:
    layer = fca.MultiHeadAttention(HEADS, decode=True, window=256, rope=fca.Rotary())

    def steps(cache: Any, params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        def sixteen(cache: Any, _: None) -> tuple[Any, jax.Array]:
            cache, y = _by_token(layer, params, cache, x)
            return fca.rewind(cache, 16), y

        return lax.scan(sixteen, cache, length=16)

    table, contenders, (params, empty) = "A window", {}, _start(layer, 1)
    feed, chunk = jax.jit(functools.partial(_whole, layer)), _noise(1, 100, FEATURES)
    for name, tokens in (("After 300 tokens", 300), ("After 10,000 tokens", size(10_000, 400))):
        cache = empty
        for _ in range(tokens // 100):
            cache = feed(params, cache, chunk)[0]
        report.value(table, name, "Cache", sum(x.nbytes for x in jax.tree.leaves(cache)), "bytes")
        contenders[name] = _carrying(steps, cache, params, _noise(1, 16, FEATURES))
    timings = report.race(contenders, rounds=7)
    report.times(table, "A step", timings, "µs", per=256)
    report.target("A window's step, late over early", speedup(timings, *contenders), at_most=1.1)


def counters(report: Report) -> None:
    calls = size(500, 2)

    def both(cache: Any, n: jax.Array) -> tuple[Any, None]:
        return fca.reset(fca.rewind(cache, n), n > 0), None

    def often(capacity: int) -> Callable[[], None]:
        cache = _start(fca.MultiHeadAttention(HEADS, decode=True), capacity)[1]
        once = _carrying(both, cache, jnp.zeros(1, jnp.int32))

        def run() -> None:
            for _ in range(calls):
                jax.block_until_ready(once())

        return run

    contenders = {f"Capacity {n:,}": often(n) for n in (256, size(32768, 512))}
    timings = report.race(contenders, rounds=9)
    report.times("Rewinding", "`rewind` and `reset`", timings, "µs", per=calls)
    ratio = speedup(timings, *contenders)
    report.target("`rewind` and `reset`, a large cache over a small", ratio, at_most=1.25)


def attention_alone(report: Report) -> None:
    """Over enough separate caches that none stays in the processor's own."""
    keys, layers, batch = size(8192, 64), size(16, 2), 1 if on_cpu() else 8
    dtype = jnp.dtype(jnp.float32 if on_cpu() else jnp.bfloat16)
    token, sizes = _noise(batch, 1, HEADS, 64).astype(dtype), {}

    def contender(name: str, cache_dtype: Any) -> Callable[[], Any]:
        layer = fca.CachedAttention(decode=True, max_length=keys, cache_dtype=cache_dtype)
        past = _noise(batch, keys - 1, HEADS, 64).astype(dtype)
        full = jax.jit(lambda x: layer.apply({}, x, x, x, mutable=["cache"])[1]["cache"])(past)
        sizes[name] = layers * sum(leaf.nbytes for leaf in jax.tree.leaves(full))

        def step(caches: list[Any], x: jax.Array) -> tuple[list[Any], jax.Array]:
            kept = []
            for cache in caches:
                x, state = layer.apply({"cache": cache}, x, token, token, mutable=["cache"])
                kept.append(fca.rewind(state["cache"], 1))
            return kept, x

        return _carrying(step, [jax.tree.map(jnp.copy, full) for _ in range(layers)], token)

    table, plain, int8, memory = "Attention alone", f"{dtype} cache", "int8 cache", "A plain read"
    contenders = {plain: contender(plain, dtype), int8: contender(int8, jnp.int8)}
    sizes[memory] = limits.BYTES
    timings = report.race(contenders | {memory: limits.reader()}, rounds=11)
    report.times(table, "A step", {name: timings[name] for name in contenders}, "ms", per=layers)
    for name, timing in timings.items():
        report.value(table, name, "Read", [sizes[name] / s / 1e9 for s in timing.repeats], "GB/s")
    share = speedup(timings, plain, memory) * sizes[plain] / sizes[memory]
    report.target("Attention's share of the memory's bandwidth", share, at_least=0.7)
    report.target(f"Attention, int8 over {dtype}", speedup(timings, int8, plain), at_least=2)


CASES = (against_flax, window, counters, attention_alone)
