"""Hugging Face checkpoints, on a decoder and an encoder-decoder built from the public layers."""

from flax_cached_attn.models.loading import load

__all__ = ["load"]
