"""The rows of an engine: which request is in each, and how one enters and leaves."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn.cache.entry import Ring
from flax_cached_attn.cache.lockstep import Lockstep
from flax_cached_attn.core.checks import to_host
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import prefill, sizes
from flax_cached_attn.decoding.loop import Progress, resized
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.prefill import Paused
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.generation import constraints
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.driver import Driver
from flax_cached_attn.generation.requests import Request, Updates, joined
from flax_cached_attn.model.programs import program
from flax_cached_attn.prefix.index import common_length
from flax_cached_attn.sampling import row_options

# A prefill pauses after this many passes, so that the other rows can decode.
_PASSES_IN_A_RUN = 4


class _Held(NamedTuple):
    """The tokens whose keys are in a row, which stay there after their request has ended."""

    request: Request
    tokens: Int[np.ndarray, " time"]


class Pool:
    """Rows for requests that have the same models and weights, and arguments of the same shapes.

    Making one computes nothing; `open` allocates its caches.

    Attributes:
        group_size: How many requests `admit` can take at once.
    """

    def __init__(self, like: Batch, rows: int, width: int) -> None:
        self.key, self._width, every = key_of(like), width, np.zeros(rows, np.int32)
        sampler = dataclasses.replace(
            like.sampler, rows=jax.tree.map(lambda x: x[every], like.sampler.rows), top_logprobs=0
        )
        batch = dataclasses.replace(
            like,
            runner=like.runner.select(every),
            drafter=like.drafter and like.drafter.select(every),
            prompts=Prompts(np.zeros((rows, 1), np.int32), every + 1),
            sampler=sampler,
        )
        self.driver = Driver(batch, width)
        self.group_size, self._chunk = sizes.group_shape(rows)
        if split := self.driver.target.runner.split:  # Each device gets a row of a group.
            axes = split.fitted(rows, 1).rows
            self.group_size = max(self.group_size, math.prod(split.mesh.shape[a] for a in axes))
        self._requests: list[Request | None] = [None] * rows
        self._held: list[_Held | None] = [None] * rows
        self._tracks_prefixes = False

    @property
    def running(self) -> dict[int, Request]:
        return {row: request for row, request in enumerate(self._requests) if request}

    @property
    def free_rows(self) -> list[int]:
        """Those with least to share come first."""
        free = [row for row, request in enumerate(self._requests) if request is None]
        return sorted(free, key=lambda row: self._held[row] is not None)

    @property
    def _cache(self) -> Any:
        return self.driver.state.cache.cache

    def open(self) -> None:
        self.driver.set_sampler(
            rows=self.driver.placement.adopt(self._with_every_option(self.driver.batch)),
            skips_unused=True,
        )
        self.driver.start_empty()
        # This compiles the copying of a shared prefix, which the first requests may not need.
        none = np.zeros(self.group_size, np.int32)
        prefill.copy_rows(self._cache, none, none, self.driver.target.runner.split)

    def admit(self, group: list[Request], updates: Updates) -> Paused[None]:
        """Prefills these requests, and starts each in a free row."""
        driver, rows = self.driver, self.free_rows[: len(group)]
        for request in group:
            self._make_room_for(request._batch)
        # A short group is filled up with copies, whose rows do not exist.
        padded = group + group[-1:] * (self.group_size - len(group))
        targets = np.array(rows + [len(self._requests)] * (len(padded) - len(group)), np.int32)
        prompts = joined([self._prompts_of(request) for request in padded])
        runner = _with_rows([request._batch.runner for request in padded])
        pace = Pace(seconds=1e9, first=_PASSES_IN_A_RUN, growth=1)
        chunk, shared = min(self._chunk, self._width), self._shared_start(padded)
        prefilled = yield from driver.target.prefill_group(runner, prompts, chunk, pace, shared)
        drafter = draft_cache = None
        if driver.draft is not None:
            drafter = _with_rows([request._batch.drafter for request in padded])
            own = prompts.for_draft(driver.inputs.draft_vocabulary)
            draft_cache = (yield from driver.draft.prefill_group(drafter, own, chunk, pace)).cache

        options = joined([self._with_every_option(request._batch) for request in padded])
        for number, request in enumerate(group):
            if (constraint := request._constraint) is not None:
                first = list(constraint.forced())[:1]
                constraints.write_masks(options.allowed[number, None], constraint, (), first)
        sampler = dataclasses.replace(driver.inputs.sampler, rows=options)
        progress = driver.refill(targets, prompts, sampler, prefilled, draft_cache)
        self._set_arguments(targets, options, runner, drafter)
        for number, (row, request) in enumerate(zip(rows, group, strict=True)):
            self._requests[row], request.reused = request, int(prefilled.reused[number])
            request._context = prefilled.contexts[number] if prefilled.contexts else None
        self._read(progress, dict(enumerate(rows)), updates)

    def decode(self, steps: int, until_a_row_ends: bool, updates: Updates) -> None:
        running = self.running
        if not any(request._constraint for request in running.values()):
            progress = self.driver.advance(steps, len(running) if until_a_row_ends else 1)
            return self._read(progress, {row: row for row in running}, updates)
        for _ in range(steps):
            rules = {row: r._constraint for row, r in running.items() if r._constraint}
            remaining = {row: running[row]._remaining for row in rules}
            progress = constraints.constrained_step(self.driver, rules, remaining)
            self._read(progress, {row: row for row in running}, updates)
            if len(self.running) < len(running):
                break

    def release(self, rows: list[int]) -> None:
        """Frees the rows, and offers what they hold to the prefix cache."""
        chosen = np.isin(np.arange(len(self._requests)), rows)
        self.driver.end_rows(chosen)
        held = [self._held[row] if is_chosen else None for row, is_chosen in enumerate(chosen)]
        contexts = [row and row.request._context for row in held]
        tokens = [row.tokens if row else np.zeros(0, np.int32) for row in held]
        self.driver.target.remember(self._cache, contexts, tokens)
        for row in rows:
            self._requests[row] = None

    def shared_length(self, request: Request) -> tuple[int, int]:
        """The most tokens of a prompt that can be copied from a row, and that row."""
        prompt, found = request._prompt[:-1], []  # The last token is fed for its logits.
        for row, held in enumerate(self._held if request._can_share else ()):
            if held is not None and held.request._can_share:
                size = common_length(prompt, held.tokens)
                if size == len(held.tokens) or self._can_rewind_from(len(held.tokens)):
                    found.append((size, row, held.request))
        for size, row, other in sorted(found, key=lambda match: -match[0]):
            if size and request._has_arguments_of(other):
                return size, row
        return 0, 0

    def _can_rewind_from(self, length: int) -> bool:
        """Whether a row of this length can go back any distance: no ring of it has wrapped."""
        furthest = length + self.driver.inputs.num_drafts
        return all(
            entry.rewind_limit is None or (isinstance(entry, Ring) and furthest <= entry.capacity)
            for entry in self.driver.target.info.entries.values()
        )

    def _shared_start(self, group: list[Request]) -> tuple[Any, Any] | None:
        keep, rows = np.array([self.shared_length(request) for request in group], np.int32).T
        if not keep.any():
            return None
        cache, split = self._cache, self.driver.target.runner.split
        return prefill.copy_rows(cache, rows, keep, split), keep

    def _read(self, progress: Progress, rows: dict[int, int], updates: Updates) -> None:
        """Reports what is new. `rows` maps those of `progress` to the pool's."""
        state, ended = jax.tree.map(to_host, progress.state), []
        for number, row in rows.items():
            request = self._requests[row]
            assert request is not None
            if not request._has_ended:  # as one that was cancelled during its prefill has
                request._report(state, number, updates[request])
            fed = state.fed[number]
            is_valid = (
                state.finish[number] != FinishReason.NON_FINITE and fed <= state.total[number]
            )
            self._held[row] = _Held(request, state.tokens[number, :fed]) if is_valid else None
            if request._has_ended:
                ended.append(row)
        if ended:
            self.release(ended)

    def _prompts_of(self, request: Request) -> Prompts:
        prompts = request._batch.prompts.padded(self._width)
        if self._tracks_prefixes and prompts.prefix_lengths is None:
            return dataclasses.replace(prompts, prefix_lengths=np.zeros(1, np.int32))
        return prompts

    def _with_every_option(self, batch: Batch) -> row_options.RowOptions:
        like, words = self.driver.inputs.sampler.rows, self.driver.inputs.vocabulary
        allowed = constraints.unconstrained(batch.size, vocabulary=words)
        return dataclasses.replace(batch.sampler.rows.completed(like), allowed=allowed)  # type: ignore[arg-type]

    def _make_room_for(self, batch: Batch) -> None:
        """Widens the loop's arrays for a request that needs more. The loop then compiles again."""
        driver, wanted, rows = self.driver, batch.sampler, self.driver.inputs.sampler.rows
        if wanted.rows.is_wider_than(rows):
            widened = jax.tree.map(to_host, rows).completed(wanted.rows)
            driver.set_sampler(rows=driver.placement.adopt(widened))
        if (k := wanted.top_logprobs) > driver.inputs.sampler.top_logprobs:
            driver.set_sampler(top_logprobs=k)
            tokens, logprobs = resized((driver.state.top_tokens, driver.state.top_logprobs), k, 2)
            driver.state = driver.state.replace(top_tokens=tokens, top_logprobs=logprobs)
        if batch.prompts.prefix_lengths is not None and not self._tracks_prefixes:
            self._tracks_prefixes, none = True, np.zeros(len(self._requests), np.int32)
            cache = prefill.with_prefixes(driver.state.cache.separated(), none)
            driver.state = driver.state.replace(cache=Lockstep.of_agreeing(cache))

    def _set_arguments(self, rows: Any, options: Any, runner: Runner, drafter: Any) -> None:
        driver, inputs = self.driver, self.driver.inputs
        old = inputs.sampler.rows, inputs.runner.row_kwargs, drafter and inputs.drafter.row_kwargs  # type: ignore[union-attr]
        new = driver.placement.adopt((options, runner.row_kwargs, drafter and drafter.row_kwargs))
        options, kwargs, of_draft = keeping_layout(old)(_set_rows(old, rows, new))
        driver.inputs = dataclasses.replace(
            inputs,
            runner=inputs.runner.replace(row_kwargs=kwargs),
            drafter=inputs.drafter and inputs.drafter.replace(row_kwargs=of_draft),
        )
        driver.set_sampler(rows=options)


def key_of(batch: Batch) -> Hashable:
    """Requests with equal keys can share a pool, which keeps the weights that it names alive."""
    runners = [runner for runner in (batch.runner, batch.drafter) if runner]
    leaves, structure = jax.tree.flatten((runners, batch.sampler.processors))
    shared = [(runner.model, runner.kwargs) for runner in runners], batch.sampler.processors
    types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
    return structure, types, tuple(map(id, jax.tree.leaves(shared)))


def _with_rows(runners: list[Any]) -> Runner:
    names = "row_kwargs", "prompt_kwargs"
    return runners[0].replace(**{n: joined([getattr(r, n) for r in runners]) for n in names})


@program()
def _set_rows(tree: Any, rows: Int[Array, " n"], new: Any) -> Any:
    return jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), tree, new)
