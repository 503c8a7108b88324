"""Mistral: Llama with a sliding window."""

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.families import llama
from flax_cached_attn.models.settings import Settings


def describe(settings: Settings) -> Config:
    config = llama.common(settings, positions=131072, kv_heads=8)
    return llama.with_windows(config, settings, first=0)
