"""Picks the attention kernel for a call."""

import functools
import importlib
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from flax_cached_attn.kernels import native, reference, xla
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.native.choice import native_or

# Each is a module of this package with `attend(call)` and `why_not(call)`.
BACKENDS = ("reference", "xla", "native", "cudnn", "pallas")


def check_backend(backend: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"Unknown backend {backend!r}; use 'auto' or one of {BACKENDS}.")


def attend(call: Call, backend: str = "auto") -> Float[Array, "batch time heads value_dim"]:
    """Runs a call on a backend. Derivatives are always the reference kernel's."""
    check_backend(backend)
    if backend == "reference":
        return reference.attend(call)
    kernel = _automatic(call) if backend == "auto" else _chosen(call, backend)
    return differentiated_as(reference.attend, lambda call: kernel(call.without_carriers()))(call)


def _automatic(call: Call) -> Callable[[Call], Array]:
    # cuDNN and Pallas are left out until the conformance suite has passed on their hardware.
    if native.status().automatic and native.why_not(call) is None:
        return functools.partial(native_or, xla.attend, native.attend)
    return xla.attend


def _chosen(call: Call, backend: str) -> Callable[[Call], Array]:
    # Imported on demand: Pallas alone would add a good part of a second to every start.
    module = importlib.import_module(f"{__package__}.{backend}")
    reason = module.why_not(call)
    if reason is None and backend == "native" and _default_platform() != "cpu":
        reason = f"it runs on a CPU, and the default device is a {_default_platform()}"
    if reason is not None:
        raise ValueError(
            f"backend={backend!r} cannot serve this call: {reason}. backend='auto' serves any call."
        )
    return module.attend


def _default_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()
