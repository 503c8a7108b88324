"""Passes arbitrary arguments through `jit`: arrays are traced and everything else is static."""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from flax_cached_attn.core.checks import is_key, leaf_types, to_host
from flax_cached_attn.core.fingerprint import fingerprint
from flax_cached_attn.core.quantized import dequantized

_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Version:
    """Stands for a value as it once was, and for all that are equal to that."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)


_versions: weakref.WeakValueDictionary[Hashable, Version] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _version_of(value: Any, if_new: Version) -> Version:
    key = fingerprint(value)
    with _lock:
        return _versions.setdefault(key, if_new)


class Static:
    """Any value as a static argument, compared by what it held when this was made.

    Attributes:
        version: Shared with every equal value, unless one is given.
    """

    def __init__(self, value: Any, version: Version | None = None) -> None:
        self.value = value
        self.version = version or _version_of(value, Version())
        self._is_shared = version is None
        self._detached: Static | None = None

    def __hash__(self) -> int:
        return self.version.number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other.version is self.version

    def has_changed(self) -> bool:
        """Whether a trace of the value as it is now would be wrong for others of its version."""
        return self._is_shared and (self._detached is not None or Static(self.value) != self)

    def detached(self) -> "Static":
        """The value with a version of its own, which it keeps however it goes on changing."""
        self._detached = self._detached or Static(self.value, Version())
        return self._detached

    def absorb_changes(self) -> None:
        """Call it after tracing, so that what tracing left in a memo or a log is no change."""
        _version_of(self.value, self.version)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """A pytree of only the arrays in a tree; `unpack` gives the whole tree back, dequantised.

    A `jax.Ref` is read when the tree is packed, and a new one is made when it is unpacked.
    """

    arrays: list[Any]
    rest: Static = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: Any) -> "PackedTree":
        if type(tree) in (dict, tuple) and not tree:  # as most keywords and processors are
            return cls([], _empty(type(tree) is dict))
        leaves, structure = jax.tree.flatten(tree)
        kinds = set(map(type, leaves))
        if all(issubclass(kind, _ARRAYS) for kind in kinds):
            return cls(leaves, Static((structure, (None,) * len(leaves))))
        arrays, others = [], list[Any]()
        for leaf in leaves:
            if type(leaf) is jax.Ref:
                arrays.append(_unchanging(leaf, leaf[...]))
                others.append(jax.Ref)
            elif issubclass(type(leaf), _ARRAYS):
                arrays.append(leaf)
                others.append(None)
            else:
                others.append(leaf)
        return cls(arrays, Static((structure, tuple(others))))

    def unpack(self) -> Any:
        structure, others = self.rest.value
        arrays = iter(self.arrays)

        def restored(leaf: Any) -> Any:
            if leaf is jax.Ref:
                return jax.new_ref(next(arrays))
            return next(arrays) if leaf is None else leaf

        return dequantized(structure.unflatten(map(restored, others)))


@functools.cache
def _empty(is_dict: bool) -> Static:
    return Static((jax.tree.structure({} if is_dict else ()), ()))


def snapshot(tree: Any) -> Any:
    """The tree with a JAX array for each NumPy array, which its owner may then overwrite.

    While an earlier snapshot is held, an array that has not changed gives the same JAX array.
    """
    if not any(issubclass(kind, np.ndarray) for kind in leaf_types(tree)):
        return tree
    return jax.tree.map(lambda x: _unchanging(x, x) if isinstance(x, np.ndarray) else x, tree)


# By the id of an array that can change in place, its latest copy that is still in use.
_copies: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def _unchanging(source: Any, values: Any) -> Any:
    """A JAX array of the values that `source` holds now. Bits are compared, so NaN equals NaN."""
    if isinstance(values, jax.core.Tracer):
        return values
    if isinstance(values, np.ndarray):
        values = np.asarray(values, jax.dtypes.canonicalize_dtype(values.dtype))
    copy = _copies.get(id(source))
    if copy is None or copy.is_deleted() or not _same_bits(copy, values):
        # JAX may use a NumPy array's own memory.
        copy = jax.device_put(values.copy()) if isinstance(values, np.ndarray) else values
        if not isinstance(copy, jax.core.Tracer):
            _copies[id(source)] = copy
    return copy


def _same_bits(first: Any, second: Any) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if is_key(first):
        return _same_bits(jax.random.key_data(first), jax.random.key_data(second))
    bits = f"u{min(first.dtype.itemsize, 8)}"
    first, second = (to_host(x).reshape(-1).view(bits) for x in (first, second))
    return np.array_equal(first, second)


def absorb_changes(tree: Any) -> None:
    """Calls `Static.absorb_changes` on each of the tree's."""
    for static in statics_in(tree):
        static.absorb_changes()


def statics_in(tree: Any) -> list[Static]:
    """Those among the static fields of the tree's dataclasses."""
    found: list[Static] = []

    def collect(children: Any, data: Any) -> None:
        if isinstance(data, tuple):
            found.extend(item for item in data if isinstance(item, Static))

    structure: Any = jax.tree.structure(tree)
    structure.walk(collect, int, range(structure.num_leaves))
    return found


def with_changes_detached(tree: Any) -> Any:
    """The tree with each `Static` that has changed replaced by its detached form."""

    def renew(node: Any) -> Any:
        if isinstance(node, Static):
            return node.detached() if node.has_changed() else node
        if not dataclasses.is_dataclass(node) or not statics_in(node):
            return node
        fields = {
            field.name: renew(getattr(node, field.name)) for field in dataclasses.fields(node)
        }
        return dataclasses.replace(node, **fields)  # type: ignore[type-var]

    return jax.tree.map(renew, tree, is_leaf=dataclasses.is_dataclass)
