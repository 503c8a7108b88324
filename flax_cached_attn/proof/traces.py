"""A trace of a model, and what the proof must know of the model in order to make one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from flax_cached_attn.cache.allocation import resized_types
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.model.protocol import AttentionLog, PassFlags

# Up to this `max_length`, generation gives a layer no other capacity, so a model may rely on it.
_ONE_CAPACITY = 256


class Inputs(NamedTuple):
    """What a call of a model is given. Each is a pytree of arrays, or of their types.

    Attributes:
        shared: The model, and the arguments that all rows share.
        rows: `[batch, ...]`.
        tokens: `[batch, time]` ids, or features with further axes.
        extras: Other arguments of `[batch, time, ...]`.
        positions: `[batch, time]`, for a model that asks for them.
        cache: As the model has it.
        logits_at: `[batch]`, if the model is asked for those tokens' logits alone.
    """

    shared: Any
    rows: Any
    tokens: Any
    extras: Any
    positions: Any = None
    cache: Any = None
    logits_at: Any = None


class Trace(NamedTuple):
    """A call whose layers have marked their results.

    Attributes:
        inputs: The types of the jaxpr's arguments.
        results: The types of its results: the model's `[batch, time, ...]` outputs, and its cache.
    """

    jaxpr: ClosedJaxpr
    inputs: Inputs
    results: tuple[Any, Cache]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs.positions.shape

    @property
    def outputs(self) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(self.results[0])

    @property
    def vocabulary(self) -> int:
        """The width of the first output, which is the logits if there are any."""
        return (2, *self.outputs[0].shape[2:])[-1]


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a pass of one token has shown of a model.

    Attributes:
        cache: The types of its cache. A layer with no `max_length` has capacity 0.
        draws: The shapes of the random numbers that it drew.
        takes_any_batch: If not, its rows may differ, as when a shared argument has a batch axis.
    """

    name: str
    cache: Cache
    draws: frozenset[tuple[int, ...]]
    takes_any_batch: bool

    @functools.cached_property
    def batch(self) -> int:
        return next(iter(entries(self.cache).values())).batch[0]

    @functools.cached_property
    def limit(self) -> int | None:
        """The most tokens that the model's layers take."""
        return min(filter(None, (x.limit for x in entries(self.cache).values())), default=None)

    @functools.cached_property
    def slots(self) -> int | None:
        """The least `max_length` of its layers."""
        layers = entries(self.cache).values()
        return min(filter(None, (x.limit for x in layers if x.resizable)), default=None)


class Subject(NamedTuple):
    """A model that can be traced at any shape. `types` are those of the inputs of some call."""

    call: Callable[[PassFlags, Inputs, AttentionLog | None], tuple[Any, Cache]]
    types: Inputs

    def trace(
        self,
        trial: Trial,
        shape: tuple[int, int],
        slot_masks: frozenset[str] | None,
        with_logits_at: bool = False,
        log: AttentionLog | None = None,
    ) -> Trace:
        def sized(tree: Any, sizes: tuple[int, ...]) -> Any:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((*sizes, *x.shape[len(sizes) :]), x.dtype), tree
            )

        # With more slots than tokens, the shape of a mask shows which of the two it is over.
        (batch, time), slots = shape, trial.slots or 0
        capacity = slots if time <= slots <= max(_ONE_CAPACITY, 2 * time) else max(2 * time, 64)
        inputs = Inputs(
            self.types.shared,
            sized(self.types.rows, (batch,)),
            sized(self.types.tokens, shape),
            sized(self.types.extras, shape),
            jax.ShapeDtypeStruct(shape, jnp.int32),
            resized_types(trial.cache, batch, capacity),
            jax.ShapeDtypeStruct((batch,), jnp.int32) if with_logits_at else None,
        )
        flags = PassFlags(marks=True, slot_masks=slot_masks, watches_masks=False, is_direct=False)
        with jax.core.eval_context():
            call = jax.make_jaxpr(lambda x: self.call(flags, x, log), return_shape=True)
            jaxpr, results = call(inputs)
        return Trace(jaxpr, inputs, results)


def types_of(tree: Any) -> Any:
    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True))

    return jax.tree.map(type_of, tree)
