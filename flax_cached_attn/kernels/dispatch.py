"""Picks the attention kernel for a call."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

from jaxtyping import Array, Float

from flax_cached_attn.kernels import cuda, native, reference, xla
from flax_cached_attn.kernels.call import Call, resolved_precision
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.lowering import Target, by_target, why_unavailable

# Each is a module of this package with `attend(call)` and `why_not(call)`.
BACKENDS = ("reference", "xla", "native", "cuda", "cudnn", "pallas")
# The compute capabilities on which the CUDA kernel has passed the conformance suite.
_TESTED_GPUS: tuple[float, ...] = ()


def check_backend(backend: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"Unknown backend {backend!r}; use 'auto' or one of {BACKENDS}.")


def attend(call: Call, backend: str = "auto") -> Float[Array, "batch time heads value_dim"]:
    """Runs a call on a backend. Derivatives are always the reference kernel's."""
    check_backend(backend)
    if backend == "reference":
        return reference.attend(call)
    call = dataclasses.replace(call, precision=resolved_precision(call.precision))
    kernel = _automatic(call) if backend == "auto" else _chosen(call, backend)
    return differentiated_as(reference.attend, lambda call: kernel(call.without_carriers()))(call)


def describe_automatic() -> str:
    """The kernel that `"auto"` prefers on the default device, and why."""
    target, status = Target.default(), native.status()
    if target.platform == "cpu":
        reason = status.reason
        best = f"native ({status.instruction_set}), because they are built and this CPU runs them"
    else:
        reason = why_unavailable() or _why_not_cuda(target)
        best = "cuda, because NVRTC is installed and this GPU runs them"
    return best if reason is None else f"xla, because {reason}"


def _automatic(call: Call) -> Callable[[Call], Array]:
    on_cpu = native.status().automatic and native.why_not(call) is None
    on_gpu = cuda.why_inexpressible(call) is None

    def choose(target: Target) -> Callable[[Call], Array]:
        if on_cpu and target.is_one_cpu:
            return native.attend
        if on_gpu and _why_not_cuda(target) is None:
            return functools.partial(cuda.attend, target=target)
        return xla.for_target(target)

    return functools.partial(by_target, choose)


def _why_not_cuda(target: Target) -> str | None:
    """Why `"auto"` does not choose the CUDA kernel for this target, if it does not."""
    if not target.custom_calls:
        return "the program is exported, partitioned or under `vmap`"
    if (
        target.gpu is not None
        and not target.is_before_ampere
        and target.capability not in _TESTED_GPUS
    ):
        return "the CUDA kernel is untested on this kind of GPU; backend='cuda' uses it anyway"
    return cuda.why_not_on(target)


def _chosen(call: Call, backend: str) -> Callable[[Call], Array]:
    # Imported on demand: Pallas alone would add a good part of a second to every start.
    module = importlib.import_module(f"{__package__}.{backend}")
    reason = module.why_not(call)
    if reason is None and backend == "native" and not Target.default().is_one_cpu:
        reason = "it runs on a CPU, and the default device is not one"
    if reason is not None:
        raise ValueError(
            f"backend={backend!r} cannot serve this call: {reason}. backend='auto' serves any call."
        )
    return module.attend
