"""The C++ kernels for CPUs, as JAX functions. Their source is in `src/`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_cached_attn.kernels.backend import BASIC, INT8, SPANS, Backend
from flax_cached_attn.kernels.call import Call, SharedPrompts, Stored, may_round_inputs
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.kernels.native.library import status


def is_allowed(backend: str) -> bool:
    """Whether a layer with this `backend` may use the kernels for its matmuls and copies."""
    return backend in ("auto", "native") and status().automatic


def most_rows(stored: Any, operand: Any) -> float:
    """Up to how many rows the native matmul is used. XLA's own library multiplies more.

    `python -m benchmarks matmuls` measures the lead, which docs/backends.md sets beside these.

    Args:
        stored: The type of the weights.
        operand: The type in which XLA is asked to multiply.
    """
    loaded, is_bfloat16 = status(), operand == jnp.bfloat16
    # XLA would then first make a converted copy of the weights.
    converts = stored != operand or (is_bfloat16 and not loaded.has_bfloat16)
    if loaded.instruction_set == "baseline":
        return 32 if converts else 8
    if is_bfloat16 and loaded.has_bfloat16 and not loaded.uses_bfloat16:
        return 256 if converts else 32
    return math.inf


def _check_device(target: Target) -> str | None:
    return status().reason if status().instruction_set is None else None


def _check_arrays(call: Call) -> str | None:
    if call.score_dtype != jnp.float32:
        return f"it computes in float32, and the queries are {call.query.dtype}"
    stored = {str(call.key.data.dtype), str(call.value.data.dtype)}
    if stored not in ({"float32"}, {"bfloat16"}, {"int8"}):
        return f"it reads float32, bfloat16 or int8 storage, not {' with '.join(sorted(stored))}"
    if call.unstored is not None and call.mask is not None:
        return "it takes no `mask` with mode='peek'"
    return None


def attend(call: Call) -> Float[Array, "batch time heads value_dim"]:
    def optional(array: Array | None, dtype: type = jnp.float32, ndim: int = 1) -> Array:
        return jnp.zeros((0,) * ndim, dtype) if array is None else array.astype(dtype)

    none = Stored(optional(None))
    own_key, own_value = call.unstored or (none, none)
    prompts = call.prompts or SharedPrompts(none, none, optional(None, jnp.int32))
    output = jax.ShapeDtypeStruct(call.output_shape, jnp.float32)
    return jax.ffi.ffi_call("fca_attend", output, vmap_method="sequential")(
        call.query.astype(jnp.float32),
        call.key.data,
        call.value.data,
        optional(call.key.scale),
        optional(call.value.scale),
        call.offsets,
        call.lengths,
        optional(call.ahead, jnp.int32, ndim=2),
        optional(call.behind, jnp.int32, ndim=2),
        own_key.data,
        own_value.data,
        optional(own_key.scale),
        optional(own_value.scale),
        optional(call.bias, ndim=2),
        optional(call.sinks),
        optional(None if call.mask is None else call.mask[:, 0, 0], jnp.bool_, ndim=2),
        prompts.key.data,
        prompts.value.data,
        optional(prompts.key.scale),
        optional(prompts.value.scale),
        prompts.lengths,
        np.int32(0),  # the layer, for keys and values that hold a stack of them
        window=np.int64(call.window or 0),
        scale=np.float32(call.scale),
        softcap=np.float32(call.softcap or 0),
        narrow=call.query.dtype == jnp.bfloat16 and may_round_inputs(call.precision),
    ).astype(call.query.dtype)


BACKEND = Backend(
    attend=attend,
    platforms=("cpu",),
    features=BASIC | INT8 | SPANS | {"softcap", "bias", "sinks", "key_mask", "unstored", "prompts"},
    follows_length_on=("cpu",),
    check_arrays=_check_arrays,
    check_device=_check_device,
)
