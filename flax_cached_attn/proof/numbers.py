"""Judges by numbers what a trace leaves in doubt, such as experts that sort their tokens.

With stand-ins for its layers, a sound model's output for a token depends on that token alone. So
the trace runs twice: on some tokens, and on the later of them moved to the front, as a second
call would have them. Its weights are made up, so the verdict holds whatever the real ones are.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.proof.traces import Inputs, Trace, cache_holding, run

# The difference between two outputs for a token that counts, as a fraction of their spread.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
# Rounding may tip a near tie in a router, so a difference must show at one place in most of the
# probes, or in more than this share of all their tokens.
_PROBES, _RARE = 7, 0.08
# Factors for the weights, of which the first that gives finite outputs is used.
_GAINS = 1.0, 0.3, 0.03
_IDS = 64
_SMALL = 2**16


def agrees(trace: Trace) -> bool | None:
    """Whether tokens give the same wherever they are in a call; `None` if no output is finite."""
    types, random = trace.inputs, np.random.default_rng(0)
    batch, time = types.positions.shape
    ids, rows = min(_IDS, trace.vocabulary), np.arange(batch)[:, None]

    @jax.jit
    def outputs(gain: Array, per_token: Any, held: Array) -> Array:
        shared, of_rows = _made_up((types.shared, types.rows), gain)
        positions = held[:, None] + jnp.arange(time, dtype=jnp.int32)[None]
        cache = cache_holding(types.cache, held)
        inputs = Inputs(shared, of_rows, per_token[0], per_token[1], positions, cache)
        return run(trace, inputs)[0].astype(jnp.float32).reshape(batch, time, -1)

    def drawn(aval: Any, equal: slice) -> np.ndarray:
        shape = (batch, 2 * time, *aval.shape[2:])
        most = ids if aval is types.tokens else 2
        values = random.normal(size=shape) if _is_float(aval) else random.integers(0, most, shape)
        values[:, equal] = values[:1, equal][:, :1]
        return values.astype(aval.dtype)

    def differences(gain: float, equal: slice, moved: np.ndarray) -> Float[np.ndarray, " kept"]:
        values = jax.tree.map(lambda aval: drawn(aval, equal), (types.tokens, types.extras))
        sources = np.arange(time) + moved[:, None]
        first = outputs(gain, jax.tree.map(lambda x: x[:, :time], values), 0 * moved)
        second = outputs(gain, jax.tree.map(lambda x: x[rows, sources], values), moved)
        kept = sources < time
        return _difference(np.asarray(first)[rows, sources % time][kept], np.asarray(second)[kept])

    # Which tokens are equal, and how far each row is moved. Equal tokens all go to one expert, and
    # so find its capacity. As newcomers, they shift whatever is ranked or averaged over the call.
    a_little = np.minimum(1 + np.arange(batch, dtype=np.int32) % 2 * 3, time - 1)
    far = np.full(batch, 2 * time // 3, np.int32)
    trials = (slice(0), a_little), (slice(time), a_little), (slice(time, None), far)

    tolerance = _COARSE_TOLERANCE if any(map(_rounds, equations(trace.jaxpr))) else _TOLERANCE
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        for gain in _GAINS:
            found = [np.array([differences(gain, *x) for _ in range(_PROBES)]) for x in trials]
            if np.isfinite(np.hstack(found)).mean() > 0.5:
                shares = [np.greater(x, tolerance).mean(0) for x in found]
                return not any(x.max() > 0.5 or x.mean() > _RARE for x in shares)
    return None


def _made_up(types: Any, gain: Array) -> Any:
    """Arrays of these types, computed within the program so that they are never all in memory."""
    leaves, structure = jax.tree.flatten(types)

    @functools.cache
    def array(aval: Any, seed: int) -> Array:
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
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


def _difference(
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
