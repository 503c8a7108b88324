"""Attention with a cache and no parameters, as a linen module."""

import functools
from typing import Any

import flax.linen as nn
from flax.linen import kw_only_dataclasses
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import inputs, masked
from flax_cached_attn.attention.arguments import Arguments, Bias
from flax_cached_attn.attention.layer import AttentionCall
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.options import Options
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.step import KV
from flax_cached_attn.linen.layer_cache import LinenCache


class AttentionBase(nn.Module):
    """The fields of `CachedAttention`, which the drop-in layers inherit too."""

    decode: bool = False
    max_length: int | None = None
    causal: bool = False
    rope: Rotary | None = None
    window: int | None = None
    rewind_slack: int = 16
    cache_dtype: Any = None
    scale: float | None = None
    logit_softcap: float | None = None
    backend: str = "auto"
    # By keyword only, so that the fields of a subclass keep their places.
    static_kv: bool = kw_only_dataclasses.field(default=False, kw_only=True)
    chunk_size: int | None = kw_only_dataclasses.field(default=None, kw_only=True)


class CachedAttention(AttentionBase):
    """Attention with a cache and no parameters, for models with their own projections.

    Attributes:
        decode: Whether calls use the cache unless their `mode` says otherwise.
        max_length: The capacity to allocate. `None`: the length of the input to `init`.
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
        deterministic: Whether dropout is off. `None`: each call says.

    Example:
        >>> import jax.numpy as jnp, flax_cached_attn as fca
        >>> layer = fca.CachedAttention(decode=True, max_length=8)
        >>> x = jnp.ones((2, 3, 4, 16))
        >>> y, state = layer.apply({}, x, x, x, lengths=[3, 1], mutable=["cache"])
        >>> fca.cache_lengths(state["cache"]).tolist()
        [3, 1]
    """

    value_dim: int | None = kw_only_dataclasses.field(default=None, kw_only=True)
    dropout_rate: float = kw_only_dataclasses.field(default=0.0, kw_only=True)
    broadcast_dropout: bool = kw_only_dataclasses.field(default=True, kw_only=True)
    deterministic: bool | None = kw_only_dataclasses.field(default=None, kw_only=True)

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
        deterministic: bool | None = None,
        dropout_rng: Any = None,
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
            deterministic: Whether dropout is off. `None`: the field.
            dropout_rng: The key for dropout. `None`: one from the `"dropout"` stream.
        """
        arguments, options = Arguments.among(locals()), Options.of(self)
        query, project = inputs.projected(query, key, value, options)
        call = AttentionCall(options, LinenCache(self), query.shape[:-2], arguments)
        dropout = dropout_keywords(self, deterministic, dropout_rng)
        attention = functools.partial(
            masked.attention_fn,
            function=nn.dot_product_attention,
            softcap=self.logit_softcap,
            **dropout,
        )
        drops = not dropout["deterministic"]
        return call.returned(call.attend(query, project, attention, needs_weights=drops))


def dropout_keywords(layer: Any, deterministic: bool | None, key: Any) -> dict[str, Any]:
    """What an `attention_fn` is told of dropout, given a call's arguments of those meanings."""
    drops = layer.dropout_rate > 0 and not nn.merge_param(
        "deterministic", layer.deterministic, deterministic
    )
    return {
        "dropout_rng": layer.make_rng("dropout") if drops and key is None else key,
        "dropout_rate": layer.dropout_rate,
        "broadcast_dropout": layer.broadcast_dropout,
        "deterministic": not drops,
    }
