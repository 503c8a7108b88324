"""Which of a checkpoint's tensors make each parameter. Loading and saving share this table."""

import dataclasses
from collections.abc import Iterator
from typing import Literal, Protocol

import numpy as np

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.tensors import Tensors

HEAD = "lm_head.weight"


class Readable(Protocol):
    """A checkpoint's `Tensors`, or those with an adapter merged into them."""

    def __contains__(self, name: str) -> bool: ...
    def read(self, name: str) -> np.ndarray: ...
    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter, and how a checkpoint stores it.

    Attributes:
        path: Its place in `variables["params"]`.
        shape: Its shape there.
        names: Its tensor or, with `widths`, one for each of those.
        transposed: Whether the tensors are `[out, in]`, as is usual in torch.
        split: The axis that tensor parallelism divides, into at most `groups`.
        widths: Of the queries, keys and values, which a checkpoint holds in turn. The parameter
            has each of the `groups` together: its queries, then its key, then its value.
        unused_rows: How many the tensor has before the parameter's first.
        copies: Other tensors that are the same.
    """

    path: tuple[str, ...]
    shape: tuple[int, ...]
    names: tuple[str, ...]
    transposed: bool = False
    split: int | None = None
    groups: int = 1
    widths: tuple[int, ...] = ()
    unused_rows: int = 0
    copies: tuple[str, ...] = ()

    def read(self, tensors: Readable) -> np.ndarray:
        """The parameter, from its tensors."""
        parts = [tensors.take(name, shape) for name, shape in self.stored_shapes().items()]
        parts = [part.T if self.transposed else part[self.unused_rows :] for part in parts]
        if not self.widths:
            return parts[0]
        if len(parts) == 1:
            parts = np.split(parts[0], np.cumsum(self.widths[:-1]), axis=-1)
        return np.concatenate(list(map(self._grouped, parts)), axis=-1).reshape(self.shape)

    def stored(self, array: np.ndarray, like: Tensors) -> dict[str, np.ndarray]:
        """The tensors, from the parameter: the inverse of `read`."""
        parts = [array]
        if self.unused_rows:
            unused = like.read(self.names[0])[: self.unused_rows]
            parts = [np.concatenate([unused.astype(array.dtype), array])]
        if self.widths:
            edges = np.cumsum(self.widths[:-1]) // self.groups
            parts = np.split(self._grouped(array), edges, axis=-1)
            parts = [part.reshape(*self.shape[:-1], -1) for part in parts]
            if len(self.names) == 1:
                parts = [np.concatenate(parts, axis=-1)]
        parts = [part.T if self.transposed else part for part in parts]
        return dict(zip(self.names, parts, strict=True)) | dict.fromkeys(self.copies, parts[0])

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = [(self.shape[0] + self.unused_rows, *self.shape[1:])]
        if len(self.names) > 1:
            shapes = [(*self.shape[:-1], width) for width in self.widths]
        shapes = [shape[::-1] if self.transposed else shape for shape in shapes]
        return dict(zip(self.names, shapes, strict=True))

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(*self.shape[:-1], self.groups, -1)


def token_tables(
    tensors: Readable, names: tuple[str, ...], shape: tuple[int, int], tied: bool
) -> Iterator[Weight]:
    """The head unless it is tied, and the embedding, which may have any of these names."""
    found = [name for name in names if name in tensors]
    if tied and HEAD in tensors:
        # As in transformers 5, a stored head that differs is used even if the config ties it.
        tied = not found or np.array_equal(tensors.read(HEAD), tensors.read(found[0]))
        if tied:
            found.append(HEAD)
    if not tied:
        yield Weight(("head",), shape, (HEAD,), split=0, groups=shape[0])
    first, *copies = found or names
    yield Weight(("embedding",), shape, (first,), split=0, groups=shape[0], copies=tuple(copies))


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

    def weights(self, config: Config, tensors: Readable) -> Iterator[Weight]:
        """Every parameter of a decoder."""
        narrow, wide = config.embedding_features, config.features
        embedding = (f"{self.embedding}.weight",)
        yield from token_tables(tensors, embedding, (config.vocabulary, narrow), config.tied)
        if config.rope is None:
            shape, table = (config.positions, wide), (f"{self.positions}.weight",)
            yield Weight(("positions",), shape, table, unused_rows=self.position_offset)
        if narrow != wide:
            yield from self._dense("project_in", (narrow, wide), has_bias=False)
            yield from self._dense("project_out", (wide, narrow), has_bias=False)
        if config.final_norm:
            yield from self._norm(config, "final_norm", wide)
        for layer in range(config.layers):
            for weight in self._layer(config):
                names = tuple(f"{self.layers}.{layer}.{name}" for name in weight.names)
                path = (f"layer_{layer}", *weight.path)
                yield dataclasses.replace(weight, path=path, names=names)

    def _layer(self, config: Config) -> Iterator[Weight]:
        features, hidden, groups = config.features, config.mlp_features, config.kv_heads
        for branch in ("attention", "mlp"):
            yield from self._norm(config, f"{branch}_norm", features)
            if config.output_norms:
                yield from self._norm(config, f"{branch}_output_norm", features)
        if config.qk_norm:
            yield from self._norm(config, "query_norm", config.head_dim)
            yield from self._norm(config, "key_norm", config.head_dim)

        widths = tuple(heads * config.head_dim for heads in (config.heads, groups, groups))
        in_turn = widths if self.fused_order == "by_role" else ()
        yield from self._dense("qkv", (features, sum(widths)), config.qkv_bias, 1, groups, in_turn)
        yield from self._dense("out", (widths[0], features), config.out_bias, 0, groups)
        yield from self._dense("up", (features, hidden), config.mlp_bias, 1, hidden)
        yield from self._dense("down", (hidden, features), config.mlp_bias, 0, hidden)
        if config.gated:
            yield from self._dense("gate", (features, hidden), config.mlp_bias, 1, hidden)

    def _dense(
        self,
        module: str,
        shape: tuple[int, int],
        has_bias: bool,
        split: int | None = None,
        groups: int = 1,
        widths: tuple[int, ...] = (),
    ) -> Iterator[Weight]:
        theirs = self.qkv if module == "qkv" else (getattr(self, module),)
        names, transposed = tuple(f"{name}.weight" for name in theirs), not self.inputs_first
        yield Weight((module, "kernel"), shape, names, transposed, split, groups, widths)
        if has_bias:
            names = tuple(f"{name}.bias" for name in theirs)
            yield Weight((module, "bias"), shape[1:], names, groups=groups, widths=widths)

    def _norm(self, config: Config, module: str, width: int) -> Iterator[Weight]:
        if config.norm_has_weights:
            yield Weight((module, "scale"), (width,), (f"{getattr(self, module)}.weight",))
            if config.norm == "layer":
                yield Weight((module, "bias"), (width,), (f"{getattr(self, module)}.bias",))
