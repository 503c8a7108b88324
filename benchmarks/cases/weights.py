"""What 8-bit weights cost in accuracy, and save in memory."""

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


def accuracy(report: Report) -> None:
    """On the start of the longest chapters of Python's reference manual, which comes with it."""
    text = load(SMOL)
    chapters = sorted(set(topics.values()), key=lambda chapter: (-len(chapter), chapter))
    passages = np.array([text.encode(chapter[:8000])[:TOKENS] for chapter in chapters[:PASSAGES]])
    weights = {EXACT: text.variables, INT8: fca.models.load(folder(SMOL), weights="int8")[1]}

    @jax.jit
    def logprobs(variables: Any, tokens: Any) -> Any:
        logits = fca.accelerate(text.model.apply)(variables, tokens[None])
        return jax.nn.log_softmax(logits[0, :-1].astype(jnp.float32))

    losses: dict[str, list[float]] = {name: [] for name in weights}
    divergences, agreements = [], []
    for tokens in passages:
        found = {name: logprobs(variables, tokens) for name, variables in weights.items()}
        for name, values in found.items():
            losses[name].append(-float(jnp.take_along_axis(values, tokens[1:, None], 1).mean()))
        exact, int8 = found[EXACT], found[INT8]
        divergences.append(float((jnp.exp(exact) * (exact - int8)).sum(-1).mean()))
        agreements.append(float((exact.argmax(-1) == int8.argmax(-1)).mean()))

    sizes = {name: sum(x.nbytes for x in jax.tree.leaves(tree)) for name, tree in weights.items()}
    perplexities = {name: float(np.exp(np.mean(values))) for name, values in losses.items()}
    for name in weights:
        report.value(TABLE, name, "Weights", sizes[name] / 1e6, "MB")
        report.value(TABLE, name, "Perplexity", perplexities[name])
    change = 100 * (perplexities[INT8] / perplexities[EXACT] - 1)
    report.value(TABLE, INT8, "Change in perplexity", change, "%")
    report.value(TABLE, INT8, "KL divergence", float(np.mean(divergences)), "nats")
    report.value(TABLE, INT8, "Same likeliest token", 100 * float(np.mean(agreements)), "%")
    report.target("int8 weights: bytes over bfloat16's", sizes[INT8] / sizes[EXACT], at_most=0.55)
    report.target("int8 weights: KL divergence", float(np.mean(divergences)), at_most=0.006)
    report.target("int8 weights: change in perplexity, %", abs(change), at_most=0.5)


CASES = (accuracy,)
