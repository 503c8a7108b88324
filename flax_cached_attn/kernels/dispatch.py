"""Picks the attention kernel for a call."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from flax_cached_attn.kernels import cuda, derivatives, native, reference, xla
from flax_cached_attn.kernels.backend import Attend, Backend
from flax_cached_attn.kernels.call import Call, resolved_precision
from flax_cached_attn.kernels.lowering import Target, by_target, why_unavailable
from flax_cached_attn.kernels.native import library

# Each is a module of this package that declares a `BACKEND`.
BACKENDS = ("reference", "xla", "native", "cuda", "cudnn", "pallas")


def check_backend(backend: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"Unknown backend {backend!r}; use 'auto' or one of {BACKENDS}.")


def declaration(backend: str) -> Backend:
    """The backend of this name, which is one of `BACKENDS`."""
    # Imported on demand: Pallas alone would add a good part of a second to every start.
    return importlib.import_module(f"{__package__}.{backend}").BACKEND


def attend(call: Call, backend: str = "auto") -> Float[Array, "batch time heads value_dim"]:
    """Runs a call on a backend. Unless that is `"reference"`, derivatives are taken by blocks."""
    check_backend(backend)
    call.check()
    if backend == "reference":
        return _chosen(call, backend)(call)
    call = dataclasses.replace(call, precision=resolved_precision(call.precision))
    # Only derivatives read the straight-through terms, which are zero.
    primal = call.without_straight_through()
    kernel = _automatic(primal) if backend == "auto" else _chosen(primal, backend)

    @jax.custom_jvp
    def differentiable(call: Call) -> Array:
        return kernel(call.without_straight_through())

    @differentiable.defjvp
    def derivative(primals: tuple[Call], tangents: tuple[Call]) -> tuple[Array, Array]:
        if not derivatives.divides_into_blocks(*primals):
            return jax.jvp(reference.attend, primals, tangents)
        output, tangent = jax.jvp(derivatives.attend, primals, tangents)
        # The tangent does not need that output, and a CPU's kernels give it sooner. An
        # accelerator's have loops whose trip counts are data, which would stall a training step.
        if Target.default().platform == "cpu":
            output = attend(*primals, "auto" if backend in ("auto", "native") else "xla")
        return output, tangent

    return differentiable(call)


def cost_follows_length(backend: str = "auto") -> bool:
    """Whether a decode step on the default device costs the filled length, not the capacity."""
    check_backend(backend)
    target = Target.default()
    if backend == "auto":
        backend = _preferred(target, ("native", "cuda"))
    return target.platform in declaration(backend).follows_length_on


def describe_automatic() -> str:
    """The kernel that `"auto"` prefers on the default device, and why.

    On a CPU, a further line follows for each native build that is missing.
    """
    target, status = Target.default(), native.status()
    missing = []
    if target.platform == "cpu":
        reason, missing = status.reason, library.describe_missing()
        best = f"native ({status.instruction_set}), because they are built and this CPU runs them"
    else:
        reason = why_unavailable() or cuda.why_not_automatic(target)
        best = "cuda, because NVRTC is installed and this GPU runs them"
    return "\n".join([best if reason is None else f"xla, because {reason}", *missing])


def _automatic(call: Call) -> Callable[[Call], Array]:
    if reason := xla.BACKEND.why_not(call):
        raise ValueError(f"backend='auto' cannot serve this call: {reason}.")
    able = tuple(name for name in ("native", "cuda") if declaration(name).why_not(call) is None)
    return functools.partial(by_target, Automatic(able))


@dataclasses.dataclass(frozen=True)
class Automatic(Attend):
    """Chooses the kernel of `"auto"` when it is lowered. Those in `able` can serve the call."""

    able: tuple[str, ...]

    def __call__(self, target: Target) -> Callable[[Call], Array]:
        backend = _preferred(target, self.able)
        if backend == "cuda":
            return functools.partial(cuda.attend, target=target)
        return native.attend if backend == "native" else xla.for_target(target)


def _preferred(target: Target, able: tuple[str, ...]) -> str:
    """What `"auto"` runs on this target: one of the backends in `able`, or else `"xla"`."""
    if "native" in able and target.is_one_cpu and native.status().automatic:
        return "native"
    return "cuda" if "cuda" in able and cuda.why_not_automatic(target) is None else "xla"


def _chosen(call: Call, backend: str) -> Callable[[Call], Array]:
    declared = declaration(backend)
    if reason := declared.why_not(call) or declared.why_not_on(Target.default()):
        raise ValueError(
            f"backend={backend!r} cannot serve this call: {reason}. backend='auto' serves any call."
        )
    if backend == "native":
        return functools.partial(by_target, _Native())
    return declared.attend


@dataclasses.dataclass(frozen=True)
class _Native(Attend):
    """Chooses the native kernel for any target, as `backend="native"` asks."""

    def __call__(self, target: Target) -> Callable[[Call], Array]:
        return native.attend
