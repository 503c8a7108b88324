"""Attention with a cache and no parameters, as an NNX module."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.attention import dot_product_attention_weights
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import inputs, masked
from flax_cached_attn.attention.arguments import Arguments, Bias
from flax_cached_attn.attention.cross import Projection
from flax_cached_attn.attention.layer import AttentionCall, Surveyed
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.options import Options
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.step import KV
from flax_cached_attn.core.checks import count
from flax_cached_attn.nnx.layer_cache import CachedLayer, NNXCache


class AttentionBase(CachedLayer):
    """The base of the attention layers, which have the fields of `Options` as attributes."""

    logit_softcap: float | None
    backend: str
    static_kv: bool
    dropout_rate: float
    broadcast_dropout: bool
    deterministic: bool | None
    rngs: Any

    def set_view(  # type: ignore[override]
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """What `nnx.view` calls.

        Args:
          deterministic: Whether dropout is off.
          decode: Whether calls use the cache.
          batch_size: With `max_length`, gives the view an empty cache for so many rows.
          max_length: The capacity of that cache.
        """
        super().set_view(decode, batch_size, max_length)
        if deterministic is not None:
            self.deterministic = deterministic

    def _set_options(self, options: Options) -> None:
        for name, value in vars(options).items():
            setattr(self, name, value)

    def _allocate(
        self,
        input_shape: Sequence[int],
        heads: tuple[int, int],
        dtype: Any,
        stack: tuple[int, ...] = (),
    ) -> None:
        """Starts an empty cache. Static keys get their slots from the first source."""
        if len(input_shape) < 2:
            raise ValueError(
                f"`input_shape` must be [*batch, max_length, features], got {tuple(input_shape)}."
            )
        *batch, length, _ = input_shape
        like = jnp.zeros((*batch, 0, *heads), dtype)
        capacity = 0 if self.static_kv else count("max_length", length)
        self._start_cache(Options.of(self).empty_entry(like, like, capacity), stack)

    def _dropout(self, deterministic: bool | None, rngs: Any) -> dict[str, Any]:
        """The keywords about dropout that an `attention_fn` takes."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if self.dropout_rate > 0 and deterministic is None:
            raise ValueError(
                f"No `deterministic` argument was provided to {type(self).__name__}, which has "
                "dropout. Pass it to the call, or use `model.eval()` or `model.train()`."
            )
        drops, key = self.dropout_rate > 0 and not deterministic, None
        if drops:
            stream = self.rngs if rngs is None else rngs
            if stream is None:
                raise ValueError("Dropout needs `rngs` in the call, since the layer keeps none.")
            key = stream.dropout() if isinstance(stream, nnx.Rngs) else stream()
        return {
            "dropout_rng": key,
            "dropout_rate": self.dropout_rate,
            "broadcast_dropout": self.broadcast_dropout,
            "deterministic": not drops,
        }

    def _surveyed(
        self, cache: NNXCache, query: Array, project: Projection | None
    ) -> tuple[Array, Surveyed]:
        """Reports the inputs of a call, and gives an output of its shape that depends on them."""
        key, value = (query, query) if project is None else project()
        followed = (query,) if self.static_kv else (query, key)
        marks = cache.report([x.shape[-3] for x in followed], *followed)
        output = jnp.zeros_like(query, shape=(*query.shape[:-1], value.shape[-1]))
        output += (sum(marks) + jnp.any(key + value[..., :1] != 0)).astype(query.dtype)
        return output, Surveyed()


class CachedAttention(AttentionBase):
    """Attention with a cache and no parameters, for models with their own projections.

    Args:
        decode: Whether calls use the cache unless their `mode` says otherwise. If it is left unset,
            they do not, and a call raises while the layer holds a cache.
        max_length: The capacity to allocate if there is no cache yet.
        causal: Makes `"full"` mode causal without a mask. Cached self-attention always is.
        rope: A `Rotary`, applied to queries and keys at each row's own positions.
        window: A query sees itself and the `window - 1` tokens before it, in every mode. The
            cache is then a ring of `window + rewind_slack` slots, and never overflows.
        chunk_size: A query sees only the tokens of its own chunk of so many positions, up to
            itself. The cache is then a ring too.
        rewind_slack: How far a ring can always be rewound.
        cache_dtype: A float type, or `jnp.int8`. `None`: that of the keys.
        scale: Multiplies the scores. `None`: `1 / sqrt(head_dim)`.
        logit_softcap: Scores become `cap * tanh(score / cap)`.
        backend: `"auto"`, `"reference"`, `"xla"`, `"native"`, `"cuda"`, `"cudnn"` or `"pallas"`.
        static_kv: Cross-attention. A cached call keeps the keys and values that come with a row's
            first token, and ignores later ones.
        value_dim: Latent attention, called as `(query, key)`. The values are the keys' first so
            many features, and are stored once.
        dropout_rate: Of the attention weights. A call that drops any holds all of them.
        broadcast_dropout: Whether all rows and heads drop the same weights, as in Flax's layer.
        deterministic: Whether dropout is off. `None`: each call says, or `model.eval()` does.
        rngs: For dropout, unless each call is given its own.

    Example:
        >>> import jax.numpy as jnp, flax_cached_attn as fca
        >>> from flax import nnx
        >>> layer = fca.nnx.CachedAttention(decode=True, max_length=8)
        >>> x = jnp.ones((2, 3, 4, 16))
        >>> y = layer(x, x, x, lengths=[3, 1])
        >>> fca.cache_lengths(nnx.state(layer, nnx.Cache)).tolist()
        [3, 1]
    """

    def __init__(
        self,
        *,
        decode: bool | None = None,
        max_length: int | None = None,
        causal: bool = False,
        rope: Rotary | None = None,
        window: int | None = None,
        rewind_slack: int = 16,
        cache_dtype: Any = None,
        scale: float | None = None,
        logit_softcap: float | None = None,
        backend: str = "auto",
        static_kv: bool = False,
        chunk_size: int | None = None,
        value_dim: int | None = None,
        dropout_rate: float = 0.0,
        broadcast_dropout: bool = True,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.decode = decode
        self.dropout_rate = dropout_rate
        self.broadcast_dropout = broadcast_dropout
        self.deterministic = deterministic
        self.rngs = rngs.dropout.fork() if rngs is not None and dropout_rate > 0 else None
        self._set_options(
            Options(
                max_length=max_length,
                causal=causal,
                rope=rope,
                window=window,
                rewind_slack=rewind_slack,
                cache_dtype=cache_dtype,
                scale=scale,
                logit_softcap=logit_softcap,
                backend=backend,
                static_kv=static_kv,
                chunk_size=chunk_size,
                value_dim=value_dim,
            )
        )

    def __call__(
        self,
        query: Float[Array, "*batch time heads key_dim"],
        key: Float[Array, "*batch keys kv_heads key_dim"] | None = None,
        value: Float[Array, "*batch keys kv_heads value_dim"] | None = None,
        *,
        mask: Shaped[Array, "*#batch #heads #time _"] | None = None,
        mode: Mode = None,
        lengths: Any = None,
        bias: Bias | None = None,
        sinks: Float[Array, " heads"] | None = None,
        prefix_lengths: Any = None,
        segment_ids: Int[Array, "*batch time"] | None = None,
        block_ids: Int[Array, "*batch time"] | None = None,
        return_kv: bool = False,
        shared_kv: KV | None = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Attends. Query head `h` reads KV head `h // (heads // kv_heads)`.

        Args:
            query: The new tokens' queries.
            key: Their keys or, for cross-attention, the source's. With `static_kv`, keys and
                values may be left out once the cache holds every row's.
            value: The values that go with the keys.
            mask: Lasts one call, and is combined with causality. In cached modes its last axis
                is the new tokens or, except on a ring, the capacity; with `static_kv`, the source.
            mode: `"full"` (no cache), `"prefill"`, `"decode"` (one token) or `"peek"` (which reads
                the cache and stores nothing). `None`: by `decode`.
            lengths: `[*batch]` real tokens in each row, which is padded on the right. 0 leaves a
                row as it is.
            bias: A function from int32 `[n]` distances, query position minus key position, to
                `[heads, n]`. It is added to the scaled scores.
            sinks: `[heads]` logits that join the softmax and have no value.
            prefix_lengths: `[*batch]`. A row's first so many tokens all see one another. They
                must arrive in one call.
            segment_ids: `[*batch, time]`. A token sees only its own segment, and rotary positions
                start again wherever the id changes. The first segment continues the cache.
            block_ids: `[*batch, time]`. A run of equal ids above 0 is a block, whose tokens see one
                another. It must arrive in one call.
            return_kv: Whether to return `(output, kv)`, for later layers of this pass to share.
            shared_kv: Such a `kv`. The layer then takes only a query, and stores nothing.
            decode: Overrides the attribute.
            deterministic: Whether dropout is off. `None`: the attribute.
            rngs: For dropout, in place of the layer's own.
        """
        arguments, options = Arguments.among(locals()), Options.of(self)
        query, project = inputs.projected(query, key, value, options)
        cache = NNXCache(self, decode, mode)
        if cache.is_surveyed and shared_kv is None:
            output, kv = self._surveyed(cache, query, project)
            return (output, kv) if return_kv else output
        dropout = self._dropout(deterministic, rngs)
        attention: masked.Attention = functools.partial(_masked_attention, **dropout)
        if self.logit_softcap is not None:
            attention = masked.with_softcap(attention, self.logit_softcap, None)
        call = AttentionCall(options, cache, query.shape[:-2], arguments)
        drops = not dropout["deterministic"]
        return call.returned(call.attend(query, project, attention, needs_weights=drops))

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts an empty cache, which takes the shape and dtype of its heads from the first call.

        For a cache that has its final shapes from the start, use `flax_cached_attn.init_cache`.

        Args:
            input_shape: `[*batch, max_length, features]`, as for `MultiHeadAttention`.
            dtype: Is not used; the layer's `cache_dtype` is.
        """
        self._allocate(input_shape, (0, 0), jnp.float32)


def _masked_attention(
    query: Array, key: Array, value: Array, mask: Any, bias: Any, **dropout: Any
) -> Array:
    """Unlike `nnx.dot_product_attention`, it takes values of any size."""
    key, value = masked.for_each_head(query, key), masked.for_each_head(query, value)
    weights = dot_product_attention_weights(query, key, bias, mask, **dropout)
    return jnp.einsum("...hqk,...khd->...qhd", weights, value)
