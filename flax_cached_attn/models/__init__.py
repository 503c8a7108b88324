"""Hugging Face checkpoints, on one decoder that is built from the public layers."""

from flax_cached_attn.models.loading import load

__all__ = ["load"]
