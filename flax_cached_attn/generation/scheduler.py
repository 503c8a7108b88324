"""Decides, at each step of an engine, which requests enter and how long the others decode."""

import collections
from typing import Any

import jax

from flax_cached_attn.core import interrupts
from flax_cached_attn.core.checks import count
from flax_cached_attn.decoding import sizes
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.checked_model import check_length
from flax_cached_attn.generation.constraints import Constraint
from flax_cached_attn.generation.pool import Pool, key_of
from flax_cached_attn.generation.prefiller import Paused
from flax_cached_attn.generation.requests import Job, Request, Update, Updates
from flax_cached_attn.prefix.index import common_length
from flax_cached_attn.sampling.row_options import MAX_NEW_TOKENS

# No clock decides these, since every process of a mesh must make the same calls.
_STEPS_ON_CPU = 8
_STEPS_ON_ACCELERATOR = 32
_STEPS_WHILE_PREFILLING = 2
# A request waits for another's prefill if it can then copy this many more tokens.
_WORTH_WAITING_FOR = 64
_DELETED = (
    "The request's weights were deleted before it had ended, as happens when a training step "
    "donates them. Step the engine until it is idle before such an update, or add it again."
)


class Scheduler:
    """Serves requests in the order in which they came."""

    def __init__(self, max_rows: int, max_length: int) -> None:
        self._max_rows = count("max_rows", max_rows, maximum=sizes.MAX_FORKED_ROWS)
        self._max_length = count("max_length", max_length, maximum=MAX_NEW_TOKENS)
        self._waiting = collections.OrderedDict[Request, tuple[Job, Pool]]()
        # The pool that has caches, and that of the last request, which may have newer weights.
        self._pool: Pool | None = None
        self._newest: Pool | None = None
        self._entering: list[Job] = []
        self._prefill: Paused[None] | None = None
        self._updates = Updates()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._active or self._updates)

    def add(self, batch: Batch, constraint: Constraint | None = None) -> Request:
        """Queues a batch of one row, or raises if it cannot be served."""
        new, what = int(batch.limits[0]), "cache slots (its `max_length`)"
        check_length(batch.prompts.longest, new, self._max_length, what, "the engine")
        pool, job = self._newest, Job(batch, constraint)
        with batch.placement.active():
            if pool is None or pool.key != key_of(batch):
                like = batch.replace(options=batch.options.replace(max_length=self._max_length))
                pool = Pool(like, self._max_rows, self._max_length)
            pool.rows.check(batch)
        self._waiting[job.request], self._newest = (job, pool), pool
        return job.request

    def cancel(self, request: Request) -> None:
        with interrupts.deferred():
            self._updates.pop(request, None)
            self._waiting.pop(request, None)
            for job in self._active:
                job.has_ended |= job.request is request
            self._drop_ended()

    def step(self, steps: int | None = None) -> list[Update]:
        """Admits what it can in a short while, then decodes for up to `steps` steps.

        Ctrl-C takes effect at its end, and the next step then gives the updates.
        """
        steps = steps or (_STEPS_ON_ACCELERATOR if sizes.on_accelerator() else _STEPS_ON_CPU)
        with interrupts.deferred():
            if self._active and _has_deleted_arrays(self._active[0].batch):
                self._fail(self._active, RuntimeError(_DELETED))
            if not self._active and (first := self._next()) and first[1] is not self._pool:
                if self._pool is not None:
                    self._pool.clear()  # so that the caches of two are not held at once
                self._pool = first[1]
            if self._pool is not None:
                with self._pool.rows.placement.active():
                    self._work(self._pool, steps)
            updates, none = list(self._updates.values()), Updates()
        self._updates = none
        return updates

    @property
    def _active(self) -> list[Job]:
        return [*self._entering, *(self._pool.running.values() if self._pool else ())]

    def _work(self, pool: Pool, steps: int) -> None:
        # Rows that are decoding should not wait long; if none is, all are filled.
        for _ in range(max(self._max_rows // 4, 2) if pool.running else self._max_rows):
            if not self._admit(pool):
                break
        if self._prefill or (pool.free_rows and self._is_next(pool)):
            steps = min(steps, _STEPS_WHILE_PREFILLING)
        try:
            if pool.running:
                pool.decode(steps, self._is_next(pool), self._updates)
        except BaseException as error:
            self._fail(self._active, error, is_damaged=True)
            raise

    def _admit(self, pool: Pool) -> bool:
        """Makes one run of a prefill. Returns whether its jobs have entered."""
        if self._prefill is None:
            self._entering = self._next_group(pool)
            if not self._entering:
                return False
            self._prefill = pool.admit(self._entering)
        try:
            next(self._prefill)
        except StopIteration:
            self._prefill, self._entering = None, []
            pool.report(self._updates)
            return True
        except BaseException as error:
            is_damaged = any(x.is_deleted() for x in jax.tree.leaves(pool.rows.caches))
            self._fail(self._active if is_damaged else self._entering, error, is_damaged)
            raise
        return False

    def _fail(self, jobs: list[Job], error: Any, is_damaged: bool = False) -> None:
        """Ends these jobs by name. With `is_damaged`, the rows cannot be trusted any more."""
        # A traceback would keep the weights alive.
        cause = RuntimeError(f"The engine's step was ended by {error!r:.300}.")
        for job in jobs:
            job.fail(cause if error.__traceback__ else error, self._updates)
        if is_damaged and self._pool is not None:
            self._pool.clear()
        self._drop_ended()

    def _drop_ended(self) -> None:
        if all(job.has_ended for job in self._entering):
            self._prefill, self._entering = None, []
        if self._pool is not None:
            self._pool.release_ended()

    def _next(self) -> tuple[Job, Pool] | None:
        """The first job that waits, and can still be served."""
        while first := next(iter(self._waiting.values()), None):
            if not _has_deleted_arrays(first[0].batch):
                break
            self._waiting.popitem(last=False)
            first[0].fail(RuntimeError(_DELETED), self._updates)
        return first

    def _is_next(self, pool: Pool) -> bool:
        """Whether a job waits for a row of this pool."""
        return (first := self._next()) is not None and first[1] is pool

    def _next_group(self, pool: Pool) -> list[Job]:
        group: list[Job] = []
        while len(group) < min(pool.group_size, len(pool.free_rows)) and self._is_next(pool):
            job, _ = next(iter(self._waiting.values()))
            shared = max((common_length(job.prompt, other.prompt) for other in group), default=0)
            if shared and shared >= pool.shared_length(job)[0] + _WORTH_WAITING_FOR:
                break
            group.append(job)
            del self._waiting[job.request]
        return group


def _has_deleted_arrays(batch: Batch) -> bool:
    runners = filter(None, (batch.runner, batch.drafter))
    return any(x.is_deleted() for r in runners for x in (*r.model.weights.arrays, *r.kwargs.arrays))
