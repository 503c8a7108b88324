"""Prefix reuse, int8, speculation, sampling, streaming and beams, on real checkpoints."""

import functools
import importlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from benchmarks import peers
from benchmarks.harness import GPT2, SMOL, Row, Seconds, faster, race, slower
from benchmarks.models import NEW, generating, prompts_of, target_here
from flax_cached_attn.kernels import native

_TO_EDIT = """Rename the variable `total` to `result` in this function. Reply with code only.

def summarise_orders(orders, tax_rate, discount):
    total = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        for item in order.items:
            total += item.price * item.quantity
        if order.shipping_method == "express":
            total += order.weight * EXPRESS_RATE
        else:
            total += order.weight * STANDARD_RATE
    total = total * (1 + tax_rate) - discount
    return round(total, 2)
"""


def prefix() -> Iterator[Row]:
    store, prompt, random = fca.PrefixCache(2**30), prompts_of(1, 2032), np.random.default_rng(1)
    generating(SMOL, prompt, 1, prefix_cache=store)()

    def warm() -> None:
        changed = np.concatenate([prompt[:, :2000], random.integers(30_000, 49_000, (1, 32))], 1)
        result = generating(SMOL, changed, 1, prefix_cache=store)()
        assert result.reused.tolist() == [2000]

    timings = race({"ours": warm, "cold": generating(SMOL, prompt, 1)}, rounds=7)
    yield faster("First token, 2,000 of 2,032 in the prefix cache", timings, "cold", 15)


def int8() -> Iterator[Row]:
    """The text is the first 1,024 tokens of "Execution model" in the Python reference."""
    text = peers.ours(SMOL)
    topics = importlib.import_module("pydoc_data.topics").topics
    ids = np.array([text.encode(topics["execmodel"])[:1024]])

    def measure(cache_dtype: Any) -> tuple[int, float]:
        model = text.model.clone(cache_dtype=cache_dtype, max_length=ids.shape[1])
        apply = jax.jit(functools.partial(model.apply, mode="prefill", mutable=["cache"]))
        logits, state = apply(text.variables, ids)
        logprobs = jax.nn.log_softmax(logits[0, :-1].astype(jnp.float32))
        loss = -logprobs[np.arange(ids.shape[1] - 1), ids[0, 1:]].mean()
        return sum(leaf.nbytes for leaf in jax.tree.leaves(state)), float(jnp.exp(loss))

    (size, ours), (full_size, full) = measure(jnp.int8), measure(jnp.float32)
    yield Row(
        work="int8 cache, bytes",
        ours=f"{size / 1e6:.1f} MB",
        against=f"float32: {full_size / 1e6:.1f} MB",
        ratio=size / full_size,
        at_most=0.27,
    )
    against = f"float32: {full:.3f}"
    yield Row(
        work="int8 cache, perplexity",
        ours=f"{ours:.3f}",
        against=against,
        ratio=ours / full,
        at_most=1.01,
    )


def lookup() -> Iterator[Row]:
    text = peers.ours(SMOL)
    copying = [text.encode([{"role": "user", "content": _TO_EDIT}])]
    options = {"eos_id": text.eos_ids, "draft": fca.PromptLookup()}
    guessed = generating(SMOL, copying, 160, **options)
    timings = race({"ours": guessed, "plain": generating(SMOL, copying, 160, eos_id=text.eos_ids)})
    result, target = guessed(), 2.5 if native.status().automatic else 1.5
    work = f"Prompt lookup on an edit ({result.accepted[0]} of {result.drafted[0]} drafts kept)"
    yield faster(work, timings, "plain", target, tokens=int(result.lengths[0]))

    # So strong a penalty repeats no token, and leaves nothing to match.
    fresh = functools.partial(generating, SMOL, prompts_of(1, 16), NEW, repetition_penalty=100.0)
    guessed = fresh(draft=fca.PromptLookup())
    timings = race({"ours": guessed, "plain": fresh()})
    work = f"Prompt lookup with no match ({guessed().drafted[0]} drafts)"
    yield faster(work, timings, "plain", 0.9, tokens=NEW)


def draft_check() -> Iterator[Row]:
    text = peers.ours(SMOL)

    @functools.partial(jax.jit, donate_argnums=1)
    def passes(variables: Any, cache: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        def one(carry: tuple[Any, jax.Array], _: None) -> tuple[Any, None]:
            cache, tokens = carry
            logits, state = text.model.apply(
                variables | {"cache": cache}, tokens, mutable=["cache"]
            )
            return (fca.rewind(state["cache"], tokens.shape[1]), logits.argmax(-1)), None

        return jax.lax.scan(one, (cache, tokens), length=32)[0]

    start = generating(SMOL, prompts_of(1, 128), 0, return_cache=True)().cache

    def timed(width: int) -> Seconds:
        cache = jax.block_until_ready(jax.tree.map(jnp.copy, start))
        began = time.perf_counter()
        jax.block_until_ready(passes(text.variables, cache, prompts_of(1, width)))
        return Seconds((time.perf_counter() - began) / 32)

    timings = race({"ours": lambda: timed(5), "one step": lambda: timed(1)}, rounds=9)
    yield slower("A 5-token draft check", timings, "ours", "one step", target_here(1.3))


def draft_model() -> Iterator[Row]:
    small, name = peers.ours("distilbert/distilgpt2"), "distilbert/distilgpt2"
    prompt = np.array([small.encode("The history of the printing press begins in")])
    contenders = {
        "ours": generating(GPT2, prompt, NEW, draft=fca.Draft(small.model, small.variables)),
        "transformers, assisted": peers.transformers(GPT2, prompt, NEW, draft=name),
        "plain": generating(GPT2, prompt, NEW),
    }
    timings = race(contenders, rounds=3)
    yield faster("gpt2 with distilgpt2", timings, "transformers, assisted", 1.5, tokens=NEW)
    yield faster("gpt2 with distilgpt2", timings, "plain", tokens=NEW)


def sampling() -> Iterator[Row]:
    text, prompt = peers.ours(SMOL), prompts_of(1, 16)
    contenders = {
        "greedy": generating(SMOL, prompt, NEW),
        "Sampling with `top_p=0.9`": generating(
            SMOL, prompt, NEW, top_p=0.9, key=jax.random.key(0)
        ),
        "Streaming": lambda: list(fca.stream(text.model, text.variables, prompt, NEW)),
    }
    timings = race(contenders, rounds=9)
    for name in list(contenders)[1:]:
        yield faster(name, timings, "greedy", 0.9, ours=name, tokens=NEW)


def beams() -> Iterator[Row]:
    text, prompt = peers.ours(GPT2), prompts_of(1, 16)
    contenders = {
        "ours": lambda: fca.beam_search(text.model, text.variables, prompt, 64, num_beams=4),
        "transformers": peers.transformers(GPT2, prompt, 64, num_beams=4),
    }
    yield faster("Beam search, 4 beams, gpt2", race(contenders, 3), "transformers", 1.3, tokens=64)
