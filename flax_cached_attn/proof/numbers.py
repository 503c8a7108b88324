"""Judges by numbers what a trace leaves in doubt, such as experts that sort their tokens.

With stand-ins for its layers, a sound model's output for a token depends on that token alone. So
the trace runs twice: on some tokens, and on the later of them moved to the front, as a second
call would have them. Its weights are made up, so the verdict holds whatever the real ones are.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import map_entries
from flax_cached_attn.cache.operations import with_lengths
from flax_cached_attn.core.checks import is_key
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.proof.traces import Inputs, Notes, Trace, cache_holding, run, states_of

# The difference between two outputs for a token that counts, as a fraction of their spread.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
# Rounding may tip a near tie in a router, so a difference must show at one place in most of the
# probes, or in more than this share of all their tokens.
_PROBES, _RARE, _DRAWS = 7, 0.08, 3
# Factors for the weights, of which the first that gives finite outputs is used.
_GAINS = 1.0, 0.3, 0.03
# Likewise for the number of ids. Unless a model's outputs are logits, its table's size is unknown.
_IDS = 64, 2
_SMALL = 2**16


def agrees(trace: Trace) -> bool | None:
    """Whether tokens give the same wherever they are in a call; `None` if no output is finite."""
    probe = Probe(trace)

    @jax.jit
    def outputs(gain: Array, tokens: Any, held: Array) -> Array:
        return probe.run(gain, tokens, held, cache_holding(trace.inputs.cache, held))[0][0]

    def differences(gain: float, equal: slice, moved: np.ndarray) -> Float[np.ndarray, " kept"]:
        first, second = probe.two_calls(equal, moved)
        return _compared(outputs(gain, first, 0 * moved), outputs(gain, second, moved), moved)

    # Which tokens are equal, and how far each row is moved. Equal tokens all go to one expert, and
    # so find its capacity. As newcomers, they shift whatever is ranked or averaged over the call.
    time, near = probe.time, probe.near
    trials = (slice(0), near), (slice(time), near), (slice(time, None), probe.far)
    return probe.judge(differences, trials, _PROBES)


def recurrences_agree(trace: Trace) -> bool | None:
    """Likewise for the outputs of recurrences, which go on from the state after a padded call."""
    probe = Probe(trace)
    call, empty = jax.jit(lambda *given: probe.resume(*given)[1:]), probe.empty

    def differences(gain: float, moved: np.ndarray) -> Float[np.ndarray, " kept"]:
        (first, second), whole = probe.two_calls(slice(0), moved), np.full_like(moved, probe.time)
        states = call(gain, first, 0 * moved, empty, moved)[1]
        expected = call(gain, first, 0 * moved, empty, whole)[0]
        return _compared(expected, call(gain, second, moved, states, whole)[0], moved)

    return probe.judge(differences, [(probe.near,), (probe.far,)], probes=1)


def lengths_agree(trace: Trace, other: Trace) -> bool | None:
    """Likewise for a token of `trace` that begins a call of `other`, which has another length."""
    probe, second = Probe(trace), Probe(other)
    call, other_call = jax.jit(probe.resume), jax.jit(second.resume)
    # A second step shows the state that the first has left.
    zeros, steps = 0 * probe.near, min(2 if probe.empty else 1, probe.time)
    # Late positions show more of a rotation, but have no made-up state or slots that lead to them.
    has_slots = any(e.primitive is stand_ins.CUSTOM for e in equations(trace.jaxpr))
    start = zeros + (0 if probe.empty or has_slots else max(second.time - probe.time, 0))
    moved = min(int(probe.far[0]), probe.time - steps)

    def one_draw(gain: float) -> Float[np.ndarray, " batch"]:
        tokens, found = probe.two_calls(slice(0), zeros)[0], []
        *expected, _ = call(gain, tokens, start, probe.empty, zeros + probe.time)
        states = probe.empty and call(gain, tokens, start, probe.empty, zeros + moved)[2]
        for at in range(moved, moved + steps):
            from_there = functools.partial(read_columns, first=zeros + at, count=second.time)
            later = jax.tree.map(from_there, tokens)
            *results, states = other_call(gain, later, start + at, states, zeros + 1)
            for x, y in zip(expected, results, strict=True):
                pair = np.asarray(x)[:, at], np.asarray(y)[:, 0]
                found.append(difference(*(z.reshape(probe.batch, -1) for z in pair)))
        return np.max(found, 0)

    def differences(gain: float) -> Float[np.ndarray, " 1"]:
        """A branch moves every row; a near tie that rounding tips, only one."""
        return np.median([one_draw(gain) for _ in range(_DRAWS)]).reshape(1)

    return probe.judge(differences, [()], probes=1)


class Probe:
    """Runs a trace on made-up inputs. `near` and `far` are distances to move each row's tokens."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._types, self._random = trace, trace.inputs, np.random.default_rng(0)
        self._ids = _IDS[0]
        self.batch, self.time = trace.inputs.positions.shape
        self.near = np.minimum(1 + np.arange(self.batch, dtype=np.int32) % 2 * 3, self.time - 1)
        self.far = np.full(self.batch, 2 * self.time // 3, np.int32)
        self.empty = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), states_of(trace.inputs.cache)
        )

    def run(
        self, gain: Array, tokens: Any, held: Int[Array, " batch"], cache: Cache
    ) -> tuple[list[Array], Notes]:
        """One call after `held` tokens, which the cache counts too."""
        shared, of_rows = made_up((self._types.shared, self._types.rows), gain)
        positions = held[:, None] + jnp.arange(self.time, dtype=jnp.int32)[None]
        return run(self._trace, Inputs(shared, of_rows, tokens[0], tokens[1], positions, cache))

    def resume(
        self,
        gain: Array,
        tokens: Any,
        held: Int[Array, " batch"],
        states: Any,
        lengths: Int[Array, " batch"],
    ) -> tuple[Array, Array, Any]:
        """The output, the digest and the recurrences' states, after a padded call from `states`."""

        def restored(path: str, entry: Entry) -> Entry:
            return entry.replace(state=states[path]) if path in states else entry

        cache = map_entries(restored, cache_holding(self._types.cache, held))
        (output, *arrays), notes = self.run(gain, tokens, held, with_lengths(cache, lengths))
        return output, notes.digest, jax.tree.unflatten(jax.tree.structure(self.empty), arrays)

    def two_calls(self, equal: slice, moved: Int[np.ndarray, " batch"]) -> tuple[Any, Any]:
        """The start of random sequences, some of whose tokens are `equal`, and a later stretch."""

        def drawn(aval: Any) -> np.ndarray:
            shape, random = (self.batch, 2 * self.time, *aval.shape[2:]), self._random
            most = min(self._ids, self._trace.vocabulary) if aval is self._types.tokens else 2
            values = (
                random.normal(size=shape) if _is_float(aval) else random.integers(0, most, shape)
            )
            values[:, equal] = values[:1, equal][:, :1]
            return values.astype(aval.dtype)

        values = jax.tree.map(drawn, (self._types.tokens, self._types.extras))
        first = jax.tree.map(lambda x: x[:, : self.time], values)
        return first, jax.tree.map(lambda x: read_columns(x, moved, self.time), values)

    def judge(self, differences: Any, trials: Sequence[Any], probes: int) -> bool | None:
        """Whether `differences(gain, *trial)` are only rounding, if any gain leaves them finite."""
        is_coarse = any(map(_rounds, equations(self._trace.jaxpr)))
        tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            for ids, gain in itertools.product(_IDS, _GAINS):
                self._ids = ids
                found = [np.array([differences(gain, *x) for _ in range(probes)]) for x in trials]
                if np.isfinite(np.hstack(found)).mean() > 0.5:
                    shares = [np.greater(x, tolerance).mean(0) for x in found]
                    return not any(x.max() > 0.5 or x.mean() > _RARE for x in shares)
        return None


def _compared(
    first: Array, second: Array, moved: Int[np.ndarray, " batch"]
) -> Float[np.ndarray, " kept"]:
    """How two calls' `[batch, time, ...]` outputs differ, for each token that is in both."""
    batch, time = first.shape[:2]
    early, late = (np.asarray(x, np.float32).reshape(batch, time, -1) for x in (first, second))
    kept = np.arange(time) + moved[:, None] < time
    return difference(read_columns(early, moved, time)[kept], late[kept])


def made_up(types: Any, gain: Array) -> Any:
    """Arrays of these types, computed within the program so that they are never all in memory."""
    leaves, structure = jax.tree.flatten(types)

    @functools.cache
    def array(aval: Any, seed: int) -> Array:
        if is_key(aval):
            return jnp.broadcast_to(jax.random.key(0, dtype=aval.dtype), aval.shape)
        bits = jnp.full(aval.shape, seed, jnp.uint32)
        for axis in range(len(aval.shape) + 1):
            bits += jax.lax.broadcasted_iota(jnp.uint32, aval.shape, axis - 1) if axis else 1
            bits *= np.uint32(0x9E3779B1)
            bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
        uniform = (bits >> 8) / 2**24
        if not _is_float(aval):
            return (uniform * 4 - 2 if aval.dtype == jnp.int8 else uniform > 0.5).astype(aval.dtype)
        if len(aval.shape) < 2:  # such as a variance, or the scale of a norm
            return ((0.25 + uniform) * gain).astype(aval.dtype)
        return ((uniform - 0.5) * gain * 4 / math.sqrt(aval.shape[-2] or 1)).astype(aval.dtype)

    seeds = [0 if math.prod(leaf.shape) > _SMALL else n + 1 for n, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, map(array, leaves, seeds))


def difference(
    first: Float[np.ndarray, "tokens features"], second: Float[np.ndarray, "tokens features"]
) -> Float[np.ndarray, " tokens"]:
    """Each token's greatest difference over the spread of its outputs; NaN if none is finite."""
    first, second = (np.ma.masked_invalid(x.astype(np.float64)) for x in (first, second))
    # A huge negative logit bans a token, and says nothing about the spread of the others.
    first = np.ma.masked_where(first < -1e3 * (1 + first.max(-1, keepdims=True).clip(0)), first)
    # Outputs that are nearly uniform have a spread of which rounding can be any fraction.
    spread = np.ma.maximum(first.std(-1), 1e-2 * abs(first).max(-1)) + 1e-30
    return np.ma.filled((first - second).std(-1) / spread, np.nan)


def _rounds(equation: Any) -> bool:
    """Whether the operation quantizes, or gives a float narrower than float32."""
    is_narrow = (_is_float(v.aval) and v.aval.dtype.itemsize < 4 for v in equation.outvars)
    return equation.primitive.name in ("round", "reduce_precision") or any(is_narrow)


def _is_float(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.floating)
