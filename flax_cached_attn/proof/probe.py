"""Runs a trace on made-up weights, in float32 whatever its own types are.

So a verdict does not depend on the real weights, and one tolerance serves every model.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Bool, Float, Int, Shaped

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.entry import Entry, OwnState
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.operations import with_lengths
from flax_cached_attn.core.checks import is_key, is_traced
from flax_cached_attn.core.jaxprs import Values, as_written, inner_jaxprs
from flax_cached_attn.proof.dataflow import Analysis
from flax_cached_attn.proof.deferred import deferring, indices, read, whole
from flax_cached_attn.proof.findings import Site, key_of
from flax_cached_attn.proof.running import Notes, Run, cache_holding
from flax_cached_attn.proof.traces import Inputs, Trace, types_of

# Of an output that is wider than this, only some columns are computed.
_WIDE = 1024
_SMALL, _LARGE_ARRAYS = 2**16, 5
# Made-up weights have either sign, so these are given the absolute value of their first operand.
_FOR_POSITIVES = {"sqrt", "rsqrt", "log", "pow"}
_AS_IDENTITY = {"round", "reduce_precision", "pvary"}


class Call(NamedTuple):
    """The inputs of a probe, all of whose arrays start with the batch axis.

    Attributes:
        positions: Any at all, since no stand-in looks at another token.
        lengths: How many of the tokens are real, for the recurrences.
        states: The arrays of the recurrences' states.
        is_extreme: For these tokens, a comparison that no made-up activation would pass is passed,
            and the reverse. Real activations may cross a threshold that made-up ones do not.
    """

    rows: list[np.ndarray]
    tokens: Shaped[np.ndarray, "batch time *features"]
    extras: list[np.ndarray]
    positions: Int[np.ndarray, "batch time"]
    at: Int[np.ndarray, " batch"]
    lengths: Int[np.ndarray, " batch"]
    states: dict[str, tuple[np.ndarray, ...]]
    is_extreme: Bool[np.ndarray, "batch time"]


class Seen(NamedTuple):
    """What a probe gives. The digests are sums over the layers."""

    outputs: list[Float[Any, "batch #time features"]]
    inputs: Float[Any, "batch time digest"]
    recurrence: Float[Any, "batch time digest"]
    source: Float[Any, "batch 1 digest"]
    states: dict[str, tuple[Any, ...]]


class Probe:
    """One compiled trace.

    Attributes:
        rounds: Whether some operation could not be widened to float32, as a user's kernel cannot.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.trace, self.rounds = analysis, analysis.trace, False
        self.batch, self.time = self.trace.shape
        self._compiled = jax.jit(self._seen)

    def __call__(self, call: Call, gain: float) -> Seen:
        """For any number of rows that is a multiple of the trace's."""
        groups = np.arange(len(call.at)).reshape(-1, self.batch)
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            parts = [self._compiled(rows_of(call, rows), gain) for rows in groups]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def empty_states(self) -> dict[str, tuple[np.ndarray, ...]]:
        """Those of one row."""

        def empty(state: Any, axis: int) -> np.ndarray:
            return np.zeros((1, *np.delete(state.shape, axis)), _widened(state.dtype))

        return _states(self.trace.inputs.cache, empty)

    def _seen(self, call: Call, gain: Array) -> Seen:
        def restored(path: str, entry: Entry) -> Entry:
            if not isinstance(entry, OwnState):
                return entry
            state = (jnp.moveaxis(x, 0, entry.marker.ndim) for x in call.states[path])
            return entry.replace(state=tuple(state))

        types, at = self.trace.inputs, None if self.trace.inputs.logits_at is None else call.at
        cache = map_entries(restored, cache_holding(types.cache, call.positions[:, 0]))
        pairs = zip(call.rows, jax.tree.leaves(types.rows), strict=True)
        rows = [made_up(aval, gain) if is_key(aval) else x for x, aval in pairs]
        given = rows, call.tokens, call.extras, call.positions, with_lengths(cache, call.lengths)
        inputs = Inputs(made_up(types.shared, gain), *given, at)
        notes = {
            name: jnp.zeros((self.batch, time, stand_ins.DIGEST), jnp.float32)
            for name, time in (("inputs", self.time), ("recurrence", self.time), ("source", 1))
        }
        run = _InFloat32(self, call)
        results, notes = run(_without_tracers(self.trace, gain), inputs, notes)
        count = len(self.trace.outputs)
        leaves, structure = jax.tree.flatten(self.trace.results[1])
        cache = jax.tree.unflatten(structure, map(run.array, results[count:], leaves))
        states = _states(cache, lambda x, axis: jnp.moveaxis(x, axis, 0))
        return Seen([*map(_few_columns, results[:count])], states=states, **notes)


class _InFloat32(Run):
    largest_stack = 2**28  # The made-up weights of all the layers might not fit.

    def __init__(self, probe: Probe, call: Call) -> None:
        super().__init__(jnp.asarray(call.positions))
        self._probe, self._is_extreme = probe, call.is_extreme

    def array(self, value: Any, aval: Any) -> Array:
        return _wide(super().array(value, aval))

    def gather(self, site: Site, value: Any, notes: Notes) -> Notes:
        name = site[-1].primitive.name
        if name not in notes or (name == "inputs" and value.shape[-3:] != notes[name].shape):
            return notes
        digests = whole(value).reshape(-1, *value.shape[-3:])  # There are many under `vmap`.
        return notes | {name: notes[name] + digests.sum(0)}

    def compute(self, site: Site, inputs: list[Any]) -> Values:
        equation, name = site[-1], site[-1].primitive.name
        params, inputs = dict(equation.params), [*map(_wide, inputs)]
        if (offset := self._probe.analysis.offsets.get(key_of(site))) is not None:
            aval = equation.outvars[0].aval
            return [jnp.broadcast_to(self.positions + offset, aval.shape).astype(aval.dtype)]
        if (places := self._probe.analysis.choices.get(key_of(site))) is not None:
            (result,) = as_written(equation, [*map(whole, inputs)])
            return [result ^ (self._is_extreme[places] & (result.all() | ~result.any()))]
        if name in _AS_IDENTITY:
            return inputs
        if name.startswith("scatter-"):  # Its function has the narrow type.
            scatter = getattr(lax, name.replace("-", "_"))
            return [scatter(*map(whole, inputs), params["dimension_numbers"], mode=params["mode"])]
        if name in ("bitcast_convert_type", "ffi_call") or any(inner_jaxprs(equation)):
            declared = [v.aval for v in equation.invars]
            self._probe.rounds |= any(x.dtype != _widened(x.dtype) for x in declared)
            pairs = zip(map(whole, inputs), declared, strict=True)
            narrow = [x if is_key(aval) else jnp.asarray(x, aval.dtype) for x, aval in pairs]
            return [*map(_wide, as_written(equation, narrow))]
        if name in _FOR_POSITIVES and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
            inputs[0] = jnp.abs(whole(inputs[0]))
        if name == "gather" and params["fill_value"] != params["fill_value"]:
            params["fill_value"] = 0.5  # A made-up id may be past the end of a table.
        for key in params.keys() & {"dtype", "new_dtype", "preferred_element_type"}:
            params[key] = params[key] and _widened(params[key])
        if params.get("precision") is not None and name != "top_k":
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        width = self._probe.trace.vocabulary
        is_logits = width > _WIDE and equation.outvars[0].aval.shape[-1:] == (width,)
        return deferring(equation.replace(params=params), inputs, is_logits)


def rows_of(tree: Any, rows: Int[np.ndarray, " n"]) -> Any:
    """These rows of each array, which repeats if it has fewer."""
    return jax.tree.map(lambda x: x[rows % len(x)], tree)


def made_up(types: Any, gain: Array) -> Any:
    """Arrays of these types, computed within the program so that they are never all in memory."""
    leaves, structure = jax.tree.flatten(types)

    @functools.cache
    def array(aval: Any, seed: int) -> Array:
        if is_key(aval):
            return jnp.broadcast_to(jax.random.key(0, dtype=aval.dtype), aval.shape)
        bits = jnp.full(aval.shape, seed, jnp.uint32)
        for axis in range(len(aval.shape) + 1):
            bits += lax.broadcasted_iota(jnp.uint32, aval.shape, axis - 1) if axis else 1
            bits *= np.uint32(0x9E3779B1)
            bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
        uniform = (bits >> 8).astype(jnp.float32) / 2**23 - 1
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            return (uniform * 2 if aval.dtype == jnp.int8 else uniform > 0).astype(aval.dtype)
        scale = 1 if len(aval.shape) < 2 else 1.5 / math.sqrt(aval.shape[-2] or 1)
        return (uniform * gain * scale).astype(_widened(aval.dtype))

    # Large arrays of one type take turns with a few seeds, so that the compiler makes only a few.
    turns = {aval: itertools.cycle(range(_LARGE_ARRAYS)) for aval in leaves}
    seeds = [next(turns[x]) if x.size > _SMALL else n for n, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, map(array, leaves, seeds))


def _without_tracers(trace: Trace, gain: Array) -> Trace:
    """A model may close over a weight that its caller is tracing. That is made up as well."""
    closed = trace.jaxpr
    traced = {n: types_of(x) for n, x in enumerate(closed.consts) if is_traced(x)}
    constants = dict(enumerate(closed.consts)) | made_up(traced, gain)
    return trace._replace(jaxpr=ClosedJaxpr(closed.jaxpr, [*constants.values()]))


def _few_columns(output: Any) -> Float[Array, "batch time features"]:
    width = output.shape[-1]
    if len(output.shape) > 2 and width > _WIDE:
        columns = np.r_[:128, np.linspace(128, width - 129, 256), width - 128 : width].astype("i")
        shape = (*output.shape[:-1], len(columns))
        *leading, last = indices(shape)
        output = jnp.broadcast_to(read(output, (*leading, columns.reshape(last.shape))), shape)
    return whole(output).reshape(*output.shape[:2], -1).real.astype(jnp.float32)


def _states(cache: Any, change: Any) -> dict[str, tuple[Any, ...]]:
    """By path, `change(array, its batch axis)` for each array of each recurrence's state."""
    layers = {path: x for path, x in entries(cache).items() if isinstance(x, OwnState)}
    return {path: tuple(change(a, x.marker.ndim) for a in x.state) for path, x in layers.items()}


def _widened(dtype: Any) -> Any:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow else dtype


def _wide(value: Any) -> Any:
    dtype = getattr(value, "dtype", None)
    return value if dtype is None or _widened(dtype) == dtype else jnp.asarray(value, jnp.float32)
