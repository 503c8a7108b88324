"""Hands a call to the CUDA kernel, as a plan says."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.cuda import launch
from flax_cached_attn.kernels.cuda.plan import Plan


def run(
    plan: Plan, call: Call
) -> tuple[Float[Array, "batch time heads value_dim"], tuple[Stored, Stored]]:
    """The output, and the cache's keys and values, which hold the new tokens if it `appends`."""
    unused = jnp.zeros(1, jnp.float32)

    def parts(key: Stored, value: Stored) -> list[Array]:
        return [
            key.data,
            value.data,
            *(unused if x.scale is None else x.scale for x in (key, value)),
        ]

    query, own = call.query, parts(*call.unstored) if call.unstored else [unused] * 4
    if plan.packed:  # XLA then rotates and joins them in one kernel, where it would launch three.
        flat = [x.reshape(plan.batch, plan.time, -1) for x in (query, *own[:2])]
        query = own[0] = own[1] = jnp.concatenate(flat, -1)
    output = jax.ShapeDtypeStruct(call.output_shape, call.query.dtype)
    splits = jax.ShapeDtypeStruct((*output.shape[:-1], plan.splits, 2, plan.value_dim), jnp.float32)
    attended, *updated = launch.launch(
        plan.source(),
        "attend",
        output if plan.splits == 1 else splits,
        *parts(call.key, call.value),
        *own,
        query,
        call.offsets,
        call.lengths,
        updated=plan.updated,
        blocks=plan.blocks,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
    )
    if plan.splits > 1:
        attended = _merged(attended).astype(output.dtype)
    cache = (Stored(*updated[::2]), Stored(*updated[1::2])) if updated else (call.key, call.value)
    return attended, cache


def _merged(splits: Float[Array, "*rows splits 2 dim"]) -> Float[Array, "*rows dim"]:
    """Weighs each split's output by its share of the softmax, of which it gives the logarithm.

    With no reduction and no broadcast, XLA does this within the kernel that reads the result.
    """
    outputs, logs = ([splits[..., i, j, :] for i in range(splits.shape[-3])] for j in (0, 1))
    peak = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    return jnp.divide(sum(map(jnp.multiply, weights, outputs)), sum(weights))
