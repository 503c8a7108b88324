"""Small models of the kind that users write, and oracles that use no cache."""

import contextlib
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_cached_attn as fca

VOCABULARY = 13


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, shape, np.int32)


def close(actual, expected, tolerance=1e-5):
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


@contextlib.contextmanager
def compilations():
    """The names of the programs that are lowered within the block."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def random_variables(model, *args, seed=0, **kwargs):
    """Larger than initial values, so that results depend clearly on every earlier token."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *args, **kwargs))["params"]
    leaves, tree = jax.tree.flatten(shapes)
    values = [
        jnp.asarray(0.5 * noise(*x.shape, seed=[seed, i]), x.dtype) for i, x in enumerate(leaves)
    ]
    return {"params": tree.unflatten(values)}


class Block(nn.Module):
    options: Any

    @nn.compact
    def __call__(self, x, _=None):
        attention = fca.MultiHeadAttention(4, causal=True, **dict(self.options))
        return x + jnp.tanh(attention(x)), None


class Toy(nn.Module):
    """A language model with learned positions. Each entry of `windows` is a layer."""

    decode: bool = True
    windows: tuple = (None,)
    kv_heads: int = 2
    limit: int | None = 64
    scanned: bool = False
    cache_dtype: Any = None
    max_length: int | None = None
    rewind_slack: int = 4
    backend: str = "auto"
    vocabulary: int = VOCABULARY

    @property
    def options(self):
        shared = ("decode", "cache_dtype", "max_length", "rewind_slack", "backend")
        options = {name: getattr(self, name) for name in shared}
        return options | {
            "num_kv_heads": self.kv_heads,
            "rope": None if self.limit else fca.Rotary(),
        }

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, 16)(tokens)
        if self.limit:
            x += nn.Embed(self.limit, 16)(fca.Positions(self.decode, self.limit)(tokens))
        options = self.options
        if self.scanned:
            stack = nn.scan(
                nn.remat(Block),
                variable_axes={"params": 0, "cache": 0},
                split_rngs={"params": True},
                length=len(self.windows),
            )
            x, _ = stack((*options.items(), ("window", self.windows[0])), name="stack")(x, None)
        else:
            for window in self.windows:
                x, _ = Block((*options.items(), ("window", window)))(x)
        return nn.Dense(self.vocabulary)(x)


class NNXBlock(nnx.Module):
    def __init__(self, rngs, **options):
        self.attention = fca.nnx.MultiHeadAttention(4, 16, causal=True, rngs=rngs, **options)

    def __call__(self, x):
        return x + jnp.tanh(self.attention(x))


class NNXToy(nnx.Module):
    """The layers of a `Toy`, in NNX."""

    def __init__(self, toy, rngs):
        self.embed = nnx.Embed(toy.vocabulary, 16, rngs=rngs)
        self.limit, self.scanned = toy.limit, toy.scanned
        if toy.limit:
            self.positions = fca.nnx.Positions(toy.decode, toy.limit)
            self.table = nnx.Embed(toy.limit, 16, rngs=rngs)
        if toy.scanned:
            make = nnx.vmap(lambda rngs: NNXBlock(rngs, window=toy.windows[0], **toy.options))
            self.blocks = make(rngs.split(len(toy.windows)))
        else:
            self.blocks = nnx.List([NNXBlock(rngs, window=w, **toy.options) for w in toy.windows])
        self.head = nnx.Linear(16, toy.vocabulary, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        if self.limit:
            x += self.table(self.positions(tokens))
        if self.scanned:
            layer = nnx.remat(lambda x, block: block(x))
            x = nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks:
                x = block(x)
        return self.head(x)


def with_params(make, params):
    """The NNX module that `make(rngs)` builds, with these values and no initialiser run."""
    module = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    nnx.update(module, params)
    return module


def nnx_twin(model, variables):
    """A new NNX model with the fields and the weights of a `Toy`, and no cache."""
    params = variables["params"]
    blocks = {i: params.get(f"Block_{i}") for i in range(len(model.windows))}

    def block(params):
        return {"attention": params["MultiHeadAttention_0"]}

    renamed = {"embed": params["Embed_0"], "head": params["Dense_0"]}
    renamed |= {"table": params["Embed_1"]} if model.limit else {}
    if model.scanned:
        renamed["blocks"] = block(params["stack"])
    else:
        renamed["blocks"] = {i: block(params) for i, params in blocks.items()}
    return with_params(functools.partial(NNXToy, model), renamed)


def nnx_toy(seed=0, **fields):
    return nnx_twin(*toy(seed, **fields))


class Constant(nn.Module):
    """Its logits are a parameter's row for the last token, so they compile once for any values."""

    @nn.compact
    def __call__(self, tokens):
        x = jnp.zeros((*tokens.shape, 1, 2))
        fca.CachedAttention(decode=True)(x, x, x)
        return jnp.asarray(self.get_variable("params", "table"))[tokens]


def constant(logits):
    logits = np.asarray(logits, np.float32)
    table = np.broadcast_to(logits, (logits.shape[-1],) * 2)
    return Constant(), {"params": {"table": jnp.asarray(table)}}


@functools.cache
def toy(seed=0, **fields):
    model = Toy(**fields)
    return model, random_variables(model, ids(1, 2), seed=seed)


@functools.partial(jax.jit, static_argnums=0)
def feed(model, variables, cache, x, lengths=None):
    cache = cache if lengths is None else fca.with_lengths(cache, lengths)
    output, state = model.apply({**variables, "cache": cache}, x, mutable=["cache"])
    return output, state["cache"]


@functools.partial(jax.jit, static_argnums=0)
def _one_pass(model, variables, tokens):
    if model.cache_dtype is None:
        return model.clone(decode=False, backend="reference").apply(variables, tokens)
    model = model.clone(backend="reference")
    cache = fca.init_cache(model, variables, tokens, max_length=tokens.shape[1])
    return feed(model, variables, cache, tokens)[0]


def uncached(model, variables, tokens):
    """A `Toy`'s logits for one sequence: with no cache, or from one prefill if that is lossy."""
    width = min(model.limit or 10**6, 64 if len(tokens) <= 64 else 640)
    padded = np.pad(np.array(tokens, np.int32), (0, width - len(tokens)))
    return np.asarray(_one_pass(model, variables, padded[None]))[0, : len(tokens)]


def greedy(model, variables, prompt, new, eos=()):
    tokens = list(prompt)
    for _ in range(new):
        tokens.append(int(uncached(model, variables, tokens)[-1].argmax()))
        if tokens[-1] in eos:
            break
    return tokens[len(prompt) :]


def rows(result):
    """The tokens of a result, without their padding."""
    tokens, lengths = np.asarray(result.tokens), np.asarray(result.lengths)
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


def started(*args, **options):
    """The `Rows` of a stream that has given its first token."""
    stream = fca.stream(*args, **options)
    next(stream)
    return stream._rows
