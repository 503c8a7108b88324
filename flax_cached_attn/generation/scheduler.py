"""Decides, at each step of an engine, which requests enter and how long the others decode."""

import collections
import dataclasses

import jax

from flax_cached_attn.core.checks import count, is_traced
from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.prefill import Paused
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.constraints import Constraint
from flax_cached_attn.generation.pool import Pool, key_of
from flax_cached_attn.generation.prefiller import check_length
from flax_cached_attn.generation.requests import Request, Update, Updates
from flax_cached_attn.prefix.index import common_length
from flax_cached_attn.sampling.row_options import MAX_NEW_TOKENS

# No clock decides these, since every process of a mesh must make the same calls.
_STEPS_ON_CPU = 8
_STEPS_ON_ACCELERATOR = 32
_STEPS_WHILE_PREFILLING = 2
# A request waits for another's prefill if it can then copy this many more tokens.
_WORTH_WAITING_FOR = 64


class Scheduler:
    """Serves requests in the order in which they came."""

    def __init__(self, max_rows: int, max_length: int) -> None:
        self._max_rows = count("max_rows", max_rows, maximum=sizes.MAX_FORKED_ROWS)
        self._max_length = count("max_length", max_length, maximum=MAX_NEW_TOKENS)
        self._waiting: collections.OrderedDict[Request, Pool] = collections.OrderedDict()
        # The pool that is open, and that of the last request, which may have newer weights.
        self._pool: Pool | None = None
        self._newest: Pool | None = None
        self._entering: list[Request] = []
        self._prefill: Paused[None] | None = None
        self._updates = Updates()

    @property
    def busy(self) -> bool:
        running = self._pool is not None and self._pool.running
        return bool(self._waiting or self._prefill or running or self._updates)

    def add(self, batch: Batch, constraint: Constraint | None = None) -> Request:
        """Queues a batch of one prompt, or raises if it cannot be served."""
        if is_traced(batch.runner, batch.prompts, batch.sampler, jax.device_put(0)):
            raise TypeError("Rows are refilled from the host, so not under `jit`; use `generate`.")
        new, what = int(batch.sampler.rows.max_new_tokens[0]), "cache slots (its `max_length`)"
        check_length(batch.prompts.longest, new, self._max_length, what, "the engine")
        pool = self._newest
        with batch.placement.active():
            if pool is None or pool.key != key_of(batch):
                options = {**batch.options, "max_length": self._max_length}
                like = dataclasses.replace(batch, options=options)
                pool = Pool(like, self._max_rows, self._max_length)
            pool.driver.check(batch.prompts, batch.sampler)
            request = Request(batch.with_own_arrays(), constraint)
        self._waiting[request] = self._newest = pool
        return request

    def cancel(self, request: Request) -> None:
        self._updates.pop(request, None)
        if self._waiting.pop(request, None) or request in self._entering:
            request._has_ended = True
            if self._prefill and all(other._has_ended for other in self._entering):
                self._prefill, self._entering = None, []
        elif (pool := self._pool) is not None:
            for row in [row for row, other in pool.running.items() if other is request]:
                request._has_ended = True
                with pool.driver.placement.active():
                    pool.release([row])

    def step(self, steps: int | None = None) -> list[Update]:
        """Admits what it can in a short while, then decodes for up to `steps` steps."""
        steps = steps or (_STEPS_ON_ACCELERATOR if sizes.on_accelerator() else _STEPS_ON_CPU)
        idle = self._prefill is None and not (self._pool and self._pool.running)
        if idle and self._waiting and (first := next(iter(self._waiting.values()))) != self._pool:
            self._pool = None  # so that the two are not held at once
            with first.driver.placement.active():
                first.open()
            self._pool = first
        if (pool := self._pool) is not None:
            with pool.driver.placement.active():
                # Rows that are decoding should not wait long; if none is, all are filled.
                for _ in range(max(self._max_rows // 4, 2) if pool.running else self._max_rows):
                    if not self._admit(pool):
                        break
                if self._prefill or (pool.free_rows and self._is_next(pool)):
                    steps = min(steps, _STEPS_WHILE_PREFILLING)
                if pool.running:
                    pool.decode(steps, self._is_next(pool), self._updates)
        updates = list(self._updates.values())
        self._updates.clear()
        return updates

    def _is_next(self, pool: Pool) -> bool:
        """Whether a request waits for a row of this pool."""
        return next(iter(self._waiting.values()), None) is pool

    def _admit(self, pool: Pool) -> bool:
        """Makes one run of a prefill. Returns whether its requests have entered."""
        if self._prefill is None:
            self._entering = self._next_group(pool)
            if not self._entering:
                return False
            self._prefill = pool.admit(self._entering, self._updates)
        try:
            next(self._prefill)
        except StopIteration:
            self._prefill, self._entering = None, []
            return True
        except BaseException as error:
            group, self._prefill, self._entering = self._entering, None, []
            if not isinstance(error, Exception):  # After Ctrl-C, they wait again.
                for request in reversed(group):
                    if not request._has_ended and request not in pool.running.values():
                        self._waiting[request] = pool
                        self._waiting.move_to_end(request, last=False)
            raise
        return False

    def _next_group(self, pool: Pool) -> list[Request]:
        group: list[Request] = []
        while len(group) < min(pool.group_size, len(pool.free_rows)) and self._is_next(pool):
            request = next(iter(self._waiting))
            shared = max((common_length(request._prompt, r._prompt) for r in group), default=0)
            if shared and shared >= pool.shared_length(request)[0] + _WORTH_WAITING_FOR:
                break
            group.append(request)
            del self._waiting[request]
        return group
