"""Flax's attention layers, with the cache of `CachedAttention`."""

import functools
import warnings
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from flax_cached_attn._checks import count
from flax_cached_attn._sharding import dot_general
from flax_cached_attn.attention import masked
from flax_cached_attn.attention.step import Tokens
from flax_cached_attn.kernels.matmul import stored_dot_general
from flax_cached_attn.linen import state
from flax_cached_attn.linen.attention import AttentionBase
from flax_cached_attn.linen.dense import promote_all_but_kernel


class MultiHeadDotProductAttention(AttentionBase, nn.MultiHeadDotProductAttention):
    """Replaces Flax's layer of this name: the same fields, parameters and initial values.

    It also has every field of `CachedAttention`, and its `mode` and `lengths` arguments.

    Attributes:
        num_kv_heads: Fewer key and value heads than `num_heads`, for grouped- or multi-query
            attention. Query head `h` reads KV head `h // (num_heads // num_kv_heads)`.
    """

    num_kv_heads: int | None = None

    @nn.compact
    def __call__(
        self,
        inputs_q: Float[Array, "*batch time features"],
        inputs_k: Float[Array, "*batch keys _"] | None = None,
        inputs_v: Float[Array, "*batch keys _"] | None = None,
        *,
        inputs_kv: Float[Array, "*batch keys _"] | None = None,
        mask: Shaped[Array, "*#batch #heads #time _"] | None = None,
        deterministic: bool | None = None,
        dropout_rng: Any = None,
        sow_weights: bool = False,
        mode: state.Mode = None,
        lengths: Any = None,
    ) -> Float[Array, "*batch time out_features"]:
        inputs = _three_inputs(inputs_q, inputs_k, inputs_v, inputs_kv)
        *batch, time, features = inputs_q.shape
        head_dim, kv_heads = self._head_layout(features)

        cached, entry, lengths = self._open(
            tuple(batch), time, mode, lengths, inputs[1] is inputs_q
        )
        if lengths is not None:
            # NaN in padding would otherwise reach the gradients of the projections.
            real = masked.real_tokens(lengths, time)[..., None]
            inputs = [jnp.where(real, x, 0) if x.shape[-2] == time else x for x in inputs]

        def projection(features: Any, product: Any, product_cls: Any, **fields: Any) -> nn.Module:
            if cached and self.backend in ("auto", "native") and not (product or product_cls):
                product, fields["promote_dtype"] = stored_dot_general, promote_all_but_kernel
            return nn.DenseGeneral(
                features,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                use_bias=self.use_bias,
                precision=self.precision,
                dot_general=product or dot_general,
                dot_general_cls=product_cls,
                **fields,
            )

        query, key, value = (
            projection(
                (heads, head_dim),
                self.qkv_dot_general,
                self.qkv_dot_general_cls,
                name=name,
                kernel_init=self.kernel_init,
                bias_init=self.bias_init,
            )(x)
            for name, heads, x in zip(
                ("query", "key", "value"), (self.num_heads, kv_heads, kv_heads), inputs, strict=True
            )
        )
        if self.normalize_qk:
            norm = functools.partial(
                nn.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
            )
            query, key = norm(name="query_ln")(query), norm(name="key_ln")(key)

        drops = self.dropout_rate > 0 and not nn.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        if drops and dropout_rng is None:
            dropout_rng = self.make_rng("dropout")
        extra: dict[str, Any] = {"module": self} if sow_weights else {}
        einsums = (self.qk_attn_weights_einsum_cls, self.attn_weights_value_einsum_cls)
        for name, make in zip(("qk_attn_weights", "attn_weights_value"), einsums, strict=True):
            extra[f"{name}_einsum"] = make() if make else None
        attention = functools.partial(
            masked.flax_attention,
            function=self.attention_fn,
            softcap=self.logit_softcap,
            mask_is_ours=bool(cached or self.causal or self.window or lengths is not None),
            dropout_rng=dropout_rng,
            dropout_rate=self.dropout_rate,
            broadcast_dropout=self.broadcast_dropout,
            deterministic=not drops,
            dtype=self.dtype,
            precision=self.precision,
            force_fp32_for_softmax=self.force_fp32_for_softmax,
            **extra,
        )
        customised = self.attention_fn is not nn.dot_product_attention or any(einsums)
        attended = self._attend(
            Tokens(query, key, value, lengths, mask),
            cached=cached,
            entry=entry,
            mode=mode,
            precision=self.precision,
            attention=attention,
            needs_weights=drops or sow_weights or customised,
        )
        return projection(
            self.out_features or features,
            self.out_dot_general,
            self.out_dot_general_cls,
            name="out",
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
        )(attended)

    @nn.nowrap
    def _head_layout(self, features: int) -> tuple[int, int]:
        width = self.qkv_features or features
        kv_heads = self.num_heads if self.num_kv_heads is None else self.num_kv_heads
        if width % self.num_heads or self.num_heads % count("num_kv_heads", kv_heads):
            raise ValueError(
                f"`num_heads` ({self.num_heads}) must divide `qkv_features` ({width}) and be a "
                f"multiple of `num_kv_heads` ({kv_heads})."
            )
        return width // self.num_heads, kv_heads


class MultiHeadAttention(MultiHeadDotProductAttention, nn.MultiHeadAttention):
    """Replaces `flax.linen.MultiHeadAttention`; see `MultiHeadDotProductAttention`."""


class SelfAttention(MultiHeadDotProductAttention, nn.SelfAttention):
    """Replaces `flax.linen.SelfAttention`; see `MultiHeadDotProductAttention`.

    Example:
        >>> import jax, jax.numpy as jnp, flax_cached_attn as fca
        >>> layer = fca.SelfAttention(1, decode=True)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 4, 2)))
        >>> y, state = layer.apply(variables, jnp.ones((1, 2, 2)), mutable=["cache"])
        >>> state["cache"]["cache_index"].tolist()
        [2]
    """

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: Float[Array, "*batch time features"],
        mask: Shaped[Array, "*#batch #heads #time _"] | None = None,
        deterministic: bool | None = None,
        dropout_rng: Any = None,
        sow_weights: bool = False,
        *,
        mode: state.Mode = None,
        lengths: Any = None,
    ) -> Float[Array, "*batch time out_features"]:
        return super().__call__(
            inputs_q,
            mask=mask,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
            mode=mode,
            lengths=lengths,
        )


def _three_inputs(query: Array, key: Any, value: Any, both: Any) -> list[Array]:
    if jnp.ndim(query) < 2:
        raise ValueError(f"Expected [*batch, time, features] inputs, got {jnp.shape(query)}.")
    if both is not None:
        if key is not None or value is not None:
            raise ValueError("Pass `inputs_kv`, or `inputs_k` and `inputs_v`, but not both.")
        warnings.warn("Flax deprecates `inputs_kv`; use `inputs_k`.", DeprecationWarning, 2)
        key = both
    if key is None and value is not None:
        raise ValueError("`inputs_v` needs `inputs_k`. To use one array for both, pass `inputs_k`.")
    key = query if key is None else key
    value = key if value is None else value
    if key.shape[:-2] != query.shape[:-2] or value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"The inputs have shapes {query.shape}, {key.shape} and {value.shape}; they must agree "
            "in batch, and the last two in length. A mask is passed by keyword: `mask=`."
        )
    return [query, key, value]
