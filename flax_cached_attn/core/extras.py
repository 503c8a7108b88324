"""Imports what only an extra installs."""

import importlib
from typing import Any


def require(name: str, feature: str = "Real checkpoints", extra: str = "text") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} need {error.name}, from the `{extra}` extra. In a clone of "
            f'flax_cached_attn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
