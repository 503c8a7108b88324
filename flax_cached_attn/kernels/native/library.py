"""Finds the compiled CPU kernels that this processor can run, and registers them with XLA."""

import ctypes
import dataclasses
import functools
import os
import platform
import re
from pathlib import Path

import jax

from flax_cached_attn.kernels import lowering, trials
from flax_cached_attn.kernels.native.cores import usable_cores

SWITCH = "FLAX_CACHED_ATTN_NATIVE"
_FOLDER = Path(__file__).parent
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_HANDLERS = (
    "fca_attend",
    "fca_matmul",
    "fca_experts",
    "fca_write",
    "fca_take",
    "fca_run",
    "fca_zeros",
    "fca_filter",
    "fca_peaks",
)
_REMEDY = "install a recent C++17 compiler and reinstall the package"


@dataclasses.dataclass(frozen=True)
class Status:
    """Which library is loaded, and why `"auto"` does not use it, if it does not.

    Attributes:
        has_bfloat16: Whether the build is for AVX-512, on a processor that multiplies bfloat16.
        uses_bfloat16: Whether our matmul uses those instructions, as XLA's does.
    """

    instruction_set: str | None
    reason: str | None = None
    has_bfloat16: bool = False
    uses_bfloat16: bool = False

    @property
    def automatic(self) -> bool:
        return self.reason is None


@functools.cache
def status() -> Status:
    wanted = os.environ.get(SWITCH, "")
    if wanted not in ("", "off", *_INSTRUCTION_SETS):
        raise ValueError(
            f"{SWITCH} is {wanted!r}; unset it, or use one of off, {', '.join(_INSTRUCTION_SETS)}."
        )
    if wanted == "off":
        return Status(None, f"{SWITCH}=off is set")
    if not any(map(_path, _INSTRUCTION_SETS)):
        return Status(None, f"the native kernels were not built; {_REMEDY}")
    if not _path("baseline"):
        why = "the baseline build, which finds out what this processor can run, is missing"
        return Status(None, f"{why}; {_REMEDY}")
    try:
        runnable = _INSTRUCTION_SETS[: _open("baseline").fca_widest_supported() + 1]
        if wanted and wanted not in runnable:
            return Status(None, f"{SWITCH} asks for {wanted}, which this processor cannot run")
        if wanted and not _path(wanted):
            return Status(None, f"{SWITCH} asks for the {wanted} build, which is missing")
        name = wanted or [name for name in runnable if _path(name)][-1]
        library = _open(name)
        is_too_new = (library.fca_ffi_major(), library.fca_ffi_minor()) > _ffi_version()
    except OSError as error:
        return Status(None, str(error))
    if is_too_new:
        why = f"the native kernels were built against a later jaxlib than JAX {jax.__version__}'s"
        return Status(None, f"{why}; upgrade JAX, or reinstall the package")
    library.fca_limit_threads(usable_cores())
    for handler in _HANDLERS:
        jax.ffi.register_ffi_target(
            handler, jax.ffi.pycapsule(getattr(library, handler)), platform="cpu"
        )
    reason = lowering.why_unavailable()
    if name == "baseline" and not wanted:
        reason = reason or _why_not_baseline()
    return Status(name, reason, bool(library.fca_has_bfloat16()), bool(library.fca_uses_bfloat16()))


def _why_not_baseline() -> str | None:
    """Why `"auto"` does not take the four-lane build, if it does not."""
    from flax_cached_attn.kernels.native import trial  # It calls the kernels, which import this.

    anyway = f"set {SWITCH}=baseline to use it anyway"
    if platform.machine() == "x86_64":
        return f"the baseline build is slower than XLA; {anyway}"
    if platform.machine() not in ("aarch64", "arm64"):
        return f"the baseline build is untested on this hardware; {anyway}"
    if jax.process_count() > 1:
        return f"{trials.NOT_AMONG_PROCESSES}; {anyway}, in all of them"
    return trials.refusal("the NEON kernels", trial.failure())


def why_taken(loaded: Status) -> str:
    if os.environ.get(SWITCH):
        return f"{SWITCH} asks for that build"
    if loaded.instruction_set == "baseline":
        return "that build matched XLA on this CPU"
    return "it is the widest build that this CPU runs"


def describe_missing() -> list[str]:
    """A line for each build that this kind of processor should have and lacks, with the cause."""
    lines = []
    for name in _INSTRUCTION_SETS if platform.machine() == "x86_64" else ("baseline",):
        if _path(name) is None:
            note = _FOLDER / f"_{name}.failed"  # setup.py writes it
            why = "the installation skipped it, or it has been deleted"
            if note.exists():
                why = f"compiling it failed ({note.read_text(encoding='utf-8')}); {_REMEDY}"
            lines.append(f"the {name} build is missing, because {why}")
    return lines


def _ffi_version() -> tuple[int, ...]:
    """Of the running jaxlib. It may refuse a later one only as its backend starts."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _path(name: str) -> Path | None:
    return next(_FOLDER.glob(f"_{name}.*so"), None)


def _open(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(name)))
