"""A key for everything that tracing could read from a value, to decide which programs are shared.

Two values have equal fingerprints only if they hold the same things. An object's own `==` is not
trusted: it may leave attributes out, or call an object equal to its earlier self.
"""

import abc
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import io
import logging
import os
import site
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

_EXACT = frozenset({type(None), bool, int, str, bytes})
_BUILT_IN = frozenset({tuple, list, dict, set, frozenset})
# These say nothing about a program, change by themselves, or lead to the whole process.
_OPAQUE = (types.ModuleType, logging.Logger, io.IOBase, threading.Thread, enum.Enum)
_ARRAY_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes"})
_LIBRARIES = _ARRAY_LIBRARIES | {"flax", "flax_cached_attn"}
_MAX_DEPTH = 64


def fingerprint(value: Any) -> Hashable:
    """A snapshot of the value's attributes, items, closures and defaults, to any depth."""
    return _Walk().visit(value)


def framework_of(value: Any) -> str | None:
    """`"linen"` or `"nnx"` for an instance of such a module. Neither is imported for this."""
    for name in ("linen", "nnx"):
        if isinstance(value, getattr(sys.modules.get(f"flax.{name}"), "Module", ())):
            return name
    return None


class Summarized(abc.ABC):
    """An object that has the fingerprint of its summary."""

    @abc.abstractmethod
    def summary(self) -> Any:
        """All that tracing could read from it."""


class _Identity:
    """Equal for the same live object. Where it can, it does not keep that object in memory."""

    __slots__ = ("_get", "_id")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        value = self._get()
        return isinstance(other, _Identity) and value is not None and value is other._get()


class _Walk:
    """One fingerprint in the making. An object that is met again stands as a number.

    That ends cycles, and tells one submodule used twice from two that are equal.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = 0

    def visit(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _EXACT:
            return kind, value
        if kind is float or kind is complex:
            return kind, repr(value)  # NaN equals itself, and -0.0 is not 0.0
        if kind is not tuple:
            if id(value) in self._seen:
                return self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
        if self._depth == _MAX_DEPTH:
            return _Identity(value)
        self._depth += 1
        key = self._describe(value)
        self._depth -= 1
        return key

    def _each(self, values: Iterable[Any]) -> Hashable:
        values = tuple(values)
        kinds = tuple(map(type, values))
        return (kinds, values) if _EXACT.issuperset(kinds) else tuple(map(self.visit, values))

    def _named(self, values: Mapping[Any, Any]) -> Hashable:
        return self._each(values.keys()), self._each(values.values())

    def _describe(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _BUILT_IN:
            return kind, self._named(value) if kind is dict else self._each(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value, with_globals=True)
        if isinstance(value, types.MethodType):
            return kind, self._each((value.__func__, value.__self__))
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            return value.__qualname__, value if value.__self__ is None else self.visit(
                value.__self__
            )
        if isinstance(value, functools.partial):
            return kind, self._each((value.func, value.args, value.keywords))
        if isinstance(value, Summarized):
            return kind, self.visit(value.summary())
        if framework_of(value) == "linen":
            return self._module(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value)
        if isinstance(value, PyTreeDef):
            return self._structure(value)
        if isinstance(value, weakref.ref):
            return kind, self.visit(value())
        if isinstance(value, (jax.Array, *_OPAQUE)):
            return _Identity(value)
        if _package(kind) in _ARRAY_LIBRARIES:
            # Such as a dtype, a mesh or a jitted function.
            return kind, _as_key(value), self.visit(getattr(value, "__wrapped__", None))
        return self._object(value)

    def _object(self, value: Any) -> Hashable:
        kind = type(value)
        if isinstance(value, Mapping):
            # A library's mapping, such as `FrozenDict`, has only caches for attributes.
            attributes = {} if _package(kind) in _LIBRARIES else _attributes(value)
            return self.visit(kind), self._named(value), self._named(attributes)
        attributes = _attributes(value)
        content: Hashable = None
        if isinstance(value, list | tuple | set | frozenset | collections.deque | bytearray):
            content = self._each(value)
        elif _has_hidden_state(kind):
            content = _as_key(value)
        elif not (attributes or callable(value) or dataclasses.is_dataclass(value)):
            content = _Identity(value)  # a sentinel, which is compared with `is`
        return self.visit(kind), content, self._named(attributes)

    def _module(self, module: Any) -> Hashable:
        # Flax builds a module again from its fields, so no other attribute reaches a trace.
        names = [name for name in module.__dataclass_fields__ if name != "parent"]
        bound = module.scope and (module.scope.variables(), module.scope.rngs)
        fields = self._each(getattr(module, name, None) for name in names)
        return self.visit(type(module)), fields, self.visit(bound)

    def _class(self, cls: type) -> Hashable:
        if _package(cls) in _LIBRARIES or _package(cls) in sys.stdlib_module_names:
            return cls
        installed, members = _is_installed(cls.__module__), []
        for name, member in tuple(vars(cls).items()):
            if name.startswith(("__", "_pytree__")) and name != "__call__":
                continue
            if isinstance(member, staticmethod | classmethod | property):
                member = member.fget if isinstance(member, property) else member.__func__
            if not isinstance(member, types.FunctionType):
                members.append((name, self.visit(member)))
            elif installed:
                members.append((name, member))
            elif any(_package(base) == "flax" for base in cls.__mro__):
                # Following a model's globals would walk its whole code base at every call.
                members.append((name, self._function(_unwrapped(member), with_globals=False)))
            else:
                members.append((name, self.visit(member)))
        return cls, tuple(members), self._each(cls.__bases__)

    def _function(self, function: types.FunctionType, with_globals: bool) -> Hashable:
        code, names = _code(function.__code__)
        scope, cells = function.__globals__, map(_contents, function.__closure__ or ())
        module = scope.get("__name__")
        own = self._each((function.__defaults__, function.__kwdefaults__, *cells))
        read = []
        if with_globals and not _is_installed(module):
            # Equal lambdas share a program, so the variables of a script count as their closure.
            for name, *attributes in names:
                value = scope.get(name)
                while attributes and _is_own_module(value):
                    value = vars(value).get(attributes.pop(0))
                read.append(value)
        attributes_key = self._named(vars(function)) if vars(function) else None
        return code, module, own, attributes_key, self._each(read)

    def _numpy(self, array: np.ndarray | np.generic) -> Hashable:
        if array.dtype.hasobject:
            return array.shape, self._each(array.flat)
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return np.isscalar(array), array.dtype, array.shape, hashlib.sha256(content.data).digest()

    def _structure(self, structure: PyTreeDef) -> Hashable:
        """A pytree's nodes may hold any static data, such as the function of a `Partial`."""
        static: list[Any] = []
        structure.walk(lambda _, data: static.append(data), int, range(structure.num_leaves))
        if _is_exact(static):
            return structure
        return self.visit(structure.node_data()), self._each(structure.children())


def _is_exact(values: list[Any]) -> bool:
    """Whether `==` tells all about these values: nested lists and tuples of names."""
    while values:
        if not {str, type(None), list, tuple}.issuperset(map(type, values)):
            return False
        values = [item for value in values if type(value) in (list, tuple) for item in value]
    return True


def _as_key(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                found[name] = getattr(value, name, _attributes)
    return found


def _has_hidden_state(cls: type) -> bool:
    """Whether the class or a base is written in C, so that attributes are not all that it holds."""
    bases = (base for base in cls.__mro__ if base not in (object, types.SimpleNamespace))
    return any(isinstance(vars(b).get("__new__"), types.BuiltinFunctionType) for b in bases)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not yet assigned
        return None


def _unwrapped(function: Any) -> types.FunctionType:
    """A module's method without the wrappers that Flax puts around it."""
    while function.__globals__.get("__name__", "").startswith("flax."):
        if not isinstance(inner := getattr(function, "__wrapped__", None), types.FunctionType):
            break
        function = inner
    return function


@functools.lru_cache(maxsize=4096)
def _code(code: types.CodeType) -> tuple[Hashable, tuple[tuple[str, ...], ...]]:
    """The code without its place in a file, and the dotted global names that it reads."""
    nested = [_code(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    names: list[tuple[str, ...]] = []
    in_name = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append((instruction.argval,))
            in_name = True
        elif in_name and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            in_name = False
    names += [name for _, inner in nested for name in inner]
    constants = [None if isinstance(item, types.CodeType) else item for item in code.co_consts]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, arguments
    text = repr((parts, constants, [key for key, _ in nested]))
    return hashlib.sha256(text.encode()).digest(), tuple(dict.fromkeys(names))


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _is_installed(value.__name__)


@functools.lru_cache(maxsize=4096)
def _is_installed(module: str | None) -> bool:
    """Whether a module is a library's, whose globals are taken to stay as they are."""
    package = str(module).partition(".")[0]
    if module == "__main__":
        return False
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return file.startswith(tuple(folder + os.sep for folder in folders))
