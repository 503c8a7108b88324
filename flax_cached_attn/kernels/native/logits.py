"""The C++ kernels for rows of logits, as JAX functions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped


class FoundPeak(NamedTuple):
    """The properties of these names in `sampling/peaks.py`."""

    token: Int[Array, "*batch"]
    logit: Float[Array, "*batch"]
    log_mass: Float[Array, "*batch"]


def find_peak(logits: Float[Array, "*batch vocab"]) -> FoundPeak:
    """The logits must be in float32."""
    *batch, vocabulary = logits.shape
    rows = math.prod(batch)
    outputs = [jax.ShapeDtypeStruct((rows,), t) for t in (jnp.int32, jnp.float32, jnp.float32)]
    found = jax.ffi.ffi_call("fca_peaks", outputs)(logits.reshape(rows, vocabulary))
    return FoundPeak(*(result.reshape(batch) for result in found))


def keep_likeliest(
    logits: Float[Array, "batch vocab"], limits: Shaped[Array, "#batch 1"], *, by_mass: bool
) -> Float[Array, "batch vocab"]:
    """`top_p` of `sampling/filters.py` if `by_mass`, and otherwise its `top_k`, in float32."""
    limits = jnp.broadcast_to(limits, (logits.shape[0], 1))[:, 0].astype(jnp.float32)
    output = jax.ShapeDtypeStruct(logits.shape, jnp.float32)
    return jax.ffi.ffi_call("fca_filter", output)(logits, limits, by_mass=by_mass)
