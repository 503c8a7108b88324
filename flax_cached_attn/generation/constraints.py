"""Decodes under constraints, such as grammars, which live on the host and are asked at each step.

Tokens that a constraint forces are fed in one pass, as drafts for which nothing else is allowed.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from flax_cached_attn.core.checks import to_host
from flax_cached_attn.decoding import loop
from flax_cached_attn.decoding.proposals import Proposal
from flax_cached_attn.generation.rows import Rows
from flax_cached_attn.sampling.row_options import ALL_ALLOWED

# A pass of one more token than this costs a CPU little more than a step.
_MOST_FORCED = 7


class Constraint(Protocol):
    """What one request may generate. Only `advance` changes it."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an EOS can follow."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, if any."""

    def masks(self, proposed: Sequence[int]) -> UInt32[np.ndarray, "valid+1 words"]:
        """What is allowed before each proposed token and after the last, as far as they are valid.

        Token `t` is bit `t % 32` of word `t // 32`.
        """

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes in the tokens that were emitted."""


def unconstrained(*shape: int, vocabulary: int) -> UInt32[np.ndarray, "*shape words"]:
    return np.full((*shape, -(-vocabulary // 32)), ALL_ALLOWED)


def write_masks(
    masks: UInt32[np.ndarray, "positions words"],
    constraint: Constraint,
    proposed: Sequence[int],
    forced: Sequence[int],
) -> None:
    """Fills in what a row allows at each position. `forced` is the start of `proposed`."""
    found = constraint.masks(proposed)[: len(masks), : masks.shape[1]]
    masks[: len(found)] = 0
    masks[: len(found), : found.shape[1]] = found
    for mask, token in zip(masks, forced, strict=False):
        mask &= np.where(np.arange(len(mask)) == token // 32, 1 << token % 32, 0).astype(np.uint32)


def constrained_step(
    rows: Rows, constraints: Mapping[int, Constraint], remaining: Mapping[int, int]
) -> None:
    """One step of every row.

    Args:
        rows: Their sampler has `allowed`.
        constraints: By row.
        remaining: By row, how many more tokens it may emit.
    """
    inputs, vocabulary = rows.inputs, rows.target.info.vocabulary
    most = inputs.num_drafts or min(_MOST_FORCED, rows.target.capacity(_MOST_FORCED + 1) - 1)
    tokens, counts = np.zeros((rows.size, most), np.int32), np.zeros(rows.size, np.int32)
    forced = {}
    for row, constraint in constraints.items():
        forced[row] = list(constraint.forced())[: min(most, remaining[row] - 1)]
        tokens[row, : len(forced[row])], counts[row] = forced[row], len(forced[row])
    proposal = Proposal(tokens, counts)  # type: ignore[arg-type]

    if inputs.drafter is not None or not (inputs.num_drafts or counts.any()):
        allowed = unconstrained(rows.size, 1, vocabulary=vocabulary)
        for row, constraint in constraints.items():
            write_masks(allowed[row], constraint, (), ())
        options = dataclasses.replace(inputs.sampler.rows, allowed=allowed[:, 0])
        rows.inputs = inputs.replace(sampler=inputs.sampler.replace(rows=options))
        if inputs.drafter is None:
            return rows.advance(1)
    if inputs.num_drafts:
        proposal = rows.run(loop.propose, proposal)
        tokens, counts = to_host(proposal.tokens), to_host(proposal.counts)
    allowed = unconstrained(rows.size, most + 1, vocabulary=vocabulary)
    for row, constraint in constraints.items():
        write_masks(allowed[row], constraint, tokens[row, : counts[row]].tolist(), forced[row])
    rows.run(loop.verify, proposal, allowed)
