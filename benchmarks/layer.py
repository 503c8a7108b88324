"""One layer of 768 features and 12 heads, beside Flax's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import flax_cached_attn as fca
from benchmarks import limits
from benchmarks.harness import Row, Timing, duration, faster, on_cpu, race, slower

FEATURES, HEADS = 768, 12


def _noise(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def _start(layer: nn.Module, capacity: int) -> tuple[Any, Any]:
    variables = jax.jit(layer.init)(jax.random.key(0), jnp.zeros((1, capacity, FEATURES)))
    return variables["params"], variables["cache"]


def _whole(layer: nn.Module, params: Any, cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    y, state = layer.apply({"params": params, "cache": cache}, x, mutable=["cache"])
    return state["cache"], y


def _by_token(layer: nn.Module, params: Any, cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    return lax.scan(functools.partial(_whole, layer, params), cache, x.swapaxes(0, 1)[:, :, None])


def _carrying(
    function: Callable[..., tuple[Any, Any]], cache: Any, *args: Any
) -> Callable[[], Any]:
    """Calls `function(cache, *args)` with the cache that it last returned, donated."""
    compiled, held = jax.jit(function, donate_argnums=0), [cache]

    def run() -> Any:
        held[0], output = compiled(held[0], *args)
        return held[0], output

    return run


def _from_empty(feed: Callable[..., Any], layer: nn.Module, capacity: int, time: int) -> Callable:
    def run(cache: Any, params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        return feed(layer, params, cache | {"cache_index": jnp.zeros_like(cache["cache_index"])}, x)

    params, cache = _start(layer, capacity)
    return _carrying(run, cache, params, _noise(1, time, FEATURES))


def _each(timings: dict[str, Timing], count: int) -> dict[str, Timing]:
    return {name: Timing(t.seconds / count, t.compile_seconds) for name, t in timings.items()}


def against_flax() -> Iterator[Row]:
    stock = nn.MultiHeadAttention(HEADS, decode=True)
    ours = {b: fca.MultiHeadAttention(HEADS, decode=True, backend=b) for b in ("auto", "xla")}
    prompts = {name: _from_empty(_whole, layer, 1024, 512) for name, layer in ours.items()}
    prompts = race(prompts | {"Flax's, scanned": _from_empty(_by_token, stock, 1024, 512)})
    steps = {"Flax's": _from_empty(_by_token, stock, 8192, 128)}
    for name, layer in ours.items():
        steps[name] = _from_empty(_by_token, layer, 8192, 128)
        steps[f"capacity 256, {name}"] = _from_empty(_by_token, layer, 256, 128)
    steps = _each(race(steps), 128)
    for name in ours:
        work = f"Layer, 512-token prompt, capacity 1,024 (`{name}`)"
        yield faster(work, prompts, "Flax's, scanned", 15, ours=name)
        work = f"Layer, a step with up to 128 of 8,192 slots filled (`{name}`)"
        yield faster(work, steps, "Flax's", 25, ours=name)
        yield slower(work, steps, name, f"capacity 256, {name}", 1.5)


def window() -> Iterator[Row]:
    layer = fca.MultiHeadAttention(HEADS, decode=True, window=256, rope=fca.Rotary())
    contenders, sizes = {}, {}

    def steps(cache: Any, params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        def sixteen(cache: Any, _: None) -> tuple[Any, jax.Array]:
            cache, y = _by_token(layer, params, cache, x)
            return fca.rewind(cache, 16), y

        return lax.scan(sixteen, cache, length=16)

    for name, tokens in (("ours", 10_000), ("after 300", 300)):
        params, cache = _start(layer, 1)
        cache, _ = _whole(layer, params, cache, _noise(1, tokens, FEATURES))
        sizes[name] = sum(leaf.nbytes for leaf in jax.tree.leaves(cache))
        contenders[name] = _carrying(steps, cache, params, _noise(1, 16, FEATURES))
    work = "Window of 256 after 10,000 tokens"
    yield slower(f"{work}, a step", _each(race(contenders, 21), 256), "ours", "after 300", 1.1)
    ours, base = sizes.values()
    against = f"after 300: {base} bytes"
    yield Row(
        work=f"{work}, memory",
        ours=f"{ours} bytes",
        against=against,
        ratio=ours / base,
        at_most=1.1,
    )


def counters() -> Iterator[Row]:
    def both(cache: Any, n: jax.Array) -> tuple[Any, None]:
        return fca.reset(fca.rewind(cache, n), n > 0), None

    def often(capacity: int) -> Callable[[], None]:
        cache = _start(fca.MultiHeadAttention(HEADS, decode=True), capacity)[1]
        once = _carrying(both, cache, jnp.zeros(1, jnp.int32))

        def run() -> None:
            for _ in range(500):
                jax.block_until_ready(once())

        return run

    timings = _each(race({"ours": often(32768), "capacity 256": often(256)}, 9), 500)
    yield slower(
        "`rewind` and `reset`, donated, capacity 32,768", timings, "ours", "capacity 256", 1.25
    )


def attention_alone() -> Iterator[Row]:
    """Over enough separate caches that none stays in the processor's own."""
    keys, layers, batch = 8192, 16, 1 if on_cpu() else 8
    dtype = jnp.dtype(jnp.float32 if on_cpu() else jnp.bfloat16)
    token = _noise(batch, 1, HEADS, 64).astype(dtype)

    def contender(cache_dtype: Any) -> Callable[[], Any]:
        layer = fca.CachedAttention(decode=True, max_length=keys, cache_dtype=cache_dtype)
        past = _noise(batch, keys - 1, HEADS, 64).astype(dtype)
        full = layer.apply({}, past, past, past, mutable=["cache"])[1]["cache"]

        def step(caches: list[Any], x: jax.Array) -> tuple[list[Any], jax.Array]:
            kept = []
            for cache in caches:
                x, state = layer.apply({"cache": cache}, x, token, token, mutable=["cache"])
                kept.append(fca.rewind(state["cache"], 1))
            return kept, x

        return _carrying(step, [jax.tree.map(jnp.copy, full) for _ in range(layers)], token)

    contenders = {
        str(dtype): contender(dtype),
        "ours": contender(jnp.int8),
        "read": limits.reader(),
    }
    timings = race(contenders, 15)
    limit = limits.BYTES / timings.pop("read").seconds
    timings = _each(timings, layers)
    seconds = timings[str(dtype)].seconds
    rate = 2 * keys * token.nbytes / seconds
    yield Row(
        work=f"Attention alone, 8,192 {dtype} keys",
        ours=f"{duration(seconds)}, {rate / 1e9:.1f} GB/s",
        against=f"memory: {limit / 1e9:.1f} GB/s",
        ratio=rate / limit,
        at_least=0.7 if on_cpu() else 0.8,
    )
    yield faster("Attention alone, 8,192 int8 keys", timings, str(dtype), 2 if on_cpu() else None)


def suite() -> Iterator[Row]:
    for part in (against_flax, window, counters, attention_alone):
        yield from part()
