"""Qwen2 (Llama with biases on its queries, keys and values) and Qwen3 (with norms on them)."""

import dataclasses

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.families import llama
from flax_cached_attn.models.settings import Settings


def describe_2(settings: Settings) -> Config:
    return dataclasses.replace(_common(settings, head_dim=None), qkv_bias=True)


def describe_3(settings: Settings) -> Config:
    bias = settings.flag("attention_bias", False)
    config = _common(settings, head_dim=128)
    return dataclasses.replace(config, qk_norm=True, qkv_bias=bias, out_bias=bias)


def _common(settings: Settings, head_dim: int | None) -> Config:
    config = llama.common(settings, positions=32768, kv_heads=32, head_dim=head_dim)
    slides = settings.flag("use_sliding_window", False)
    first = settings.size("max_window_layers", 28, minimum=0) if slides else None
    return llama.with_windows(config, settings, first=first)
