"""Arranges a checkpoint's tensors as the decoder's parameters."""

import dataclasses
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.tensors import Tensors

_HEAD = "lm_head.weight"
# Buffers that some releases of transformers saved beside the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Names:
    """What a family calls its modules. Those from `attention_norm` on are within a layer.

    Attributes:
        position_offset: Unused rows at the start of the position table.
        qkv: Three modules, or one that holds them all.
        fused_order: Of that one: all queries, keys and values in turn, or each KV head's together.
        inputs_first: Matrices are `[in, out]`, where torch's usual layout is `[out, in]`.
    """

    embedding: str
    final_norm: str
    layers: str
    positions: str = ""
    position_offset: int = 0
    project_in: str = ""
    project_out: str = ""
    attention_norm: str
    mlp_norm: str
    qkv: tuple[str, ...]
    out: str
    up: str
    down: str
    gate: str = ""
    query_norm: str = ""
    key_norm: str = ""
    attention_output_norm: str = ""
    mlp_output_norm: str = ""
    fused_order: Literal["by_role", "by_head"] = "by_role"
    inputs_first: bool = False


class Parameter(NamedTuple):
    """`split` is the axis that tensor parallelism divides, into at most `parts`."""

    path: tuple[str, ...]
    array: np.ndarray
    split: int | None = None
    parts: int = 1


def parameters(tensors: Tensors, names: Names, config: Config) -> Iterator[Parameter]:
    """Every parameter, each read only when it is asked for. A tied head is left out."""
    reader = _Reader(tensors, names, config)
    yield from reader.tables()
    if config.embedding_features != config.features:
        narrow, wide = config.embedding_features, config.features
        yield Parameter(("project_in", "kernel"), reader.matrix(names.project_in, narrow, wide))
        yield Parameter(("project_out", "kernel"), reader.matrix(names.project_out, wide, narrow))
    if config.final_norm:
        yield from reader.norm("final_norm", names.final_norm, config.features)
    for layer in range(config.layers):
        for parameter in reader.layer(f"{names.layers}.{layer}."):
            yield parameter._replace(path=(f"layer_{layer}", *parameter.path))
    refuse_unused(tensors, (f"{names.layers}.", "lm_head."), _BUFFERS)


def token_tables(
    tensors: Tensors, name: str, shape: tuple[int, int], tied: bool
) -> Iterator[Parameter]:
    """The embedding of this name, after the head unless that is tied to it."""
    only_head = tied and name not in tensors and _HEAD in tensors
    embedding = tensors.take(_HEAD if only_head else name, shape)
    if not tied or _HEAD in tensors:
        head = tensors.take(_HEAD, shape)
        # As in transformers 5, a stored head that differs is used even if the config ties it.
        if not tied or not np.array_equal(head, embedding):
            yield Parameter(("head",), head, 0, shape[0])
        del head
    yield Parameter(("embedding",), embedding, 0, shape[0])


def refuse_unused(tensors: Tensors, prefixes: tuple[str, ...], harmless: tuple[str, ...]) -> None:
    """Raises if a tensor is left that has one of the prefixes, and none of the harmless endings."""
    for name in tensors.remaining():
        if name.startswith(prefixes) and not name.endswith(harmless):
            raise CheckpointError(
                f"The checkpoint has a tensor '{name}' that its config gives no use for. Leaving "
                "it out would change the results; check that config.json belongs to these weights."
            )


@dataclasses.dataclass
class _Reader:
    tensors: Tensors
    names: Names
    config: Config

    def tables(self) -> Iterator[Parameter]:
        config, take = self.config, self.tensors.take
        shape = (config.vocabulary, config.embedding_features)
        yield from token_tables(self.tensors, f"{self.names.embedding}.weight", shape, config.tied)
        if config.rope is None:
            unused = self.names.position_offset
            shape = (config.positions + unused, config.features)
            yield Parameter(("positions",), take(f"{self.names.positions}.weight", shape)[unused:])

    def layer(self, prefix: str) -> Iterator[Parameter]:
        config, names = self.config, self.names
        yield from self.norm("attention_norm", prefix + names.attention_norm, config.features)
        yield from self.norm("mlp_norm", prefix + names.mlp_norm, config.features)
        if config.output_norms:
            for ours in ("attention_output_norm", "mlp_output_norm"):
                yield from self.norm(ours, prefix + getattr(names, ours), config.features)
        if config.qk_norm:
            yield from self.norm("query_norm", prefix + names.query_norm, config.head_dim)
            yield from self.norm("key_norm", prefix + names.key_norm, config.head_dim)
        yield from self.qkv(prefix)

        features, hidden = config.features, config.mlp_features
        attended = config.heads * config.head_dim
        dense = {
            "out": (names.out, attended, features, config.out_bias, 0, config.kv_heads),
            "up": (names.up, features, hidden, config.mlp_bias, 1, hidden),
            "down": (names.down, hidden, features, config.mlp_bias, 0, hidden),
        }
        if config.gated:
            dense["gate"] = (names.gate, *dense["up"][1:])
        for ours, (theirs, inputs, outputs, has_bias, split, parts) in dense.items():
            kernel = self.matrix(prefix + theirs, inputs, outputs)
            yield Parameter((ours, "kernel"), kernel, split, parts)
            if has_bias:
                yield Parameter(
                    (ours, "bias"), self.tensors.take(f"{prefix}{theirs}.bias", (outputs,))
                )

    def qkv(self, prefix: str) -> Iterator[Parameter]:
        config, names = self.config, self.names
        widths = [n * config.head_dim for n in (config.heads, config.kv_heads, config.kv_heads)]
        stored = dict(zip(names.qkv, widths if len(names.qkv) == 3 else [sum(widths)], strict=True))

        def by_head(parts: list[np.ndarray]) -> np.ndarray:
            if len(parts) == 1 and names.fused_order == "by_head":
                return parts[0]
            if len(parts) == 1:
                parts = np.split(parts[0], np.cumsum(widths[:2]), axis=-1)
            leading = parts[0].shape[:-1]
            groups = [part.reshape(*leading, config.kv_heads, -1) for part in parts]
            return np.concatenate(groups, axis=-1).reshape(*leading, -1)

        kernels = [self.matrix(prefix + name, config.features, n) for name, n in stored.items()]
        yield Parameter(("qkv", "kernel"), by_head(kernels), 1, config.kv_heads)
        if config.qkv_bias:
            biases = [self.tensors.take(f"{prefix}{name}.bias", (n,)) for name, n in stored.items()]
            yield Parameter(("qkv", "bias"), by_head(biases))

    def matrix(self, name: str, inputs: int, outputs: int) -> np.ndarray:
        if self.names.inputs_first:
            return self.tensors.take(f"{name}.weight", (inputs, outputs))
        return self.tensors.take(f"{name}.weight", (outputs, inputs)).T

    def norm(self, ours: str, theirs: str, width: int) -> Iterator[Parameter]:
        if self.config.norm_has_weights:
            yield Parameter((ours, "scale"), self.tensors.take(f"{theirs}.weight", (width,)))
            if self.config.norm == "layer":
                yield Parameter((ours, "bias"), self.tensors.take(f"{theirs}.bias", (width,)))
