"""What a function's code says by itself, and whose code it is."""

import dis
import functools
import hashlib
import os
import site
import sys
import types
from typing import NamedTuple

ARRAY_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes"})
# These are taken to stay as they are.
LIBRARIES = ARRAY_LIBRARIES | {"flax", "flax_cached_attn"} | sys.stdlib_module_names - {"__main__"}


class Code(NamedTuple):
    """A function's code, with that of the functions inside it.

    Attributes:
        digest: Does not depend on its place in a file.
        globals: The dotted global names that it reads.
        imports: The modules that it imports, with a leading dot for each level of a relative one.
        words: All its names and strings, any of which may be an attribute that it reads.
    """

    digest: bytes
    globals: tuple[tuple[str, ...], ...]
    imports: tuple[str, ...]
    words: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Code:
    nested = [read_code(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    names = [name for inner in nested for name in inner.globals]
    imports = [name for inner in nested for name in inner.imports]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    in_name = False
    for number, step in enumerate(steps):
        if in_name and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += (step.argval,)
        elif in_name := step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append((step.argval,))
        elif step.opname == "IMPORT_NAME":
            level, members = steps[number - 2].argval, steps[number - 1].argval
            imports.append("." * level + step.argval if members else step.argval.split(".")[0])
    # pytest rewrites an `assert` to call its own helpers, by names that start with "@".
    names = [name for name in names if name[0].isidentifier()]
    constants = [None if isinstance(item, types.CodeType) else item for item in code.co_consts]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, arguments
    digest = hashlib.sha256(repr((parts, constants, [inner.digest for inner in nested])).encode())
    items = [x for item in constants for x in (item if isinstance(item, tuple) else [item])]
    words = frozenset(code.co_names).union(
        (item for item in items if isinstance(item, str)), *(inner.words for inner in nested)
    )
    return Code(digest.digest(), tuple(dict.fromkeys(names)), tuple(imports), words)


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    folders = tuple(f + os.sep for f in (*site.getsitepackages(), site.getusersitepackages()))
    return module != "__main__" and (package_of(module) in LIBRARIES or file.startswith(folders))
