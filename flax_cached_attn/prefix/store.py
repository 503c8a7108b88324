"""Keeps the keys of earlier prompts, so that a later one recomputes only what is new."""

import collections
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, Shaped

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.checks import count, is_key, to_host
from flax_cached_attn.core.trees import Static
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.prefix import pages
from flax_cached_attn.prefix.index import PrefixIndex, common_length
from flax_cached_attn.prefix.pages import PAGE, Page, Snapshot

Row = Int[np.ndarray, " time"]

_TOKEN_BYTES = 4
_DIGEST_BYTES = hashlib.sha256().digest_size


class Context(NamedTuple):
    """What a row's keys depend on, beside its tokens.

    Attributes:
        digest: Stands for the weights and the model's arguments.
        statics: Their static parts, which keep their version numbers while they are held.
        backend: The model's, for copying pages.
    """

    digest: bytes
    statics: tuple[Static, ...]
    backend: str

    def key(self, tokens: Row) -> bytes:
        return self.digest + tokens.astype(np.int32).tobytes()


@dataclasses.dataclass(eq=False)
class _Record:
    """One sequence. Its pages may be other records' too.

    Attributes:
        shortest: The fewest tokens that it can serve, or 0 if it can serve any number. A ring has
            overwritten older keys, recurrent state serves only its own length, and a bidirectional
            prefix is served whole or not at all.
        prefix: The length of that bidirectional prefix.
    """

    context: Context
    key: bytes
    shortest: int
    prefix: int
    page_bytes: int
    snapshot_bytes: int
    pages: list[Page] = dataclasses.field(default_factory=list)
    snapshot: Snapshot = dataclasses.field(default_factory=dict)

    @property
    def shortest_key(self) -> bytes:
        return self.key[: _DIGEST_BYTES + self.shortest * _TOKEN_BYTES]


class PrefixCache:
    """Pass it to `generate` as `prefix_cache`, to reuse the longest token prefix seen before.

    It holds prompts and their answers on the device, within `max_bytes`, and drops the least
    recently used first. It belongs to one model and one set of weights: given others, it empties
    itself. Rows with different `model_kwargs`, `row_kwargs`, `prompt_kwargs`, `prefix_lengths` or
    `block_ids` share nothing. Recurrent state is kept at the end of each prompt and of each answer,
    so it serves a prompt that continues one of those.
    """

    def __init__(self, max_bytes: float) -> None:
        whole = isinstance(max_bytes, float) and max_bytes.is_integer()
        self.max_bytes = count("max_bytes", int(max_bytes) if whole else max_bytes, minimum=0)
        self._owner: Hashable = None
        self._generation = 0
        self._lock = threading.RLock()
        self.clear()

    @property
    def nbytes(self) -> int:
        """The bytes of keys, values and recurrent state that it holds."""
        return self._nbytes

    def clear(self) -> None:
        """Forgets everything."""
        with self._lock:
            # The most recently used is last.
            self._records: collections.OrderedDict[_Record, None] = collections.OrderedDict()
            self._all: PrefixIndex[_Record] = PrefixIndex()
            # Each record is also in one of these two: by its key if it can serve every prefix, and
            # by the shortest that it can serve if not.
            self._whole: PrefixIndex[_Record] = PrefixIndex()
            self._wrapped: PrefixIndex[_Record] = PrefixIndex()
            self._page_users: collections.Counter[int] = collections.Counter()
            self._nbytes = 0

    def _contexts(
        self, runner: Runner, prompts: Prompts, version: Hashable, backend: str
    ) -> list[Context]:
        """Binds to the model with this version of its weights, and returns each row's context."""
        owner, batch = (runner.model.code, runner.model.weights.rest, version), len(prompts)
        with self._lock:
            if owner != self._owner:
                self.clear()
                self._owner, self._generation = owner, self._generation + 1
            # The generation keeps a stream that began under earlier weights from storing here.
            generation = self._generation
        arguments = (runner.kwargs, runner.row_kwargs, runner.prompt_kwargs)
        statics = (runner.model.code, *(mixed.rest for mixed in arguments))
        numbers = np.array([generation, *(static.version.number for static in statics)])
        shared = np.frombuffer(_digest([numbers, *runner.kwargs.arrays]), np.uint8)
        of_rows = list(map(_plain, jax.tree.leaves((runner.row_kwargs, runner.position_shifts))))
        of_tokens = list(map(_plain, jax.tree.leaves(dict(prompts.kwargs))))
        of_tokens.append(
            np.zeros((batch, 0), np.int32) if prompts.block_ids is None else prompts.block_ids
        )
        prefixes = 0 if prompts.prefix_lengths is None else prompts.prefix_lengths
        of_rows.append(np.broadcast_to(prefixes, batch).astype(np.int32))

        def digest(row: int) -> bytes:
            trimmed = (_without_trailing_zeros(array[row]) for array in of_tokens)
            return _digest([shared, *(array[row] for array in of_rows), *trimmed])

        return [Context(digest(row), statics, backend) for row in range(batch)]

    def _restore(
        self,
        empty: Callable[[], PackedCache],
        contexts: list[Context],
        prompts: list[Row],
        least: int,
    ) -> tuple[PackedCache, Int[np.ndarray, " batch"]] | None:
        """A cache of what is known of each prompt and how much that is, if it is over `least`."""
        lengths, found = np.zeros(len(prompts), np.int32), {}
        with self._lock:
            for row, (context, prompt) in enumerate(zip(contexts, prompts, strict=True)):
                # The last token is always fed again, for its logits.
                lengths[row], record = self._longest_usable(context.key(prompt[:-1]))
                if record is not None:
                    found[row] = record
                    self._records.move_to_end(record)
        if lengths.sum() <= least:
            return None
        cache = empty().separated()
        # A row with nothing to copy is handed any page, and a length that writes none of it.
        filler = found[int(lengths.argmax())]
        records = [found.get(row, filler) for row in range(len(prompts))]
        for number in range(min(_page_count(lengths.max()), len(filler.pages))):
            column = [record.pages[min(number, len(record.pages) - 1)] for record in records]
            cache = pages.put_pages(
                cache, column, np.int32(number), lengths, filler.context.backend
            )
        cache = pages.put_snapshots(cache, [record.snapshot for record in records], lengths)
        return PackedCache.of_agreeing(cache), lengths

    def _store(self, cache: Cache, contexts: Sequence[Context | None], rows: list[Row]) -> None:
        """Remembers the rows of `cache`, which hold exactly these tokens.

        A row with no context or no tokens is skipped, and costs nothing.
        """
        offered = [
            (np.int32(row), context, tokens)
            for row, (context, tokens) in enumerate(zip(contexts, rows, strict=True))
            if context is not None and len(tokens)
        ]
        if not offered:
            return
        page_bytes, snapshot_bytes = pages.sizes(cache)
        summaries = [pages.summarize(cache, row) for row, _, _ in offered]
        for (row, context, tokens), summary in zip(offered, summaries, strict=True):
            valid, shortest, prefix = (int(to_host(number)) for number in summary)
            if page_bytes and not snapshot_bytes:
                tokens = tokens[: self.max_bytes // page_bytes * PAGE]
            fits = snapshot_bytes + page_bytes * _page_count(len(tokens)) <= self.max_bytes
            if valid and fits and len(tokens) >= max(shortest, 1):
                key = context.key(tokens)
                new = _Record(context, key, shortest, prefix, page_bytes, snapshot_bytes)
                with self._lock:
                    self._insert(new, cache, row, len(tokens))

    def _insert(self, new: _Record, cache: Cache, row: np.int32, length: int) -> None:
        """Fills in a record from a row of the cache and keeps it, unless another serves as well."""
        size, record = self._longest_usable(new.key)
        if record is not None and size == length and record.shortest <= max(size - 1, new.shortest):
            return self._records.move_to_end(record)
        size, record = _longest_shared(self._all.neighbors(new.key), new.key)
        # The keys of a bidirectional prefix depend on all of its tokens.
        if record is not None and record.prefix == new.prefix <= size:
            new.pages = record.pages[: size // PAGE]
        for number in range(len(new.pages), _page_count(length) if new.page_bytes else 0):
            new.pages.append(pages.take_page(cache, row, np.int32(number), new.context.backend))
        if new.snapshot_bytes or new.prefix:
            new.snapshot = pages.take_snapshot(cache, row)

        # A record is of no more use if the new one can serve whatever it could.
        for record in list(self._all.prefixes_of(new.key)):
            if new.shortest <= record.shortest:
                self._remove(record)
        self._add(new)
        while self._nbytes > self.max_bytes:
            self._remove(next(iter(self._records)))

    def _longest_usable(self, key: bytes) -> tuple[int, _Record | None]:
        size, record = _longest_shared(self._all.neighbors(key), key)
        if record is None or size >= record.shortest:
            return size, record
        return _longest_shared([*self._whole.neighbors(key), *self._wrapped.prefixes_of(key)], key)

    def _add(self, record: _Record) -> None:
        self._records[record] = None
        for index, key in self._places(record):
            index.add(key, record)
        unshared = sum(id(page) not in self._page_users for page in record.pages)
        self._page_users.update(map(id, record.pages))
        self._nbytes += record.snapshot_bytes + unshared * record.page_bytes

    def _remove(self, record: _Record) -> None:
        del self._records[record]
        for index, key in self._places(record):
            index.remove(key, record)
        self._nbytes -= record.snapshot_bytes
        for page in map(id, record.pages):
            self._page_users[page] -= 1
            if not self._page_users[page]:
                del self._page_users[page]
                self._nbytes -= record.page_bytes

    def _places(self, record: _Record) -> list[tuple[PrefixIndex[_Record], bytes]]:
        if record.shortest:
            return [(self._all, record.key), (self._wrapped, record.shortest_key)]
        return [(self._all, record.key), (self._whole, record.key)]


def _longest_shared(records: Iterable[_Record], key: bytes) -> tuple[int, _Record | None]:
    """The most leading tokens that one of the records shares with a key, and that record."""
    longest, best = 0, None
    for record in records:
        size = (common_length(record.key, key) - _DIGEST_BYTES) // _TOKEN_BYTES
        if size > longest:
            longest, best = size, record
    return longest, best


def _page_count(tokens: Any) -> int:
    return -(-int(tokens) // PAGE)


def _without_trailing_zeros(values: Shaped[np.ndarray, "time *features"]) -> np.ndarray:
    """Generated tokens are given zeros, so a prompt that adds only zeros may continue them."""
    used = np.flatnonzero((values != 0).any(tuple(range(1, values.ndim))))
    return values[: used.max(initial=-1) + 1]


def _plain(array: Any) -> np.ndarray:
    return to_host(jax.random.key_data(array) if is_key(array) else array)


def _digest(arrays: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in map(_plain, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
