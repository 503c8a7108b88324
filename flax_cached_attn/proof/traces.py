"""Traces a model with stand-ins for its layers, and runs such a trace."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array, Float, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.entry import Cache, Entry, OwnState
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.jaxprs import as_written, called, equations, interpret, scan_counts
from flax_cached_attn.core.ladder import bucket
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model.protocol import AttentionLog, PassFlags
from flax_cached_attn.proof.deferred import deferring, whole
from flax_cached_attn.proof.findings import WAY_OUT, Site, places

NO_VERDICT = 2**31 - 1
LADDER = 256, 1024, 4096
_LARGE_STACK = 2**28


class Inputs(NamedTuple):
    """What a call of a model is given. Each is a pytree of arrays, or of their types.

    Attributes:
        shared: The model, and the arguments that all rows share.
        rows: `[batch, ...]`.
        tokens: `[batch, time]` ids, or features with further axes.
        extras: Other arguments of `[batch, time, ...]`.
        positions: `[batch, time]`, for a model that asks for them.
        cache: It says which layers are cached. Their stand-ins read only lengths and states.
        logits_at: `[batch]`, if the model is asked for those tokens' logits alone.
    """

    shared: Any
    rows: Any
    tokens: Any
    extras: Any
    positions: Any = None
    cache: Any = None
    logits_at: Any = None


class Notes(NamedTuple):
    """What a run of a trace gathers from the stand-ins.

    Attributes:
        verdict: For each row, the least that a judge has made of a layer's mask.
        digest: The sum of those of its recurrences.
    """

    verdict: Int[Array, " batch"]
    digest: Float[Array, "batch time digest"]


class Trace(NamedTuple):
    """The jaxpr gives the model's output, and then the arrays of its recurrent state."""

    jaxpr: Any
    inputs: Inputs
    log: AttentionLog
    vocabulary: int


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model to prove. It holds no arrays.

    Attributes:
        call: Gives the model's `[batch, time, ...]` outputs, of which any logits come first, and
            its cache.
        types: Of the inputs of some call, and of the model's cache for it.
        limit: The most tokens that the model is known to take.
        takes_logits_at: Whether it can be given that input.
        numbers: Those in a trace of another length, which therefore do not follow the length.
    """

    name: str
    call: Callable[[Inputs, PassFlags, AttentionLog], Any]
    types: Inputs
    limit: int | None
    takes_logits_at: bool
    numbers: frozenset[float] = frozenset()
    _traces: dict[tuple[int, ...], Trace] = dataclasses.field(default_factory=dict)

    def lengths_from(self, length: int) -> list[int]:
        """Those to try for `length` tokens: one of a few, then less, in case of a block size."""
        limit = max(self.limit or NO_VERDICT, length)
        rung = next((rung for rung in LADDER if rung >= length), bucket(length))
        return [*dict.fromkeys([min(rung, limit), min(bucket(length, 2), limit), max(length, 2)])]

    def trace(self, batch: int, time: int, with_logits_at: bool = False) -> Trace:
        if (key := (batch, time, with_logits_at)) not in self._traces:
            self._traces[key] = self._trace(*key)
        return self._traces[key]

    def _trace(self, batch: int, time: int, with_logits_at: bool) -> Trace:
        def sized(tree: Any, *sizes: int, axis: int = 0) -> Any:
            def resize(leaf: Any) -> jax.ShapeDtypeStruct:
                shape = (*leaf.shape[:axis], *sizes, *leaf.shape[axis + len(sizes) :])
                return jax.ShapeDtypeStruct(shape, leaf.dtype)

            return jax.tree.map(resize, tree)

        def with_rows(path: str, entry: Entry) -> Entry:
            return entry.map_rows(lambda leaf: sized(leaf, batch, axis=entry.marker.ndim))

        given, log = self.types, AttentionLog()
        inputs = Inputs(
            given.shared,
            sized(given.rows, batch),
            sized(given.tokens, batch, time),
            sized(given.extras, batch, time),
            jax.ShapeDtypeStruct((batch, time), jnp.int32),
            map_entries(with_rows, given.cache),
            jax.ShapeDtypeStruct((batch,), jnp.int32) if with_logits_at else None,
        )
        flags, widths = PassFlags(stand_ins=True), []

        def output(inputs: Inputs) -> tuple[Array, Any]:
            outputs, cache = self.call(inputs, flags, log)
            leaves, states = jax.tree.leaves(outputs), states_of(cache)
            widths.append((2, *leaves[0].shape[2:])[-1])
            if with_logits_at:  # The model may leave some of its outputs whole.
                at = inputs.logits_at
                leaves = [read_columns(x, at, 1) if x.shape[1] > 1 else x for x in leaves]
            if len(leaves) == 1 and leaves[0].ndim == 3:
                return leaves[0], states
            flat = [x.reshape(*x.shape[:2], -1).astype(float) for x in leaves]
            return jnp.concatenate(flat, -1), states

        with jax.core.eval_context():
            return Trace(jax.make_jaxpr(output)(inputs), inputs, log, widths[0])


def types_of(tree: Any) -> Any:
    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True))

    return jax.tree.map(type_of, tree)


def states_of(cache: Cache) -> dict[str, tuple[Any, ...]]:
    """Each recurrent layer's state, by its path."""
    return {path: x.state for path, x in entries(cache).items() if isinstance(x, OwnState)}


def cache_holding(types: Cache, lengths: Int[Array, " batch"]) -> Cache:
    """A cache of these types whose rows hold so many tokens, as far as its counters say."""

    def holding(path: str, entry: Entry) -> Entry:
        return entry.replace(index=jnp.broadcast_to(lengths, entry.index.shape))

    return map_entries(holding, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types))


def run(
    trace: Trace, inputs: Inputs, judge: Callable[[Site, Any], Any] | None = None
) -> tuple[list[Array], Notes]:
    """The trace's results, and its notes. `judge` gives each row a verdict on a layer's mask.

    A judge reads the mask with `deferred.read`.
    """
    return run_part(trace.jaxpr, jax.tree.leaves(inputs), inputs.positions.shape, judge)


def run_part(
    jaxpr: Any, arguments: list[Any], shape: tuple[int, ...], judge: Any = None
) -> tuple[list[Array], Notes]:
    """Likewise for some of the operations of a trace of `[batch, time]` tokens."""
    digest = jnp.zeros((*shape, stand_ins.DIGEST), jnp.float32)
    start = Notes(jnp.full(shape[0], NO_VERDICT, jnp.int32), digest)
    return _to_arrays(functools.partial(_run, judge, ()), jaxpr, arguments, start)


def _run(judge: Any, outer: Site, jaxpr: Any, arguments: Any, notes: Notes) -> tuple[Any, Notes]:
    """Randomness is frozen, and what only has a side effect is left out."""

    def apply(equation: Any, inputs: list[Any]) -> Any:
        nonlocal notes
        site, name = (*outer, equation), equation.primitive.name
        inside = functools.partial(_run, judge, site)
        outputs: Any = inputs
        if equation.primitive is stand_ins.MASK:
            if judge is not None:
                notes = notes._replace(verdict=jnp.minimum(notes.verdict, judge(site, inputs[0])))
        elif equation.primitive is stand_ins.LEAVE and inputs[0].shape[-3:] == notes.digest.shape:
            digests = whole(inputs[0]).reshape(-1, *notes.digest.shape)  # many, under `vmap`
            notes = notes._replace(digest=notes.digest + digests.sum(0))
        elif (inner := called(equation)) is not None:
            outputs, notes = inside(inner, inputs, notes)
        elif name == "scan":
            outputs, notes = _scan(inside, equation, inputs, notes)
        elif name == "cond":
            branches = [
                functools.partial(_to_arrays, inside, branch, inputs[1:])
                for branch in equation.params["branches"]
            ]
            outputs, notes = lax.switch(inputs[0], branches, notes)
        elif name == "random_bits":
            aval = equation.outvars[0].aval
            outputs = [jnp.full(aval.shape, jnp.iinfo(aval.dtype).max // 4, aval.dtype)]
        elif judge and _holds_a_mask(equation):
            raise ModelContractError(
                f"A layer is given a mask within a `{name}` at {places([site])}, where it cannot "
                f"be checked. Build the layer with `causal=True` in place of the mask. {WAY_OUT}"
            )
        elif not equation.outvars:
            outputs = []
        elif judge:
            outputs = deferring(equation, inputs, time=notes.digest.shape[1])
        else:
            outputs = as_written(equation, inputs)
        return outputs

    return interpret(jaxpr, arguments, apply), notes


def _to_arrays(run: Any, jaxpr: Any, arguments: Any, notes: Notes) -> tuple[list[Array], Notes]:
    """`run(jaxpr, arguments, notes)`, with no result left deferred."""
    results, notes = run(jaxpr, arguments, notes)
    return [*map(whole, results)], notes


def _holds_a_mask(equation: Any) -> bool:
    inner = (e for jaxpr in jaxprs_in_params(equation.params) for e in equations(jaxpr))
    return any(e.primitive is stand_ins.MASK for e in inner)


def _scan(inside: Any, equation: Any, inputs: list[Any], notes: Notes) -> tuple[Any, Notes]:
    (fixed, carried), params = scan_counts(equation), equation.params
    carry = [*map(whole, inputs[fixed : fixed + carried])]
    stacks, length = [*map(whole, inputs[fixed + carried :])], params["length"]

    def body(state: Any, slices: list[Any]) -> Any:
        arguments = [*inputs[:fixed], *state[0], *slices]
        results, notes = _to_arrays(inside, params["jaxpr"], arguments, state[1])
        return (results[:carried], notes), results[carried:]

    # Two layers of a large stack show as much as all, whose made-up weights might not fit.
    if inside.args[0] is None and sum(math.prod(x.shape) for x in stacks) > _LARGE_STACK:
        stacks, length = [stack[:2] for stack in stacks], min(length, 2)
    (carry, notes), results = lax.scan(body, (carry, notes), stacks, length, params["reverse"])
    if length != params["length"]:
        results = [result[jnp.arange(params["length"]) % length] for result in results]
    return [*carry, *results], notes
