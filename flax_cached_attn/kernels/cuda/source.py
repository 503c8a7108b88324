"""Puts a CUDA kernel's source together from its constants and its files."""

import functools
from collections.abc import Mapping
from importlib import resources

TYPES = {"float32": "float", "bfloat16": "bfloat16", "float16": "float16", "int8": "signed char"}


def source_of(file: str, constants: Mapping[str, str | float], hardware: str | None = None) -> str:
    """A kernel's whole source.

    Args:
        file: The kernel, which uses `fragments.cuh`.
        constants: Numbers, which it names in capitals, and dtypes, which it names in title case.
        hardware: Takes the place of `hardware.cuh`.
    """
    lines = [hardware or _read("hardware.cuh")]
    for name, value in constants.items():
        if isinstance(value, str):
            lines.append(f"using {name.title()} = {TYPES[value]};")
        elif isinstance(value, float):
            lines.append(f"constexpr float {name.upper()} = {float(value)!r};")
        else:
            lines.append(f"constexpr int {name.upper()} = {int(value)};")
    return "\n".join([*lines, _read("fragments.cuh"), _read(file)])


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
