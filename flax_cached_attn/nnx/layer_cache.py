"""An NNX layer's entry, in `nnx.Cache` attributes, and what the adapter tells the layer."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from jaxtyping import Array

from flax_cached_attn.attention.agreement import Surroundings
from flax_cached_attn.attention.layer_cache import LayerCache, Mode
from flax_cached_attn.cache.entry import Entry
from flax_cached_attn.cache.leaves import (
    attention_nodes,
    check_not_donated,
    is_entry_leaf,
    leaves_of,
)
from flax_cached_attn.core.checks import count
from flax_cached_attn.errors import CacheError
from flax_cached_attn.model.protocol import PassFlags
from flax_cached_attn.nnx.surroundings import callers


class Output(nnx.Cache):
    """Carries a dict of new arrays out of a layer, through any transform around it.

    Not every transform lets a module gain an attribute, but all let an empty variable gain a value.
    """


@dataclasses.dataclass(eq=False)
class Survey:
    """A pass that finds out which layers work on the tokens.

    Attributes:
        calls: By path, for each layer that was called: whether it was asked to use its cache, and
            the number of tokens in each of its inputs.
    """

    calls: dict[str, tuple[bool, set[int]]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Orders:
    """What the adapter wants from one layer in one pass.

    It is a static attribute of the layer, so transforms pass it on and `nnx.jit` keys its traces
    by it. A global would do neither.

    Attributes:
        decode: Overrides the layer's field and the call's argument.
    """

    path: str = ""
    flags: PassFlags = dataclasses.field(default_factory=PassFlags)
    decode: bool | None = None
    survey: Survey | None = None


class CachedLayer(nnx.Module):
    """The base of the layers that have an entry."""

    decode: Any
    # Only the adapter sets these, on its own copy of a model.
    _orders = Orders()
    _output: Any = None

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts an empty cache for inputs of `[*batch, max_length, features]`."""
        raise NotImplementedError

    def set_view(
        self,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """What `nnx.view` calls.

        Args:
          decode: Whether calls use the cache.
          batch_size: With `max_length`, gives the view an empty cache for so many rows.
          max_length: The capacity of that cache.
        """
        if decode is not None:
            self.decode = decode
        if batch_size is None and max_length is None:
            return
        if batch_size is None or max_length is None:
            raise TypeError("To make a cache, a view needs both `batch_size` and `max_length`.")
        batch = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
        rows = [count("batch_size", size) for size in batch]
        self.init_cache((*rows, count("max_length", max_length), 0))

    def _cache_variables(self) -> dict[str, Any]:
        """The leaves of the layer's entry, by name: `nnx.Cache` variables, or plain arrays.

        `nnx.update` sets plain arrays on a layer that has no cache yet, and `nnx.bridge.ToLinen`
        builds such a layer at every call.
        """
        kinds, found = (nnx.Cache, jax.Array, np.ndarray), vars(self).items()
        return {name: v for name, v in found if is_entry_leaf(name) and isinstance(v, kinds)}

    def _drop_cache(self) -> None:
        for name in self._cache_variables():
            delattr(self, name)

    def _start_cache(self, entry: Entry, stack: tuple[int, ...] = ()) -> None:
        """Holds this entry in new variables, since a view of a model shares its old ones."""
        self._drop_cache()
        for name, leaf in leaves_of(entry).items():
            setattr(self, name, nnx.Cache(jnp.zeros_like(leaf, shape=stack + leaf.shape)))


class NNXCache(LayerCache):
    def __init__(self, layer: CachedLayer, decode: bool | None, mode: Mode) -> None:
        """`decode` and `mode` are the arguments of the call."""
        self._layer, orders = layer, layer._orders
        self.layer_name, self.path, self.flags = type(layer).__name__, orders.path, orders.flags
        self.only_allocates = orders.flags.allocate
        own = layer.decode if decode is None else decode
        if own is None and mode is None and orders.decode is None:
            self._check_decode_may_be_unset()
        self.decode = bool(own if orders.decode is None else orders.decode)
        self.is_surveyed = orders.survey is not None and mode != "full"
        self._is_asked = bool(own) or mode is not None

    def _check_decode_may_be_unset(self) -> None:
        remedy = "Pass `decode` or `mode` to the call, or set the attribute, as with `nnx.view"
        if isinstance(self._layer, nnx.MultiHeadAttention):
            raise ValueError(
                f"No `decode` argument was provided to {self.layer_name}. {remedy}(model, "
                "decode=False)`."
            )
        if self.has_entry():
            raise CacheError(
                f"{self.layer_name}{self.place} holds a cache, but has not been told whether to "
                f"use it. {remedy}(model, decode=True)`."
            )

    def surroundings(self) -> Surroundings:
        nearest, outermost = callers(self._layer)
        return Surroundings(id(self._layer), outermost.record, [nearest.record])

    def change_attention_faults(self, change: Callable[[Array], Array]) -> None:
        nearest, _ = callers(self._layer)
        for _, layer in nnx.iter_modules(nearest.module, graph=True):
            if not isinstance(layer, CachedLayer):
                continue
            if attention_nodes(variables := layer._cache_variables()):
                fault = change(variables["cache_fault"][...])
                NNXCache(layer, True, None).write_leaves({"cache_fault": fault})

    def read_leaves(self) -> Mapping[str, Any]:
        if self._layer._output is not None:
            return self._layer._output.get_value()
        check_not_donated(variables := self._layer._cache_variables())
        return {name: variable[...] for name, variable in variables.items()}

    def has_entry(self) -> bool:
        return bool(self.read_leaves())

    def read(self, *args: Any, **fields: Any) -> Any:
        entry = super().read(*args, **fields)
        if entry is None or entry.prefix is None or self._layer._orders.decode is not None:
            return entry
        # `nnx.update` with a new cache cannot remove the prefix of the one before it.
        return entry.replace(prefix=jnp.where(entry.index == 0, 0, entry.prefix))

    def write_leaves(self, leaves: Mapping[str, Array]) -> None:
        if self._layer._output is not None:
            self._layer._output.set_value(dict(leaves))
            return
        variables = self._layer._cache_variables()
        for name, leaf in leaves.items():
            if isinstance(variables.get(name), nnx.Cache):
                variables[name].set_value(leaf)
            else:
                setattr(self._layer, name, nnx.data(nnx.Cache(leaf)))

    def report(self, times: Sequence[int], *inputs: Any) -> list[Any]:
        """In a survey, outputs a scalar that depends on each input, and returns those scalars."""
        layer: Any = self._layer
        layer._orders.survey.calls[self.path] = self._is_asked, set(times)
        marks = [sum(jnp.any(leaf != 0) for leaf in jax.tree.leaves(x)) for x in inputs]
        earlier = layer._output.get_value()
        # The adapter notices a layer whose state cannot get out, and decides whether that matters.
        with contextlib.suppress(errors.TraceContextError):
            layer._output.set_value({i: earlier.get(i, 0) + mark for i, mark in enumerate(marks)})
        return marks
