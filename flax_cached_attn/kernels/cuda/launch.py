"""Compiles CUDA source with NVRTC, which comes with JAX's CUDA packages, and has XLA launch it.

XLA takes the compiled PTX inside the program, so nothing is built at install time, and the kernel
is part of XLA's CUDA graphs and of JAX's compilation cache.
"""

import ctypes
import ctypes.util
import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

import jax
from jaxtyping import Array

TARGET = "__gpu$xla.gpu.ptx"


def launch(
    source: str,
    name: str,
    output: jax.ShapeDtypeStruct,
    *arguments: Array,
    updated: int = 0,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
) -> Sequence[Array]:
    """Runs the kernel `name`, whose parameters point to the arguments and then to the output.

    It may change its first `updated` arguments in place. They follow the output among the results,
    and the kernel has a further parameter for each, which points to the same memory.
    """
    results = [output, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments[:updated])]
    code = re.sub(r'["\\\n\t]', lambda found: f"\\{ord(found[0]):02X}", ptx(source))
    sizes = {"grid_x": blocks, "block_x": threads, "shared_mem_bytes": shared_bytes}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    fields = [f'name = "{name}"', 'kernel_type = "ptx"', f'kernel_data = "{code}"']
    fields += [f"{field} = {size} : i32" for field, size in sizes.items()]
    places = (f"{len(arguments) + i} : i32" for i in range(len(results)))
    fields.append(f"output_indices = [{', '.join(places)}]")
    return jax.ffi.ffi_call(
        TARGET,
        results,
        vmap_method="sequential",
        input_output_aliases={i: i + 1 for i in range(updated)},
        custom_call_api_version=2,
        legacy_backend_config=f"{{{', '.join(fields)}}}",
    )(*arguments)


@functools.lru_cache(maxsize=64)
def ptx(source: str) -> str:
    nvrtc, program = library(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)

    def fetched(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    try:
        options = (ctypes.c_char_p * 2)(b"--gpu-architecture=compute_80", b"--std=c++17")
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(f"NVRTC cannot compile the kernel: {fetched('ProgramLog')}")
        # A driver refuses PTX from a later toolkit than its own by this number alone. The kernel
        # uses nothing later, but NVRTC adds hints that do.
        code = re.sub(r'\.pragma "(?!nounroll")[^"]*";', "", fetched("PTX"))
        return re.sub(r"\.version \d+\.\d+", ".version 7.8", code, count=1)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def library() -> ctypes.CDLL:
    """NVRTC, from NVIDIA's Python package or else from the system.

    Raises:
        OSError: There is none.
    """
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob("*/lib/libnvrtc.so.*"), reverse=True):
            # NVRTC opens these by name, and its folder is not on the loader's path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    if name := ctypes.util.find_library("nvrtc"):
        return ctypes.CDLL(name)
    raise OSError("NVRTC is not installed; `jax[cuda12]` and `jax[cuda13]` bring it")
