"""T5: an encoder that runs once, and a decoder that attends to its output through static keys."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention.layer_cache import Mode
from flax_cached_attn.core.checks import count, integers, is_traced
from flax_cached_attn.kernels.matmul import matmul
from flax_cached_attn.linen.attention import CachedAttention
from flax_cached_attn.model.programs import program
from flax_cached_attn.models.parts import ACTIVATIONS, RMSNorm, dense_layer, table_rows
from flax_cached_attn.rewriting.accelerate import accelerate

_LEAST_WIDTH = 32
# Bounds the memory of a long list of sources.
_PASS_TOKENS = 8192

Features = Float[Array, "batch time features"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An architecture.

    Attributes:
        buckets: How many groups the distances between tokens fall into, each with its own bias.
        max_distance: All that are further share the last group.
        scales_output: Whether the decoder's output is divided by `sqrt(features)`.
        start_id: The token with which the decoder begins.
    """

    vocabulary: int
    encoder_layers: int
    decoder_layers: int
    features: int
    mlp_features: int
    heads: int
    head_dim: int
    activation: str
    gated: bool
    buckets: int
    max_distance: int
    norm_epsilon: float
    tied: bool
    scales_output: bool
    start_id: int


class EncoderDecoder(nn.Module):
    """Maps the ids of a target to logits, given a source that `prepare` or `encode` has encoded.

    `dtype` is what it computes in, whatever its weights are. The other fields are passed on to the
    decoder's `CachedAttention` layers.
    """

    config: Config
    dtype: Any = jnp.float32
    decode: bool = True
    max_length: int | None = None
    cache_dtype: Any = None
    backend: str = "auto"

    def setup(self) -> None:
        config = self.config
        table = nn.initializers.normal(1.0), (config.vocabulary, config.features)
        self.embedding = self.param("embedding", *table)
        self.head = self.embedding if config.tied else self.param("head", *table)
        attention = functools.partial(CachedAttention, scale=1.0, backend=self.backend)
        cached = functools.partial(attention, decode=self.decode, cache_dtype=self.cache_dtype)
        stack = functools.partial(_Stack, config, self.dtype, dense_layer(self.dtype, self.backend))
        self.encoder = stack(config.encoder_layers, attention)
        self.decoder = stack(
            config.decoder_layers,
            functools.partial(cached, causal=True, max_length=self.max_length),
            functools.partial(cached, static_kv=True),
        )

    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        source: Float[Array, "batch width features"] | None = None,
        source_mask: Bool[Array, "batch width"] | None = None,
        *,
        mode: Mode = None,
        logits_at: Int[Array, " batch"] | None = None,
    ) -> Float[Array, "batch #time vocab"]:
        """Runs the decoder. With no cache given and none mutable, this is an ordinary pass.

        Args:
            tokens: The target's ids, which begin with `config.start_id`.
            source: The encoder's output. With a `source_mask`, it may be left out once the cache
                holds every row's, which saves projecting it again in a loop of your own.
            source_mask: Where `source` is not padding. `None`: everywhere.
            mode: As for `CachedAttention`.
            logits_at: Computes the logits of just this token of each row.
        """
        if source is None and source_mask is None:
            raise ValueError(
                "T5 needs an encoded source. Call `prompts, source = model.prepare(variables, "
                "sources)`, and pass `row_kwargs=source` with those prompts."
            )
        if mode is None and not (self.is_mutable_collection("cache") or "cache" in self.variables):
            mode = "full"
        if self.is_initializing():
            self.encode(tokens)
        mask = None if source_mask is None else jnp.asarray(source_mask)[:, None, None]
        x = self.decoder(self._embedded(tokens), mode, source=source, source_mask=mask)
        if logits_at is not None:
            x = jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        if self.config.scales_output:
            x *= self.config.features**-0.5
        return matmul(x, self.head, transposed=True, backend=self.backend)

    def encode(
        self, tokens: Int[Array, "batch width"], lengths: Int[Array, " batch"] | None = None
    ) -> Float[Array, "batch width features"]:
        """Runs the encoder over ids that are padded on the right. Padding gives zeros."""
        x = self.encoder(self._embedded(tokens), "full", lengths=lengths)
        if lengths is None:
            return x
        return jnp.where((jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None], x, 0)

    @nn.nowrap
    def prepare(
        self,
        variables: Mapping[str, Any],
        sources: Sequence[Sequence[int]],
        width: int | None = None,
    ) -> tuple[list[list[int]], dict[str, Array]]:
        """Encodes sources, and returns the `prompts` and `row_kwargs` with which to generate.

        Args:
            variables: The model's.
            sources: A list of ids for each row, with no padding.
            width: What to pad them to. `None`: the next of a few sizes, since each compiles anew.
        """
        rows = [integers("sources", row) for row in sources]
        if is_traced(rows):
            raise TypeError("`prepare` runs on the host. Under `jit`, apply the method `encode`.")
        if not rows or any(row.ndim != 1 or not row.size for row in rows):
            raise ValueError(
                f"`sources` must hold a list of one or more ids for each row, got {sources!r:.80}."
            )
        lengths = np.array([len(row) for row in rows], np.int32)
        longest = int(lengths.max())
        width = source_width(longest) if width is None else count("width", width, minimum=longest)
        tokens = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
        for row, column in np.argwhere((tokens < 0) | (tokens >= self.config.vocabulary))[:1]:
            raise ValueError(
                f"Source {row} holds the id {tokens[row, column]}, outside the model's vocabulary "
                f"of {self.config.vocabulary}. Check the tokenizer."
            )
        weights, step = {"params": variables["params"]}, max(_PASS_TOKENS // width, 1)
        used = min(width, source_width(longest))
        parts = [
            _encoded(self, width, weights, tokens[at : at + step, :used], lengths[at : at + step])
            for at in range(0, len(rows), step)
        ]
        source = jnp.concatenate(parts) if len(parts) > 1 else parts[0]
        mask = jnp.asarray(np.arange(width)[None] < lengths[:, None])
        prompts = [[self.config.start_id] for _ in rows]
        return prompts, {"source": source, "source_mask": mask}

    def _embedded(self, tokens: Int[Array, "batch time"]) -> Features:
        return table_rows(self.embedding, jnp.asarray(tokens), self.backend).astype(self.dtype)


def source_width(length: int) -> int:
    """The next power of two or, from 128 up, the size halfway to it if that is enough."""
    width = max(_LEAST_WIDTH, 1 << (length - 1).bit_length())
    return width * 3 // 4 if 128 < length <= width * 3 // 4 else width


@program(static=(0, 1))
def _encoded(
    model: EncoderDecoder,
    width: int,
    variables: Mapping[str, Any],
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, " batch"],
) -> Float[Array, "batch width features"]:
    encode: Any = accelerate(functools.partial(model.apply, method="encode"))
    padding = (0, 0), (0, width - tokens.shape[1]), (0, 0)
    return jnp.pad(encode(variables, tokens, lengths), padding)


class _Stack(nn.Module):
    """The encoder or, with cross-attention, the decoder. Its layers share one table of biases."""

    config: Config
    dtype: Any
    make_dense: Callable[..., nn.Dense]
    layers: int
    make_attention: Callable[..., CachedAttention]
    make_cross_attention: Callable[..., CachedAttention] | None = None

    @nn.compact
    def __call__(
        self,
        x: Features,
        mode: Mode,
        lengths: Int[Array, " batch"] | None = None,
        source: Float[Array, "batch width features"] | None = None,
        source_mask: Array | None = None,
    ) -> Features:
        config, is_encoder = self.config, self.make_cross_attention is None
        table = self.param("bias", nn.initializers.normal(1.0), (config.buckets, config.heads))

        # What the layers add to `x` outgrows float16, since T5 was trained in bfloat16.
        wide = jnp.float32 if jnp.dtype(self.dtype) == jnp.float16 else self.dtype
        x = x.astype(wide)

        def bias(distances: Int[Array, " n"]) -> Float[Array, "heads n"]:
            return jnp.asarray(table)[_buckets(config, distances, both_ways=is_encoder)].T

        def norm(name: str, x: Features) -> Features:
            return RMSNorm(config.norm_epsilon, self.dtype, name=name)(x)

        def dense(name: str, features: int, x: Array, dtype: Any = self.dtype) -> Array:
            return self.make_dense(features, use_bias=False, dtype=dtype, name=name)(x)

        def heads(name: str, parts: int, x: Features) -> list[Array]:
            """One matmul, with each head's parts side by side, so that devices get whole heads."""
            x = dense(name, config.heads * parts * config.head_dim, x)
            x = jax.lax.optimization_barrier(x).reshape(*x.shape[:2], config.heads, parts, -1)
            return [x[..., part, :] for part in range(parts)]

        def joined(name: str, heads: Array) -> Features:
            return dense(name, config.features, heads.reshape(*heads.shape[:2], -1), wide)

        for name in map("layer_{}".format, range(self.layers)):
            qkv = heads(f"{name}_qkv", 3, norm(f"{name}_attention_norm", x))
            attention = self.make_attention(name=f"{name}_attention")
            x += joined(f"{name}_out", attention(*qkv, mode=mode, lengths=lengths, bias=bias))
            if self.make_cross_attention is not None:
                query = heads(f"{name}_cross_query", 1, norm(f"{name}_cross_norm", x))
                kv = [] if source is None else heads(f"{name}_cross_kv", 2, source)
                attention = self.make_cross_attention(name=f"{name}_cross_attention")
                found = attention(*query, *kv, mode=mode, mask=source_mask)
                x += joined(f"{name}_cross_out", found)
            normed, activation = norm(f"{name}_mlp_norm", x), ACTIVATIONS[config.activation]
            hidden = dense(f"{name}_up", config.mlp_features, normed).astype(wide)
            if config.gated:
                gate = dense(f"{name}_gate", config.mlp_features, normed)
                hidden *= activation(gate.astype(wide))
            else:
                hidden = activation(hidden)
            x += dense(f"{name}_down", config.features, hidden, wide)
        return norm("final_norm", x)


def _buckets(config: Config, distances: Int[Array, " n"], both_ways: bool) -> Int[Array, " n"]:
    """Half the buckets hold one distance each, and the rest grow logarithmically.

    The encoder gives the second half of its table to the keys that follow a query. The edges are
    found on the host and in float32, so that every device rounds them as transformers does.
    """
    buckets = config.buckets // 2 if both_ways else config.buckets
    exact = buckets // 2
    far = np.arange(exact, config.max_distance + 1, dtype=np.float32)
    steps = np.log(far / exact) / math.log(config.max_distance / exact) * (buckets - exact)
    table = np.concatenate([np.arange(exact), np.minimum(exact + steps.astype(int), buckets - 1)])
    size = jnp.abs(distances) if both_ways else jnp.maximum(distances, 0)
    found = jnp.asarray(table, jnp.int32)[jnp.minimum(size, config.max_distance)]
    return found + buckets * (distances < 0) if both_ways else found
