"""What 8-bit weights cost in accuracy, and save in memory."""

import functools
import math
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, folder, load
from benchmarks.harness import Report, size

TABLE, EXACT, INT8 = "8-bit weights", "Exact (bfloat16)", "int8"
PASSAGES, TOKENS = size(8, 1), size(512, 32)
BFLOAT16, BOTH = "Computed in bfloat16", "int8, computed in bfloat16"
_OPTIONS = {BFLOAT16: {"dtype": jnp.bfloat16}, INT8: {"weights": "int8"}}
_OPTIONS[BOTH] = _OPTIONS[BFLOAT16] | _OPTIONS[INT8]


def accuracy(report: Report) -> None:
    """On the start of the longest chapters of Python's reference manual, which comes with it."""
    text = load(SMOL)
    chapters = sorted(set(topics.values()), key=lambda chapter: (-len(chapter), chapter))
    passages = np.array([text.encode(chapter[:8000])[:TOKENS] for chapter in chapters[:PASSAGES]])
    models = {EXACT: (text.model, text.variables)}
    for name, options in _OPTIONS.items():
        models[name] = fca.models.load(folder(SMOL), **options)

    @functools.partial(jax.jit, static_argnums=0)
    def logprobs(model: Any, variables: Any, tokens: Any) -> Any:
        logits = fca.accelerate(model.apply)(variables, tokens[None])
        return jax.nn.log_softmax(logits[0, :-1].astype(jnp.float32))

    # For each model and passage: its loss, its divergence, and how often it agrees.
    measures: dict[str, list[list[float]]] = {name: [] for name in models}
    for tokens in passages:
        found = {name: logprobs(*model, tokens) for name, model in models.items()}
        exact = found[EXACT]
        for name, values in found.items():
            loss = -jnp.take_along_axis(values, tokens[1:, None], 1)
            divergence = (jnp.exp(exact) * (exact - values)).sum(-1)
            agrees = exact.argmax(-1) == values.argmax(-1)
            measures[name].append([float(x.mean()) for x in (loss, divergence, agrees)])

    sizes = {
        name: sum(x.nbytes for x in jax.tree.leaves(tree)) for name, (_, tree) in models.items()
    }
    means = {name: np.mean(values, axis=0).tolist() for name, values in measures.items()}
    changes = {name: 100 * math.expm1(means[name][0] - means[EXACT][0]) for name in models}
    for name, (loss, divergence, agreement) in means.items():
        report.value(TABLE, name, "Weights", sizes[name] / 1e6, "MB")
        report.value(TABLE, name, "Perplexity", math.exp(loss))
        if name != EXACT:
            report.value(TABLE, name, "Change in perplexity", changes[name], "%")
            report.value(TABLE, name, "KL divergence", divergence, "nats")
            report.value(TABLE, name, "Same likeliest token", 100 * agreement, "%")
    report.target("int8 weights: bytes over bfloat16's", sizes[INT8] / sizes[EXACT], at_most=0.55)
    report.target("int8 weights: change in perplexity, %", abs(changes[INT8]), at_most=0.5)
    report.target("int8 weights in bfloat16: KL divergence", means[BOTH][1], at_most=0.006)


CASES = (accuracy,)
