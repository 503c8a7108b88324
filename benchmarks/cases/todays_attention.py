"""What blocks, chunks, peeking, and shared and latent keys cost in a step, and what they store."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import flax_cached_attn as fca
from benchmarks.harness import Report, size, speedup

FILLED, CAPACITY, STEPS = size((2048, 8192, 64), (16, 64, 2))
TABLE, PLAIN = "Today's attention", "Plain"


class TwoLayers(nn.Module):
    feature: str

    @nn.compact
    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        fields = {"Chunks": {"chunk_size": CAPACITY}, "Latent keys": {"value_dim": 128}}
        layer = functools.partial(fca.CachedAttention, decode=True, **fields.get(self.feature, {}))
        arguments: dict[str, Any] = {} if self.feature == "Latent keys" else {"value": -key}
        if self.feature == "Blocks":
            arguments["block_ids"] = jnp.full(query.shape[:2], query.shape[1] > 1, jnp.int32)
        if self.feature == "Peeking" and query.shape[1] == 1:
            arguments["mode"] = "peek"
        if self.feature == "Shared keys":
            y, kv = layer()(query, key, **arguments, return_kv=True)
            return layer()(y, shared_kv=kv)
        return layer()(layer()(query, key, **arguments), key, **arguments)


def _stepping(feature: str) -> Callable[[], Any]:
    model, random = TwoLayers(feature), np.random.default_rng(0)
    query, key = (random.standard_normal((1, FILLED, n, 128), np.float32) for n in (8, 2))

    def feed(cache: Any, inputs: Any) -> tuple[Any, jax.Array]:
        y, state = model.apply({"cache": cache}, *inputs, mutable=["cache"])
        return state["cache"], y

    @functools.partial(jax.jit, donate_argnums=0)
    def steps(cache: Any) -> Any:
        cache = fca.rewind(cache, fca.cache_lengths(cache) - FILLED)
        return lax.scan(feed, cache, tuple(x[0, :STEPS, None, None] for x in (query, key)))

    cache = jax.jit(feed)(fca.init_cache(model, {}, query, key, max_length=CAPACITY), (query, key))[
        0
    ]

    def run() -> jax.Array:
        nonlocal cache
        cache, outputs = steps(cache)
        return outputs

    assert np.isfinite(run()).all() and np.isfinite(run()).all()
    return run


def step(report: Report) -> None:
    features = PLAIN, "Blocks", "Chunks", "Peeking", "Shared keys", "Latent keys"
    timings = report.race({feature: _stepping(feature) for feature in features}, rounds=21)
    report.times(TABLE, "A step", timings, "µs", per=STEPS)
    for name in features[1:]:
        report.target(
            f"{name}: a step, over a plain one", speedup(timings, PLAIN, name), at_most=1.15
        )


class Gemma(nn.Module):
    """Gemma 4 E2B: each fifth of 35 layers is global, and the last 20 share keys."""

    shares: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> None:
        kvs = {}
        for number in range(35):
            window = None if number % 5 == 4 else 512
            layer, key = (
                fca.CachedAttention(decode=True, window=window),
                x[..., : 256 if window else 512],
            )
            if self.shares and number >= 15:
                layer(key, shared_kv=kvs[window])
            else:
                _, kvs[window] = layer(key, key, key, return_kv=True)


def storage(report: Report) -> None:
    def bytes_of(model: nn.Module, tokens: int, *features: int) -> int:
        inputs = [jnp.zeros((1, 1, 1, n), jnp.bfloat16) for n in features]
        cache = jax.eval_shape(lambda: fca.init_cache(model, {}, *inputs, max_length=tokens))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))

    gemma = [bytes_of(Gemma(shares), 32_000, 512) / 2**20 for shares in (False, True)]
    layers = [(None, (576, 576, 512)), (512, (576, 576))]
    latent = [bytes_of(fca.CachedAttention(True, value_dim=n), 1000, *x) // 2000 for n, x in layers]
    for column, (apart, once), goal in (
        ("Gemma 4, MiB a row at 32,000 tokens", gemma, 198),
        ("DeepSeek, numbers a token", latent, 576),
    ):
        report.value("Stored once", "Copies", column, apart)
        report.value("Stored once", "Shared or latent", column, once)
        report.target(column, once, at_most=goal)


CASES = (step, storage)
