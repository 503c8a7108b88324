"""Reads an NNX model's graph and finds its weights; for a pinned model, only once."""

import hashlib
import itertools
import operator
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from flax import nnx
from flax.core import FrozenDict

from flax_cached_attn.core.fingerprint import EXACT, Summarized
from flax_cached_attn.nnx.layer_cache import CachedLayer

_FLAX_CACHE = ("cached_key", "cached_value", "cache_index")
_PLAIN = EXACT | {float}
# NNX keeps its own books in attributes with this prefix, and `nnx.jit` replaces them.
_BOOKS = "_pytree__"


class Pinned(nnx.Module):
    """What `pin` returns.

    Attributes:
        model: The model itself, not a copy.
    """

    def __init__(self, model: nnx.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def pin(model: nnx.Module) -> Pinned:
    """Reads an NNX model's structure once, which saves each later call about one `nnx.split`.

    Pass the result wherever this package takes the model. Each call sees the current weights. If
    an attribute of any of its modules is replaced, the structure is read again.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"`pin` takes an NNX module, got {model!r:.80}. A linen one needs no pin.")
    pinned = model if isinstance(model, Pinned) else Pinned(model)
    structure_of(pinned)
    return pinned


class Structure:
    """A model's graph without any cache, and the variables that hold its weights."""

    def __init__(self, model: nnx.Module) -> None:
        graph, state = nnx.flatten(model, graph=True)
        if any(isinstance(leaf, nnx.Cache) for leaf in state.leaves):
            model = nnx.unflatten(graph, state, copy_variables=False)
            for _, layer in nnx.iter_modules(model, graph=True):
                if isinstance(layer, CachedLayer):
                    layer._drop_cache()
                elif isinstance(layer, nnx.MultiHeadAttention):
                    for name in _FLAX_CACHE:
                        setattr(layer, name, nnx.data(None))
            graph, state = nnx.flatten(model, graph=True)
        self.graph = _summarized(graph)
        self._leaves = [(leaf, isinstance(leaf, nnx.Variable)) for leaf in state.leaves]

    def weights(self) -> list[Any]:
        return [leaf.get_raw_value() if is_variable else leaf for leaf, is_variable in self._leaves]


class _Attributes:
    """Which objects a model's modules, lists and dicts held when this was made."""

    def __init__(self, model: nnx.Module) -> None:
        self._views: list[Collection[Any]] = []
        self._counts: list[bool] = []
        for _, node in nnx.iter_graph(model, graph=True):
            if isinstance(node, list):
                self._views.append(node)
                self._counts += [True] * len(node)
            elif isinstance(node, dict) or hasattr(node, "__dict__"):
                items = node if isinstance(node, dict) else vars(node)
                self._views.append(items.values())
                self._counts += [not str(name).startswith(_BOOKS) for name in items]
        self._sizes, self._held = list(map(len, self._views)), list(self._now())

    def _now(self) -> Iterator[Any]:
        return itertools.compress(itertools.chain.from_iterable(self._views), self._counts)

    def have_changed(self) -> bool:
        is_resized = list(map(len, self._views)) != self._sizes
        return is_resized or any(map(operator.is_not, self._now(), self._held))


_pins: weakref.WeakKeyDictionary[Pinned, tuple[nnx.Module, _Attributes, Structure]]
_pins = weakref.WeakKeyDictionary()


def structure_of(module: nnx.Module) -> Structure:
    if not isinstance(module, Pinned):
        return Structure(module)
    known = _pins.get(module)
    if known is None or known[0] is not module.model or known[1].have_changed():
        known = _pins[module] = module.model, _Attributes(module.model), Structure(module.model)
    return known[2]


def _summarized(graph: Any) -> Summarized:
    """A digest of the graph's layout and plain values, and each other object in it once."""
    attributes = [item for item in graph.attributes if item[0] != f"{_BOOKS}nodes"]
    values = [name for name, _ in attributes]
    values += [getattr(attribute, "value", type(attribute)) for _, attribute in attributes]
    classes: dict[type, int] = {}
    for node in graph.nodes:
        kind, metadata = getattr(node, "type", type(node)), getattr(node, "metadata", None)
        values += classes.setdefault(kind, len(classes)), getattr(node, "index", None)
        values.append(getattr(node, "num_attributes", None))
        if isinstance(metadata, Mapping):
            values += len(metadata), *itertools.chain.from_iterable(metadata.items())
        elif metadata is not kind and not _is_bookkeeping(metadata):
            values.append(metadata)
    ids, texts, objects = list(map(id, values)), {}, list[Any]()
    distinct = dict(zip(ids, values, strict=True))
    for number, value in distinct.items():
        if _PLAIN.issuperset(map(type, value if type(value) is tuple else [value])):
            texts[number] = repr(value)
        elif type(value) is FrozenDict and not value:
            texts[number] = "{}"
        else:
            texts[number] = f"<{len(objects)}>"
            objects.append(value)
    digest = hashlib.sha256(" ".join(map(texts.__getitem__, ids)).encode()).digest()
    # A string may be the name of a method, which the fingerprint then follows.
    strings = tuple(sorted({value for value in distinct.values() if type(value) is str}))
    return Summarized(graph, tuple(classes), (digest, strings, *objects))


def _is_bookkeeping(metadata: Any) -> bool:
    node = metadata.treedef.node_data() if hasattr(metadata, "treedef") else None
    return node is not None and node[0] is nnx.pytreelib.PytreeState
