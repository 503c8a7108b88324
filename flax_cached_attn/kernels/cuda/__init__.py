"""Flash attention for NVIDIA GPUs, whose cost follows the filled length. See `attention.cu`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.kernels.backend import BASIC, INT8, Backend
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.cuda import launch
from flax_cached_attn.kernels.cuda.plan import TYPES, Plan
from flax_cached_attn.kernels.lowering import Target, in_isolation

# The compute capabilities on which the attention kernel has passed the conformance suite.
_TESTED_GPUS = (9.0,)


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


@functools.cache
def why_not_on(target: Target) -> str | None:
    if target.gpu is None:
        return "the CUDA kernel needs an NVIDIA GPU"
    if target.is_before_ampere:
        return f"the CUDA kernel needs compute capability 8 or more, not {target.capability}"
    # XLA does not promise to keep its way of launching PTX, and a driver may refuse ours.
    source = 'extern "C" __global__ void probe(int* from, int* to) { *to = *from; }'
    number = jax.ShapeDtypeStruct((), jnp.int32)
    probe = functools.partial(launch.launch, source, "probe", number, blocks=1, threads=1)
    sharding = jax.NamedSharding(jax.sharding.Mesh([target.gpu], "gpu"), jax.P())

    def trial() -> None:
        program = jax.jit(probe).lower(number.update(sharding=sharding)).compile()
        # The driver sees the PTX only at a launch. A program can be compiled for an absent GPU.
        if target.gpu in jax.local_devices():
            program(jax.device_put(jnp.int32(0), sharding)).block_until_ready()

    try:
        launch.library()
        in_isolation(trial)
    except (OSError, RuntimeError) as error:
        return str(error).splitlines()[0]
    return None


def why_not_automatic(target: Target) -> str | None:
    """Why `"auto"` does not choose the attention kernel for this target, if it does not."""
    if not target.custom_calls:
        return "the program is exported or partitioned"
    is_able = target.gpu is not None and not target.is_before_ampere
    if is_able and target.capability not in _TESTED_GPUS:
        return "the CUDA kernel is untested on this kind of GPU; backend='cuda' uses it anyway"
    return why_not_on(target)


def attend(call: Call, target: Target | None = None) -> Float[Array, "batch time heads value_dim"]:
    return run(Plan.of(call, (target or Target.default()).multiprocessors), call)


def run(plan: Plan, call: Call) -> Float[Array, "batch time heads value_dim"]:
    kernel = functools.partial(launch.launch, plan.source())
    rows = call.query.shape[:-1]
    output = jax.ShapeDtypeStruct(call.output_shape, call.query.dtype)
    partials = jax.ShapeDtypeStruct((*rows, plan.splits, plan.partial_floats), jnp.float32)
    unused = jnp.zeros(1, jnp.float32)
    attended = kernel(
        "attend",
        output if plan.splits == 1 else partials,
        call.query,
        call.key.data,
        call.value.data,
        *(unused if stored.scale is None else stored.scale for stored in (call.key, call.value)),
        call.offsets,
        call.lengths,
        blocks=plan.blocks,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
    )
    if plan.splits == 1:
        return attended
    blocks = plan.batch * plan.time * plan.heads
    return kernel("merge", output, attended, blocks=blocks, threads=plan.value_dim)


BACKEND = Backend(
    attend=attend,
    platforms=("cuda",),
    features=BASIC | INT8 | {"softcap"},
    follows_length_on=("cuda",),
    check_arrays=_check_arrays,
    check_device=why_not_on,
)
