"""Flax NNX's attention layer, with the cache of `CachedAttention`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.arguments import Arguments, Bias
from flax_cached_attn.attention.inputs import three_inputs
from flax_cached_attn.attention.layer import AttentionCall
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.options import Options
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.step import KV
from flax_cached_attn.nnx.attention import AttentionBase
from flax_cached_attn.nnx.layer_cache import NNXCache


class MultiHeadAttention(AttentionBase, nnx.MultiHeadAttention):
    """Replaces `nnx.MultiHeadAttention`: the same arguments, parameters and initial values.

    With `decode=True` it takes any number of tokens in a call, and each row has its own length.

    Args:
        num_heads: The number of query heads.
        in_features: The size of the last axis of `inputs_q`.
        qkv_features: The size of all query heads together. `None`: `in_features`.
        out_features: The size of the output. `None`: `in_features`.
        num_kv_heads: Fewer key and value heads, for grouped- or multi-query attention.
        in_kv_features: The size of the last axis of `inputs_k`. `None`: `in_features`.
        rngs: For the initial values and for dropout.
        decode: Whether calls use the cache unless they say otherwise.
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
        **flax_options: Flax's other arguments, such as `dtype`, `dropout_rate` and `use_bias`.

    Example:
        >>> import jax.numpy as jnp, flax_cached_attn as fca
        >>> from flax import nnx
        >>> layer = fca.nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
        >>> layer.init_cache((1, 8, 4))
        >>> y = layer(jnp.ones((1, 3, 4)))
        >>> layer.cache_index[...].tolist()
        [3]
    """

    # Flax holds `None` in these until there is a cache, which `nnx.update` could not replace.
    cached_key = cached_value = cache_index = None

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        rngs: nnx.Rngs,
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
        **flax_options: Any,
    ) -> None:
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
            )
        )
        super().__init__(
            num_heads,
            in_features,
            qkv_features=qkv_features,
            out_features=out_features,
            num_kv_heads=num_kv_heads,
            in_kv_features=in_kv_features,
            rngs=rngs,
            decode=decode,
            **flax_options,
        )
        del self.cached_key, self.cached_value, self.cache_index

    def __call__(
        self,
        inputs_q: Float[Array, "*batch time features"],
        inputs_k: Float[Array, "*batch keys _"] | None = None,
        inputs_v: Float[Array, "*batch keys _"] | None = None,
        *,
        mask: Shaped[Array, "*#batch #heads #time _"] | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Int[Array, "*#batch time"] | None = None,
        mode: Mode = None,
        lengths: Any = None,
        bias: Bias | None = None,
        sinks: Float[Array, " heads"] | None = None,
        prefix_lengths: Any = None,
        segment_ids: Int[Array, "*batch time"] | None = None,
        block_ids: Int[Array, "*batch time"] | None = None,
        return_kv: bool = False,
        shared_kv: KV | None = None,
    ) -> Any:
        """Projects the inputs, attends, and projects the result.

        Args:
            inputs_q: The new tokens.
            inputs_k: What the keys are made from. `None`: `inputs_q` or, with `static_kv`, the
                source that the cache holds.
            inputs_v: What the values are made from. `None`: `inputs_k`.
            deterministic: Whether dropout is off. `None`: the attribute.
            rngs: For dropout, in place of the layer's own.
            sow_weights: Whether to sow the attention weights as an `nnx.Intermediate`.
            decode: Overrides the attribute.
            is_causal: Makes this call causal, as the attribute `causal` does.
            out_sharding: That of the output.
            qkv_sharding: That of the queries, keys and values.
            input_positions: For `rope` or `nnx.RoPE`, in place of the tokens' own positions. Any
                other `attention_fn` is passed them.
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
        """
        inputs = three_inputs(inputs_q, inputs_k, inputs_v, self.static_kv or shared_kv is not None)
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"The input has {inputs_q.shape[-1]} features, but the layer was built with "
                f"`in_features={self.in_features}`."
            )
        cache, options = NNXCache(self, decode, mode), Options.of(self)
        if cache.is_surveyed and shared_kv is None:
            query, project = self._projections(inputs, qkv_sharding, lambda x: x)
            output, kv = self._surveyed(cache, query, project)
            output = self.out(output, out_sharding=out_sharding)
            return (output, kv) if return_kv else output

        arguments = Arguments.among(locals())
        if is_causal and (arguments.go_beyond_flax or lengths is not None or self.static_kv):
            options = dataclasses.replace(options, causal=True)
        shape = inputs_q.shape[:-1]
        call = AttentionCall(options, cache, shape, arguments, inputs[1] is inputs_q)

        function, flax_rope = _without_rope(self.attention_fn)
        positions = None if input_positions is None else jnp.broadcast_to(input_positions, shape)
        keywords = self._dropout(deterministic, rngs)
        if positions is not None and flax_rope is None and options.rope is None:
            if function is nnx.dot_product_attention:
                raise ValueError("Nothing uses `input_positions`: give the layer a `rope`.")
            keywords["input_positions"] = input_positions
        if flax_rope is not None and self.static_kv:
            raise ValueError(
                "`static_kv` is cross-attention, and `nnx.RoPE` is for self-attention."
            )

        def rotate(x: Array) -> Array:
            if flax_rope is None:
                return x
            counts = call.cached or segment_ids is not None or shared_kv is not None
            return _rotated(
                flax_rope, x, call.positions() if positions is None and counts else positions
            )

        bound = functools.partial(
            function,
            dtype=self.dtype,
            precision=self.precision,
            module=self if sow_weights else None,
            is_causal=is_causal and not call.causal,
            **keywords,
        )
        customised, cap = function is not nnx.dot_product_attention, self.logit_softcap
        attention: masked.Attention = functools.partial(
            masked.attention_fn,
            function=bound,
            softcap=cap if customised else None,
            mask_is_ours=True,
            takes_groups=True,
        )
        if cap is not None and not customised:
            attention = masked.with_softcap(attention, cap, self.precision)
        attended = call.attend(
            *self._projections(call.without_padding(*inputs), qkv_sharding, rotate),
            attention,
            precision=self.precision,
            needs_weights=not keywords["deterministic"] or sow_weights or customised,
            positions=positions,
        )
        return call.returned(self.out(attended, out_sharding=out_sharding))

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts an empty cache. A stack of layers from `nnx.vmap` gets one for each.

        Args:
            input_shape: `[*batch, max_length, features]`.
            dtype: That of the cache, unless the layer has a `cache_dtype`. `None`: the layer's
                `dtype`, or float32.
        """
        heads, stack = (self.num_kv_heads, self.head_dim), self.key.kernel.shape[:-3]
        self._allocate(input_shape, heads, dtype or self.dtype or jnp.float32, stack)

    def _projections(
        self, inputs: Sequence[Any], sharding: Any, rotate: Callable[[Array], Array]
    ) -> tuple[Array, Callable[[], tuple[Array, Array]] | None]:
        """The queries, and a function for the keys and values if there are inputs for them."""

        def to_heads(linear: Any, norm: Any, x: Array) -> Array:
            heads = linear(x, out_sharding=sharding)
            return rotate(norm(heads) if self.normalize_qk else heads)

        def project() -> tuple[Array, Array]:
            key = to_heads(self.key, self.key_ln, inputs[1])
            return key, self.value(inputs[2], out_sharding=sharding)

        query = to_heads(self.query, self.query_ln, inputs[0])
        return query, None if inputs[1] is None else project


def _without_rope(function: Any) -> tuple[Any, Any]:
    """An `attention_fn` apart from its `nnx.RoPE`, which must act before the keys are stored."""
    with_rope = getattr(nnx, "dot_product_attention_with_rope", None)
    if not (isinstance(function, functools.partial) and function.func is with_rope):
        return function, None
    keywords = dict(function.keywords)
    rope, plain = keywords.pop("rope"), nnx.dot_product_attention
    return functools.partial(plain, **keywords) if keywords else plain, rope


def _rotated(
    rope: Any, x: Float[Array, "*batch time heads dim"], positions: Int[Array, "*batch time"] | None
) -> Float[Array, "*batch time heads dim"]:
    """Applies an `nnx.RoPE`, which takes one head of one row."""
    function = jax.vmap(rope, in_axes=(1, None), out_axes=1)
    for _ in x.shape[:-3]:
        function = jax.vmap(function)
    return function(x, positions).astype(x.dtype)
