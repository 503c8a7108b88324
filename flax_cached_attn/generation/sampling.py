"""`sample`: the sampler of `generate`, for a loop of the caller's own."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_cached_attn.core.checks import is_key, is_traced, to_host
from flax_cached_attn.core.sharding import under_automatic_axes
from flax_cached_attn.sampling.options import Integers, Numbers, SamplingOptions
from flax_cached_attn.sampling.sampler import Sampler

_PLAIN = frozenset({int, float, type(None)})


def sample(
    logits: Float[Array, "*batch vocab"],
    *,
    key: PRNGKeyArray | None = None,
    temperature: Numbers | None = None,
    top_k: Integers | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
) -> Int[Array, "*batch"]:
    """A token for each row. It is the likeliest unless a temperature or a filter is given.

    Each option is one number, or one for each row.

    Args:
        logits: `[batch, vocab]`. Further axes before the last, such as codebooks, are drawn alike.
        key: A new JAX key for each call, which sampling needs; or one for each row.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps the `k` likeliest tokens; 0 keeps all.
        top_p: Keeps the likeliest tokens up to this mass.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.

    Raises:
        FloatingPointError: A row's logits hold NaN or `inf`, or are all `-inf`. Traced code cannot
            raise, so there the row's token is -1, which `step` flags. The token is also -1 if a
            traced option is out of range.
    """
    logits = _checked(logits)
    rows, *others = logits.shape[:-1] or (1,)
    if temperature is None and top_k is None and top_p is None and min_p is None:
        temperature, key = 0, None
    numbers: tuple[Any, ...] = temperature, top_k, top_p, min_p
    shape = rows, math.prod(others)
    if (key is None or (is_key(key) and not key.ndim)) and _PLAIN.issuperset(map(type, numbers)):
        sampler = _remembered(*shape, key is not None, *numbers)
        sampler = sampler if sampler.key is None else sampler.replace(key=key)
    else:
        sampler = _sampler(*shape, key, *numbers)
    tokens = _drawn(sampler, logits)
    if not is_traced(tokens) and (failed := to_host(tokens) < 0).any():
        raise FloatingPointError(
            f"The logits of rows {np.flatnonzero(failed.reshape(rows, -1).any(1)).tolist()} hold "
            "NaN or `inf`, or allow no token. If the row's cache has a fault, `check_cache` says "
            "why; if not, look for an id outside the model's vocabulary."
        )
    return tokens


def _sampler(rows: int, copies: int, key: Any, *numbers: Any) -> Sampler:
    named = dict(zip(("temperature", "top_k", "top_p", "min_p"), numbers, strict=True))
    return Sampler.of(SamplingOptions(key=key, **named), prompts=rows, copies=copies)


@functools.lru_cache(maxsize=64, typed=True)
def _remembered(rows: int, copies: int, has_key: bool, *numbers: float | None) -> Sampler:
    """A loop passes the same numbers for every token, and checking them takes as long as a draw."""
    # What is remembered must belong to no trace, nor to the mesh of a caller's `shard_map`.
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(no_mesh):
        return _sampler(rows, copies, jax.random.key(0) if has_key else None, *numbers)


def _checked(logits: Any) -> Float[Array, "*batch vocab"]:
    if isinstance(logits, tuple | list) and len(logits) == 2 and logits[1] is None:
        logits = logits[0]  # as a model returns them beside a loss that it has not computed
    is_array = isinstance(logits, jax.Array | np.ndarray)
    if not (
        is_array and logits.ndim and logits.size and jnp.issubdtype(logits.dtype, jnp.floating)
    ):
        found = f"{logits.dtype}{list(logits.shape)}" if is_array else type(logits).__name__
        raise TypeError(
            f"`logits` must be one array of floats, [batch, vocab]; got {found}. If the model "
            "returns several outputs, pass the one that holds its logits."
        )
    return logits


@jax.jit
def _drawn(sampler: Sampler, logits: Float[Array, "*batch vocab"]) -> Int[Array, "*batch"]:
    def draw(arguments: tuple[Sampler, Array]) -> Array:
        sampler, logits = arguments
        flat = logits.reshape(-1, logits.shape[-1]).astype(jnp.float32)
        zeros = jnp.zeros(len(flat), jnp.int32)
        processed = sampler.process(flat, zeros[:, None], zeros, zeros)
        usable = sampler.peak(flat).is_usable
        if sampler.rows.is_valid is not None:
            usable &= sampler.rows.is_valid[:, 0]
        return jnp.where(usable, sampler.choose(processed, zeros), -1).reshape(logits.shape[:-1])

    return under_automatic_axes(draw, (sampler, logits))
