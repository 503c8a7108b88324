"""One GRPO step on SmolLM2-135M in float32: sample, score, and update with Adam."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, folder, random_prompts
from benchmarks.harness import Report, size, speedup
from benchmarks.peers import transformers

SAMPLES, NEW, TEMPERATURE, RATE = 4, size(32, 4), 0.8, 1e-6


def grpo(report: Report) -> None:
    model, variables = fca.models.load(folder(SMOL), jnp.float32)
    prompts, optimizer = random_prompts(2, 24), optax.adam(RATE)
    policy = {"temperature": TEMPERATURE, "num_samples": SAMPLES}

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(variables: Any, state: Any, key: jax.Array, prompts: jax.Array) -> Any:
        key, own = jax.random.split(key)
        options = policy | {"key": own, "logprobs_mode": "processed"}
        out = fca.generate(model, variables, prompts, NEW, **options)
        rewards = (out.tokens % 2).mean(-1).reshape(-1, SAMPLES)
        gain = jax.nn.standardize(rewards, epsilon=1e-8).reshape(-1, 1)

        def loss(variables: Any) -> jax.Array:
            new = fca.score(model, variables, prompts, out.tokens, **policy)
            ratio = jnp.exp(new.logprobs - out.logprobs)
            return -jnp.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean()

        updates, state = optimizer.update(jax.grad(loss)(variables), state)
        return optax.apply_updates(variables, updates), state, key

    held = jax.tree.map(jnp.copy, variables), optimizer.init(variables), jax.random.key(0)

    def ours() -> Any:
        nonlocal held
        return (held := step(*held, prompts))

    theirs = transformers.grpo(SMOL, prompts, SAMPLES, NEW, TEMPERATURE, RATE)
    timings = report.race({"Ours": ours, "transformers": theirs}, rounds=5, seconds=20)
    report.times("GRPO", "A step", timings, "s")
    report.value("GRPO", "Ours", "The first", timings["Ours"].first_call or 0.0, "s")
    report.target(
        "A GRPO step, over transformers", speedup(timings, "Ours", "transformers"), at_least=2.5
    )


CASES = (grpo,)
