"""A Llama with random weights, as the bundled decoder and as a user would write it."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

import flax_cached_attn as fca
from flax_cached_attn.models.decoder import Config

# The shapes of Llama 3.2 1B.
LLAMA_1B = Config(
    vocabulary=128256,
    positions=131072,
    layers=16,
    features=2048,
    embedding_features=2048,
    mlp_features=8192,
    heads=32,
    kv_heads=8,
    head_dim=64,
    activation="silu",
    tied=True,
    gated=True,
    norm="rms",
    qkv_bias=False,
    out_bias=False,
    mlp_bias=False,
    rope=fca.Rotary(500_000.0),
)
SMOL_135M = dataclasses.replace(
    LLAMA_1B,
    vocabulary=49152,
    positions=8192,
    layers=30,
    features=576,
    embedding_features=576,
    mlp_features=1536,
    heads=9,
    kv_heads=3,
    rope=fca.Rotary(100_000.0),
)
TINY = dataclasses.replace(
    LLAMA_1B,
    vocabulary=512,
    layers=2,
    features=64,
    embedding_features=64,
    mlp_features=128,
    heads=4,
    kv_heads=2,
    head_dim=16,
)


class Block(nn.Module):
    config: Config
    dtype: Any
    options: tuple[tuple[str, Any], ...]

    @nn.compact
    def __call__(self, x: Float[Array, "batch time features"], _: None = None) -> tuple[Any, None]:
        config, types = self.config, {"dtype": self.dtype, "param_dtype": self.dtype}
        x += fca.MultiHeadAttention(
            config.heads,
            num_kv_heads=config.kv_heads,
            use_bias=False,
            rope=config.rope,
            **types,
            **{"decode": True} | dict(self.options),
        )(nn.RMSNorm(**types)(x))
        dense, y = functools.partial(nn.Dense, use_bias=False, **types), nn.RMSNorm(**types)(x)
        hidden = nn.silu(dense(config.mlp_features)(y)) * dense(config.mlp_features)(y)
        return x + dense(config.features)(hidden), None


class UserLlama(nn.Module):
    """Flax's own layers around our attention. `options` are further fields for that."""

    config: Config
    dtype: Any
    scanned: bool = False
    options: tuple[tuple[str, Any], ...] = ()

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch time"], logits_at: Int[Array, " batch"] | None = None
    ) -> Float[Array, "batch #time vocab"]:
        config, types = self.config, {"dtype": self.dtype, "param_dtype": self.dtype}
        embed = nn.Embed(config.vocabulary, config.features, **types)
        x, block, count = embed(tokens), Block, config.layers
        if self.scanned:
            axes = {"params": 0, "cache": 0}
            block, count = nn.scan(Block, axes, split_rngs={"params": True}, length=count), 1
        for _ in range(count):
            x, _ = block(config, self.dtype, self.options)(x, None)
        if logits_at is not None:
            x = jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        return embed.attend(nn.RMSNorm(**types)(x))


class NNXBlock(nnx.Module):
    def __init__(self, config: Config, dtype: Any, rngs: nnx.Rngs) -> None:
        common = {"dtype": dtype, "rngs": rngs}
        linear = functools.partial(nnx.Linear, use_bias=False, **common)
        self.attention_norm = nnx.RMSNorm(config.features, **common)
        self.attention = fca.nnx.MultiHeadAttention(
            config.heads,
            config.features,
            num_kv_heads=config.kv_heads,
            use_bias=False,
            decode=True,
            rope=config.rope,
            **common,
        )
        self.mlp_norm = nnx.RMSNorm(config.features, **common)
        self.gate = linear(config.features, config.mlp_features)
        self.up = linear(config.features, config.mlp_features)
        self.down = linear(config.mlp_features, config.features)

    def __call__(
        self, x: Float[Array, "batch time features"]
    ) -> Float[Array, "batch time features"]:
        x += self.attention(self.attention_norm(x))
        y = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class NNXLlama(nnx.Module):
    """`UserLlama` in NNX."""

    def __init__(self, config: Config, dtype: Any, scanned: bool, rngs: nnx.Rngs) -> None:
        block, self.scanned = functools.partial(NNXBlock, config, dtype), scanned
        self.embed = nnx.Embed(config.vocabulary, config.features, dtype=dtype, rngs=rngs)
        if scanned:
            self.blocks = nnx.vmap(lambda rngs: block(rngs))(rngs.fork(split=config.layers))
        else:
            self.blocks = nnx.List([block(rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.features, dtype=dtype, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "batch time"], logits_at: Int[Array, " batch"] | None = None
    ) -> Float[Array, "batch #time vocab"]:
        x = self.embed(tokens)
        if self.scanned:
            x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks:
                x = block(x)
        if logits_at is not None:
            x = jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        return self.embed.attend(self.norm(x))


def weight_shapes(model: nn.Module) -> dict[str, Any]:
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
    return {"params": jax.tree.map(lambda leaf: leaf.update(dtype=model.dtype), shapes)}


def random_weights(model: nn.Module, dtype: Any = None) -> dict[str, Any]:
    """Held in `dtype`, or by default in the type that the model computes in."""
    return _filled(weight_shapes(model), dtype or model.dtype)


def random_nnx_llama(config: Config, dtype: Any, scanned: bool, weights_dtype: Any) -> NNXLlama:
    model = nnx.eval_shape(lambda: NNXLlama(config, dtype, scanned, nnx.Rngs(0)))
    nnx.update(model, _filled(nnx.to_pure_dict(nnx.state(model, nnx.Param)), weights_dtype))
    return model


def _filled(shapes: Any, dtype: Any) -> Any:
    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> Array:
        if path[-1].key == "scale":
            return jnp.ones(leaf.shape, dtype)
        return 0.02 * jax.random.normal(next(keys), leaf.shape, dtype)

    keys = map(jax.random.key, range(10**6))
    return jax.tree.map_with_path(draw, shapes)
