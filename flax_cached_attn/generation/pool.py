"""The rows of an engine: which job is in each, and what a new one can copy from them."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from flax_cached_attn.cache.entry import Ring
from flax_cached_attn.decoding import caches, sizes
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.generation import constraints
from flax_cached_attn.generation.batch import Batch, concatenated
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.prefiller import Paused, Start
from flax_cached_attn.generation.requests import Job, Updates
from flax_cached_attn.generation.rows import Rows
from flax_cached_attn.prefix.index import common_length
from flax_cached_attn.sampling.sampler import Sampler

# A prefill pauses after this many passes, so that the other rows can decode.
_PASSES_IN_A_RUN = 4


class Pool:
    """Rows for jobs that have the same models and weights, and arguments of the same shapes.

    It holds weights only while a job runs, and caches from its first job on.

    Attributes:
        running: By row.
        group_size: How many jobs `admit` can take at once.
    """

    def __init__(self, like: Batch, size: int, width: int) -> None:
        self.key, self.rows = key_of(like), Rows(like, size, width)
        self.group_size, self._chunk = sizes.group_shape(size)
        if split := self.rows.target.split:  # Each device gets a row of a group.
            axes = split.fitted(size, 1).rows
            self.group_size = max(self.group_size, math.prod(split.mesh.shape[a] for a in axes))
        self.running: dict[int, Job] = {}
        # By row, the `row_kwargs` under which its keys were made, if other jobs may copy them.
        self._shareable: dict[int, list[Any]] = {}

    @property
    def free_rows(self) -> list[int]:
        """Those with least to share come first."""
        free = [row for row in range(self.rows.size) if row not in self.running]
        return sorted(free, key=lambda row: row in self._shareable)

    def admit(self, group: list[Job]) -> Paused[None]:
        """Prefills these jobs, and starts each in a free row."""
        rows, width = self.rows, self.rows.widths[0]
        # A short group is filled up with copies, whose rows do not exist.
        padded = group + group[-1:] * (self.group_size - len(group))
        targets = self.free_rows[: len(group)] + [rows.size] * (len(padded) - len(group))
        batch = Batch.joined([job.batch for job in padded], width, self._sampler_for(padded))
        sizer = SliceSizer(seconds=1e9, first=_PASSES_IN_A_RUN, growth=1)
        pacing: dict[str, Any] = {"chunk": min(self._chunk, width), "sizer": sizer}
        yield from rows.admit(batch, np.array(targets, np.int32), self._shared(padded), **pacing)
        for row, job in zip(targets, group, strict=False):
            self.running[row], job.request.reused = job, int(rows.reused[row])
            self._shareable.pop(row, None)
            if self._can_share(job):
                self._shareable[row] = job.batch.runner.row_kwargs.arrays

    def decode(self, steps: int, until_a_row_ends: bool, updates: Updates) -> None:
        running = dict(self.running)
        if not (rules := {row: job.constraint for row, job in running.items() if job.constraint}):
            self.rows.advance(steps, len(running) if until_a_row_ends else 1)
            return self.report(updates)
        for _ in range(steps):
            remaining = {row: running[row].remaining for row in rules}
            constraints.constrained_step(self.rows, rules, remaining)
            self.report(updates)
            if len(self.running) < len(running):
                break

    def release_ended(self) -> None:
        """Frees the rows whose jobs have ended."""
        if ended := [row for row, job in self.running.items() if job.has_ended]:
            self.running = {row: job for row, job in self.running.items() if row not in ended}
            self.rows.release(np.isin(np.arange(self.rows.size), ended))
        if not self.running:
            self.rows.inputs = None

    def clear(self) -> None:
        """Forgets every row, and frees the caches."""
        self.rows.inputs = self.rows.caches = self.rows.state = None
        self.running, self._shareable = {}, {}

    def shared_length(self, job: Job) -> tuple[int, int]:
        """The most tokens of a prompt that can be copied from a row, and that row."""
        prompt, found = job.prompt[:-1], []  # The last token is fed for its logits.
        for row in self._shareable if self._can_share(job) else ():
            held = self.rows.held_tokens(row)
            size = common_length(prompt, held)
            if size and (size == len(held) or self._can_rewind_from(len(held))):
                found.append((size, row))
        for size, row in sorted(found, key=lambda match: -match[0]):
            pairs = zip(job.batch.runner.row_kwargs.arrays, self._shareable[row], strict=True)
            if all(ours is theirs or bool((ours == theirs).all()) for ours, theirs in pairs):
                return size, row
        return 0, 0

    def _can_share(self, job: Job) -> bool:
        """Whether the keys of its tokens depend only on those before and on its `row_kwargs`."""
        prompts = job.batch.prompts
        return not (prompts.unbroken > 1 or prompts.kwargs or self.rows.target.info.sees_ahead)

    def _can_rewind_from(self, length: int) -> bool:
        """Whether a row of this length can go back any distance: no ring of it has wrapped."""
        furthest = length + self.rows.num_drafts
        return all(
            entry.rewind_limit is None or (isinstance(entry, Ring) and furthest <= entry.capacity)
            for entry in self.rows.target.info.entries.values()
        )

    def _shared(self, group: list[Job]) -> Start | None:
        keep, sources = np.array([self.shared_length(job) for job in group], np.int32).T
        if not keep.any():
            return None
        model, cache = self.rows.target, self.rows.caches[0]
        capacity = model.capacity(self.rows.widths[0])
        return caches.copy_rows(cache, sources, keep, capacity, model.split), keep

    def _sampler_for(self, group: list[Job]) -> Sampler:
        """With every option, in shapes that the rows which are running fit too."""
        rows, samplers = self.rows, [job.batch.sampler for job in group]
        like = [sampler.rows for sampler in samplers]
        like += [rows.inputs.sampler.rows] if rows.inputs else []
        allowed = constraints.unconstrained(len(group), vocabulary=rows.target.info.vocabulary)
        for mask, job in zip(allowed, group, strict=True):
            if job.constraint is not None:
                constraints.write_masks(mask[None], job.constraint, (), job.constraint.forced()[:1])
        options = concatenated([sampler.rows.padded(*like) for sampler in samplers])
        most = rows.state.most_likely if rows.state else 0
        return samplers[0].replace(
            rows=dataclasses.replace(options, allowed=allowed),
            top_logprobs=max(most, *(sampler.top_logprobs for sampler in samplers)),
            skips_unused=True,
        )

    def report(self, updates: Updates) -> None:
        """Tells what is new in each row, and frees those that have ended."""
        seen = self.rows.read()
        for row, job in self.running.items():
            try:
                if self.rows.target.checks_answers:
                    self.rows.check_answers(job.batch, jax.tree.map(lambda x: x[row, None], seen))  # noqa: B023
            except ModelContractError as error:
                job.fail(error, updates)
            if not job.has_ended:  # as one that was cancelled during its prefill has
                job.report(seen, row, updates)
        self.release_ended()


def key_of(batch: Batch) -> Hashable:
    """Jobs with equal keys can share a pool."""
    leaves, structure = jax.tree.flatten((batch.runner, batch.drafter, batch.sampler.processors))
    return structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]), batch.versions
