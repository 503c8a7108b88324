"""Whether `"auto"` takes the CUDA kernel. Each variant must first match XLA on the GPU at hand."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from flax_cached_attn.kernels import copies, reference, trials
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.cuda import kernel, launch
from flax_cached_attn.kernels.cuda.plan import Plan
from flax_cached_attn.kernels.lowering import Target

_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 2e-4}
_TF32_TOLERANCE = 2e-2


def why_not_on(target: Target) -> str | None:
    """Why the kernel cannot be compiled for this target, if it cannot."""
    if target.gpu is None:
        return "the CUDA kernel needs an NVIDIA GPU"
    if target.is_before_ampere:
        return f"the CUDA kernel needs compute capability 8 or more, not {target.capability}"
    try:
        launch.library()
    except OSError as error:
        return str(error)
    return None


def why_never(target: Target) -> str | None:
    """Why `"auto"` takes no variant of the kernel for this target, whatever a trial would show."""
    if not target.custom_calls:
        return "the program is exported or partitioned"
    if target.is_shared:
        return f"{trials.NOT_AMONG_PROCESSES}; give backend='cuda' in all of them to use the kernel"
    return why_not_on(target)


def why_not_automatic(target: Target, plan: Plan) -> str | None:
    """Why `"auto"` does not run this plan on this target, if it does not."""
    if plan.may_spill:
        return "such wide heads spill registers in the CUDA kernel, which has not been timed"
    return why_never(target) or _failure(target.gpu, _variant(plan))


def why_not_typically(target: Target) -> str | None:
    """`why_not_automatic`, for a step and a prefill of a model in bfloat16."""
    sample = functools.partial(trials.sample_call, query=jnp.bfloat16, stored=jnp.bfloat16)
    step = Plan.of(sample(time=1, is_unstored=True), target.multiprocessors, appends=True)
    prefill = Plan.of(sample(time=128), target.multiprocessors)
    step = dataclasses.replace(step, splits=2)
    return why_not_automatic(target, step) or why_not_automatic(target, prefill)


def _variant(plan: Plan) -> Plan:
    """The same code, with its types, features and tiles, at the sizes of a trial."""
    # Enough queries for a second block of rows, if the plan has one.
    group, rows = plan.heads // plan.kv_heads, 16 * plan.warp_tiles * plan.row_warps
    small = dataclasses.replace(plan, time=min(plan.time, rows // group + 2))
    sized = Plan.of(_sample(small), multiprocessors=1)
    names = "batch", "heads", "kv_heads", "capacity", "window", "scale", "softcap"
    sizes = {name: getattr(sized, name) for name in names}
    return dataclasses.replace(small, splits=min(plan.splits, 2), **sizes)


def _sample(plan: Plan) -> Call:
    return trials.sample_call(
        query=jnp.dtype(plan.query),
        stored=jnp.dtype(plan.stored),
        time=plan.time,
        group=plan.heads // plan.kv_heads,
        dims=(plan.key_dim, plan.value_dim),
        has_window=bool(plan.window),
        has_softcap=bool(plan.softcap),
        is_unstored=plan.unstored,
    )


@functools.cache
def _failure(gpu: Any, variant: Plan) -> str | None:
    def both(call: Call) -> tuple[Any, Any]:
        cache = call.key, call.value
        if variant.appends:
            rows = {"offsets": call.offsets, "lengths": call.lengths}
            write = functools.partial(copies.write, **rows, wrap=True, backend="xla")
            cache = jax.tree.map(write, cache, call.unstored)
        return kernel.run(variant, call), (reference.attend(call), cache)

    tolerance = _TOLERANCES[variant.query]
    if variant.operand == "float32" and not variant.full_float32:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    name = f"the CUDA kernel for {variant.stored} keys of {variant.key_dim}"
    return trials.refusal(name, trials.failure(both, _sample(variant), gpu, tolerance))
