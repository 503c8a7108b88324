"""Flax attention with a fast, static-shape KV cache, and generation for your own model."""

import importlib as _importlib
import typing as _typing
from importlib.util import find_spec as _find_spec

from flax_cached_attn._version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from flax_cached_attn import models as models
    from flax_cached_attn import nnx as nnx
    from flax_cached_attn import testing as testing
    from flax_cached_attn._public import *  # noqa: F403
    from flax_cached_attn.text.model import TextModel as TextModel


def __getattr__(name: str) -> _typing.Any:
    """JAX takes a second to import, and the command must answer Ctrl-C before then.

    `import *` leaves out what needs an extra, and what would hide Flax's `nnx`.
    """
    if name in ("evaluation", "models", "nnx", "testing"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "TextModel":
        return _importlib.import_module(f"{__name__}.text.model").TextModel
    # Python asks for a submodule by this way too, before it imports that.
    if name == "__all__" or not (name.startswith("_") or _find_spec(f"{__name__}.{name}")):
        public = vars(_importlib.import_module(f"{__name__}._public"))
        names = [key for key in public if not key.startswith("_")]
        globals().update(
            {key: public[key] for key in names}, __all__=[*names, "testing", "__version__"]
        )
    if name in globals():
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals(), "TextModel", "models", "nnx"})
