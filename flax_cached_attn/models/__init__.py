"""Hugging Face checkpoints, on a decoder and an encoder-decoder built from the public layers."""

from flax_cached_attn.models.loading import load
from flax_cached_attn.models.saving import save

__all__ = ["load", "save"]
