"""Drives one generation from the host: the prefill, then the loop, stage by stage."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from flax_cached_attn._checks import is_traced, to_host
from flax_cached_attn._sharding import Placement, keeping_layout
from flax_cached_attn.generation import loop
from flax_cached_attn.generation.drafts import Draft, PromptLookup, check_pair
from flax_cached_attn.generation.pacing import Pace
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.request import Request
from flax_cached_attn.generation.result import FinishReason, Generation
from flax_cached_attn.generation.sampling import Sampler
from flax_cached_attn.generation.sizes import copies_of_each
from flax_cached_attn.generation.state import Job, State

_UNBOUNDED = np.iinfo(np.int32).max
_OF_REQUEST = (
    "max_new_tokens",
    "method",
    "model_kwargs",
    "row_kwargs",
    "cache",
    "prefix_cache",
    "max_length",
    "check_model",
)


class Run:
    """Takes every argument of `generate`, and checks them all before any work is done."""

    def __init__(
        self,
        *,
        model: nn.Module,
        variables: Mapping[str, Any],
        prompts: Any,
        prompt_lengths: Any,
        attention_mask: Any,
        eos_id: Any,
        return_cache: bool,
        num_samples: int,
        draft: Draft | PromptLookup | None,
        **options: Any,
    ) -> None:
        if not isinstance(draft, Draft | PromptLookup | None):
            raise TypeError(f"`draft` must be a `Draft` or a `PromptLookup`, got {draft!r:.80}.")
        others = [options[name] for name in ("cache", "key", "model_kwargs", "row_kwargs")]
        others.append(draft.variables if isinstance(draft, Draft) else None)
        self._placement = placement = Placement.of(variables, prompts, others)
        self._return_cache = bool(return_cache)
        prompts = Prompts.of(prompts, prompt_lengths, attention_mask)
        self._copies = copies = copies_of_each("num_samples", num_samples, len(prompts.tokens))
        of_request = {name: options.pop(name) for name in _OF_REQUEST}

        with placement.active():
            sampler = Sampler.of(len(prompts.tokens), copies, num_samples=copies, **options)
            self._target = Request(model, variables, prompts, placement, **of_request)
            self._draft = None
            if isinstance(draft, Draft):
                self._draft = Request(
                    draft.model,
                    draft.variables,
                    prompts,
                    placement,
                    max_new_tokens=self._target.sizes.new,
                    method=draft.method,
                    model_kwargs=draft.model_kwargs,
                    row_kwargs=draft.row_kwargs,
                    is_draft=True,
                )
            num_drafts = 0
            if draft is not None:
                # The check is one call, which must fit the model's block size.
                num_drafts = min(
                    int(draft.num_tokens), (self._target.sizes.limit or _UNBOUNDED) - 1
                )
                layout = self._draft.layout if self._draft else None
                check_pair(self._target.layout, layout, num_drafts)
            self._job = Job(
                runner=self._target.runner.forked(copies),
                sampler=placement.adopt(sampler),
                eos_ids=self._target.eos_ids(eos_id),
                max_new_tokens=np.int32(self._target.sizes.new),
                flush=np.bool_(return_cache),
                drafter=self._draft.runner.forked(copies) if self._draft else None,
                num_drafts=num_drafts,
                vocabulary=self._target.layout.vocabulary,
                draft_vocabulary=self._draft.layout.vocabulary if self._draft else 0,
            )
        self.pad_id = sampler.pad_id
        self.stage = 0
        self._widths = self._target.sizes.stage_widths()
        self._state: State
        self._prefilled: Any = None

    @property
    def has_next_stage(self) -> bool:
        return self.stage + 1 < len(self._widths)

    @property
    def needs_loop(self) -> bool:
        return self._target.sizes.new > 1 or self._return_cache

    def start(self) -> loop.Progress:
        """Prefills, and draws the first token."""
        width, prompts = self._widths[0], self._target.prompts
        rows = np.arange(self._target.batch, dtype=np.int32).repeat(self._copies)
        with self._placement.active():
            self._prefilled, logits = self._target.prefill()
            job = dataclasses.replace(self._job, runner=None, drafter=None)  # type: ignore[arg-type]
            tokens = prompts.padded(width)
            self._state, progress = loop.begin(job, tokens, prompts.lengths, logits, rows)
        return progress

    def advance(self, steps: int = _UNBOUNDED) -> loop.Progress:
        """Steps on, to the end of this stage at most."""
        width = self._widths[self.stage]
        room = width - self._target.sizes.held if self.has_next_stage else _UNBOUNDED
        with self._placement.active():
            self._prepare_loop()
            as_before = keeping_layout(self._state)
            state, progress = loop.decode(self._job, self._state, np.int32(steps), np.int32(room))
            self._state = as_before(state)
        return progress

    def run_to_the_end(self) -> None:
        """Steps on until every row has ended, in runs short enough to be interrupted."""
        if is_traced(self._state.total, self._job):
            self.advance()
            while self.has_next_stage:
                self.next_stage()
                self.advance()
            return
        # A step emits at least one token, or feeds the last to a returned cache.
        pace, left = Pace(), self._target.sizes.new - 1 + self._return_cache
        while True:
            progress = self.advance(pace.steps)
            if left <= pace.steps and not self.has_next_stage:
                return  # with no need to wait for the device
            steps = pace.steps
            pace.wait_for(progress.done)
            if to_host(progress.done):
                return
            if self.has_next_stage and to_host(progress.cramped):
                self.next_stage()
                pace = Pace()
            else:
                left -= steps

    def next_stage(self) -> None:
        self.stage += 1
        width = self._widths[self.stage]
        capacities = (r.sizes.capacity(width) for r in (self._target, self._draft or self._target))
        with self._placement.active():
            self._state = loop.grow(self._state, width, *capacities)

    def result(self, cut_short: bool = False) -> Generation:
        if cut_short or (self._return_cache and self._prefilled is not None):
            self._end_running_rows()
        state, target = self._state, self._target
        with self._placement.active():
            if state.cache is not None:
                target.remember(state.cache, state.tokens, state.fed)
            small = state.replace(cache=None, draft_cache=None)
            reused = target.reused.repeat(self._copies)
            result = loop.conclude(small, reused, self.pad_id)
            tokens, logprobs = loop.resized((result.tokens, result.logprobs), target.sizes.new)
            result = dataclasses.replace(result, tokens=tokens, logprobs=logprobs)
            if self._return_cache:
                cache = target.returned(state.cache, self._widths[self.stage])
                result = dataclasses.replace(result, cache=cache)
        return self._placement.hand_back(result)

    def _prepare_loop(self) -> None:
        """What the first token need not wait for: a roomier cache, and the draft's prefill."""
        if self._prefilled is None:
            return
        size = self._widths[0], self._copies
        cache, self._prefilled = self._target.widened(self._prefilled, *size), None
        draft_cache = self._draft and self._draft.widened(self._draft.prefill()[0], *size)
        self._state = self._state.replace(cache=cache, draft_cache=draft_cache)

    def _end_running_rows(self) -> None:
        with self._placement.active():
            finish = jnp.where(self._state.running, int(FinishReason.LENGTH), self._state.finish)
        self._state = self._state.replace(finish=finish)
        while self._return_cache and not self.advance().done:
            self.next_stage()
