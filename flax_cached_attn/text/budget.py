"""Accounts for the time and memory that one rendering of a chat template uses."""

import re
import sys
import time
from collections.abc import Mapping, MappingView, Sequence
from typing import Any, TypeVar

from flax_cached_attn.text.limits import MAX_PROMPT_CHARACTERS

MAX_SECONDS = 3.0
MAX_BYTES = 2**29
MAX_VALUE_SIZE = 2 * MAX_PROMPT_CHARACTERS
_MAX_INTEGER_BITS = 10_000

# What an item of a list counts for, beside its content.
_ITEM_SIZE = 8
_CONTAINERS = (list, tuple, set, Mapping, MappingView)
# Filters and methods whose result is as large as a number that they are given.
_SIZED_BY_NUMBER = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "tojson"}
# These may write their arguments for every character, and take quadratic time over it.
_PER_CHARACTER = {"translate", "wordwrap", "urlize", "striptags"}
_MAX_PER_CHARACTER = 100_000

T = TypeVar("T")


class OverBudgetError(Exception):
    """Its message is the limit."""


class Budget:
    """A value's size is about its length in print, so a list counts a shared item each time."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._bytes = 0
        # A template cannot change a container. Holding on to it keeps its `id` from being reused.
        self._sizes: dict[int, tuple[Any, int]] = {}

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise OverBudgetError(f"{MAX_SECONDS:g} seconds of processor time")

    def before(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuses an operator, filter or method whose result could be too large."""
        self.check_time()
        # A macro can pass its arguments on as one tuple, and so double them at each call.
        _check_size(sum(map(self._size, arguments)))
        _check_size(self._predicted_size(name, subject, arguments))

    def after(self, value: T) -> T:
        """Accounts for a value that was made or written out."""
        _check_size(self._size(self.charge(value)))
        if isinstance(value, int):
            _check_bits(value.bit_length())
        return value

    def charge(self, value: T) -> T:
        """As `after`, for a value that cannot be larger than what it was made from."""
        self._bytes += sys.getsizeof(value)
        if self._bytes > MAX_BYTES:
            raise OverBudgetError(f"{MAX_BYTES >> 20} MiB of intermediate values")
        return value

    def _size(self, value: Any) -> int:
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, _CONTAINERS):
            return 0
        if id(value) not in self._sizes:
            self.check_time()
            _check_size(size := _ITEM_SIZE * len(value))
            items: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._sizes[id(value)] = value, size + sum(map(self._size, items))
        return self._sizes[id(value)][1]

    def _predicted_size(self, name: str, subject: Any, arguments: Sequence[Any]) -> int:
        """An upper bound for the operations that can multiply a size, and 0 for the rest."""
        if name == "*":
            (other,) = arguments
            return max(self._size(subject) * _number(other), self._size(other) * _number(subject))
        if not (arguments or name in ("format", *_PER_CHARACTER)):
            return 0
        number = max(map(_number, arguments), default=0)
        written = sum(map(self._size, arguments))
        if name in ("**", "round"):
            _check_bits(number * (_number(subject).bit_length() if name == "**" else 4))
        elif name in _SIZED_BY_NUMBER:
            return number * _ITEM_SIZE
        elif name == "sum" and any(isinstance(start, list | tuple) for start in arguments):
            return len(subject) * self._size(subject) // _ITEM_SIZE
        elif name == "join":
            # The method is called on the separator, and the filter on the items.
            if isinstance(subject, list):
                return len(subject) * written
            return len(subject) * len(arguments[0])
        elif name in ("indent", "expandtabs"):
            text = str(subject)
            return (len(text.splitlines()) + text.count("\t")) * (number + written)
        elif name == "replace" and len(arguments) > 1:
            old, new = map(str, arguments[:2])
            return str(subject).count(old) * len(new)
        elif name in _PER_CHARACTER:
            if self._size(subject) > _MAX_PER_CHARACTER:
                raise OverBudgetError(f"{_MAX_PER_CHARACTER:,} characters for `{name}`")
            return self._size(subject) * written
        elif name in ("%", "format", "format_map") and isinstance(subject, str | bytes):
            return _formatted_size(str(subject), written, arguments)
        return 0


def _formatted_size(pattern: str, written: int, arguments: Sequence[Any]) -> int:
    """Each field may be as wide as a number in it, or as one that it takes from an argument."""
    fields = re.findall(r"%[^a-zA-Z%]*|\{[^}]*", re.sub(r"%\(\w*\)", "%", pattern))
    numbers = re.findall(r"\d+", " ".join(fields))
    if any("*" in field or "{" in field[1:] for field in fields):
        numbers += re.findall(r"\d+", str(arguments))
    return len(fields) * (written + max((int(digits[:20]) for digits in numbers), default=0))


def _number(value: Any) -> int:
    return abs(value) if isinstance(value, int) else 0


def _check_size(size: int) -> None:
    if size > MAX_VALUE_SIZE:
        raise OverBudgetError(f"{MAX_VALUE_SIZE:,} characters in one value")


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise OverBudgetError(f"{_MAX_INTEGER_BITS:,} bits in one number")
