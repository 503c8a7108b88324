"""Builds the optional CPU kernels: one source, once for each instruction set.

FLAX_CACHED_ATTN_BUILD=none skips them; FLAX_CACHED_ATTN_BUILD=asan adds AddressSanitizer.
"""

import importlib.util
import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("flax_cached_attn/kernels/native/src")
BUILD = os.environ.get("FLAX_CACHED_ATTN_BUILD", "")


def extensions() -> list[Extension]:
    jaxlib = importlib.util.find_spec("jaxlib")
    if BUILD == "none" or sys.platform == "win32" or jaxlib is None or jaxlib.origin is None:
        return []
    instruction_sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine() == "x86_64":
        avx2 = ["-mavx2", "-mfma"]
        avx512 = [*avx2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
        instruction_sets |= {"avx2": avx2, "avx512": avx512}
    sanitizer = ["-fsanitize=address"] if BUILD == "asan" else []
    flags = ["-std=c++17", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", *sanitizer]
    flags += ["-O1" if sanitizer else "-O3"]
    flags += ["-isystem", str(Path(jaxlib.origin).parent / "include")]
    return [
        Extension(
            f"flax_cached_attn.kernels.native._{name}",
            sources=[str(SOURCE / "handlers.cc")],
            depends=sorted(str(header) for header in SOURCE.glob("*.h")),
            extra_compile_args=flags + extra,
            extra_link_args=sanitizer,
            language="c++",
            optional=True,
            # ctypes loads it, so it does not depend on Python's version.
            py_limited_api=True,
        )
        for name, extra in instruction_sets.items()
    ]


class BuildInTurn(build_ext):
    """The libraries share the name of their object file, so they cannot be built at once."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildInTurn},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
