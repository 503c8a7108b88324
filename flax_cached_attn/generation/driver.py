"""Drives a generation from the host. Read `Driver` from top to bottom to follow a prompt.

    __init__   checks that everything fits, and chooses the sizes
    start      prefills the prompts, and draws each row's first token
    decode     runs the compiled loop in short slices, and grows the cache between them
    result     gathers what was generated

`generate` calls these in turn, and `stream` looks at each slice. An `Engine` begins with
`start_empty`, and then fills rows with `refill` between slices.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import loop, sizes
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.prompts import Prompts, real_tokens
from flax_cached_attn.decoding.result import Generation
from flax_cached_attn.decoding.state import LoopInputs, LoopState
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.drafts import check_pair
from flax_cached_attn.generation.prefiller import Prefilled, Prefiller
from flax_cached_attn.sampling.sampler import Sampler

_UNBOUNDED = np.iinfo(np.int32).max


class Driver:
    """Owns the rows of one batch.

    Attributes:
        target: The model that is generated from.
        draft: The draft model, if there is one.
        inputs: What the loop reads.
        state: What it changes.
    """

    def __init__(self, batch: Batch, width: int | None = None) -> None:
        """An engine gives `width`, the most tokens of a row, and a batch of placeholders."""
        self.batch, self.placement = batch, batch.placement
        options, prompts, limits = batch.options, batch.prompts, batch.sampler.rows.max_new_tokens
        names = "cache", "prefix_cache", "max_length", "check_model"
        of_target: dict[str, Any] = {name: options.get(name) for name in names}
        self.target = Prefiller(batch.runner, batch.size, self.placement, **of_target)
        self.draft: Prefiller | None = None
        if batch.drafter is not None:
            self.draft = Prefiller(
                batch.drafter, batch.size, self.placement, name="the draft model"
            )
        if width is None:
            self.check(prompts, batch.sampler)

        num_drafts, draft = 0, options.get("draft")
        if draft is not None:
            # The check is one call, which must fit the model's block size.
            num_drafts = min(int(draft.num_tokens), (self.target.limit or _UNBOUNDED) - 1)
            check_pair(self.target.info, self.draft.info if self.draft else None, num_drafts)
        rows = batch.parents if batch.copies > 1 else slice(None)
        confidence = getattr(draft, "min_confidence", 0)
        self.inputs = LoopInputs(
            runner=self.target.runner.select(rows),
            sampler=self.placement.adopt(batch.sampler),
            flush=np.bool_(bool(options.get("return_cache"))),
            drafter=self.draft.runner.select(rows) if self.draft else None,
            min_confidence=np.float32(confidence) if confidence else None,
            num_drafts=num_drafts,
            vocabulary=self.target.info.vocabulary,
            draft_vocabulary=self.draft.info.vocabulary if self.draft else 0,
        )

        self._most_new, before = int(limits.max()), self.target.held + prompts.longest
        self._longest = before + self._most_new
        stages = sizes.stage_widths(before, self._longest, self.target.info.step_backend)
        self._widths = [width] if width else stages
        self._prefilled: Prefilled
        self.state: LoopState

    def check(self, prompts: Prompts, sampler: Sampler) -> None:
        """Raises if the models cannot continue these prompts as asked."""
        prompts.check_ids(self.target.info.vocabulary)
        for model in filter(None, (self.target, self.draft)):
            model.check_fits(prompts, sampler.rows.max_new_tokens)
        sampler.check_ids(self.target.info.vocabulary)

    def start(self) -> loop.Progress:
        """Prefills, and draws the first token."""
        prompts = self.batch.prompts
        with self.placement.active():
            self._prefilled = self.target.prefill(prompts)
            tokens, logits = prompts.padded_tokens(self._widths[0]), self._prefilled.logits
            self.state, progress = loop.begin(
                self.inputs.sampler, tokens, prompts.lengths, logits, self.batch.parents
            )
        return progress

    def decode(self, pace: Pace) -> Iterator[loop.Progress]:
        """Steps on until every row has ended. The next slice runs while the caller looks."""
        # A step emits at least one token, or feeds the last to a returned cache.
        left = self._most_new - 1 + int(self.inputs.flush)  # type: ignore[arg-type]
        if left <= 0 and not self.inputs.flush:
            return
        if is_traced(self.state.total, self.inputs):
            progress = self.advance()
            while len(self._widths) > 1:
                self._grow()
                progress = self.advance()
            yield progress
            return
        progress = self.advance(steps := pace.steps)
        while left > steps or len(self._widths) > 1:
            pace.wait_for(progress.done)
            if to_host(progress.done):
                break
            if len(self._widths) > 1 and to_host(progress.out_of_room):
                self._grow()
                pace.restart()
            else:
                left -= steps
            finished, progress = progress, self.advance(steps := pace.steps)
            yield finished
        yield progress

    def advance(self, steps: int = _UNBOUNDED, least_busy: int = 1) -> loop.Progress:
        """One slice. It ends early if the cache must grow, or fewer than `least_busy` rows are."""
        room = self._widths[0] - self.target.held if len(self._widths) > 1 else _UNBOUNDED
        with self.placement.active():
            if self.state.cache is None:
                self._attach_caches()
            return self.run(loop.decode, *map(np.int32, (steps, room, least_busy)))

    def run(self, program: Any, *args: Any) -> Any:
        """Calls a program that takes the inputs and the state, and returns a state and more."""
        as_before = keeping_layout(self.state)
        state, result = program(self.inputs, self.state, *args)
        self.state = as_before(state)
        return result

    def set_sampler(self, **changes: Any) -> None:
        sampler = dataclasses.replace(self.inputs.sampler, **changes)
        self.inputs = dataclasses.replace(self.inputs, sampler=sampler)

    def end_rows(self, chosen: Bool[np.ndarray, " batch"] | np.bool_) -> None:
        """Ends those of the chosen rows that are running, with `LENGTH`."""
        with self.placement.active():
            finish = keeping_layout(self.state.finish)(loop.end_rows(self.state.finish, chosen))
        self.state = self.state.replace(finish=finish)

    def result(self, cut_short: bool = False) -> Generation:
        """With `cut_short`, rows that are still running end where they are."""
        if cut_short:
            self.end_rows(np.True_)
        while cut_short and self.inputs.flush and not self.advance().done:
            self._grow()
        state, parents, cache = self.state, self.batch.parents, None
        with self.placement.active():
            if state.cache is not None and (contexts := self._prefilled.contexts):
                contexts = [contexts[parent] for parent in parents]
                rows = real_tokens(state.tokens, state.fed)
                self.target.remember(state.cache.cache, contexts, rows)
            reused, pad_id = self._prefilled.reused[parents], self.inputs.sampler.pad_id
            result = loop.conclude(state.without_caches(), reused, pad_id)
            result = loop.resized(result, self._most_new, 1)
            if self.inputs.flush:
                cache = self.target.returned(
                    state.cache.separated(), self._widths[0], self._longest
                )
        result, cache = self.placement.hand_back((result, cache))
        cache = cache and self.batch.runner.model.export_cache(cache)
        return dataclasses.replace(result, cache=cache)

    def start_empty(self) -> None:
        """Begins with every row ended, and with empty caches."""
        rows, width = self.batch.parents, self._widths[0]
        tokens = np.zeros((len(rows), width), np.int32)
        logits = np.full((len(rows), self.inputs.vocabulary), np.nan, np.float32)
        state, _ = loop.begin(self.inputs.sampler, tokens, np.ones_like(rows), logits, rows)
        self.state = state.holding(self.target.empty(width), self.draft and self.draft.empty(width))

    def refill(
        self,
        rows: Int[np.ndarray, " n"],
        prompts: Prompts,
        sampler: Sampler,
        prefilled: Prefilled,
        draft_cache: Any,
    ) -> loop.Progress:
        """Starts these prefilled prompts in `rows`. The progress is of those rows alone."""
        each = np.arange(len(rows), dtype=np.int32)
        new, progress = loop.begin(sampler, prompts.tokens, prompts.lengths, prefilled.logits, each)
        new = new.holding(prefilled.cache, draft_cache)
        self.state = keeping_layout(self.state)(loop.replace_rows(self.state, rows, new))
        return progress

    def _attach_caches(self) -> None:
        """What the first token need not wait for: a roomier cache, and the draft's prefill."""
        size = self._widths[0], self.batch.copies
        cache = self.target.widened(self._prefilled.cache, *size)
        self._prefilled, draft_cache = self._prefilled._replace(cache=None), None
        if self.draft:
            prompts = self.batch.prompts.for_draft(self.draft.info.vocabulary)
            draft_cache = self.draft.widened(self.draft.prefill(prompts).cache, *size)
        self.state = self.state.holding(cache, draft_cache)

    def _grow(self) -> None:
        del self._widths[0]
        width = self._widths[0]
        capacities = (model.capacity(width) for model in (self.target, self.draft or self.target))
        with self.placement.active():
            self.state = loop.grow(self.state, width, *capacities)
