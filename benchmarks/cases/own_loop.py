"""A loop of the user's own, with `prefill`, `step` and `sample`, beside `generate` and Flax."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.harness import Report, Seconds, compilations, size, speedup

TABLE, GENERATE = "A loop of your own", "`generate`"
SCANNED, IN_PYTHON = "`step` and `sample` under `lax.scan`", "`step` and `sample` in a Python loop"
JITTED = "The same, with one token under your `jit`"
CONFIG = size(
    dataclasses.replace(
        llamas.LLAMA_1B,
        vocabulary=8192,
        layers=8,
        features=512,
        mlp_features=1536,
        heads=8,
        kv_heads=8,
    ),
    llamas.TINY,
)
NEW, CAPACITY = size(200, 4), 512
SAMPLING = {"temperature": 0.8}


def _loops(model: tuple[Any, ...]) -> dict[str, Callable[[], Any]]:
    """Contenders that give the seconds of `NEW` sampled tokens, without those of the prompt."""
    prompt, key = np.arange(1, 9)[None], jax.random.key(0)
    keys = jax.random.split(key, NEW)
    module, *variables = model

    def generate() -> Seconds:
        seconds = []
        for new in (2, 2 + NEW):
            began = time.perf_counter()
            out = fca.generate(*model, prompt, new, key=key, max_length=CAPACITY, **SAMPLING)
            jax.block_until_ready(out)
            seconds.append(time.perf_counter() - began)
        return Seconds(seconds[1] - seconds[0])

    def after_a_prompt(loop: Callable[[Any], Any]) -> Seconds:
        start = jax.block_until_ready(fca.prefill(*model, prompt, max_length=CAPACITY))
        began = time.perf_counter()
        jax.block_until_ready(loop(start))
        return Seconds(time.perf_counter() - began)

    def token(model: tuple[Any, ...], carry: Any, key: Array) -> tuple[Any, None]:
        logits, cache = carry
        return fca.step(*model, fca.sample(logits, key=key, **SAMPLING), cache=cache), None

    def by_apply(model: tuple[Any, ...], carry: Any, key: Array) -> tuple[Any, None]:
        tokens = fca.sample(carry[0], key=key, **SAMPLING)[:, None]
        logits, state = module.apply(model[1] | {"cache": carry[1]}, tokens, mutable=["cache"])
        return (logits[:, 0], state["cache"]), None

    def in_python(one_token: Callable[..., Any], carry: Any) -> Any:
        for key in keys:
            carry, _ = one_token(carry, key)
        return carry

    def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(model, carry, ...)` as a function of the carry, which is donated."""

        @functools.partial(jax.jit, donate_argnums=1)
        def call(weights: Any, *args: Any) -> Any:
            return function((module, weights) if variables else (nnx.merge(graph, weights),), *args)

        return functools.partial(call, weights)

    def in_a_scan(body: Callable[..., Any]) -> Callable[[Any], Any]:
        return jitted(
            lambda model, carry: jax.lax.scan(functools.partial(body, model), carry, keys)[0]
        )

    graph, weights = (None, variables[0]) if variables else nnx.split(module.model)
    loops = {
        SCANNED: in_a_scan(token),
        IN_PYTHON: functools.partial(in_python, functools.partial(token, model)),
        JITTED: functools.partial(in_python, jitted(token)),
    }
    if variables:
        loops["`apply` and `sample` under `lax.scan`"] = in_a_scan(by_apply)
    return {GENERATE: generate} | {
        name: functools.partial(after_a_prompt, loop) for name, loop in loops.items()
    }


def tokens(report: Report) -> None:
    """A user's bfloat16 model of 8 layers and width 512."""
    for stack, scanned in {"unrolled": False, "scanned": True}.items():
        linen = llamas.UserLlama(CONFIG, jnp.bfloat16, scanned)
        twin = llamas.random_nnx_llama(CONFIG, jnp.bfloat16, scanned, jnp.bfloat16)
        models = {"linen": (linen, llamas.random_weights(linen)), "NNX": (fca.nnx.pin(twin),)}
        for api, model in models.items():
            timings = report.race(_loops(model), rounds=7)
            report.times(TABLE, f"{api}, {stack}", timings, "ms", per=NEW)
            for name, most in ((SCANNED, 1.1), (IN_PYTHON, 1.3), (JITTED, 1.3)):
                goal = f"{name}, over `generate`: {api}, {stack}"
                report.target(goal, speedup(timings, GENERATE, name), at_most=most)


def prompts(report: Report) -> None:
    """Every length from 1 to 500."""
    model = llamas.UserLlama(CONFIG, jnp.bfloat16, scanned=True)
    variables = llamas.random_weights(model)
    jax.clear_caches()  # An earlier case may have compiled some of these programs.
    with compilations() as names:
        for length in range(1, size(501, 20)):
            logits, _ = fca.prefill(model, variables, [[1] * length], max_length=CAPACITY)
            jax.block_until_ready(logits)
    row, found = "`prefill`", names.count("jit(prefill)")
    report.value("Prompts of every length", row, "Compilations of the model", found)
    report.value("Prompts of every length", row, "Other compilations", len(names) - found)
    report.target("Compilations of the model for prompts of 1 to 500 tokens", found, at_most=3)


class Policy(nn.Module):
    """Two layers of width 64, with Flax's attention or ours."""

    attention: Any

    @nn.compact
    def __call__(self, seen: Float[Array, "batch time 16"]) -> Float[Array, "batch time 6"]:
        x = nn.Dense(64)(seen)
        for _ in range(2):
            x += self.attention(4, decode=True)(nn.LayerNorm()(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(6)(x)


def policy(report: Report) -> None:
    """Under `vmap`, each environment has a batch of one row and a cache of its own."""
    environments, steps = size((256, 128), (4, 8))
    seen = jax.random.normal(jax.random.key(0), (environments, steps, 1, 16))
    ours, flaxs = Policy(fca.MultiHeadAttention), Policy(nn.MultiHeadAttention)

    def by_apply(model: Policy, params: Any, cache: Any, seen: Array) -> tuple[Any, Array]:
        variables = {"params": params, "cache": cache}
        logits, state = model.apply(variables, seen[:, None], mutable=["cache"])
        return state["cache"], logits[:, 0]

    def by_step(model: Policy, params: Any, cache: Any, seen: Array) -> tuple[Any, Array]:
        logits, cache = fca.step(model, {"params": params}, seen, cache=cache)
        return cache, logits

    def rollouts(model: Policy, step: Callable[..., Any]) -> Callable[[], Array]:
        variables = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, steps, 16)))

        def one(variables: Any, seen: Array) -> Array:
            body = functools.partial(step, model, variables["params"])
            return jax.lax.scan(body, variables["cache"], seen)[1]

        return functools.partial(jax.jit(jax.vmap(one, (None, 0))), variables, seen)

    contenders = {
        "Flax's layer": rollouts(flaxs, by_apply),
        "Ours, `apply`": rollouts(ours, by_apply),
        "Ours, `step`": rollouts(ours, by_step),
    }
    timings = report.race(contenders, rounds=7)
    report.times("A policy under `vmap`", "A step", timings, "ms", per=steps)
    for name in list(contenders)[1:]:
        goal = f"A policy under `vmap`, times Flax's layer: {name}"
        report.target(goal, speedup(timings, name, "Flax's layer"), at_least=3)


CASES = (tokens, prompts, policy)
