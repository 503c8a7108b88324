"""A policy with every kind of layer, whose inputs and outputs are pytrees, in both APIs."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_cached_attn as fca
from tests.toys import noise

LAYERS, WIDTH, LIMIT = 2, 8, 48
SHAPES = {
    "observe": (3, WIDTH),
    "actions": (5, WIDTH),
    "table": (LIMIT, WIDTH),
    "mixes": (LAYERS, WIDTH, 3 * WIDTH),
    "head": (WIDTH, 5),
}
PARAMS = {
    name: jnp.asarray(0.4 * noise(*shape, seed=i)) for i, (name, shape) in enumerate(SHAPES.items())
}


@dataclasses.dataclass(frozen=True)
class Kind:
    api: str = "linen"
    window: int | None = None
    cache_dtype: Any = None
    scanned: bool = False
    recurrent: bool = False
    decode: bool = True

    @property
    def attention(self):
        backend = "auto" if self.decode else "reference"
        fields = {"window": self.window, "rewind_slack": 2, "cache_dtype": self.cache_dtype}
        return fields | {
            "decode": self.decode,
            "causal": True,
            "rope": fca.Rotary(),
            "backend": backend,
        }

    def model(self, params=PARAMS):
        """The first arguments of `prefill` and its kin."""
        return (
            (Agent(self), {"params": params}) if self.api == "linen" else (NNXAgent(self, params),)
        )

    def apply(self, cache, inputs, params=PARAMS):
        """A direct call. Returns the outputs and the cache."""
        if self.api == "linen":
            variables = {"params": params, "cache": cache}
            outputs, state = Agent(self).apply(variables, inputs, mutable=["cache"])
            return outputs, state["cache"]
        model = NNXAgent(self, params)
        nnx.update(model, jax.tree.map(lambda leaf: leaf, cache))
        return model(inputs), nnx.state(model, nnx.Cache)


def _embedded(params, inputs, positions):
    # An observation of zeros would give NaN.
    seen = inputs["observation"] / jnp.linalg.norm(inputs["observation"], axis=-1, keepdims=True)
    return (
        seen @ params["observe"] + params["actions"][inputs["action"]] + params["table"][positions]
    )


def _leaky(state, x):
    state = jnp.tanh(0.8 * state + x)
    return state, state


def _block(x, mix, segment_ids, attention, recurrent):
    if recurrent is not None:
        x += recurrent(_leaky, jnp.ones_like(x[:, 0]), x, segment_ids=segment_ids)
    heads = jnp.split(jnp.tanh(x @ mix).reshape(*x.shape[:2], 6, WIDTH // 2), 3, axis=2)
    return x + attention(*heads, segment_ids=segment_ids).reshape(x.shape)


def _outputs(params, x):
    return {"logits": x @ params["head"], "value": x.mean(-1)}


class Block(nn.Module):
    kind: Kind

    @nn.compact
    def __call__(self, x, mix, segment_ids):
        recurrent = fca.Recurrent(self.kind.decode) if self.kind.recurrent else None
        return _block(
            x, mix, segment_ids, fca.CachedAttention(**self.kind.attention), recurrent
        ), None


class Agent(nn.Module):
    kind: Kind

    @nn.compact
    def __call__(self, inputs):
        params, episodes = self.variables["params"], inputs.get("episode")
        positions = fca.Positions(self.kind.decode, LIMIT)(inputs["action"], segment_ids=episodes)
        x = _embedded(params, inputs, positions)
        if self.kind.scanned:
            stack = nn.scan(Block, variable_axes={"cache": 0}, in_axes=(0, nn.broadcast))
            return _outputs(params, stack(self.kind)(x, params["mixes"], episodes)[0])
        for mix in params["mixes"]:
            x, _ = Block(self.kind)(x, mix, episodes)
        return _outputs(params, x)


class NNXBlock(nnx.Module):
    def __init__(self, kind, mix):
        self.mix, self.attention = nnx.Param(mix), fca.nnx.CachedAttention(**kind.attention)
        self.recurrent = fca.nnx.Recurrent(kind.decode) if kind.recurrent else None

    def __call__(self, x, segment_ids):
        return _block(x, self.mix[...], segment_ids, self.attention, self.recurrent)


class NNXAgent(nnx.Module):
    def __init__(self, kind, params):
        self.params, self.scanned = nnx.Param(params), kind.scanned
        self.positions = fca.nnx.Positions(kind.decode, LIMIT)
        mixes = params["mixes"]
        self.blocks = (
            NNXBlock(kind, mixes) if kind.scanned else nnx.List([NNXBlock(kind, m) for m in mixes])
        )

    def __call__(self, inputs):
        params, episodes = self.params.get_value(), inputs.get("episode")
        x = _embedded(params, inputs, self.positions(inputs["action"], segment_ids=episodes))
        if self.scanned:
            x = nnx.scan(lambda x, block: block(x, episodes), out_axes=nnx.Carry)(x, self.blocks)
        for block in () if self.scanned else self.blocks:
            x = block(x, episodes)
        return _outputs(params, x)


def history(*shape, seed=0):
    """Random inputs, whose leading axes are these."""
    actions = np.random.default_rng(seed).integers(0, 5, shape, np.int32)
    return {"observation": noise(*shape, 3, seed=seed), "action": actions}


def part(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@functools.partial(jax.jit, static_argnums=0)
def _one_pass(kind, params, inputs):
    return Agent(kind).apply({"params": params}, inputs)


def alone(kind, row, params=PARAMS):
    """The outputs of one pass over one row's `[time, ...]` inputs, with no cache."""
    time, plain = (
        len(row["action"]),
        Kind(window=kind.window, recurrent=kind.recurrent, decode=False),
    )
    padded = part(row, None, np.minimum(np.arange(LIMIT), time - 1))
    return part(_one_pass(plain, params, padded), 0, slice(time))


def agree(actual, expected, kind=None):
    """An int8 element is off by up to 1/254 of its vector's largest, in each of two layers."""
    tolerance = 2e-2 if kind and kind.cache_dtype else 2e-5
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, atol=tolerance, rtol=tolerance, equal_nan=False)
