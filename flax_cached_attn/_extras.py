"""Imports what only the `text` extra installs."""

import importlib
from typing import Any


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Real checkpoints need {error.name}, from the `text` extra. In a clone of "
            'flax_cached_attn, run: pip install ".[text]"',
            name=error.name,
        ) from None
