"""Picks the attention kernel for a call."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from flax_cached_attn.kernels import cuda, derivatives, native, reference, xla
from flax_cached_attn.kernels.backend import Appending, Attend, Backend
from flax_cached_attn.kernels.call import Call, resolved_precision
from flax_cached_attn.kernels.cuda import trial
from flax_cached_attn.kernels.cuda.plan import Plan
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
        # Not asked of a trial, since each variant of the kernel has its own.
        backend = "cuda" if target.platform == "cuda" and not trial.why_never(target) else "xla"
    return target.platform in declaration(backend).follows_length_on


def reads_shared_prompts(backend: str) -> bool:
    return backend == "auto" or "prompts" in declaration(backend).features


def describe_automatic() -> str:
    """The kernel that `"auto"` prefers on the default device, and why.

    On a CPU, a further line follows for each native build that is missing.
    """
    target, missing = Target.default(), []
    if target.platform == "cpu":
        status = native.status()
        reason, missing = status.reason, library.describe_missing()
        best = f"native ({status.instruction_set}), because {library.why_taken(status)}"
    else:
        reason = why_unavailable() or trial.why_not_typically(target)
        best = "cuda, because a step and a prefill matched XLA on this GPU"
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
        if "native" in self.able and target.is_one_cpu and native.status().automatic:
            return native.attend
        in_xla = xla.for_target(target)

        def attend(call: Call) -> Array:
            plan = self._plan(target, call, appends=False)
            return in_xla(call) if plan is None else cuda.run(plan, call)[0]

        return attend

    def appending(self, target: Target, call: Call) -> Appending | None:
        plan = self._plan(target, call, appends=True)
        return None if plan is None else functools.partial(cuda.run, plan)

    def _plan(self, target: Target, call: Call, appends: bool) -> Plan | None:
        """That of the CUDA kernel, if it has earned this call."""
        if "cuda" not in self.able or target.platform != "cuda":
            return None
        plan = Plan.of(call, target.multiprocessors, appends)
        return None if trial.why_not_automatic(target, plan) else plan


def _chosen(call: Call, backend: str) -> Callable[[Call], Array]:
    declared = declaration(backend)
    if reason := declared.why_not(call) or declared.why_not_on(Target.default()):
        raise ValueError(
            f"backend={backend!r} cannot serve this call: {reason}. backend='auto' serves any call."
        )
    if backend in ("native", "cuda"):
        return functools.partial(by_target, _Named(backend))
    return declared.attend


@dataclasses.dataclass(frozen=True)
class _Named(Attend):
    """Chooses one of our own kernels for any target and with no trial, as its name asks."""

    backend: str

    def __call__(self, target: Target) -> Callable[[Call], Array]:
        return declaration(self.backend).attend

    def appending(self, target: Target, call: Call) -> Appending | None:
        if self.backend != "cuda":
            return None
        return functools.partial(cuda.run, Plan.of(call, target.multiprocessors, appends=True))
