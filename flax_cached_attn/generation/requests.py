"""One prompt on its way through an engine, and what the engine reports of it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.decoding.state import RUNNING, LoopState
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.constraints import Constraint


@dataclasses.dataclass(eq=False)
class Request:
    """What `Engine.add` returns: a handle, which can be a key of a dict.

    Attributes:
        reused: The tokens of its prompt that did not have to be fed.
        drafted: The tokens that a draft has proposed for it.
        accepted: Those of them that it kept.
    """

    reused: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclasses.dataclass
class Update:
    """What one step of an engine did for one request.

    Attributes:
        tokens: Those that are new. An EOS is kept.
        logprobs: Theirs, as `logprobs_mode` says.
        finish_reason: `None` until the request ends.
        top_tokens: With `top_logprobs=k`, the `k` likeliest for each new token, best first.
        top_logprobs: Theirs.
        aux: With `has_aux`, NumPy arrays with a value for each new token.
        error: Why it ended with `FinishReason.ERROR`.
    """

    request: Request
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    aux: Any = None
    error: Exception | None = None


class Updates(dict[Request, Update]):
    """Those of one step, by request."""

    def __missing__(self, request: Request) -> Update:
        return self.setdefault(request, Update(request))


@dataclasses.dataclass(eq=False)
class Job:
    """All that an engine needs of a request, which it holds only until that has ended.

    Attributes:
        batch: Of one row.
        emitted: The tokens that have been reported.
    """

    batch: Batch
    constraint: Constraint | None
    request: Request = dataclasses.field(default_factory=Request)
    emitted: int = 0
    has_ended: bool = False

    @property
    def prompt(self) -> Int[np.ndarray, " time"]:
        return self.batch.prompts.rows()[0]

    @property
    def remaining(self) -> int:
        return int(self.batch.limits[0]) - self.emitted

    def report(self, seen: LoopState, row: int, updates: Updates) -> None:
        """Reports what is new in a row of a state on the host."""
        new, k = (
            slice(seen.start[row] + self.emitted, seen.total[row]),
            self.batch.sampler.top_logprobs,
        )
        tokens, finish = seen.tokens[row, new].tolist(), int(seen.finish[row])
        if not tokens and finish == RUNNING:
            return
        update = updates[self.request]
        update.tokens += tokens
        update.logprobs += seen.logprobs[row, new].tolist()
        if k and seen.top_tokens is not None and seen.top_logprobs is not None:
            update.top_tokens += seen.top_tokens[row, new, :k].tolist()
            update.top_logprobs += seen.top_logprobs[row, new, :k].tolist()
        parts = [
            x for x in (update.aux, jax.tree.map(lambda x: x[row, new], seen.aux)) if x is not None
        ]
        update.aux = jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else None
        self.emitted += len(tokens)
        self.request.drafted, self.request.accepted = (
            int(seen.drafted[row]),
            int(seen.accepted[row]),
        )
        if self.constraint is not None:
            self.constraint.advance(tokens)
            if finish in (RUNNING, FinishReason.LENGTH) and self.constraint.is_complete:
                finish = FinishReason.STOP
        if finish != RUNNING:
            update.finish_reason, self.has_ended = FinishReason(finish), True

    def fail(self, error: Exception, updates: Updates) -> None:
        if not self.has_ended:
            update, self.has_ended = updates[self.request], True
            update.finish_reason, update.error = FinishReason.ERROR, error
