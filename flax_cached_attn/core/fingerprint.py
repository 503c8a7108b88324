"""A key for everything that tracing could read from a value, to decide which programs are shared.

Two values have equal fingerprints only if the same things can be reached from them. An object's
own `==` is not trusted: it may leave attributes out, or call an object equal to its earlier self.
"""

import array
import collections
import contextvars
import dataclasses
import functools
import hashlib
import importlib.util
import io
import logging
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from flax_cached_attn.core.code import (
    ARRAY_LIBRARIES,
    LIBRARIES,
    is_installed,
    package_of,
    read_code,
)

# Hashable, which mypy does not grant to a tuple that holds a class.
Key: TypeAlias = Any
EXACT = frozenset({type(None), bool, int, str, bytes})
# Code that has one of these words may read an attribute whose name it computes.
_REFLECTION = frozenset({"getattr", "attrgetter", "methodcaller", "vars", "__dict__"})
# No trace of an existing object depends on these members of its class.
_NOT_TRACED = frozenset({"__init__", "__repr__", "__hash__", "__eq__", "__replace__", "_abc_impl"})
_LINENS_OWN = frozenset({"_state", "parent", "scope"})
# The latest pytree structures that `==` tells all about.
_exact_structures: collections.deque[PyTreeDef] = collections.deque(maxlen=32)


def fingerprint(value: Any) -> Key:
    """A snapshot of the value's attributes, items, class and closure, and what its code names."""
    return _Walk().run(value)


def framework_of(value: Any) -> str | None:
    """`"linen"` or `"nnx"` for an instance of such a module. Neither is imported for this."""
    for name in ("linen", "nnx"):
        if isinstance(value, getattr(sys.modules.get(f"flax.{name}"), "Module", ())):
            return name
    return None


class Summarized(NamedTuple):
    """A value that is slow to walk, with all that tracing could read from it in a quicker form.

    Attributes:
        classes: Those of the objects in it whose attributes are among the `parts`.
    """

    value: Any
    classes: tuple[type, ...]
    parts: tuple[Any, ...]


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
    """One fingerprint in the making: a flat list that describes each object once.

    An object stands as a number wherever it is held. That ends cycles, and tells one submodule
    used twice from two that are equal.

    A model's methods and a Python module's variables wait until their name is met. So a method
    that trains or prints may name any number of large or changing things.

    An installed library that holds no model is followed too, but only by name: its functions to the
    globals and the methods that they name, and no further than its own package. Its classes are
    not entered. So a changed setting of a helper is seen, and a large library is not walked whole.
    """

    def __init__(self) -> None:
        self._numbers: dict[Key, int] = {}
        self._objects: list[tuple[Callable[[Any, Any], Key], Any]] = []
        self._words: set[Any] = set()
        self._library_words: set[Any] = {"__call__"}
        # An object's number, its members that are not yet described, and whether it is a library's.
        self._waiting: list[tuple[int, dict[str, Any], bool]] = []
        self._model_packages: set[str] = set()

    def run(self, value: Any) -> Key:
        key, done = [self.visit(value)], 0
        while done < len(self._objects):
            describe, value = self._objects[done]
            key.append(describe(self, value))
            done += 1
            if done == len(self._objects):
                key.extend(self._called_for())
        return tuple(key)

    def visit(self, value: Any) -> Key:
        kind: Any = type(value)
        if kind in EXACT:
            self._words.add(value)
            return kind, value
        if kind is float or kind is complex:
            return kind, repr(value)  # NaN equals itself, and -0.0 is not 0.0
        if kind is tuple:
            return kind, self._each(value)
        return self._number(_describer(kind), value)

    def _number(self, describe: Callable[[Any, Any], Key], value: Any) -> int:
        number = self._numbers.setdefault((describe, id(value)), len(self._objects))
        if number == len(self._objects):
            self._objects.append((describe, value))
        return number

    def _each(self, values: Iterable[Any]) -> Key:
        values = tuple(values)
        kinds = tuple(map(type, values))
        if not EXACT.issuperset(kinds):
            return tuple(map(self.visit, values))
        self._words.update(values)
        return kinds, values

    def _named(self, values: Mapping[Any, Any]) -> Key:
        return (self._each(values.keys()), self._each(values.values())) if values else None

    def _called_for(self) -> Iterable[Key]:
        takes_all = not self._words.isdisjoint(_REFLECTION)
        for number, members, is_librarys in self._waiting:
            named = members.keys() & self._words
            if is_librarys:
                named |= members.keys() & self._library_words
            elif takes_all:
                named = set(members)
            for name in sorted(named):
                yield number, name, self.visit(members.pop(name))

    def _is_followed(self, module: str | None) -> bool:
        return not is_installed(module) or package_of(module) in self._model_packages

    def _object(self, value: Any) -> Key:
        kind: Any = type(value)
        attributes = _attributes(value)
        content: Key = None
        if isinstance(value, Mapping):
            content = self._named(value)
            if package_of(kind.__module__) in LIBRARIES:
                attributes = {}  # `FrozenDict` has only caches for attributes
        elif isinstance(value, list | tuple | set | frozenset | collections.deque | bytearray):
            content = self._each(value)
        elif _has_hidden_state(kind):
            content = _as_key(value)
        elif not (attributes or callable(value) or dataclasses.is_dataclass(value)):
            content = _Identity(value)  # a sentinel, which is compared with `is`
        return self._kind(kind), content, self._named(attributes)

    def _linen_module(self, module: Any) -> Key:
        # Flax builds a module again from its fields, so no other attribute reaches a trace.
        names = [name for name in module.__dataclass_fields__ if name != "parent"]
        bound = module.scope and (module.scope.variables(), module.scope.rngs)
        fields = self._each(getattr(module, name, None) for name in names)
        return self._kind(type(module)), fields, self.visit(bound)

    def _kind(self, cls: type) -> Key:
        """All that an existing instance gets from its class."""
        bases = _own_bases(cls)
        if bases and _flax_names(cls):
            self._model_packages.update(package_of(base.__module__) for base in bases)
        return cls, tuple([self._number(_Walk._members, base) for base in bases])

    def _class(self, cls: type) -> Key:
        """Code that holds a class may also make new instances."""
        return self._kind(cls), self._each(vars(base).get("__init__") for base in _own_bases(cls))

    def _members(self, cls: type) -> Key:
        called_by_flax = _flax_names(cls)
        is_followed, members = self._is_followed(cls.__module__), dict[str, Any]()
        methods: dict[str, Any] = {}
        for name, member in tuple(vars(cls).items()):
            is_special = name.startswith(("__", "_pytree__"))
            if name in _NOT_TRACED or (is_special and not callable(member)):
                continue
            if called_by_flax and name in _LINENS_OWN and hasattr(cls, "__dataclass_fields__"):
                continue
            can_wait = called_by_flax and not is_special and name not in called_by_flax
            can_wait = can_wait or (not is_followed and isinstance(member, types.FunctionType))
            is_method = callable(member) or hasattr(member, "__get__")
            (methods if can_wait and is_method else members)[name] = member
        self._waiting.append((self._number(_Walk._members, cls), methods, not is_followed))
        return self._named(members)

    def _python_module(self, module: types.ModuleType) -> Key:
        if package_of(module.__name__) not in LIBRARIES:
            variables = {k: v for k, v in tuple(vars(module).items()) if not k.startswith("__")}
            number = self._number(_Walk._python_module, module)
            self._waiting.append((number, variables, not self._is_followed(module.__name__)))
        return _Identity(module)

    def _function(self, function: types.FunctionType) -> Key:
        scope, code = function.__globals__, read_code(function.__code__)
        module = scope.get("__name__")
        if _is_method_wrapper(function):
            return code.digest, self.visit(function.__wrapped__)  # type: ignore[attr-defined]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held: list[Any] = [function.__defaults__, function.__kwdefaults__]
        held += [item for item in vars(function).items() if item[0] != "__signature__"]
        held += [_contents(cell) for name, cell in cells if name != "__class__"]
        if self._is_followed(module):
            self._words |= code.words
            held += [_global(scope, *name) for name in code.globals]
            held += [_imported(scope, name) for name in code.imports]
            if "globals" in code.words:
                held.append(sys.modules.get(str(module)))
        elif package_of(module) not in LIBRARIES:
            self._library_words |= code.words
            named = [_global(scope, *name) for name in code.globals]
            held += [value for value in named if _is_within(package_of(module), value)]
        reads_environment = not code.words.isdisjoint(("environ", "getenv"))
        if reads_environment and package_of(module) not in LIBRARIES:
            held.append(dict(os.environ))
        return code.digest, module, self._each(held)

    def _numpy(self, x: np.ndarray | np.generic) -> Key:
        if x.dtype.hasobject:
            return x.shape, self._each(x.flat)
        content = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        return np.isscalar(x), x.dtype, x.shape, hashlib.sha256(content.data).digest()

    def _structure(self, structure: PyTreeDef) -> Key:
        """A pytree's nodes may hold any static data, such as the function of a `Partial`."""
        if structure in tuple(_exact_structures):
            return structure
        static: list[Any] = []
        structure.walk(lambda _, data: static.append(data), int, range(structure.num_leaves))
        if _is_exact(static):
            _exact_structures.append(structure)
            return structure
        return self.visit(structure.node_data()), self._each(structure.children())


def _parts(*names: str) -> Callable[[_Walk, Any], Key]:
    return lambda walk, x: (type(x), walk._each(getattr(x, name, None) for name in names))


# How to describe an object: the first row that its type matches.
_DESCRIBERS: tuple[tuple[Any, Callable[[_Walk, Any], Key]], ...] = (
    (type, _Walk._class),
    (Summarized, lambda walk, x: (tuple(map(walk._kind, x.classes)), walk._each(x.parts))),
    (types.FunctionType, _Walk._function),
    (types.ModuleType, _Walk._python_module),
    (types.MethodType | staticmethod | classmethod, _parts("__func__", "__self__")),
    (types.BuiltinMethodType | types.MethodWrapperType, _parts("__qualname__", "__self__")),
    (property, _parts("fget")),
    (functools.partial, _parts("func", "args", "keywords")),
    (np.ndarray | np.generic, _Walk._numpy),
    (array.array, lambda _, x: (type(x), x.typecode, x.tobytes())),
    (PyTreeDef, _Walk._structure),
    (weakref.ref, lambda walk, x: (type(x), walk.visit(x()))),
    (contextvars.ContextVar, lambda walk, x: (x, walk.visit(x.get(None)))),
    # These never change, or say nothing about a program and lead to the whole process.
    ((jax.Array, jax.core.Tracer), lambda _, x: _Identity(x)),
    ((logging.Logger, io.IOBase, threading.Thread), lambda _, x: _Identity(x)),
)


@functools.lru_cache(maxsize=1024)
def _describer(kind: type) -> Callable[[_Walk, Any], Key]:
    for kinds, describe in _DESCRIBERS:
        if issubclass(kind, kinds):
            return describe
    if issubclass(kind, getattr(sys.modules.get("flax.linen"), "Module", ())):
        return _Walk._linen_module
    if package_of(kind.__module__) in ARRAY_LIBRARIES:  # a dtype, a mesh or a jitted function
        return lambda walk, x: (kind, _as_key(x), walk.visit(getattr(x, "__wrapped__", None)))
    return _Walk._object


@functools.lru_cache(maxsize=1024)
def _own_bases(cls: type) -> tuple[type, ...]:
    return tuple(base for base in cls.__mro__ if package_of(base.__module__) not in LIBRARIES)


@functools.lru_cache(maxsize=1024)
def _flax_names(cls: type) -> frozenset[str]:
    """For a Flax module, the methods that Flax or our layers may call. For another class, none."""
    bases = [base for base in cls.__mro__ if base not in _own_bases(cls)]
    is_flaxs = any(package_of(base.__module__) == "flax" for base in bases)
    return frozenset(name for base in bases if is_flaxs for name in vars(base))


def _is_method_wrapper(function: Any) -> bool:
    """Whether linen put it around a method, which is then all that it depends on."""
    is_linens = function.__globals__.get("__name__") == "flax.linen.module"
    return is_linens and hasattr(function, "__wrapped__")


def _global(scope: dict[str, Any], name: str, *attributes: str) -> Any:
    """What a dotted name stands for, as far as that can be told without running anything."""
    value = scope.get(name)
    for attribute in attributes:
        if isinstance(value, types.ModuleType) and package_of(value.__name__) in LIBRARIES:
            break
        own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        if attribute not in own or hasattr(type(value), attribute):
            break
        value = own[attribute]
    return value


def _is_within(package: str, value: Any) -> bool:
    """Whether a global of a library is its data or its own code, and no class."""
    if isinstance(value, types.ModuleType):
        return package_of(value.__name__) == package
    if isinstance(value, types.FunctionType):
        return package_of(value.__module__) == package
    return not isinstance(value, type)


def _imported(scope: dict[str, Any], name: str) -> types.ModuleType | None:
    package = scope.get("__package__")
    return sys.modules.get(importlib.util.resolve_name(name, package) if package else name)


def _is_exact(values: list[Any]) -> bool:
    """Whether `==` tells all about these values: nested lists and tuples of names and dtypes."""
    while values:
        kinds = set(map(type, values)) - {str, type(None), list, tuple}
        if not all(issubclass(kind, np.dtype) for kind in kinds):
            return False
        values = [item for value in values if type(value) in (list, tuple) for item in value]
    return True


def _as_key(value: Any) -> Key:
    try:
        hash(value)
    except (TypeError, RuntimeError):  # Classes from C++, such as PyTorch's, raise the second.
        return _Identity(value)
    return value


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                found[name] = getattr(value, name, _attributes)
    return found


@functools.lru_cache(maxsize=1024)
def _has_hidden_state(cls: type) -> bool:
    """Whether the class or a base is written in C, so that attributes are not all that it holds."""
    bases = (base for base in cls.__mro__ if base not in (object, types.SimpleNamespace))
    return any(isinstance(vars(b).get("__new__"), types.BuiltinFunctionType) for b in bases)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not yet assigned
        return None
