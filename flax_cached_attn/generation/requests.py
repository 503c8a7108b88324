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
from flax_cached_attn.prefix.store import Context


class Request:
    """What `Engine.add` returns: a handle, which can be a key of a dict.

    Attributes:
        reused: The tokens of its prompt that did not have to be fed.
        drafted: The tokens that a draft has proposed for it.
        accepted: Those of them that it kept.
    """

    def __init__(self, batch: Batch, constraint: Constraint | None) -> None:
        self.reused = self.drafted = self.accepted = 0
        self._batch, self._constraint = batch, constraint
        self._prompt: Int[np.ndarray, " time"] = np.asarray(batch.prompts.tokens[0])
        self._context: Context | None = None
        self._emitted, self._has_ended = 0, False

    @property
    def _remaining(self) -> int:
        return int(self._batch.sampler.rows.max_new_tokens[0]) - self._emitted

    @property
    def _can_share(self) -> bool:
        """Whether the keys of its tokens depend only on those before and on its `row_kwargs`."""
        prompts = self._batch.prompts
        has_prefix = prompts.prefix_lengths is not None and prompts.prefix_lengths[0] > 1
        return not (has_prefix or prompts.kwargs)

    def _has_arguments_of(self, other: "Request") -> bool:
        pairs = zip(*(r._batch.runner.row_kwargs.arrays for r in (self, other)), strict=True)
        return all(ours is theirs or bool((ours == theirs).all()) for ours, theirs in pairs)

    def _report(self, state: LoopState, row: int, update: "Update") -> None:
        """Adds to `update` what is new in a row of a state on the host."""
        new = slice(state.start[row] + self._emitted, state.total[row])
        tokens, k = state.tokens[row, new].tolist(), self._batch.sampler.top_logprobs
        update.tokens += tokens
        update.logprobs += state.logprobs[row, new].tolist()
        if k:
            update.top_tokens += state.top_tokens[row, new, :k].tolist()
            update.top_logprobs += state.top_logprobs[row, new, :k].tolist()
        self._emitted += len(tokens)
        self.drafted, self.accepted = int(state.drafted[row]), int(state.accepted[row])
        finish = int(state.finish[row])
        if self._constraint is not None:
            self._constraint.advance(tokens)
            if finish in (RUNNING, FinishReason.LENGTH) and self._constraint.is_complete:
                finish = FinishReason.STOP
        if finish != RUNNING:
            update.finish_reason, self._has_ended = FinishReason(finish), True


@dataclasses.dataclass
class Update:
    """What one step of an engine did for one request.

    Attributes:
        tokens: Those that are new. An EOS is kept.
        logprobs: Theirs, under the model's raw distribution.
        finish_reason: `None` until the request ends.
        top_tokens: With `top_logprobs=k`, the `k` likeliest for each new token, best first.
        top_logprobs: Theirs.
    """

    request: Request
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)


class Updates(dict[Request, Update]):
    """Those of one step, by request."""

    def __missing__(self, request: Request) -> Update:
        return self.setdefault(request, Update(request))


def joined(trees: list[Any]) -> Any:
    """Trees of one row each, as one of all the rows."""

    def concatenate(*rows: Any) -> Any:
        on_host = all(isinstance(row, np.ndarray) for row in rows)
        return (np if on_host else jax.numpy).concatenate(rows)

    return trees[0] if len(trees) == 1 else jax.tree.map(concatenate, *trees)
