"""What every kind of generation starts with: checked arguments, and the prompts prefilled."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.core import unfreeze
from jaxtyping import Array, Float, Int

from flax_cached_attn._checks import as_array, count, integers, is_traced, to_host
from flax_cached_attn._sharding import Placement
from flax_cached_attn.cache import operations
from flax_cached_attn.cache.allocation import Method
from flax_cached_attn.cache.entry import Cache, entries
from flax_cached_attn.errors import CacheError
from flax_cached_attn.generation.prefill import copy_cache, empty_cache, prefill
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.runner import Runner
from flax_cached_attn.generation.sizes import Sizes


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
        name: str = "the model",
    ) -> None:
        self.prompts, self.batch = prompts, len(prompts.tokens)
        self.reused = np.zeros(self.batch, np.int32)
        given = Runner.of(model, variables, method, model_kwargs, row_kwargs, self.batch)
        self.runner = dataclasses.replace(placement.adopt(given), split=placement.split)
        self.layout = self.runner.layout(self.batch)
        prompts.check_ids(self.layout.vocabulary)

        self._cache = None if cache is None else placement.adopt(unfreeze(cache))  # type: ignore[arg-type]
        held, self._given_capacity = (None, 0) if cache is None else self._check_cache()
        new = count("max_new_tokens", max_new_tokens, minimum=0)
        self.sizes = Sizes.of(name, self.layout, prompts, new, held, self._given_capacity)

        self._prefix_cache = prefix_cache
        self._contexts: list[Hashable] = []
        if prefix_cache is not None:
            self._check_prefix_cache(given)
            self._contexts = prefix_cache._contexts(given, self.batch)

    def eos_ids(self, eos_id: Any) -> Int[np.ndarray, " ids"]:
        listed = sorted(eos_id) if isinstance(eos_id, set | frozenset) else eos_id
        ids = integers("eos_id", [] if eos_id is None else listed).reshape(-1)
        if not is_traced(ids) and ((ids < 0) | (ids >= self.layout.vocabulary)).any():
            raise ValueError(
                f"`eos_id` is {ids.tolist()}, but the model's ids are 0 to "
                f"{self.layout.vocabulary - 1}. For no EOS, pass None."
            )
        return ids

    def prefill(self) -> tuple[Any, Float[Array, "prompts vocab"]]:
        """A cache that holds the prompts, and their last logits."""
        capacity, split = self.sizes.capacity(self.sizes.prefill_width), self.runner.split
        if self._cache is None:
            cache = empty_cache(self.layout, capacity, split)
        else:
            cache = copy_cache(self._cache, capacity, split)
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
        if self._prefix_cache is None:
            return
        tokens, lengths = to_host(tokens), to_host(lengths)
        copies = len(tokens) // self.batch
        for row, length in enumerate(lengths):
            context = self._contexts[row // copies]
            self._prefix_cache._store(cache, row, context, tokens[row, :length])

    def returned(self, cache: Cache, width: int) -> Any:
        """The cache of a stage of this width, in the capacity that the caller chose if any."""
        chosen = self._given_capacity or self.layout.limit("linear") or 0
        needed = self.sizes.held + self.sizes.prompt + self.sizes.new
        enough = self._cache is None or chosen >= needed
        if not chosen or not enough or chosen == self.sizes.capacity(width):
            return cache
        return copy_cache(cache, chosen, self.runner.split)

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
        capacities = [entry.capacity for entry in found.values() if entry.kind == "linear"]
        return as_array(lengths), max(capacities, default=0)

    def _check_prefix_cache(self, runner: Runner) -> None:
        if not isinstance(self._prefix_cache, PrefixCache):
            raise TypeError(f"`prefix_cache` must be a `PrefixCache`, got {self._prefix_cache!r}.")
        if self._cache is not None:
            raise ValueError(
                "`prefix_cache` goes by a row's tokens from its start, and those in `cache` are "
                "not known. Pass one or the other."
            )
        if is_traced(runner, self.prompts.tokens, jax.numpy.zeros(())):
            raise TypeError("`prefix_cache` lives on the host, so it cannot be used under `jit`.")
