"""Flax attention with a fast, static-shape KV cache, and generation for your own model."""

import importlib
from typing import TYPE_CHECKING, Any

from flax_cached_attn._version import __version__

# JAX takes a second to import, and the command must be able to answer Ctrl-C before then. So the
# public names are imported when the first of them is used.
if TYPE_CHECKING:
    from flax_cached_attn import models as models
    from flax_cached_attn import nnx as nnx
    from flax_cached_attn import testing
    from flax_cached_attn.attention.rotary import Llama3Scaling, Rotary, YarnScaling
    from flax_cached_attn.cache.files import load_cache, save_cache
    from flax_cached_attn.cache.operations import (
        cache_lengths,
        check_cache,
        insert_rows,
        reset,
        resize_cache,
        rewind,
        select_rows,
        with_lengths,
    )
    from flax_cached_attn.decoding.result import Beams, FinishReason, Generation, Scores
    from flax_cached_attn.errors import (
        CacheError,
        CacheOverflowError,
        CheckpointError,
        ModelContractError,
    )
    from flax_cached_attn.generation.beam import beam_search
    from flax_cached_attn.generation.drafts import Draft, PromptLookup
    from flax_cached_attn.generation.engine import Engine
    from flax_cached_attn.generation.generate import generate, stream
    from flax_cached_attn.generation.scoring import score
    from flax_cached_attn.linen.attention import CachedAttention
    from flax_cached_attn.linen.dense import Dense
    from flax_cached_attn.linen.drop_in import (
        MultiHeadAttention,
        MultiHeadDotProductAttention,
        SelfAttention,
    )
    from flax_cached_attn.linen.positions import Positions
    from flax_cached_attn.linen.recurrent import Recurrent
    from flax_cached_attn.model.empty_cache import init_cache
    from flax_cached_attn.prefix.store import PrefixCache
    from flax_cached_attn.quantization import quantize
    from flax_cached_attn.rewriting.accelerate import accelerate
    from flax_cached_attn.text.model import TextModel as TextModel

__all__ = [
    "Beams",
    "CacheError",
    "CacheOverflowError",
    "CachedAttention",
    "CheckpointError",
    "Dense",
    "Draft",
    "Engine",
    "FinishReason",
    "Generation",
    "Llama3Scaling",
    "ModelContractError",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "Positions",
    "PrefixCache",
    "PromptLookup",
    "Recurrent",
    "Rotary",
    "Scores",
    "SelfAttention",
    "YarnScaling",
    "__version__",
    "accelerate",
    "beam_search",
    "cache_lengths",
    "check_cache",
    "generate",
    "init_cache",
    "insert_rows",
    "load_cache",
    "quantize",
    "reset",
    "resize_cache",
    "rewind",
    "save_cache",
    "score",
    "select_rows",
    "stream",
    "testing",
    "with_lengths",
]

# Where the names of `__all__` are defined.
_MODULES = (
    "model.empty_cache",
    "cache.files",
    "cache.operations",
    "errors",
    "generation.beam",
    "generation.drafts",
    "generation.engine",
    "generation.generate",
    "prefix.store",
    "decoding.result",
    "generation.scoring",
    "linen.attention",
    "linen.dense",
    "linen.drop_in",
    "linen.positions",
    "linen.recurrent",
    "attention.rotary",
    "quantization",
    "rewriting.accelerate",
    "testing",
)


def __getattr__(name: str) -> Any:
    # These two need the `text` extra, so they are not among the names of `import *`.
    if name == "models":
        return importlib.import_module("flax_cached_attn.models")
    if name == "TextModel":
        return importlib.import_module("flax_cached_attn.text.model").TextModel
    if name == "nnx":  # nor is this, which would hide Flax's module of that name
        return importlib.import_module("flax_cached_attn.nnx")
    if name in __all__ or name in ("cache", "errors", "generation", "kernels", "linen"):
        for path in _MODULES:
            module = importlib.import_module(f"{__name__}.{path}")
            globals().update({key: getattr(module, key) for key in __all__ if key in vars(module)})
        if name in globals():
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
