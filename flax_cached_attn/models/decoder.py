"""One decoder-only transformer that every supported family is a configuration of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.kernels.matmul import matmul
from flax_cached_attn.linen.attention import CachedAttention
from flax_cached_attn.linen.dense import QuickParams
from flax_cached_attn.linen.positions import Positions
from flax_cached_attn.models.parts import ACTIVATIONS, RMSNorm, dense_layer, table_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An architecture.

    Attributes:
        embedding_features: If it is not `features`, embeddings are projected in and out.
        embedding_scale: Multiplies the embeddings of the input, but not a tied head.
        norm: With `"zero_centered_rms"`, the stored scale is one less than the gain.
        output_norms: Whether the output of attention and of the MLP is normalised too.
        attention_softcap: The `logit_softcap` of the attention layers.
        logits_softcap: The model's logits become `cap * tanh(logit / cap)`.
        rope: With none, positions are learned.
        ropes: For each layer, if any has another than `rope`.
        windows: For each layer, if any has one.
        scales: For each layer, if any is not `1 / sqrt(head_dim)`.
    """

    vocabulary: int
    positions: int
    layers: int
    features: int
    embedding_features: int
    mlp_features: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    tied: bool
    gated: bool = False
    embedding_scale: float | None = None
    norm: Literal["layer", "rms", "zero_centered_rms"] = "layer"
    norm_epsilon: float = 1e-5
    norm_has_weights: bool = True
    norm_first: bool = True
    final_norm: bool = True
    output_norms: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    attention_softcap: float | None = None
    logits_softcap: float | None = None
    rope: Rotary | None = None
    ropes: tuple[Rotary, ...] = ()
    windows: tuple[int | None, ...] = ()
    scales: tuple[float, ...] = ()


class Decoder(nn.Module):
    """Maps token ids to logits. `dtype` is what it computes in, whatever its weights are.

    The other fields are passed on to its `CachedAttention` layers.
    """

    config: Config
    dtype: Any = jnp.float32
    decode: bool = True
    max_length: int | None = None
    cache_dtype: Any = None
    rewind_slack: int = 16
    backend: str = "auto"

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        *,
        mode: Mode = None,
        logits_at: Int[Array, " batch"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
    ) -> Float[Array, "batch #time vocab"]:
        """With no cache given and none mutable, this is an ordinary causal pass.

        In such a pass, `segment_ids` pack several sequences into a row, as for `CachedAttention`.
        """
        config, tokens = self.config, jnp.asarray(tokens)
        if mode is None and not (self.is_mutable_collection("cache") or "cache" in self.variables):
            mode = "full"
        projected = config.embedding_features != config.features
        dense = dense_layer(self.dtype, self.backend)

        def table(name: str, rows: int, width: int = config.embedding_features) -> Array:
            return self.param(name, nn.initializers.normal(0.02), (rows, width))

        embedding = table("embedding", config.vocabulary)
        x = table_rows(embedding, tokens, self.backend).astype(self.dtype)
        if config.embedding_scale is not None:
            x *= config.embedding_scale
        if projected:
            x = dense(config.features, use_bias=False, name="project_in")(x)
        # Rotary models count too, so that going past what they were trained on is an error.
        counter = Positions(self.decode, config.positions, name="counter")
        positions = counter(tokens, mode=mode, segment_ids=segment_ids)
        if config.rope is None:
            learned = table("positions", config.positions, config.features)
            x += table_rows(learned, positions, self.backend).astype(self.dtype)

        for layer in range(config.layers):
            attention = functools.partial(
                CachedAttention,
                decode=self.decode,
                max_length=self.max_length,
                causal=True,
                rope=config.ropes[layer] if config.ropes else config.rope,
                window=config.windows[layer] if config.windows else None,
                rewind_slack=self.rewind_slack,
                cache_dtype=self.cache_dtype,
                scale=config.scales[layer] if config.scales else None,
                logit_softcap=config.attention_softcap,
                backend=self.backend,
            )
            block = _Block(config, self.dtype, dense, attention, name=f"layer_{layer}")
            x = block(x, mode, segment_ids)

        if logits_at is not None:
            x = jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        if config.final_norm:
            x = _norm(config, self.dtype, "final_norm")(x)
        if projected:
            width = config.embedding_features
            x = dense(width, use_bias=False, name="project_out")(x)
        head = embedding if config.tied else table("head", config.vocabulary)
        logits = matmul(x, head, transposed=True, backend=self.backend)
        if (cap := config.logits_softcap) is None:
            return logits
        wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return (cap * jnp.tanh(wide / cap)).astype(logits.dtype)


class _Block(nn.Module):
    config: Config
    dtype: Any
    make_dense: Callable[..., nn.Dense]
    make_attention: Callable[..., CachedAttention]

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time features"],
        mode: Mode,
        segment_ids: Int[Array, "batch time"] | None,
    ) -> Float[Array, "batch time features"]:
        config, dense = self.config, self.make_dense

        def attend(x: Array) -> Array:
            # One matmul, with each KV head's queries, key and value side by side, so that
            # splitting its columns over devices splits whole groups.
            group, head_dim = config.heads // config.kv_heads, config.head_dim
            qkv = dense(config.kv_heads * (group + 2) * head_dim, config.qkv_bias, name="qkv")(x)
            # Without the barrier, the TPU compiler keeps a transposed copy of the weights.
            qkv = jax.lax.optimization_barrier(qkv).reshape(
                *x.shape[:2], config.kv_heads, group + 2, head_dim
            )
            query = qkv[..., :group, :].reshape(*x.shape[:2], config.heads, head_dim)
            key, value = qkv[..., group, :], qkv[..., group + 1, :]
            if config.qk_norm:
                query = _norm(config, self.dtype, "query_norm")(query)
                key = _norm(config, self.dtype, "key_norm")(key)
            attention = self.make_attention(name="attention")
            heads = attention(query, key, value, mode=mode, segment_ids=segment_ids)
            return dense(config.features, config.out_bias, name="out")(
                heads.reshape(*x.shape[:2], -1)
            )

        def mlp(x: Array) -> Array:
            activation = ACTIVATIONS[config.activation]
            hidden = dense(config.mlp_features, config.mlp_bias, name="up")(x)
            if config.gated:
                hidden *= activation(dense(config.mlp_features, config.mlp_bias, name="gate")(x))
            else:
                hidden = activation(hidden)
            return dense(config.features, config.mlp_bias, name="down")(hidden)

        for name, branch in (("attention", attend), ("mlp", mlp)):
            norm = _norm(config, self.dtype, f"{name}_norm")
            change = branch(norm(x) if config.norm_first else x)
            if config.output_norms:
                change = _norm(config, self.dtype, f"{name}_output_norm")(change)
            x = x + change if config.norm_first else norm(x + change)
        return x


class _LayerNorm(QuickParams, nn.LayerNorm):
    pass


class _ZeroCenteredRMSNorm(QuickParams):
    """Its gain is `1 + scale`, summed in float32: bfloat16 would round a small scale away."""

    epsilon: float
    dtype: Any

    @nn.compact
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:])
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return (x * jax.lax.broadcast_to_rank(1 + scale.astype(x.dtype), x.ndim)).astype(self.dtype)


def _norm(config: Config, dtype: Any, name: str) -> nn.Module:
    if config.norm == "zero_centered_rms":
        return _ZeroCenteredRMSNorm(config.norm_epsilon, dtype, name=name)
    if config.norm == "rms":
        return RMSNorm(config.norm_epsilon, dtype, name=name)
    return _LayerNorm(
        config.norm_epsilon,
        dtype,
        use_bias=config.norm_has_weights,
        use_scale=config.norm_has_weights,
        use_fast_variance=False,
        name=name,
    )
