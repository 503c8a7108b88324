"""One model of a generation, and the checks of what is asked of it."""

import functools
from typing import Any

import jax
import numpy as np

from flax_cached_attn.cache import operations
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.core.checks import as_array, count, is_traced
from flax_cached_attn.decoding import model_check
from flax_cached_attn.decoding.inspection import inspected
from flax_cached_attn.decoding.prompt_arguments import check_zeros_continue
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.errors import CacheOverflowError, ModelContractError
from flax_cached_attn.generation.batch import Batch, without_gradients
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.proof.verdict import Proof
from flax_cached_attn.sampling.row_options import MAX_NEW_TOKENS


class CheckedModel:
    """Making one checks the model and the options. It computes nothing, and keeps no weights.

    Attributes:
        held: At least what any row of a continued cache holds, as far as that takes up capacity.
        positions: How many the model has, if there is an end to them.
        limit: The least of the model's position table and the `max_length` that holds.
    """

    def __init__(self, batch: Batch, rows: int | None = None, of_draft: bool = False) -> None:
        """For batches like this one, of so many `rows` if the model takes only one batch size."""
        runner, options = batch.drafter if of_draft else batch.runner, batch.options
        assert runner is not None
        if of_draft:
            options = options.replace(cache=None, prefix_cache=None, max_length=None)
        self._of_draft, self.name = of_draft, "the draft model" if of_draft else "the model"
        self._placement = batch.placement
        self._traced = batch.traced
        self._store = options.prefix_cache
        self.is_proved = options.check_model
        runner, self.info = inspected(runner, rows or len(batch.prompts))
        runner, self.split = runner.replace(mapped=self.info.mapped), runner.split
        self._settings: dict[str, Any] = {
            "explicit": runner.explicit,
            "split": runner.split,
            "mapped": runner.mapped,
        }

        if runner.mapped and not of_draft and (options.return_cache or options.cache is not None):
            raise ModelContractError(
                f"The layer at '{min(runner.mapped)}' is given one row at a time under `vmap`, so "
                "its cache has no batch axis, which `cache` and `return_cache` need. Give the "
                "layer the whole batch, or use `prefix_cache`."
            )

        self._max_length = options.max_length
        self._cache: Any = None
        if self._max_length is not None:
            self._max_length = count("max_length", self._max_length, maximum=MAX_NEW_TOKENS)
        self._lengths, self._given_capacity = np.int32(0), 0
        if options.cache is not None:
            cache = runner.model.import_cache(options.cache)
            cache = cache if runner.in_own_loop else without_gradients(cache)
            self._continue(batch.placement.adopt(cache), len(batch.prompts))
        most = self._given_capacity
        self.held = most if is_traced(self._lengths) else min(most, int(np.max(self._lengths)))
        # A continued cache may outgrow the layers' field.
        slots = self.info.limit(resizable=True) if self._cache is None else None
        if self._max_length and any(entry.resizable for entry in self.info.entries.values()):
            slots = self._max_length
        self._proof: Proof | None = None
        if self.is_proved:
            self._prove(runner, batch, slots)
        tables = self._proof.limit if self._proof else None
        self.positions = min(filter(None, [self.info.limit(resizable=False), tables]), default=None)
        self._limits = {
            "positions": self.info.limit(resizable=False),
            "positions in the table that they index": tables,
            "cache slots (its `max_length`)": slots,
        }
        self.limit = min(filter(None, self._limits.values()), default=None)
        if not isinstance(self._store, PrefixCache | None):
            raise TypeError(f"`prefix_cache` must be a `PrefixCache`, got {self._store!r}.")
        if self._store is not None and self._cache is not None:
            raise ValueError(
                "`prefix_cache` goes by a row's tokens from its start, and those in `cache` are "
                "not known. Pass one or the other."
            )

    def prepared(self, runner: Runner) -> Runner:
        """The runner as the programs take it."""
        return runner.replace(**self._placement.adopt(runner.per_row), **self._settings)

    def check(self, batch: Batch) -> None:
        """Raises if the model cannot continue these prompts as asked."""
        runner, prompts = batch.runner, batch.prompts
        if self._of_draft and batch.drafter:
            runner, prompts = batch.drafter, prompts.for_draft(self.info.vocabulary)
        else:
            prompts.check_ids(self.info.vocabulary)
            batch.sampler.check_ids(self.info.vocabulary)
            if is_traced(self._lengths) or self._lengths.any():
                batch.sampler.rows.check_reads_no_prompt()
        self.check_fits(prompts, batch.limits)
        last = int(batch.options.return_cache) - 1  # which is drawn, but not fed
        self.check_request(runner, prompts, max(int(batch.limits.max()) + last, 0))

    def check_fits(self, prompts: Prompts, new: Any, is_scored: bool = False) -> None:
        """Raises unless the model can take these prompts and so many new tokens for each.

        The last token of a continuation that `is_scored` is never fed, so it needs no room.
        """
        lengths: Any = 1 if is_traced(prompts.lengths) else prompts.lengths
        before = lengths + (0 if is_traced(self._lengths) else self._lengths)
        before, new = np.broadcast_arrays(before, np.reshape(new, (len(prompts), -1)).max(1))
        row = (before + (new - is_scored).clip(0)).argmax()
        for what, limit in self._limits.items():
            check_length(int(before[row]), int(new[row]), limit, what, self.name, is_scored)
        if new.max() > MAX_NEW_TOKENS:
            raise ValueError(
                f"`max_new_tokens` sets the size of arrays; {new.max()} is over {MAX_NEW_TOKENS}."
            )
        if self.info.finds_blocks and prompts.block_ids is not None:
            raise ValueError(
                "The model gives its layers `block_ids` itself, so generation cannot give them "
                "others. If it takes them as an argument, pass them in `prompt_kwargs`."
            )

    def check_request(self, runner: Runner, prompts: Prompts, new: int) -> None:
        """Raises unless the model's proof holds for these prompts and so many more tokens."""
        if self.is_proved and new:
            check_zeros_continue(prompts)
        if self._proof is not None:
            prepared = functools.partial(self.prepared, runner)
            model_check.check_request(self._proof, prepared, prompts, new, self._longest_held)

    @property
    def _longest_held(self) -> int:
        """The most tokens that a row of a continued cache has been fed, as far as is known."""
        return self.held if is_traced(self._lengths) else int(np.max(self._lengths))

    def check_loop(self, runner: Runner, prompts: Prompts, length: int) -> None:
        """Checks the model for these prompts, and for steps until a row holds `length` tokens."""
        if self._proof is None:
            return
        prepared, room = functools.partial(self.prepared, runner), max(length - prompts.longest, 0)
        held = min(self.held, room)
        if self._settings["watches_masks"]:  # Tokens that are yet unknown would pass for padding.
            model_check.check_request(self._proof, prepared, prompts, 0, held)
            model_check.check_steps(prepared(), prompts, length)
        else:
            model_check.check_request(self._proof, prepared, prompts, room - held, held)

    @property
    def checks_answers(self) -> bool:
        """Whether the masks depend on the tokens, and so are known only once those are."""
        return self._proof is not None and self._proof.masks_read_tokens

    def _prove(self, runner: Runner, batch: Batch, slots: int | None) -> None:
        """At about this batch's length, so that its check needs no further trace."""
        length = self._longest_held + batch.prompts.longest + max(int(batch.limits.max()) - 1, 0)
        if runner.in_own_loop:
            capacity = self._max_length or self._given_capacity or slots
            length = model_check.horizon(self.info, capacity)
        runner = model_check.proved(runner, self.info, min(length, slots or length))
        self._proof = runner.proof
        self._settings |= {"proof": runner.proof, "watches_masks": runner.watches_masks}

    def _continue(self, cache: Cache, batch: int) -> None:
        """Checks the cache that the prompts continue, and notes its lengths and its capacity."""
        self._given_capacity = model_check.check_cache_fits(self.info, cache, batch) or 0
        cache = operations.without_pending(cache)
        lengths = operations.cache_lengths(cache)
        if not is_traced(cache):
            with jax.ensure_compile_time_eval():
                operations.check_cache(cache)
                lengths = operations.cache_lengths(cache)
        self._cache, self._lengths = cache, as_array(lengths)


def check_length(
    before: int, new: int, limit: int | None, what: str, owner: str, is_scored: bool = False
) -> None:
    needed = before + max(new - is_scored, 0)
    if limit is not None and needed > limit:
        most, verb = limit - before + is_scored, "Score" if is_scored else "Ask for"
        fewer = f"{verb} at most {most} new tokens, or use" if most > 0 else "Use"
        unfed = ", the last of which is not fed," if is_scored and new else ""
        raise CacheOverflowError(
            f"{before} tokens of input and {new} new ones{unfed} need {needed} {what}, but "
            f"{owner} has {limit}. {fewer} a shorter input.",
            needed=needed,
        )
