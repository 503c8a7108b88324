"""Checks that a model's layers agree on each row's tokens, when the user calls it directly.

Each layer counts for itself. So each compares its call, and what its rows hold, with those of the
first layer that was given tokens of the same shape. When that layer is called again, as in a loop
within the model, it starts another round.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import OUT_OF_STEP, Entry, flagged
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.protocol import LayerCall

Shape = tuple[int, ...]
# By the field of a `LayerCall`: what it means if it is set, and the remedy if layers differ in it.
_DIFFERENCES = {
    "is_cached": (
        "uses its cache",
        "Set `decode=True` on every layer. Call one that works on other tokens with mode='full'.",
    ),
    "has_lengths": (
        "is given `lengths`",
        "Give them to every layer, or to none and use `with_lengths`.",
    ),
    "has_segments": (
        "is given `segment_ids`",
        "Give them to every layer. `Recurrent.parallel` and a layer with `static_kv` take none, so "
        "with those, `reset` the rows between calls.",
    ),
}


class _Leader(NamedTuple):
    """The first layer of a round, with its counters before its call.

    Attributes:
        earlier: The layers that had been called before it, and so may be a call ahead.
    """

    layer: Hashable
    call: LayerCall
    index_before: Int[Any, "*batch"]
    fault: Int[Any, "*batch"]
    earlier: frozenset[Hashable]


@dataclasses.dataclass
class Record:
    """What the layers have done so far in one call of a model, or of a transformed part of it."""

    first_calls: dict[Shape, tuple[Hashable, LayerCall]] = dataclasses.field(default_factory=dict)
    leaders: dict[Shape, _Leader] = dataclasses.field(default_factory=dict)
    layers: set[Hashable] = dataclasses.field(default_factory=set)


class Surroundings(NamedTuple):
    """The records that a layer can see.

    Attributes:
        layer: The key that stands for the layer in a record.
        whole: The whole model's record, whose arrays may belong to another trace.
        readable: The records whose arrays the layer may read, from the innermost outward.
    """

    layer: Hashable
    whole: Record
    readable: Sequence[Record]


def check_arguments(around: Surroundings, call: LayerCall) -> None:
    """Raises if another layer was told something about these tokens that this layer is not."""
    layer, first = around.whole.first_calls.setdefault(call.shape, (around.layer, call))
    if layer == around.layer:
        around.whole.first_calls[call.shape] = layer, call
        return
    check_alike(first, call)


def check_alike(first: LayerCall, second: LayerCall) -> None:
    for field, (difference, remedy) in _DIFFERENCES.items():
        values = getattr(first, field), getattr(second, field)
        if {*values} == {True, False} and (first.is_cached or second.is_cached):
            one, other = (first, second) if values[0] else (second, first)
            raise ModelContractError(
                f"{_named(one)} {difference}, unlike {_named(other)}, so they would disagree on "
                f"how many tokens a row holds. {remedy}"
            )


def checked(around: Surroundings, call: LayerCall, entry: Entry | None) -> Any:
    """The entry, with a fault in each row whose length is another in the round's first layer."""
    empty = np.int32(0)
    index, fault = (empty, empty) if entry is None else (entry.index, entry.fault)
    leader = next((x.leaders[call.shape] for x in around.readable if call.shape in x.leaders), None)
    if leader is None or leader.layer == around.layer:
        earlier = frozenset(around.whole.layers)
        around.readable[0].leaders[call.shape] = _Leader(around.layer, call, index, fault, earlier)
    elif entry is not None and around.layer not in leader.earlier:
        entry = _compared(leader, call, entry)
    around.whole.layers.add(around.layer)
    return entry


def _compared(leader: _Leader, call: LayerCall, entry: Entry) -> Entry:
    arrays = leader.index_before, leader.fault, entry.index, entry.fault
    if is_traced(arrays):
        differs = (leader.index_before != entry.index) & (leader.fault == 0)
        return entry.replace(fault=flagged(entry.fault, jnp.where(differs, OUT_OF_STEP, 0)))
    theirs, their_fault, ours, our_fault = map(to_host, arrays)
    if ((theirs != ours) & (their_fault == 0) & (our_fault == 0)).any():
        raise CacheError(
            f"Layers disagree on the lengths: {_named(leader.call)} holds {theirs.tolist()}, and "
            f"{_named(call)} holds {ours.tolist()}. Each layer must be called once per pass, with "
            "the same `lengths`; `with_lengths` sets them for all."
        )
    return entry


def _named(call: LayerCall) -> str:
    return f"{call.name}{counters.place(call.path)}"
