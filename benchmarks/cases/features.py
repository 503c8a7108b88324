"""Sampling, streaming, prompt lookup, prefix reuse, the int8 cache and beams."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from benchmarks.checkpoints import GPT2, SMOL, generating, load, random_prompts
from benchmarks.harness import Report, size, speedup
from benchmarks.peers import transformers

NEW = size(64, 4)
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


def sampling(report: Report) -> None:
    text, prompt = load(SMOL), random_prompts(1, 4)
    contenders = {
        "Greedy": generating(text, prompt, NEW),
        "Sampling with `top_p=0.9`": generating(
            text, prompt, NEW, top_p=0.9, key=jax.random.key(0)
        ),
        "`stream`": lambda: list(fca.stream(text.model, text.variables, prompt, NEW)),
    }
    timings = report.race(contenders, rounds=4)
    report.rates("Sampling and streaming", "Decode", timings, tokens=NEW)
    for name in list(contenders)[1:]:
        report.target(f"{name}, over greedy", speedup(timings, name, "Greedy"), at_least=0.9)


def lookup(report: Report) -> None:
    text, table, guessing = load(SMOL), "Prompt lookup", "`PromptLookup()`"
    edit = [text.encode([{"role": "user", "content": _TO_EDIT}])]
    # So strong a penalty repeats no token, and leaves nothing to match.
    works = [
        ("An edit", edit, size(160, 4), {"eos_id": text.eos_ids}, 2.5),
        ("No match", random_prompts(1, 4), NEW, {"repetition_penalty": 100.0}, 0.9),
    ]
    for column, prompt, new, options, goal in works:
        plain = generating(text, prompt, new, **options)
        guessed = generating(text, prompt, new, draft=fca.PromptLookup(), **options)
        timings = report.race({"Plain": plain, guessing: guessed}, rounds=3, seconds=4)
        report.rates(table, column, timings, tokens=int(guessed().lengths[0]))
        ratio = speedup(timings, guessing, "Plain")
        report.target(f"Prompt lookup, {column.lower()}, over plain", ratio, at_least=goal)


def prefix(report: Report) -> None:
    text, shared, random = load(SMOL), size(2000, 64), np.random.default_rng(1)
    store, prompt = fca.PrefixCache(2**30), random_prompts(1, shared + 32)
    generating(text, prompt, 1, prefix_cache=store)()

    def warm() -> None:
        changed = np.concatenate([prompt[:, :shared], random.integers(30_000, 49_000, (1, 32))], 1)
        assert generating(text, changed, 1, prefix_cache=store)().reused.tolist() == [shared]

    contenders = {"With a `PrefixCache`": warm, "Without": generating(text, prompt, 1)}
    timings = report.race(contenders, rounds=5, seconds=2)
    report.times("Prefix reuse", "First token", timings, "s")
    report.target("First token, a reused prefix", speedup(timings, *contenders), at_least=15)


def int8_cache(report: Report) -> None:
    """The text is the first 1,024 tokens of "Execution model" in the Python reference."""
    text, topics = load(SMOL), importlib.import_module("pydoc_data.topics").topics
    ids = np.array([text.encode(topics["execmodel"])[: size(1024, 16)]])

    def measure(cache_dtype: Any) -> tuple[float, float]:
        model = text.model.clone(cache_dtype=cache_dtype, max_length=ids.shape[1])
        apply = jax.jit(functools.partial(model.apply, mode="prefill", mutable=["cache"]))
        logits, state = apply(text.variables, ids)
        logprobs = jax.nn.log_softmax(logits[0, :-1].astype(jnp.float32))
        perplexity = float(jnp.exp(-logprobs[np.arange(ids.shape[1] - 1), ids[0, 1:]].mean()))
        megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6
        report.value("The int8 cache", cache_dtype, "Cache", megabytes, "MB")
        return megabytes, perplexity

    (full_bytes, full), (int8_bytes, int8) = measure("float32"), measure("int8")
    report.value("The int8 cache", "float32", "Perplexity", full)
    report.value("The int8 cache", "int8", "Perplexity", int8)
    report.value("The int8 cache", "int8", "Change in perplexity", 100 * (int8 / full - 1), "%")
    report.target("int8 cache, bytes over float32's", int8_bytes / full_bytes, at_most=0.27)
    report.target("int8 cache, perplexity over float32's", int8 / full, at_most=1.01)


def beams(report: Report) -> None:
    text, prompt, new = load(GPT2), random_prompts(1, 16), size(32, 4)
    contenders = {
        "Ours": lambda: fca.beam_search(text.model, text.variables, prompt, new, num_beams=4),
        "transformers": transformers.generating(GPT2, prompt, new, num_beams=4),
    }
    timings = report.race(contenders, rounds=3, seconds=4)
    report.rates("Beam search", "gpt2, 4 beams", timings, tokens=new)
    report.target("Beam search, over transformers", speedup(timings, *contenders), at_least=1.3)


CASES = (sampling, lookup, prefix, int8_cache, beams)
