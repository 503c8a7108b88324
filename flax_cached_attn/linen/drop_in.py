"""Flax's attention layers, with the cache of `CachedAttention`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.arguments import Arguments, Bias
from flax_cached_attn.attention.inputs import three_inputs
from flax_cached_attn.attention.layer import AttentionCall
from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.attention.options import Options
from flax_cached_attn.attention.step import KV
from flax_cached_attn.core.checks import count
from flax_cached_attn.core.sharding import dot_general
from flax_cached_attn.kernels.matmul import stored_dot_general
from flax_cached_attn.linen.attention import AttentionBase, dropout_keywords
from flax_cached_attn.linen.dense import promote_all_but_kernel
from flax_cached_attn.linen.layer_cache import LinenCache


class MultiHeadDotProductAttention(AttentionBase, nn.MultiHeadDotProductAttention):
    """Replaces Flax's layer of this name: the same fields, parameters and initial values.

    With `decode=True` it takes any number of tokens in a call, and each row has its own length.
    These fields come on top of Flax's.

    Attributes:
        num_kv_heads: Fewer key and value heads than `num_heads`, for grouped- or multi-query
            attention. Query head `h` reads KV head `h // (num_heads // num_kv_heads)`.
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
            inputs_kv: Flax's deprecated name for `inputs_k`.
            deterministic: Whether dropout is off. `None`: the field.
            dropout_rng: The key for dropout. `None`: one from the `"dropout"` stream.
            sow_weights: Whether to sow the attention weights into `"intermediates"`.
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
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("Pass `inputs_kv`, or `inputs_k` and `inputs_v`, but not both.")
            warnings.warn("Flax deprecates `inputs_kv`; use `inputs_k`.", DeprecationWarning, 1)
            inputs_k = inputs_kv
        inputs = three_inputs(inputs_q, inputs_k, inputs_v, self.static_kv or shared_kv is not None)
        features = inputs_q.shape[-1]
        head_dim, kv_heads = self._head_layout(features)
        arguments = Arguments.among(locals())
        call = AttentionCall(
            Options.of(self),
            LinenCache(self),
            inputs_q.shape[:-1],
            arguments,
            inputs[1] is inputs_q,
        )
        inputs = call.without_padding(*inputs)

        def projection(features: Any, product: Any, product_cls: Any, **fields: Any) -> nn.Module:
            is_a_step = call.cached or (self.decode and shared_kv is not None)
            if is_a_step and self.backend in ("auto", "native") and not (product or product_cls):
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

        def to_heads(name: str, heads: int) -> Callable[[Array], Array]:
            dense = projection(
                (heads, head_dim),
                self.qkv_dot_general,
                self.qkv_dot_general_cls,
                name=name,
                kernel_init=self.kernel_init,
                bias_init=self.bias_init,
            )
            if name == "value" or not self.normalize_qk:
                return dense
            norm = nn.LayerNorm(
                use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype, name=f"{name}_ln"
            )
            return lambda x: norm(dense(x))

        query = to_heads("query", self.num_heads)(inputs[0])
        # They may be called inside a `cond`, where Flax cannot make a submodule.
        to_keys, to_values = to_heads("key", kv_heads), to_heads("value", kv_heads)

        def project() -> tuple[Array, Array]:
            return to_keys(inputs[1]), to_values(inputs[2])

        dropout = dropout_keywords(self, deterministic, dropout_rng)
        extra: dict[str, Any] = {"module": self} if sow_weights else {}
        einsums = (self.qk_attn_weights_einsum_cls, self.attn_weights_value_einsum_cls)
        for name, make in zip(("qk_attn_weights", "attn_weights_value"), einsums, strict=True):
            extra[f"{name}_einsum"] = make() if make else None
        attention = functools.partial(
            masked.attention_fn,
            function=self.attention_fn,
            softcap=self.logit_softcap,
            mask_is_ours=call.adds_to_mask,
            dtype=self.dtype,
            precision=self.precision,
            force_fp32_for_softmax=self.force_fp32_for_softmax,
            **dropout,
            **extra,
        )
        customised = self.attention_fn is not nn.dot_product_attention or any(einsums)
        attended = call.attend(
            query,
            None if inputs[1] is None else project,
            attention,
            precision=self.precision,
            needs_weights=not dropout["deterministic"] or sow_weights or customised,
        )
        out = projection(
            self.out_features or features,
            self.out_dot_general,
            self.out_dot_general_cls,
            name="out",
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
        )
        return call.returned(out(attended))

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
    """`MultiHeadDotProductAttention` under its shorter name, as in Flax."""


class SelfAttention(MultiHeadDotProductAttention, nn.SelfAttention):
    """Replaces `flax.linen.SelfAttention`: `MultiHeadDotProductAttention` on one input.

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
        """Projects the input, attends to it, and projects the result.

        Args:
            inputs_q: The new tokens.
            deterministic: Whether dropout is off. `None`: the field.
            dropout_rng: The key for dropout. `None`: one from the `"dropout"` stream.
            sow_weights: Whether to sow the attention weights into `"intermediates"`.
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
        return super().__call__(
            inputs_q,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
            mask=mask,
            mode=mode,
            lengths=lengths,
            bias=bias,
            sinks=sinks,
            prefix_lengths=prefix_lengths,
            segment_ids=segment_ids,
            block_ids=block_ids,
            return_kv=return_kv,
            shared_kv=shared_kv,
        )
