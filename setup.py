"""Builds the optional CPU kernels: one source, once for each instruction set.

FLAX_CACHED_ATTN_BUILD=none skips them; FLAX_CACHED_ATTN_BUILD=asan adds AddressSanitizer.
"""

import contextlib
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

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
    # Otherwise a change to one kernel moves the loops of the others, which costs up to 5%.
    flags += ["-falign-functions=64"]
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


class BuildKernels(build_ext):
    """In place of a library that fails to build, leaves a note of why, which `--info` shows."""

    def run(self) -> None:
        self.failures: dict[str, str] = {}
        super().run()
        for extension in self.extensions:
            library = Path(self.get_ext_fullpath(extension.name))
            note = library.with_name(extension.name.rpartition(".")[2] + ".failed")
            note.unlink(missing_ok=True)
            if extension.name in self.failures:
                library.unlink(missing_ok=True)  # An earlier build is of another source.
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.failures[extension.name], encoding="utf-8")

    def build_extensions(self) -> None:
        # The libraries share the name of their object file, so they cannot be built at once.
        self.parallel = None
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        said: list[str] = []
        try:
            with copying_stderr(said):
                super().build_extension(extension)
        except (BaseError, CCompilerError) as error:
            errors = [line for line in said if "error:" in line.lower()]
            self.failures[extension.name] = (errors or said or [str(error)])[0]
            raise


@contextlib.contextmanager
def copying_stderr(lines: list[str]) -> Iterator[None]:
    """Adds to `lines` what the compiler writes to stderr, which setuptools does not keep."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            sys.stderr.write(text := log.read())
            lines += filter(None, map(str.strip, text.splitlines()))


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
