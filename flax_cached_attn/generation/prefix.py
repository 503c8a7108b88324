"""Keeps the keys of earlier prompts, so that a later one recomputes only what is new."""

import dataclasses
import hashlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from flax_cached_attn._checks import count, to_host
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Cache, Entry, entries
from flax_cached_attn.generation import pages
from flax_cached_attn.generation.pages import PAGE, Page
from flax_cached_attn.generation.runner import Runner


@dataclasses.dataclass(eq=False)
class _Record:
    """One sequence. Its pages may be other records' too."""

    context: Hashable
    tokens: np.ndarray
    pages: list[Page]
    rings: dict[str, Entry]
    ring_counters: list[Entry]
    page_bytes: int
    ring_bytes: int

    def shared(self, context: Hashable, tokens: np.ndarray) -> int:
        if context != self.context:
            return 0
        size = min(len(tokens), len(self.tokens))
        differences = np.flatnonzero(tokens[:size] != self.tokens[:size])
        return int(differences[0]) if len(differences) else size

    def usable(self, context: Hashable, tokens: np.ndarray) -> int:
        """As `shared`, but nothing if a ring has since overwritten what came before that point."""
        size = self.shared(context, tokens)
        return size * all(counters.can_return_to(ring, size).all() for ring in self.ring_counters)


class PrefixCache:
    """Pass it to `generate` as `prefix_cache`, to reuse the longest token prefix seen before.

    It holds prompts and their answers on the device, within `max_bytes`, and drops the least
    recently used first. It belongs to one model and one set of weights: given others, it empties
    itself. Rows with different `model_kwargs` or `row_kwargs` share nothing.
    """

    def __init__(self, max_bytes: float) -> None:
        whole = isinstance(max_bytes, float) and max_bytes.is_integer()
        self.max_bytes = count("max_bytes", int(max_bytes) if whole else max_bytes, minimum=0)
        self._records: list[_Record] = []  # the most recently used last
        self._owner: Any = None
        self._generation = 0
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        """The bytes of keys and values that it holds."""
        with self._lock:
            sizes = {id(page): r.page_bytes for r in self._records for page in r.pages}
            return sum(sizes.values()) + sum(record.ring_bytes for record in self._records)

    def clear(self) -> None:
        """Forgets everything."""
        with self._lock:
            self._records.clear()

    def _contexts(self, runner: Runner, batch: int) -> list[Hashable]:
        """Binds to these weights. Returns what, beside its tokens, each row's keys depend on."""
        # A JAX array never changes, so it is known by identity. A NumPy array may.
        weights = [
            _Same(x) if isinstance(x, jax.Array) else _digest([x]) for x in runner.variables.arrays
        ]
        owner = (runner.call, runner.variables.rest, weights)
        with self._lock:
            if owner != self._owner:
                self.clear()
                self._owner, self._generation = owner, self._generation + 1
            # The generation keeps a stream that began under earlier weights from storing here.
            shared = (self._generation, runner.kwargs.rest, runner.row_kwargs.rest)
        digest = _digest(runner.kwargs.arrays)
        rows = [_plain(array) for array in runner.row_kwargs.arrays]
        return [(*shared, digest, _digest([x[row] for x in rows])) for row in range(batch)]

    def _restore(
        self, cache: Cache, contexts: list[Hashable], prompts: list[np.ndarray]
    ) -> tuple[Any, np.ndarray]:
        """Fills an empty cache with what is known of each prompt, and says how much that is."""
        lengths, found = np.zeros(len(prompts), np.int32), {}
        with self._lock:
            for row, (context, prompt) in enumerate(zip(contexts, prompts, strict=True)):
                # The last token is always fed again, for its logits.
                sizes = [record.usable(context, prompt[:-1]) for record in self._records]
                if any(sizes):
                    lengths[row], found[row] = max(sizes), self._records[int(np.argmax(sizes))]
                    self._touch(found[row])
        if not found:
            return cache, lengths
        # A row with nothing to copy is handed any page, and a length that writes none of it.
        filler = found[int(lengths.argmax())]
        records = [found.get(row, filler) for row in range(len(prompts))]
        for number in range(min(_page_count(lengths.max()), len(filler.pages))):
            column = [record.pages[min(number, len(record.pages) - 1)] for record in records]
            cache = pages.put_pages(cache, column, np.int32(number), lengths)
        return pages.put_rings_and_lengths(cache, [r.rings for r in records], lengths), lengths

    def _store(self, cache: Cache, row: int, context: Hashable, tokens: np.ndarray) -> None:
        """Remembers a row of `cache`, which holds exactly `tokens`."""
        layers = entries(cache).values()
        page_bytes = sum(_row_size(e) // e.capacity * PAGE for e in layers if e.kind == "linear")
        ring_bytes = sum(_row_size(entry) for entry in layers if entry.window)
        if not ring_bytes and page_bytes:
            tokens = tokens[: self.max_bytes // page_bytes * PAGE]
        if not len(tokens) or ring_bytes + page_bytes * _page_count(len(tokens)) > self.max_bytes:
            return

        with self._lock:
            shared = {record: record.shared(context, tokens) for record in self._records}
            for record, size in shared.items():
                if size == len(tokens) and record.usable(context, tokens[:-1]) == size - 1:
                    return self._touch(record)
            nearest = max(shared, key=shared.__getitem__, default=None)
            kept = [] if nearest is None else nearest.pages[: shared[nearest] // PAGE]
            for number in range(len(kept), _page_count(len(tokens)) if page_bytes else 0):
                kept.append(pages.take_page(cache, np.int32(row), np.int32(number)))
            rings = pages.take_rings(cache, np.int32(row)) if ring_bytes else {}
            small = [jax.tree.map(to_host, r.replace(key=None, value=None)) for r in rings.values()]
            new = _Record(context, tokens.copy(), kept, rings, small, page_bytes, ring_bytes)

            # A record is of no more use if the new one can serve whatever it could.
            self._records = [
                record
                for record, size in shared.items()
                if size < len(record.tokens) or any(ring.oldest.any() for ring in small)
            ] + [new]
            while self.nbytes > self.max_bytes:
                del self._records[0]

    def _touch(self, record: _Record) -> None:
        self._records.remove(record)
        self._records.append(record)


class _Same:
    """Equal for the same array while it lives. It does not keep old weights in memory."""

    def __init__(self, array: jax.Array) -> None:
        self.array = weakref.ref(array)

    def __eq__(self, other: object) -> bool:
        array = self.array()
        return isinstance(other, _Same) and array is not None and array is other.array()


def _page_count(tokens: Any) -> int:
    return -(-int(tokens) // PAGE)


def _row_size(entry: Entry) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves((entry.key, entry.value))) // entry.batch[0]


def _plain(array: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return to_host(jax.random.key_data(array) if is_key else array)


def _digest(arrays: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in map(_plain, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
