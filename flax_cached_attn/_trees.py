"""Passes arbitrary arguments through `jit`: arrays are traced and everything else is static."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def fingerprint(value: Any) -> Any:
    """A key that is equal for equal configurations, even if they hold lists, dicts or arrays."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        skipped = ("parent",) if isinstance(value, nn.Module) else ()
        names = [field.name for field in dataclasses.fields(value) if field.name not in skipped]
        return type(value), tuple(fingerprint(getattr(value, name, None)) for name in names)
    if isinstance(value, Mapping):
        return type(value), tuple((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(fingerprint, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if hasattr(value, "to_dict") and not isinstance(value, type):  # ml_collections and the like
        return type(value), fingerprint(value.to_dict())
    try:
        hash(value)
    except TypeError:
        if is_array(value) or not hasattr(value, "__dict__"):
            return _Identity(value)
        return type(value), fingerprint(vars(value))
    return type(value), value


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Static:
    """Any value as a static argument, compared by its fingerprint."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = fingerprint(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other._key == self._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A pytree of only the arrays in a tree; `unpack` gives the whole tree back."""

    arrays: list[Any]
    rest: Static = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: Any) -> "Mixed":
        leaves, structure = jax.tree.flatten(tree)
        others = [None if is_array(leaf) else leaf for leaf in leaves]
        return cls([leaf for leaf in leaves if is_array(leaf)], Static((structure, others)))

    def unpack(self) -> Any:
        structure, others = self.rest.value
        arrays = iter(self.arrays)
        return structure.unflatten([next(arrays) if leaf is None else leaf for leaf in others])
