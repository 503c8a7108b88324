"""What every kind of generation starts with: checked arguments, and the prompts prefilled."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from flax_cached_attn._checks import as_array, count, integers, is_traced, to_host, warn
from flax_cached_attn._sharding import Placement
from flax_cached_attn.cache import operations, stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.errors import CacheError
from flax_cached_attn.generation.model_check import ModelCheck
from flax_cached_attn.generation.prefill import (
    converted_cache,
    copy_cache,
    empty_cache,
    prefill,
    with_a_chunk,
)
from flax_cached_attn.generation.prefix import Context, PrefixCache
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.runner import Runner
from flax_cached_attn.generation.sizes import Sizes
from flax_cached_attn.model import Method


class Request:
    """One model's part in a generation. Making it checks everything and computes nothing."""

    def __init__(
        self,
        model: nn.Module,
        variables: Mapping[str, Any],
        prompts: Prompts,
        placement: Placement,
        *,
        max_new_tokens: int,
        method: Method,
        model_kwargs: Mapping[str, Any] | None,
        row_kwargs: Mapping[str, Any] | None,
        cache: Cache | None = None,
        prefix_cache: PrefixCache | None = None,
        max_length: int | None = None,
        check_model: bool = False,
        is_draft: bool = False,
    ) -> None:
        self.prompts, self.batch = prompts, len(prompts.tokens)
        self._anchor = placement.anchor()
        self._max_length = None if max_length is None else count("max_length", max_length)
        self.reused = np.zeros(self.batch, np.int32)
        given = Runner.of(model, variables, method, model_kwargs, row_kwargs, self.batch)
        self.runner = dataclasses.replace(placement.adopt(given), split=placement.split)
        self.layout = self.runner.layout(self.batch)
        if is_draft:
            self.prompts = prompts.within(self.layout.vocabulary)
        self.prompts.check_ids(self.layout.vocabulary)
        self._check = ModelCheck(self.runner, self.layout, self.batch) if check_model else None
        if self._check and self._check.is_due(traced=True):
            self._check.by_tracing()

        self._cache = None if cache is None else placement.adopt(given.model.import_cache(cache))
        held, self._given_capacity = (None, 0) if cache is None else self._check_cache()
        new = count("max_new_tokens", max_new_tokens, minimum=0)
        name = "the draft model" if is_draft else "the model"
        self.sizes = Sizes.of(
            name, self.layout, prompts, new, held, self._given_capacity, self._max_length
        )

        self._prefix_cache = prefix_cache
        self._contexts: list[Context] = []
        if prefix_cache is not None:
            self._check_prefix_cache(given)
            self._contexts = prefix_cache._contexts(given, self.batch, self.layout.backend)

    def eos_ids(self, eos_id: Any) -> Int[np.ndarray, " ids"]:
        listed = sorted(eos_id) if isinstance(eos_id, set | frozenset) else eos_id
        ids = integers("eos_id", [] if eos_id is None else listed)
        if ids.ndim > 1 and len(ids) > 1:
            if is_traced(ids) or (ids != ids[:1]).any():
                raise ValueError(
                    f"`eos_id` has shape {ids.shape}, but all rows share their EOS ids. Pass one "
                    "id or a flat list, and give rows with other ids a call of their own."
                )
            ids = ids[0]
        ids = ids.reshape(-1)
        if not is_traced(ids) and ((ids < 0) | (ids >= self.layout.vocabulary)).any():
            raise ValueError(
                f"`eos_id` is {ids.tolist()}, but the model's ids are 0 to "
                f"{self.layout.vocabulary - 1}. For no EOS, pass None."
            )
        return ids

    def prefill(self) -> tuple[Any, Float[Array, "prompts vocab"]]:
        """A cache that holds the prompts, and their last logits."""
        capacity, split = self.sizes.capacity(self.sizes.prefill_width), self.runner.split
        empty = functools.partial(empty_cache, self.layout, capacity, split, self._anchor)
        self._check_model(empty)
        if self._cache is None:
            cache = empty()
        elif stacks.is_unstacked(self.layout.held_shapes):
            cache = converted_cache(self._cache, capacity, split)
        else:
            cache = copy_cache(self._cache, capacity, split, 1, self._anchor)
        if self._prefix_cache is not None:
            rows = [
                row[:n] for row, n in zip(self.prompts.tokens, self.prompts.lengths, strict=True)
            ]
            cache, self.reused = self._prefix_cache._restore(cache, self._contexts, rows)  # type: ignore[arg-type]
        cache, logits = prefill(
            self.runner, self.layout, self.sizes, self.prompts, cache, self.reused
        )
        self.remember(cache, self.prompts.tokens, self.prompts.lengths)
        return cache, logits

    def widened(self, cache: Cache, width: int, copies: int) -> Any:
        """The prefill's cache for a stage of this width, with each row `copies` times."""
        capacity = self.sizes.capacity(width)
        if copies == 1 and capacity == self.sizes.capacity(self.sizes.prefill_width):
            return cache
        return copy_cache(cache, capacity, self.runner.split, copies)

    def remember(self, cache: Cache, tokens: Any, lengths: Any) -> None:
        """Offers each row of a cache, which holds these tokens, to the prefix cache."""
        # If the model has changed since a stream began, so may its keys have.
        if self._prefix_cache is None or any(s.has_changed() for s in self._contexts[0].statics):
            return
        rows = [row[:length] for row, length in zip(to_host(tokens), to_host(lengths), strict=True)]
        copies = len(rows) // self.batch
        contexts = [context for context in self._contexts for _ in range(copies)]
        self._prefix_cache._store(cache, contexts, rows)

    def returned(self, cache: Cache, width: int) -> Any:
        """The cache of a stage of this width, in the capacity that the caller chose if any."""
        size = capacity = self.sizes.capacity(width)
        chosen = (
            self._max_length
            or self._given_capacity
            or self.layout.limit(resizable=True)
            or capacity
        )
        needed = self.sizes.held + self.sizes.prompt + self.sizes.new
        if self._max_length or self._cache is None or chosen >= needed:
            size = chosen
        elif is_traced(self._cache) and 0 < self._given_capacity < capacity:
            warn(
                f"The returned cache has grown from {chosen} to {capacity} slots, and will grow at "
                "every call: a traced cache may be full, for all that `generate` can see. Pass "
                f"`max_length={chosen}` to keep its capacity; a row that overflows is then flagged."
            )
        if stacks.is_unstacked(cache):
            return converted_cache(cache, size, self.runner.split)
        return cache if size == capacity else copy_cache(cache, size, self.runner.split, 1)

    def _check_model(self, empty: Callable[[], Cache]) -> None:
        """Runs before the prefill, so that the two never hold a cache at the same time."""
        check = self._check
        if check is None or not check.is_due(traced=False):
            return
        if is_traced(self.runner, self.prompts.tokens, self._cache, jax.device_put(0)):
            return check.without_numbers() if check.is_due(traced=True) else None

        def probe(chunk: int) -> tuple[float, str] | None:
            return check.probe(
                empty, self.sizes.prefill_width, chunk, int(self.prompts.tokens.max())
            )

        check.report(with_a_chunk(probe, self.layout, self.sizes, self.batch, self.prompts.longest))

    def _check_cache(self) -> tuple[Any, int]:
        """The lengths and the linear capacity of the cache to continue."""
        assert self._cache is not None
        found = entries(self._cache)
        operations.check_same_layers(self.layout.entries, found, "`cache` does not fit the model")
        lengths = operations.cache_lengths(self._cache)
        if lengths.shape != (self.batch,):
            raise CacheError(
                f"`cache` has batch shape {lengths.shape}, but there are {self.batch} prompts. "
                "Choose or repeat its rows with `select_rows`."
            )
        if not is_traced(self._cache):
            with jax.ensure_compile_time_eval():
                operations.check_cache(self._cache)
                lengths = operations.cache_lengths(self._cache)
        capacities = [entry.capacity for entry in found.values() if entry.resizable]
        return as_array(lengths), max(capacities, default=0)

    def _check_prefix_cache(self, runner: Runner) -> None:
        if not isinstance(self._prefix_cache, PrefixCache):
            raise TypeError(f"`prefix_cache` must be a `PrefixCache`, got {self._prefix_cache!r}.")
        if self._cache is not None:
            raise ValueError(
                "`prefix_cache` goes by a row's tokens from its start, and those in `cache` are "
                "not known. Pass one or the other."
            )
        if is_traced(runner, self.prompts.tokens, jax.device_put(0)):
            raise TypeError("`prefix_cache` lives on the host, so it cannot be used under `jit`.")
