"""Finds the values that a model treats apart, which a run on made-up data would probably miss."""

from typing import Any

import numpy as np

from flax_cached_attn.proof.flow import Flow, is_float
from flax_cached_attn.proof.operations import Operation

# A vocabulary of this size or less cannot be told from a router's experts.
_FEW_CHOICES = 8
# A table with more different values than this does not mark special ids.
_FEW_VALUES = 8
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])


def small_integers(op: Operation) -> list[int]:
    """The elements of the operands that are a few integers written in the model's code."""
    pairs = zip(op.flows, op.operands, strict=True)
    small = [flow for flow, aval in pairs if aval.size <= 8 and aval.dtype.kind in "iu"]
    return [number for array in _constants(small) for number in np.ravel(array).tolist()]


def marked_in_table(op: Operation) -> list[int]:
    """For a lookup in a constant table of a few values: an index of each uncommon value."""
    if op.operands[0].ndim != 1 or not (tables := _constants(op.flows[:1])):
        return []
    _, firsts, counts = np.unique(tables[0], return_index=True, return_counts=True)
    return np.delete(firsts, counts.argmax()).tolist() if len(counts) <= _FEW_VALUES else []


def has_rare_outcomes(op: Operation, name: str, vocabulary: int) -> bool:
    """Whether a choice has an outcome that trained weights may reach and made-up weights do not.

    Trained weights may pass a threshold, predict a given id, or make two predictions agree. In
    contrast, any weights spread tokens over a router's experts, and make `gates > 0` go both ways.
    """
    tokens = op.tracker.own.size
    if name in ("argmax", "argmin", "top_k", "sort"):
        return _FEW_CHOICES < vocabulary == op.operands[0].size // tokens
    if name not in COMPARISONS:
        return False
    has_features, is_of_floats = op.results[0].size > tokens, is_float(op.operands[0])
    if name in ("eq", "ne"):  # `x != x` finds NaN, and `gates == gates.max()` chooses an expert.
        first, second = op.flows
        is_pair = first is not second and first.is_activation and second.is_activation
        return is_pair and not (has_features and is_of_floats)
    if not is_of_floats or (has_features and not all(map(np.any, _constants(op.flows)))):
        return False
    return any(flow.is_activation and not flow.is_choice for flow in op.flows)


def _constants(flows: list[Flow]) -> list[Any]:
    """The arrays of those flows that the model's code fixes, whatever the call."""
    return [x.value.compute(None) for x in flows if x.value and not x.value.reads]  # type: ignore[arg-type]
