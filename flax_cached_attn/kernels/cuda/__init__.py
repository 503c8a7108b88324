"""Flash attention for NVIDIA GPUs, whose cost follows the filled length. See `attention.cu`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.kernels.backend import BASIC, INT8, Backend
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.cuda.kernel import run
from flax_cached_attn.kernels.cuda.plan import TYPES, Plan
from flax_cached_attn.kernels.cuda.trial import why_not_on
from flax_cached_attn.kernels.lowering import Target


def _check_arrays(call: Call) -> str | None:
    dtypes = [x.dtype.name for x in (call.query, call.key.data, call.value.data)]
    if dtypes[1] != dtypes[2] or not TYPES.keys() >= set(dtypes):
        return f"it takes {', '.join(TYPES)}, and one type for keys and values, not {dtypes}"
    most = 256 if call.key.data.dtype == jnp.float32 else 512  # what shared memory holds
    if any(size % 16 or size > most for size in (call.query.shape[-1], call.output_shape[-1])):
        return f"head sizes must be multiples of 16, up to {most} for {dtypes[1]} keys"
    if 0 in (*call.query.shape, call.capacity):
        return "it takes no empty arrays"
    return None


def attend(call: Call) -> Float[Array, "batch time heads value_dim"]:
    return run(Plan.of(call, Target.default().multiprocessors), call)[0]


BACKEND = Backend(
    attend=attend,
    platforms=("cuda",),
    features=BASIC | INT8 | {"softcap", "unstored"},
    follows_length_on=("cuda",),
    check_arrays=_check_arrays,
    check_device=why_not_on,
)
