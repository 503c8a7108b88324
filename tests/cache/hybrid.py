"""A model with every kind of cache entry, and the same function in NumPy with no cache."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from tests.toys import VOCABULARY, noise

LAYERS, SOURCE, FEATURES = 2, 3, 8
TABLES = {"embedding": noise(VOCABULARY, FEATURES), "head": noise(FEATURES, VOCABULARY, seed=1) / 2}
VARIABLES = {"params": jax.tree.map(jnp.asarray, TABLES)}


def sources(*seeds):
    return np.stack([noise(SOURCE, FEATURES, seed=seed) for seed in seeds])


def _heads(x):
    return x.reshape(*x.shape[:-1], 2, FEATURES // 2)


def _step(state, x):
    state = {"sum": jnp.tanh(0.9 * state["sum"] + x), "odd": ~state["odd"]}
    return state, state["sum"] * jnp.where(state["odd"], 1.0, 0.5)[:, None]


class Block(nn.Module):
    recurrent: bool
    window: int | None

    @nn.compact
    def __call__(self, x, source, prefix_lengths):
        if self.recurrent:
            initial = {"sum": jnp.ones((len(x), FEATURES)), "odd": jnp.ones(len(x), bool)}
            x += fca.Recurrent(decode=True)(_step, initial, x)
        own = _heads(jnp.tanh(x))
        attention = fca.CachedAttention(decode=True, window=self.window, rewind_slack=24)
        x += attention(own, own[..., ::-1], own, prefix_lengths=prefix_lengths).reshape(x.shape)
        cross = fca.CachedAttention(decode=True, static_kv=True)
        return x + cross(_heads(x), _heads(source), _heads(source)).reshape(x.shape), None


class Hybrid(nn.Module):
    recurrent: bool = True
    window: int | None = None
    scanned: bool = True

    @nn.compact
    def __call__(self, tokens, source, prefix=None):
        x = self.get_variable("params", "embedding")[tokens]
        if self.scanned:
            stack = nn.scan(Block, variable_axes={"cache": 0}, in_axes=nn.broadcast, length=LAYERS)
            x, _ = stack(self.recurrent, self.window, name="stack")(x, source, prefix)
        else:
            for _ in range(LAYERS):
                x, _ = Block(self.recurrent, self.window)(x, source, prefix)
        return x @ self.get_variable("params", "head")


def empty(model, rows, prefix=False):
    given = np.zeros(rows, int) if prefix else None
    tokens = np.zeros((rows, 1), int)
    return fca.init_cache(model, VARIABLES, tokens, sources(*range(rows)), given, max_length=24)


@functools.partial(jax.jit, static_argnums=0)
def feed(model, cache, tokens, lengths, source, prefix=None):
    variables = VARIABLES | {"cache": fca.with_lengths(cache, lengths)}
    logits, state = model.apply(variables, tokens, source, prefix, mutable=["cache"])
    return logits, state["cache"]


def _attend(query, key, value, allowed=True):
    scores = np.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1])
    weights = np.where(allowed, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, value).reshape(len(query), -1)


def oracle(model, tokens, source, prefix=0):
    """The logits of one sequence."""
    x = TABLES["embedding"][list(tokens)].astype(np.float64)
    query, key = np.indices((len(x), len(x)))
    allowed = (key <= query) | ((query < prefix) & (key < prefix))
    allowed &= query - key < (model.window or len(x))
    for _ in range(LAYERS if len(x) else 0):
        total = np.ones(FEATURES)
        for time in range(len(x) if model.recurrent else 0):
            total = np.tanh(0.9 * total + x[time])
            x[time] += total * (1.0 if time % 2 else 0.5)
        own = _heads(np.tanh(x))
        x += _attend(own, own[..., ::-1], own, allowed)
        x += _attend(_heads(x), _heads(source), _heads(source))
    return x @ TABLES["head"]


def logprobs(model, prompt, answer, source, prefix=0):
    """Of each token of an answer."""
    logits = oracle(model, [*prompt, *answer], source, prefix)[len(prompt) - 1 : -1]
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits[np.arange(len(answer)), answer]
