"""One model's side of a generation on the host: its checks, its caches and its prefill."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.cache import operations, stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.checks import as_array, count, is_traced, warn
from flax_cached_attn.core.sharding import Placement, Split
from flax_cached_attn.decoding import prefill, sizes
from flax_cached_attn.decoding.inspection import ModelInfo, inspect_model
from flax_cached_attn.decoding.model_check import ModelCheck, check_model
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.prefill import Logits, Paused
from flax_cached_attn.decoding.prompts import Prompts, real_tokens
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.errors import CacheError, CacheOverflowError
from flax_cached_attn.prefix.store import Context, PrefixCache
from flax_cached_attn.sampling.row_options import MAX_NEW_TOKENS


class Prefilled(NamedTuple):
    """A cache that holds some prompts.

    Attributes:
        logits: After each prompt's last token.
        reused: The tokens of each that did not have to be fed.
        contexts: Under which a prefix cache files each row.
    """

    cache: Any
    logits: Logits
    reused: Int[np.ndarray, " batch"]
    contexts: list[Context]


class Prefiller:
    """Making one checks the model and the options, and computes nothing.

    Attributes:
        runner: The model and its arguments, where the programs take them.
        held: At least what any row of a continued cache holds, as far as that takes up capacity.
        limit: The least of the model's position table and the `max_length` that holds.
    """

    def __init__(
        self,
        runner: Runner,
        batch: int,
        placement: Placement,
        *,
        name: str = "the model",
        cache: Cache | None = None,
        prefix_cache: PrefixCache | None = None,
        max_length: int | None = None,
        check_model: bool = False,
    ) -> None:
        self.name, self._given, self._placement, self._batch = name, runner, placement, batch
        self.runner, self.info = _inspected(placement.adopt(runner), batch)
        self._checks_model, self._prefix_cache = check_model, prefix_cache
        if check_model and (check := ModelCheck(self.runner, self.info, batch)).is_due(traced=True):
            check.by_tracing()
        if max_length is not None:
            max_length = count("max_length", max_length, maximum=MAX_NEW_TOKENS)
        self._max_length = max_length

        self._cache = None if cache is None else placement.adopt(runner.model.import_cache(cache))
        self._lengths: Any
        self._lengths, self._given_capacity = (0, 0) if cache is None else self._check_cache(batch)
        most = self._given_capacity
        self.held = most if is_traced(self._lengths) else min(most, int(np.max(self._lengths)))
        # A continued cache may outgrow the layers' field.
        slots = self.info.limit(resizable=True) if cache is None else None
        if max_length and any(entry.resizable for entry in self.info.entries.values()):
            slots = max_length
        self._limits = {
            "positions": self.info.limit(resizable=False),
            "cache slots (its `max_length`)": slots,
        }
        self.limit = min(filter(None, self._limits.values()), default=None)
        if prefix_cache is not None:
            self._check_prefix_cache()

    def check_fits(self, prompts: Prompts, new: Any) -> None:
        """Raises unless the model can take these prompts and so many new tokens for each."""
        if self._prefix_cache is not None and is_traced(prompts.tokens):
            raise _host_only()
        lengths: Any = 1 if is_traced(prompts.lengths) else prompts.lengths
        before = lengths + (0 if is_traced(self._lengths) else self._lengths)
        before, new = np.broadcast_arrays(before, np.reshape(new, (len(prompts.tokens), -1)).max(1))
        row = (before + new).argmax()
        for what, limit in self._limits.items():
            check_length(int(before[row]), int(new[row]), limit, what, self.name)
        if new.max() > MAX_NEW_TOKENS:
            raise ValueError(
                f"`max_new_tokens` sets the size of arrays; {new.max()} is over {MAX_NEW_TOKENS}."
            )
        if self._checks_model and len(prompts.tokens) == self._batch:
            runner = self._with_prompts(self.runner, prompts)
            runner = check_model(runner, prompts.tokens, prompts.lengths, int(new.max()), self.held)
            self.runner = self.runner.replace(model=runner.model)

    def capacity(self, width: int) -> int:
        """Of the cache for rows of up to `width` tokens."""
        return min(width, self.limit or width)

    def empty(self, width: int, info: ModelInfo | None = None) -> Any:
        anchor, split = self._placement.anchor(), self.runner.split
        return prefill.empty_cache(info or self.info, self.capacity(width), split, anchor)

    def prefill(self, prompts: Prompts) -> Prefilled:
        """Prefills the whole batch, after the caller's cache if there is one."""
        width = sizes.bucket(self.held + prompts.longest)
        prompts = prompts.padded(width)
        runner, batch = self._with_prompts(self.runner, prompts), len(prompts.tokens)
        group = self._group_for(runner, prompts)
        if group is None:
            self.check_model(runner, self.info, prompts, self._chunk(prompts, prompts.longest))
        else:
            some = np.arange(group.rows)
            self.check_model(runner.select(some), group.info, prompts.select(some), group.chunk)

        capacity, split = self.capacity(width), self.runner.split
        if self._cache is None:
            cache = self.empty(width)
        elif stacks.is_unstacked(self.info.held_shapes):
            cache = prefill.converted_cache(self._cache, capacity, split)
        else:
            cache = prefill.copy_cache(self._cache, capacity, split, 1, self._placement.anchor())
        cache, reused, contexts = self.restore(self._given, prompts, cache)

        if group is None:
            longest = prompts.longest if is_traced(prompts.lengths) else prompts.lengths - reused
            chunk = self._chunk(prompts, int(np.max(longest)))
            work = prefill.feed_prompts(runner, self.info, prompts, cache, reused, chunk, Pace())
            cache, logits = prefill.finish(work)
        else:
            logits = jax.numpy.zeros((batch, self.info.vocabulary), np.float32)
            order, pace = np.argsort(reused - prompts.lengths, kind="stable"), Pace()
            for first in range(0, batch, group.rows):
                # The last group is filled up with rows that are then dropped.
                rows = np.resize(order[first : first + group.rows], group.rows).astype(np.int32)
                targets = np.where(np.arange(group.rows) < batch - first, rows, batch)
                part = prefill.copy_rows(cache, rows, None, split)
                arguments = (
                    runner.select(rows),
                    group.info,
                    prompts.select(rows),
                    part,
                    reused[rows],
                )
                part = prefill.finish(prefill.feed_prompts(*arguments, group.chunk, pace))
                part[1].block_until_ready()  # so that no more than one group's cache is held
                cache, logits = prefill.put_rows((cache, logits), targets, part)
        self.remember(cache, contexts, real_tokens(prompts.tokens, prompts.lengths))
        return Prefilled(cache, logits, reused, contexts)

    def prefill_group(
        self, given: Runner, prompts: Prompts, chunk: int, pace: Pace, shared: Any = None
    ) -> Paused[Prefilled]:
        """Prefills a few rows that are to join a running batch, in a cache of its capacity.

        Args:
            given: The model with these rows' arguments.
            prompts: As wide as the batch.
            chunk: The tokens of a row in one pass.
            pace: Of the runs, between which it pauses.
            shared: Or a cache that holds the start of each prompt, and how much of it.
        """
        runner = self._placement.adopt(self.runner.replace(row_kwargs=given.row_kwargs))
        runner = runner.replace(prompt_kwargs=self._placement.adopt(given.prompt_kwargs))
        info = inspect_model(runner, len(prompts.tokens))
        runner, chunk = self._with_prompts(runner, prompts), self.for_prefixes(prompts, chunk)
        self.check_model(runner, info, prompts, chunk)
        if shared is None or self._prefix_cache is not None:
            cache = self.empty(prompts.tokens.shape[1], info)
            cache, reused, contexts = self.restore(given, prompts, cache)
        if shared is not None and (self._prefix_cache is None or shared[1].sum() > reused.sum()):
            (cache, reused), contexts = shared, [] if self._prefix_cache is None else contexts
        work = prefill.feed_prompts(runner, info, prompts, cache, reused, chunk, pace)
        cache, logits = yield from work
        self.remember(cache, contexts, real_tokens(prompts.tokens, prompts.lengths))
        return Prefilled(cache, logits, reused, contexts)

    def restore(self, given: Runner, prompts: Prompts, cache: Cache) -> tuple[Any, Any, Any]:
        """Readies a cache for these prompts. Returns it, the tokens reused, and the contexts."""
        batch = len(prompts.tokens)
        if prompts.prefix_lengths is not None:
            cache = prefill.with_prefixes(cache, prompts.prefix_lengths)
        if self._prefix_cache is None:
            return cache, np.zeros(batch, np.int32), []
        runner = given.with_prompts(prompts)
        contexts = self._prefix_cache._contexts(runner, batch, self.info.backend)
        rows = list(real_tokens(prompts.tokens, prompts.lengths))
        return *self._prefix_cache._restore(cache, contexts, rows), contexts  # type: ignore[arg-type]

    def remember(self, cache: Cache, contexts: list[Any], rows: Iterable[Any]) -> None:
        """Offers the prefix cache each row that has a context, and holds these tokens."""
        known = next(filter(None, contexts), None)
        # If the model has changed since a stream began, so may its keys have.
        if self._prefix_cache is None or not known or any(s.has_changed() for s in known.statics):
            return
        self._prefix_cache._store(cache, contexts, list(rows))

    def widened(self, cache: Cache, width: int, copies: int) -> Any:
        """A prefill's cache for rows of up to `width` tokens, with each row `copies` times."""
        if copies == 1 and _linear_capacity(cache) in (0, self.capacity(width)):
            return cache
        return prefill.copy_cache(cache, self.capacity(width), self.runner.split, copies)

    def returned(self, cache: Cache, width: int, longest: int) -> Any:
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
        if stacks.is_unstacked(cache):
            return prefill.converted_cache(cache, size, self.runner.split)
        return cache if size == capacity else prefill.copy_cache(cache, size, self.runner.split, 1)

    def check_model(self, runner: Runner, info: ModelInfo, prompts: Prompts, chunk: int) -> None:
        """Runs before a prefill, so that the two never hold a cache at the same time."""
        check = ModelCheck(runner.replace(prefix_lengths=None), info, len(prompts.tokens))
        if not self._checks_model or not check.is_due(traced=False):
            return
        if is_traced(runner, prompts.tokens, self._cache, jax.device_put(0)):
            return check.without_numbers() if check.is_due(traced=True) else None
        width = prompts.tokens.shape[1]
        probe = functools.partial(
            check.probe, lambda: self.empty(width, info), width, int(prompts.tokens.max())
        )
        check.report(prefill.within_block_size(probe, info, chunk, prompts.longest))

    def _with_prompts(self, runner: Runner, prompts: Prompts) -> Runner:
        return runner.with_prompts(
            dataclasses.replace(prompts, kwargs=self._placement.adopt(prompts.kwargs))
        )

    def _chunk(self, prompts: Prompts, longest: int) -> int:
        logits = 0 if self.info.takes_logits_at else self.info.vocabulary
        return self.for_prefixes(prompts, sizes.chunk_width(longest, len(prompts.tokens), logits))

    def for_prefixes(self, prompts: Prompts, chunk: int) -> int:
        """A bidirectional prefix must arrive in one chunk."""
        if (prefix := prompts.prefix_lengths) is not None:
            longest = prompts.longest if is_traced(prefix) else int(prefix.max())
            chunk = chunk if longest <= chunk else sizes.bucket(longest, 1)
        return self.capacity(chunk)

    def _group_for(self, runner: Runner, prompts: Prompts) -> "_Group | None":
        """How to prefill a few rows at a time, if that saves enough padding and can be done."""
        batch, lengths = len(prompts.tokens), prompts.lengths
        if batch == 1 or is_traced(runner, prompts, self._cache, jax.device_put(0)):
            return None
        rows, chunk = sizes.group_shape(batch, float(np.median(lengths)))
        if rows >= batch or self._placement.mesh or self.info.is_random:
            return None
        whole = sizes.prefill_cost(lengths, batch, self._chunk(prompts, prompts.longest))
        chunk = self.for_prefixes(prompts, chunk)
        # An argument that all rows share may yet have a batch axis.
        has_batch_axis = any(batch in array.shape for array in runner.kwargs.arrays)
        saves = sizes.prefill_cost(lengths, rows, chunk) < 0.8 * whole
        if chunk > prompts.longest or has_batch_axis or not saves:
            return None
        try:
            return _Group(rows, chunk, inspect_model(self.runner.select(np.arange(rows)), rows))
        except (AssertionError, TypeError, ValueError):  # The model has one batch size.
            return None

    def _check_cache(self, batch: int) -> tuple[Any, int]:
        """The lengths and the linear capacity of the cache to continue."""
        assert self._cache is not None
        found = entries(self._cache)
        operations.check_same_layers(self.info.entries, found, "`cache` does not fit the model")
        lengths = operations.cache_lengths(self._cache)
        if lengths.shape != (batch,):
            raise CacheError(
                f"`cache` has batch shape {lengths.shape}, but there are {batch} prompts. "
                "Choose or repeat its rows with `select_rows`."
            )
        if not is_traced(self._cache):
            with jax.ensure_compile_time_eval():
                operations.check_cache(self._cache)
                lengths = operations.cache_lengths(self._cache)
        return as_array(lengths), _linear_capacity(self._cache)

    def _check_prefix_cache(self) -> None:
        if not isinstance(self._prefix_cache, PrefixCache):
            raise TypeError(f"`prefix_cache` must be a `PrefixCache`, got {self._prefix_cache!r}.")
        if self._cache is not None:
            raise ValueError(
                "`prefix_cache` goes by a row's tokens from its start, and those in `cache` are "
                "not known. Pass one or the other."
            )
        if is_traced(self._given, jax.device_put(0)):
            raise _host_only()


class _Group(NamedTuple):
    rows: int
    chunk: int
    info: ModelInfo


def check_length(before: int, new: int, limit: int | None, what: str, owner: str) -> None:
    if limit is not None and before + new > limit:
        fewer = f"Ask for at most {limit - before} new tokens, or use" if limit > before else "Use"
        raise CacheOverflowError(
            f"{before} tokens of input and {new} new ones need {before + new} {what}, but "
            f"{owner} has {limit}. {fewer} a shorter input.",
            needed=before + new,
        )


def _inspected(runner: Runner, batch: int) -> tuple[Runner, ModelInfo]:
    """Mesh axes stay automatic, unless the model turns out to name explicit ones."""
    automatic, explicit = runner.replace(explicit=None), runner.explicit
    try:
        return automatic, inspect_model(automatic, batch)
    except Exception:
        if explicit is None:
            raise
    info = inspect_model(runner, batch)
    split, keys = runner.split, [e.stored[0].data for e in info.entries.values() if e.holds_keys]
    for leaf, (_, spec) in zip(jax.tree.leaves(info.shapes), info.cache_specs, strict=True):
        if split and keys and leaf is keys[0]:
            split = Split.of_spec(split.mesh, tuple(spec)[-4:])
    explicit = dataclasses.replace(explicit, cache=info.cache_specs)
    return runner.replace(explicit=explicit, split=split), info


def _linear_capacity(cache: Cache) -> int:
    return max(
        (entry.limit or 0 for entry in entries(cache).values() if entry.resizable), default=0
    )


def _host_only() -> TypeError:
    return TypeError("`prefix_cache` lives on the host, so it cannot be used under `jit`.")
