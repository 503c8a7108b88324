"""One model's side of a generation on the host: its caches and its prefill."""

import copy
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.cache import stacks
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.checks import is_traced, warn
from flax_cached_attn.core.columns import first_columns
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import caches, prefill, sizes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.generation.checked_model import CheckedModel
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.stems import Stems
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.prefix.store import Context, PrefixCache

Result = TypeVar("Result")
# Work that pauses between its runs on the device, and then returns a result.
Paused = Generator[None, None, Result]
# A cache that holds the start of each prompt, and how many tokens that is.
Start = tuple[PackedCache, Int[np.ndarray, " batch"]]


class Prefilled(NamedTuple):
    """A cache that holds some prompts.

    Attributes:
        last: The outputs for each prompt's last token.
        reused: The tokens of each that a prefix cache or the rows of an engine gave.
        contexts: Under which a prefix cache files each row.
    """

    cache: PackedCache
    last: Outputs
    reused: Int[np.ndarray, " batch"]
    contexts: Sequence[Context | None]


class Prefiller(CheckedModel):
    """Makes a checked model's caches, and feeds it prompts."""

    _for_stems: "Prefiller | None" = None

    def capacity(self, width: int) -> int:
        """Of the cache for rows of up to `width` tokens."""
        return min(width, self.limit or width)

    def padded_size(self, rows: int, width: int) -> int:
        """A batch size from the ladder, if idle rows can change no result and take little room."""
        info, size = self.info, sizes.batch_size(rows, self.info.is_small)
        is_fixed = self._placement.mesh or self._cache is not None or info.is_random
        is_large = (size - rows) * info.bytes_of_a_row(self.capacity(width)) > sizes.MAX_IDLE_BYTES
        return (
            size if self.is_proved and info.takes_any_batch and not (is_fixed or is_large) else rows
        )

    def empty(self, batch: int, width: int) -> PackedCache:
        anchor = self._placement.anchor()
        return caches.empty_cache(self.info, batch, self.capacity(width), self.split, anchor)

    def cache_types(self, batch: int, width: int) -> PackedCache:
        return PackedCache.of_agreeing(self.info.cache_types(batch, self.capacity(width)))

    def with_groups(self, cache: PackedCache, prompts: Prompts) -> PackedCache:
        if prompts.prefix_lengths is None and prompts.block_ids is None:
            return cache
        return caches.with_groups(cache, prompts.prefix_lengths, prompts.block_ids is not None)

    def prefill(
        self,
        runner: Runner,
        prompts: Prompts,
        width: int,
        version: Any = None,
        *,
        shared: Start | None = None,
        chunk: int | None = None,
        sizer: SliceSizer | None = None,
    ) -> Paused[Prefilled]:
        """Feeds the prompts, after the caller's cache if there is one.

        Args:
            runner: With a row for each.
            prompts: An empty one leaves its row idle.
            width: The most tokens that a row of the cache is to hold.
            version: Of the weights, for a prefix cache.
            shared: What other rows hold of these prompts.
            chunk: The tokens of a row in one pass, if that should not depend on the prompts.
            sizer: Of the runs, between which it pauses.
        """
        if shared is None and chunk is None and self._is_short(prompts):
            return self._short_prefill(runner, prompts, self.capacity(width))
        stems = self._stems(runner, prompts) if shared is None and chunk is None else None
        runner, given, prompts = self.prepared(runner), prompts, prompts.padded(width)
        (cache, held), contexts = self.start(runner, prompts, width, version, shared)
        reused = held
        if stems is not None and stems.saved > held.sum():
            del cache
            cache, reused = yield from self._after_stems(runner, prompts, stems, width, version)
            held = stems.lengths
        cache, sizer = self.with_groups(cache, prompts), sizer or SliceSizer.for_model(self.info)
        rest = given if is_traced(given.lengths) else given.replace(lengths=given.lengths - held)
        longest = rest.longest
        rows, chunk = (len(prompts), chunk) if chunk else self._shape_of_a_pass(rest)
        chunk = self.unbroken(given, chunk)
        if rows == len(prompts):
            cache, last = yield from self._feed(runner, prompts, cache, held, chunk, longest, sizer)
        else:
            last = self._placement.adopt(prefill.unknown_outputs(self.info, len(prompts), np))
            order = np.argsort(held - prompts.lengths, kind="stable")[
                : prompts.lengths.astype(bool).sum()
            ]
            for first in range(0, len(order), rows):
                # The last group is filled up with rows that are then dropped.
                some = np.resize(order[first : first + rows], rows).astype(np.int32)
                targets = np.where(np.arange(rows) < len(order) - first, some, len(prompts))
                part = caches.copy_rows(cache, some, None, self.capacity(width), self.split)
                arguments = runner.select(some), prompts.select(some), part, held[some]
                done = yield from self._feed(*arguments, chunk, longest, sizer)
                jax.block_until_ready(done[1])  # so that no more than one group's cache is held
                cache, last = caches.put_rows((cache, last), targets, done)
        if any(contexts):
            self.remember(cache, contexts, prompts.rows())
        return Prefilled(cache, last, reused, contexts)

    def keep_stems(self, max_bytes: int) -> None:
        """Lets each later prefill use the stems of those before it, as a prefix cache would."""
        if self._store is None:
            self._for_stems = copy.copy(self)
            self._for_stems._store = PrefixCache(max_bytes)

    def _stems(self, runner: Runner, prompts: Prompts) -> Stems | None:
        """Those worth computing once, if a token's keys depend only on the tokens before it."""
        info = self.info
        groups = prompts.kwargs, prompts.prefix_lengths, prompts.block_ids
        if self._has_fixed_batch or self._cache is not None or info.sees_ahead:
            return None
        if jax.tree.leaves(groups):
            return None
        return Stems.of(prompts, runner.row_kwargs, sizes.least_saved_by_stems(info.is_small))

    def _after_stems(
        self, runner: Runner, prompts: Prompts, stems: Stems, width: int, version: Any
    ) -> Paused[tuple[PackedCache, Int[np.ndarray, " batch"]]]:
        """A cache in which each row holds its stem, and how much of that a prefix cache gave."""
        count, longest = len(stems.sources), int(stems.lengths.max())
        sources = np.resize(stems.sources, self.padded_size(count, sizes.bucket(longest)))
        lengths = np.where(np.arange(len(sources)) < count, stems.lengths[sources], 0)
        own = prompts.select(sources).padded(longest)
        own = Prompts(first_columns(own.tokens, lengths), lengths.astype(np.int32))
        done = yield from (self._for_stems or self).prefill(
            runner.select(sources), own, sizes.bucket(longest), version
        )
        cache = caches.copy_rows(
            done.cache, stems.numbers, stems.lengths, self.capacity(width), self.split
        )
        return cache, np.minimum(done.reused[stems.numbers], stems.lengths)

    def remember(self, cache: PackedCache, contexts: Sequence[Any], rows: list[Any]) -> None:
        """Offers the prefix cache each row that has a context, and holds these tokens."""
        known = next(filter(None, contexts), None)
        # If the model has changed since a stream began, so may its keys have.
        if self._store is not None and known and not any(s.has_changed() for s in known.statics):
            self._store._store(cache.cache, contexts, rows)

    def shares(self, prompts: Prompts, new: int) -> bool:
        """Whether rows that add `new` tokens to one of these prompts are to share its keys."""
        info = self.info
        is_able = (
            self.is_proved
            and not (self._proof and self._proof.sees_slots)
            and not (self.split or self._placement.mesh or info.mapped)
            and any(entry.resizable for entry in info.entries.values())
            and dispatch.reads_shared_prompts(info.backend)
        )
        return is_able and sizes.sharing_pays(self.held + prompts.longest, new)

    def forked(
        self, cache: PackedCache, rows: Int[np.ndarray, " n"], width: int, copies: int = 1
    ) -> PackedCache:
        """A cache of these rows of another, each with slots of its own for `width` tokens.

        With `copies`, so many adjacent rows continue each of them, and share the keys that it has.
        """
        rows, capacity = rows.astype(np.int32), self.capacity(width)
        if copies > 1:
            return caches.share_rows(cache, rows, copies, capacity)
        return caches.copy_rows(cache, rows, None, capacity, self.split)

    def returned(self, cache: PackedCache, width: int, longest: int) -> Any:
        """The cache for the caller, in the capacity that they chose if it holds `longest`."""
        size = capacity = self.capacity(width)
        of_layers = self.info.limit(resizable=True)
        chosen = self._max_length or self._given_capacity or of_layers or capacity
        if self._max_length or self._cache is None or chosen >= longest:
            size = chosen
        elif is_traced(self._cache) and 0 < self._given_capacity < capacity:
            warn(
                f"The returned cache has grown from {chosen} to {capacity} slots, and will grow at "
                "every call: a traced cache may be full, for all that `generate` can see. Pass "
                f"`max_length={chosen}` to keep its capacity; a row that overflows is then flagged."
            )
        if size == capacity and not stacks.is_unstacked(self.info.held_shapes):
            return cache.separated()
        return caches.exported_cache(cache, size, self.split)

    def chunk_width(self, tokens: int, batch: int, all_logits: bool = False) -> int:
        logits = self.info.vocabulary if all_logits or not self.info.takes_logits_at else 0
        chunk = sizes.chunk_width(tokens, batch, logits, self.info.is_small, self._traced)
        return self.capacity(chunk)

    def unbroken(self, prompts: Prompts, chunk: int) -> int:
        """A chunk that cuts no prefix or block. If the model finds those, they may be anywhere."""
        least = prompts.longest if self.info.sees_ahead else prompts.unbroken
        return self.capacity(chunk if least <= chunk else sizes.bucket(least, 1))

    def start(
        self,
        runner: Runner,
        prompts: Prompts,
        width: int,
        version: Any = None,
        shared: Start | None = None,
    ) -> tuple[Start, Sequence[Context | None]]:
        """The cache that holds the most of these prompts, and each row's context."""
        batch, anchor = len(prompts), self._placement.anchor()
        none, contexts = np.zeros(batch, np.int32), [None] * batch
        if self._cache is not None:
            unstack, size = stacks.is_unstacked(self.info.held_shapes), self.capacity(width)
            return (
                caches.imported_cache(self._cache, size, unstack, self.split, anchor),
                none,
            ), contexts
        if self._store is None:
            return shared or (self.empty(batch, width), none), contexts
        found = self._store._contexts(runner, prompts, version, self.info.backend)
        least = 0 if shared is None else int(shared[1].sum())
        restored = self._store._restore(
            lambda: self.empty(batch, width), found, prompts.rows(), least
        )
        return restored or shared or (self.empty(batch, width), none), found

    def _is_short(self, prompts: Prompts) -> bool:
        """Whether launching a program, or feeding padding, would take longer than these prompts."""
        starts = self._cache, self._store, prompts.prefix_lengths, prompts.block_ids
        if self._traced or self._placement.mesh or any(x is not None for x in starts):
            return False
        is_short = self.info.is_small and prompts.longest <= sizes.SHORT_PROMPT
        return is_short and not sizes.on_accelerator()

    def _short_prefill(self, runner: Runner, prompts: Prompts, capacity: int) -> Prefilled:
        def feed(width: int) -> tuple[PackedCache, Outputs]:
            padded = prompts.padded(width)
            own = self.prepared(runner.with_prompts(padded))
            return prefill.short_prompts(own, padded.tokens, padded.lengths, capacity, self.info)

        done = self.in_width(feed, min(sizes.SHORT_PROMPT, capacity), prompts.longest)
        return Prefilled(*done, np.zeros(len(prompts), np.int32), [None] * len(prompts))

    @property
    def _has_fixed_batch(self) -> bool:
        """Whether the rows of a batch can be fed only all together."""
        info, is_placed = self.info, self._traced or self._placement.mesh
        return bool(is_placed or info.is_random or not info.takes_any_batch)

    def _shape_of_a_pass(self, prompts: Prompts) -> tuple[int, int]:
        """Its rows and its tokens, to feed these lengths. A few rows at a time may save padding."""
        batch, info, longest = len(prompts), self.info, prompts.longest
        whole = batch, self.chunk_width(longest, batch)
        if self._has_fixed_batch or batch == 1:
            return whole
        lengths = prompts.lengths[prompts.lengths > 0]
        rows, chunk = sizes.group_shape(batch, float(np.median(lengths)))
        costs = [
            sizes.prefill_cost(lengths, rows, self.unbroken(prompts, chunk), info.is_small)
            for rows, chunk in ((rows, chunk), whole)
        ]
        return (
            (rows, chunk)
            if rows < batch and chunk <= longest and costs[0] < 0.8 * costs[1]
            else whole
        )

    def _feed(
        self,
        runner: Runner,
        prompts: Prompts,
        cache: PackedCache,
        fed: Int[np.ndarray, " batch"],
        chunk: int,
        longest: int,
        sizer: SliceSizer,
    ) -> Paused[tuple[PackedCache, Outputs]]:
        """Feeds each prompt from its token `fed` on, in runs that can be interrupted."""
        runner, info = self.prepared(runner.with_prompts(prompts)), self.info
        tokens = prompts.tokens
        lengths = prompts.lengths
        first = fed
        as_before = keeping_layout(cache)
        chunks = np.zeros_like(fed) if self._traced else -(-(lengths - fed) // chunk)
        left = chunks.max()
        while left > sizer.steps:
            # Every row keeps its last chunk for the last run, which gives the outputs.
            left -= sizer.steps
            until = (first + np.maximum(chunks - left, 0) * chunk).astype(np.int32)
            cache, last = prefill.prefill(runner, cache, tokens, until, fed, chunk, info)
            cache, fed = as_before(cache), until
            sizer.wait_for(jax.tree.leaves(last)[0])
            yield

        return self.in_width(
            lambda width: prefill.prefill(runner, cache, tokens, lengths, fed, width, info),
            chunk,
            longest,
        )

    def in_width(self, feed: Callable[[int], Result], chunk: int, longest: int) -> Result:
        """`feed(chunk)`, or else `feed(longest)` for a model that refuses that much padding.

        A model may have a block size of which it has told us nothing.
        """
        if chunk > longest and chunk not in self.info.refused_chunks:
            try:
                return feed(chunk)
            except ModelContractError:
                raise
            except (AssertionError, IndexError, TypeError, ValueError):
                done = feed(longest)
                self.info.refused_chunks.add(chunk)
                return done
        return feed(min(chunk, longest))


def finish(work: Paused[Result]) -> Result:
    """Does the work without pausing."""
    while True:
        try:
            next(work)
        except StopIteration as stop:
            return stop.value
