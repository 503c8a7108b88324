"""Finds stored sequences by how they begin, at a cost that hardly grows with their number."""

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


def common_length(first: bytes | np.ndarray, second: bytes | np.ndarray) -> int:
    """How many leading bytes, or leading elements, are the same."""
    size = min(len(first), len(second))
    a, b = (np.frombuffer(x, np.uint8) if isinstance(x, bytes) else x for x in (first, second))
    return int(np.append(a[:size] != b[:size], True).argmax())


class PrefixIndex(Generic[Item]):
    """Items sorted by a key, so that those which begin most like a query lie beside its place."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._items: list[Item] = []

    def add(self, key: bytes, item: Item) -> None:
        place = bisect.bisect_left(self._keys, key)
        self._keys.insert(place, key)
        self._items.insert(place, item)

    def remove(self, key: bytes, item: Item) -> None:
        place = self._items.index(item, bisect.bisect_left(self._keys, key))
        del self._keys[place], self._items[place]

    def neighbors(self, query: bytes) -> list[Item]:
        """At most two items, of which one shares the longest prefix with the query."""
        place = bisect.bisect_left(self._keys, query)
        return self._items[max(place - 1, 0) : place + 1]

    def prefixes_of(self, query: bytes) -> Iterator[Item]:
        """The items with whose whole key the query begins, the longest first."""
        end = bisect.bisect_right(self._keys, query)
        while end:
            key = self._keys[end - 1]
            if query.startswith(key):
                end -= 1
                yield self._items[end]
            else:
                query = query[: common_length(key, query)]
                end = bisect.bisect_right(self._keys, query, hi=end)
