"""GPT-BigCode (StarCoder): GPT-2 with other weight layouts and, usually, one KV head."""

import dataclasses

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.families import gpt2
from flax_cached_attn.models.settings import Settings

NAMES = dataclasses.replace(gpt2.NAMES, inputs_first=False, fused_order="by_head")


def describe(settings: Settings) -> Config:
    settings.only("scale_attn_by_inverse_layer_idx", False)
    config = gpt2.describe(settings, activation="gelu_pytorch_tanh")
    return dataclasses.replace(config, kv_heads=1) if settings.flag("multi_query", True) else config
